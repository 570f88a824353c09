"""What a KMS plugin is asked, and how often."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from service.etcd.rpc import grpc
from service.keys.key import Key, Kms
from service.operations.rescuing.keys import GivenKeys
from tests.support.snapshots import ANNOTATION, DATA_KEY, field, stored_object, under_kms

PATH, PLAIN = "/registry/secrets/default/db", stored_object("db", {})


@pytest.fixture
def plugin():
    """It answers with the codes in `failures` first."""
    name = f"planekeeper-{os.urandom(8).hex()}"
    plugin = SimpleNamespace(endpoint=f"unix:///@{name}", requests=[], failures=[])

    def decrypt(request, context):
        plugin.requests.append(request)
        if plugin.failures:
            context.abort(plugin.failures.pop(0), f"request {len(plugin.requests)}")
        return field(1, DATA_KEY)

    methods = {"Decrypt": grpc.unary_unary_rpc_method_handler(decrypt)}
    services = [
        grpc.method_handlers_generic_handler(f"{v}.KeyManagementService", methods) for v in ("v1beta1", "v2")
    ]
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, services)
        server.add_insecure_port(f"unix-abstract:{name}")
        server.start()
        yield plugin
        server.stop(None).wait()


def read(keys, form, *wrapped):
    with keys.decrypter() as (decrypter, plugins):
        found = [decrypter.decrypt(PATH, under_kms(form, "vault~2", PATH, PLAIN, each)) for each in wrapped]
    return [each.plain or each.why_not for each in found], bool(plugins.silent)


def test_each_wrapped_key_is_sent_once_with_its_id_and_annotations(plugin):
    keys = GivenKeys([], {"vault": plugin.endpoint})
    assert read(keys, "v2 seed", b"a", b"b", b"a") == ([PLAIN] * 3, False)
    assert read(keys, "v1 aesgcm", b"c") == ([PLAIN], False)
    first, _, third = plugin.requests
    without_uid = re.sub(rb"\x12\x24[-0-9a-f]{36}", b"", first)
    assert first != without_uid == field(1, "a") + field(3, "id-7") + ANNOTATION
    assert third == field(1, "v1beta1") + field(2, "c")


def test_a_refusal_spoils_only_its_own_key_and_a_silent_plugin_is_given_up(plugin):
    keys, codes = GivenKeys([], {"vault": plugin.endpoint}), grpc.StatusCode
    plugin.failures += [codes.PERMISSION_DENIED] * 2 + [codes.UNAVAILABLE] * 2
    refused = f"its plugin on {plugin.endpoint} refused: request 1"
    assert read(keys, "v2 seed", b"a", b"b", b"a", b"c") == ([refused] * 3 + [PLAIN], False)
    plugin.failures += [codes.UNAVAILABLE] * 9
    (first, second), silent = read(keys, "v1 aesgcm", b"a", b"b")
    assert (first, silent, len(plugin.failures)) == (second, True, 6)
    assert "no plugin answers" in first


def test_the_flag_replaces_a_files_endpoint_and_only_a_socket_is_dialled(plugin):
    theirs = [Key("kms", "vault~2", kms=Kms("127.0.0.1:1"))]
    assert "not a unix:/// socket" in read(GivenKeys([], {}, theirs), "v2 seed", b"a")[0][0]
    assert read(GivenKeys([], {"vault": plugin.endpoint}, theirs), "v2 seed", b"a")[0] == [PLAIN]
