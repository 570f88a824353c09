"""`revoke` of several keys, and of a leaked export's."""

import pyrage
import pytest
from msgspec.structs import replace

from service.keys import age, exports, keyring_format
from service.keys.key import Key, Kms
from service.keys.keyring import Revoked
from service.kube.resources import ENCRYPTION_POLICIES
from service.operations import revoking
from service.operations.errors import BadInput
from service.reconcilers.encryption.store import KeyringStore, keyring_name
from tests.cli.running import Cli, finished, report
from tests.cli.test_exports import NOW, export_of
from tests.support.rotation import Policy

A, B, C, D, E = (Key("aescbc", name, name.encode() * 32) for name in "abcde")
VAULT = Key("kms", "vault", kms=Kms("unix:///vault.sock"))
SECRET = keyring_name("Deployment", "kube-apiserver")


def ring_of(*keys):
    return keyring_format.decode(export_of(*keys).encode())


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (["a", "aescbc:b", "a"], ["a", "b"]),
        (["aescbc:a,", "kms:vault,", "plaintext"], ["a", "vault"]),
        (["aescbc:a, kms:vault~2"], ["a", "vault"]),
        (["x:y,z", "aescbc:x:y,z"], ["x:y,z"]),
        (["aescbc:d"], ["d"]),
        (["a", "secretbox:b"], "no key named secretbox:b; it has aescbc:a, aescbc:b, "),
        (["plaintext"], "names no key"),
        ([""], "names no key"),
    ],
)
def test_keys_are_taken_as_status_prints_them(given, names):
    ring = ring_of(A, B, VAULT, VAULT.alias(2), replace(C, name="x:y,z"))
    ring = replace(ring, revoked=(Revoked(D.id, D.ref, D.material, NOW),))
    if isinstance(names, str):
        with pytest.raises(BadInput, match=names):
            revoking.names_in(given, ring, "main")
    else:
        assert revoking.names_in(given, ring, "main") == names


@pytest.mark.long
async def test_a_leaked_exports_keys_are_found_by_their_bytes_across_the_fleet(
    sandbox, namespace, policy_crd, tmp_path
):
    client, cli, policies = sandbox.client, Cli(sandbox.kubeconfig), {}
    for name, keys, spec in (
        ("rotated", (E, A, B), {"revokedKeys": ["earlier"]}),
        ("sharing", (replace(A, name="shared"),), {}),
        ("namesake", (replace(E, name="a"), VAULT), {}),
        ("keeping", (C, D), {"keepKeys": ["d"]}),
        ("orphan", (B,), None),
    ):
        await sandbox.create_namespace(home := f"{namespace}-{name}")
        await KeyringStore(client, home, SECRET).write(ring_of(*keys))
        if spec is not None:
            policies[name] = await Policy(client, home).create(**spec)
            await client.patch(ENCRYPTION_POLICIES, home, "main", {"metadata": {"labels": {namespace: ""}}})

    async def revoked():
        found = {
            name: await client.get(ENCRYPTION_POLICIES, p.namespace, "main") for name, p in policies.items()
        }
        return {name: each["spec"].get("revokedKeys") for name, each in found.items()}

    mine, before = pyrage.x25519.Identity.generate(), await revoked()
    members = [
        exports.Member("gone", SECRET, "main", export_of(*keys).encode()) for keys in ((A, B), (VAULT, C, D))
    ]
    (tmp_path / "leaked").write_bytes(age.seal(b"".join(exports.encode_fleet(members)), [mine.to_public()]))
    (tmp_path / "identity").write_text(str(mine))
    leak = ("revoke", "-f", tmp_path / "leaked", "-i", tmp_path / "identity")

    shown = await cli(*leak, "-A", "--dry-run")
    assert (shown.code, [f"{namespace}-sharing", "main", "shared", "-"] in shown.rows) == (1, True)
    for words in (f"{namespace}-orphan/{SECRET} holds b", "d is in spec.keepKeys", "so they stay: vault"):
        assert words in shown.err
    unanswered = await cli(*leak, "-Al", namespace)
    assert (unanswered.code, "Revoke 4 keys of 3 control planes" in unanswered.err) == (1, True)
    assert await revoked() == before

    assert (await cli(*leak, "-Al", namespace, "--yes")).code == 1
    after = {"rotated": ["earlier", "a", "b"], "sharing": ["shared"], "namesake": None, "keeping": ["c"]}
    assert await revoked() == after
    await policies["keeping"].set(keepKeys=[])
    async with cli.start(*leak, "-Al", namespace, "--yes", "--wait") as process:
        await process.stdout.readuntil(b"3 Working")
        for policy in policies.values():
            await report(policy, "Ready")
        assert (await finished(process)).code == 0
    assert await revoked() == after | {"keeping": ["c", "d"]}

    here = ("-n", policies["namesake"].namespace)
    assert (await cli(*leak, "main", *here)).code == 1
    assert (await cli("revoke", "main", "aescbc:a,", "typo", *here)).code == 2
    assert (await revoked())["namesake"] is None
    assert (await cli("revoke", "main", "aescbc:a,", "kms:vault", *here)).code == 0
    assert (await revoked())["namesake"] == ["a", "vault"]
