import json
from pathlib import Path
from types import SimpleNamespace as Request

import pytest

from service.sandbox.kms import PluginSettings, plugin_settings, refuse, rotate_in_place
from service.sandbox.kms_plugin import Plugin
from service.sandbox.pki import encode
from service.sandbox.runtime import apiserver_arguments
from service.sandbox.volumes import Missing, Volumes

AZURE = ["--keyvault-name=v", "--key-name=k", "--key-version=1", "--listen-addr=unix:///opt/a.socket"]
IBM_KEYS = {"2": {"crkID": "a", "instanceID": "i"}, "10": {"crkID": "b", "instanceID": "i"}}


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (["--key=arn", "--listen=/var/run/a.sock"], {}, PluginSettings("/var/run/a.sock", ["arn"])),
        (["--key", "k", "--listen", "unix:///proc/self/cwd/kms/k"], {}, PluginSettings("/kms/k", ["k"])),
        (AZURE, {}, PluginSettings("/opt/a.socket", ["v/k/1"])),
        ([*AZURE, "--managed-hsm"], {}, PluginSettings("/opt/a.socket", ["v/k/1/ManagedHSM"])),
        (
            [],
            {"UNIX_SOCKET_PATH": "/tmp/a.sock", "KP_DATA_JSON": json.dumps(IBM_KEYS)},
            PluginSettings("/tmp/a.sock", ["b/i/10", "a/i/2"]),
        ),
        (["--transit-key=k", "--socket=unix:///a"], {}, PluginSettings("/a", ["k"], bare_key_id=True)),
        (["token-minter", "--token-audience=openshift"], {}, None),
    ],
)
def test_a_sidecars_own_arguments_name_its_socket_and_keys(arguments, env, expected):
    assert plugin_settings(arguments, env) == expected


def test_only_the_same_key_decrypts_also_after_a_new_version(tmp_path):
    plugin = Plugin(tmp_path, ["one"])
    sealed = Request(**plugin.v2_encrypt(Request(plaintext=b"seed")))
    rotate_in_place(tmp_path, "one")
    assert plugin.v2_status(Request())["key_id"] != sealed.key_id
    assert plugin.v2_decrypt(sealed) == {"plaintext": b"seed"}
    with pytest.raises(LookupError):
        Plugin(tmp_path, ["two"]).v2_decrypt(sealed)


def test_two_vault_keys_have_one_key_id_and_cannot_read_each_other(tmp_path):
    one, two = (Plugin(tmp_path, [key], bare_key_id=True) for key in ("one", "two"))
    sealed = Request(**one.v2_encrypt(Request(plaintext=b"seed")))
    assert sealed.key_id == two.v2_status(Request())["key_id"] == b"1"
    with pytest.raises(LookupError):
        two.v2_decrypt(sealed)
    rotate_in_place(tmp_path, "one")
    assert one.v2_status(Request())["key_id"] == b"2"
    assert one.v2_decrypt(sealed) == {"plaintext": b"seed"}


def test_a_key_fits_by_its_material_whatever_the_key_id_says(tmp_path):
    sealed = Request(**Plugin(tmp_path, ["one"]).v2_encrypt(Request(plaintext=b"seed")))
    assert Plugin(tmp_path, ["two", "one"]).v2_decrypt(sealed) == {"plaintext": b"seed"}
    with pytest.raises(LookupError):
        Plugin(tmp_path, ["two"]).v2_decrypt(Request(ciphertext=sealed.ciphertext, key_id=b"two#1"))


def test_decrypt_is_refused_for_one_version(tmp_path):
    plugin, seed = Plugin(tmp_path, ["one"]), Request(plaintext=b"seed")
    old = Request(**plugin.v2_encrypt(seed))
    refuse(tmp_path, "one", "Decrypt", "not this one", version=2)
    rotate_in_place(tmp_path, "one")
    new = Request(**plugin.v2_encrypt(seed))
    assert plugin.v2_decrypt(old) == {"plaintext": b"seed"}
    with pytest.raises(PermissionError, match="not this one"):
        plugin.v2_decrypt(new)
    refuse(tmp_path, "one", "Decrypt", None, version=2)
    assert plugin.v2_decrypt(new) == {"plaintext": b"seed"}


@pytest.mark.parametrize("refused", ["Status", "Encrypt", "Decrypt"])
def test_one_call_is_refused_for_one_key_in_both_versions(tmp_path, refused):
    plugin = Plugin(tmp_path, ["one"])
    seed = Request(plaintext=b"seed", plain=b"seed")
    sealed = Request(**plugin.v2_encrypt(seed), **plugin.v1beta1_encrypt(seed))
    calls = [
        ("Status", plugin.v2_status, Request()),
        ("Status", plugin.v1beta1_version, Request()),
        ("Encrypt", plugin.v2_encrypt, seed),
        ("Encrypt", plugin.v1beta1_encrypt, seed),
        ("Decrypt", plugin.v2_decrypt, sealed),
        ("Decrypt", plugin.v1beta1_decrypt, sealed),
    ]
    refuse(tmp_path, "one", refused, "not today")
    for name, method, request in calls:
        refuse(tmp_path, "two", name, "another key's trouble")
        if name == refused:
            with pytest.raises(PermissionError, match="not today"):
                method(request)
        else:
            assert method(request)
    refuse(tmp_path, "one", refused, None)
    assert all(method(request) for _, method, request in calls)


@pytest.mark.parametrize(
    ("command", "runs"),
    [
        (["/usr/bin/kube-apiserver", "--etcd-servers=x"], True),
        (["sh", "-c", "exec kube-apiserver --etcd-servers=x"], True),
        (["kube-apiserver"], False),
        (["planekeeper", "audit", "--etcd-servers=x"], False),
    ],
)
def test_only_real_apiservers_are_run(command, runs):
    assert apiserver_arguments({"name": "any", "command": command}) == (
        ["--etcd-servers=x"] if runs else None
    )


async def test_a_volume_follows_its_secret_and_a_sub_path_does_not(tmp_path):
    secrets = {}

    async def lookup(kind, name):
        return secrets.get(name)

    source = {"secretName": "s", "items": [{"key": "k", "path": "file"}]}
    volumes = Volumes(tmp_path, [{"name": "v", "secret": source}], lookup)
    with pytest.raises(Missing, match='secret "s" not found'):
        await volumes.project()
    secrets["s"] = {"data": {"k": encode(b"old")}}
    await volumes.project()
    wanted = [{"name": "v", "mountPath": "/all"}, {"name": "v", "mountPath": "/one", "subPath": "file"}]
    mounts = volumes.mounts({"volumeMounts": wanted})
    secrets["s"] = {"data": {"k": encode(b"new")}}
    await volumes.project()
    assert Path(mounts["/all"], "file").read_bytes() == b"new"
    assert Path(mounts["/one"]).read_bytes() == b"old"
