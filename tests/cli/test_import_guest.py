"""`keyring import` tells one tenant's export from another's, whatever their policies are named."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from service.keys import exports, keyring, keyring_format
from service.keys.keyring import Home
from service.kube.resources import NAMESPACES
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import KeyringStore
from tests.cli.test_exports import ACTIVE, RETIRED, export_of


def export(*keys, version=keyring.FORMAT_VERSION, **fields):
    return json.dumps(json.loads(export_of(*keys)) | {"version": version} | fields)


def store_of(policy):
    return KeyringStore.read(Reader(policy.client, policy.namespace), "Deployment", "kube-apiserver")


async def put(policy, text):
    await (await store_of(policy)).write(keyring_format.decode(text.encode()))


def take(cli, text, *flags, target="main"):
    return cli("keyring", "import", target, "-f", "-", *flags, stdin=text)


@pytest.mark.parametrize("target", ["main", "deployment/kube-apiserver"])
async def test_another_guests_export_needs_force_and_then_only_lends_its_keys(cli, policy, target):
    await put(policy, export(ACTIVE, guest="ours"))
    # A clone's export shares our keys and is ahead of us, as our own would be after a rollback.
    theirs = export(RETIRED, ACTIVE, guest="theirs", serial=9, home={"namespace": policy.namespace})
    before = await store_of(policy)
    refused = await take(cli, theirs, target=target)
    assert (refused.code, "another guest" in refused.err, "--force" in refused.err) == (2, True, True)
    assert (await store_of(policy)).version == before.version

    assert (await take(cli, theirs, "--force", target=target)).code == 0
    ring = (await store_of(policy)).ring
    assert (ring.guest, ring.active) == ("ours", ACTIVE.id)
    assert ring.entry("secrets").configured == (ACTIVE.id, RETIRED.id)


async def test_the_guests_own_export_needs_no_force_and_gives_a_moved_keyring_its_home(cli, policy):
    text = export(ACTIVE, guest="ours", home={"namespace": "elsewhere", "uid": "1"})
    await put(policy, text)
    renamed = json.loads(text) | {"owner": {"kind": "EncryptionPolicy", "name": "former"}}
    done = await take(cli, json.dumps(renamed))
    assert (done.code, done.out.endswith("already.\n")) == (0, True)
    exported = keyring_format.decode(text.encode())
    assert (await store_of(policy)).ring == replace(exported, home=Home(policy.namespace))


async def test_with_no_guest_to_compare_an_export_from_another_namespace_needs_force(cli, policy):
    text = export(ACTIVE, guest="theirs", home={"namespace": "elsewhere"})
    member = exports.Member("elsewhere", "s", "main", msgspec.Raw(export(ACTIVE, version=3)))
    fleet = b"".join(exports.encode_fleet([member])).decode()
    for refused in (await take(cli, text), await take(cli, fleet, "--from=elsewhere/main")):
        assert (refused.code, "namespace elsewhere" in refused.err) == (2, True)
    assert (await take(cli, text, "--force")).code == 0
    ring = (await store_of(policy)).ring
    assert (ring.guest, ring.home, ring.active) == ("", Home(policy.namespace), ACTIVE.id)


async def test_an_export_names_its_namespace_before_the_controller_has(cli, policy, tmp_path):
    await put(policy, export(ACTIVE, version=3))
    await cli("keyring", "export", "main", "-f", tmp_path / "export")
    assert json.loads((tmp_path / "export").read_text()).get("home") == {"namespace": policy.namespace}


async def test_with_no_keyring_an_export_is_held_against_the_guest_that_answers(cli, make_plane):
    plane = await make_plane(secrets=0)
    await plane.apply()
    uid = (await plane.guest.client.get(NAMESPACES, None, "kube-system"))["metadata"]["uid"]
    refused = await take(cli, export(RETIRED, guest="theirs", home={"namespace": plane.namespace}))
    assert (refused.code, await plane.keyring_bytes()) == (2, None)
    assert (await take(cli, export(ACTIVE, guest=uid, home={"namespace": "elsewhere"}))).code == 0
    ring = await plane.keyring()
    assert (ring.guest, ring.home) == (uid, Home(plane.namespace))
