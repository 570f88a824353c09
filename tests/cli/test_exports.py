"""An export as people keep it, and the config that `keyring render` makes of it with no cluster."""

import base64
import codecs
import errno
import itertools
import json
import os
import pty
import random
import textwrap
from datetime import UTC, datetime

import pyrage
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from msgspec.structs import replace

from service.keys import age, exports, keyring, keyring_format
from service.keys.key import Key, Kms, Plugin
from service.keys.keyring import Entry, Owner, Revoked
from service.kube.resources import ENCRYPTION_POLICIES, SECRETS
from service.reconcilers.encryption.store import KeyringStore, keyring_name
from tests.cli.running import Cli
from tests.support.controller import ROOT
from tests.support.rotation import Policy

NOW = datetime(2026, 1, 1, tzinfo=UTC)
RETIRED, ACTIVE = (Key("aescbc", name, name[0].encode() * 32) for name in ("retired", "active"))


def export_of(write, *earlier):
    ring = keyring.new_keyring(Owner("EncryptionPolicy", "main"), "déjà", NOW).with_keys(
        [write, *earlier], NOW
    )
    entry = Entry(write.id, earlier=tuple(key.id for key in earlier))
    return keyring_format.encode(replace(ring, resources={"secrets": entry}, active=write.id)).decode()


def local_keys(text):
    """By name, in the order of the first section."""
    providers = yaml.safe_load(text)["resources"][0]["providers"]
    keys = (key for provider in providers for cipher in provider.values() for key in cipher.get("keys", ()))
    return {key["name"]: base64.b64decode(key["secret"]) for key in keys}


async def render(text, *flags, **options):
    return await Cli()("keyring", "render", "-f", "-", *flags, stdin=text, **options)


async def test_an_export_imports_however_an_editor_or_a_shell_saved_it(cli, policy, tmp_path):
    text = export_of(ACTIVE, RETIRED)
    indented = json.dumps(json.loads(text), indent="\t", ensure_ascii=False).replace("\n", "\r\n") + "\r\n"
    saved = [
        text.encode("utf-8-sig"),
        indented.encode("utf-16"),
        codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ]
    for number, content in enumerate(saved):
        (tmp_path / "export").write_bytes(content)
        done = await cli("keyring", "import", "main", "-f", tmp_path / "export")
        assert (done.code, done.err) == (0, "")
        assert ("already" if number else "Added 2 keys") in done.out
    await cli("keyring", "export", "main", "-f", tmp_path / "again")
    assert (
        keyring_format.decode((tmp_path / "again").read_bytes()).keys
        == keyring_format.decode(text.encode()).keys
    )


@pytest.mark.long
async def test_an_import_names_the_revoked_keys_and_takes_them_only_when_told_to(
    sandbox, cli, policy, tmp_path
):
    tombstone = Revoked(RETIRED.id, RETIRED.ref, RETIRED.material, NOW)
    store = KeyringStore(sandbox.client, policy.namespace, keyring_name("Deployment", "kube-apiserver"))
    await store.write(replace(keyring_format.decode(export_of(ACTIVE).encode()), revoked=(tombstone,)))
    command, earlier = ("keyring", "import", "main", "-f", "-"), export_of(ACTIVE, RETIRED)
    done = await cli(*command, stdin=earlier)
    assert (done.code, done.err) == (0, "")
    assert "Left out 1 revoked key: aescbc key retired." in done.out
    assert (await cli("keyring", "export", "main", "-f", tmp_path / "clean")).err == ""
    assert RETIRED.id not in keyring_format.decode((tmp_path / "clean").read_bytes()).keys

    done = await cli(*command, "--allow-revoked", stdin=earlier)
    assert ("Added 1 key" in done.out, "back in use until the next sweep" in done.err) == (True, True)
    assert (
        "holds the revoked aescbc key retired"
        in (await cli("keyring", "export", "main", "-f", tmp_path / "b")).err
    )


async def test_render_writes_with_the_active_key_and_reads_with_a_retired_one():
    done = await render(export_of(ACTIVE, RETIRED))
    assert list(local_keys(done.out).items()) == [("active", ACTIVE.secret), ("retired", RETIRED.secret)]
    assert (done.code, done.err) == (
        0,
        "This config holds keys in the clear. Keep it apart from etcd's backups.\n",
    )


@pytest.mark.parametrize("name", ["v1-read-only-deploy", "v1-retiring"])
async def test_render_leaves_out_no_key_of_a_released_keyring_in(name):
    text = (ROOT / "tests" / "inputs" / "keyrings" / f"{name}.json").read_text()
    done = await render(text, "--keep-key=legacy")
    keys = [key for key in json.loads(text)["keys"].values() if key["provider"] != "identity"]
    assert keys
    assert [key["name"] for key in keys if key.get("secret", key["name"]) not in done.out] == []


async def test_render_names_each_kms_keys_sidecars_and_nothing_that_is_in_them():
    sidecar = {"name": "kms-vault", "env": [{"name": "TOKEN", "value": "hunter2"}]}
    vault = Key("kms", "vault", kms=Kms("unix:///kms/vault.sock", plugin=Plugin(sidecars=(sidecar,))))
    adopted = Key("kms", "adopted", kms=Kms("unix:///kms/old.sock", api_version="v1"))
    done = await render(export_of(vault, adopted), "--keep-key=adopted")
    assert done.err.splitlines() == [
        "KMS key vault needs its plugin on unix:///kms/vault.sock. The backup has its sidecars: kms-vault.",
        "KMS key adopted needs its plugin on unix:///kms/old.sock. The backup has no sidecar for it.",
        "KMS v1 needs --feature-gates=KMSv1=true on Kubernetes 1.29 and later.",
    ]
    assert "hunter2" not in done.out


async def test_render_says_which_retired_kms_key_it_left_out_and_refuses_to_keep_an_unknown_one():
    text = export_of(ACTIVE, Key("kms", "gone", kms=Kms("unix:///kms/gone.sock")))
    done = await render(text)
    assert ("gone" in done.out, "add --keep-key gone." in done.err) == (False, True)
    typo = await render(text, "--keep-key=gnoe")
    assert (typo.code, typo.out, typo.err) == (2, "", "Error: the backup has no key named gnoe\n")


async def test_render_shows_keys_on_a_terminal_only_when_told_to():
    screen, terminal = pty.openpty()
    try:
        refused = await render(export_of(ACTIVE), stdout=terminal)
        os.write(terminal, b"nothing before this")
        assert (refused.code, os.read(screen, 4096)) == (2, b"nothing before this")
        assert (await render(export_of(ACTIVE), "--force", stdout=terminal)).code == 0
        assert os.read(screen, 4096).startswith(b"apiVersion")
    finally:
        os.close(screen)
        os.close(terminal)


async def test_render_prints_nothing_of_a_damaged_export():
    done = await render(export_of(ACTIVE)[:-1])
    assert (done.code, done.out) == (2, "")
    assert done.err == "Error: - is not an exported keyring: it is not valid JSON\n"


def ssh_pair(key):
    pem, ssh = serialization.Encoding.PEM, serialization.Encoding.OpenSSH
    private = key.private_bytes(pem, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    return private, key.public_key().public_bytes(
        ssh, serialization.PublicFormat.OpenSSH
    ).decode() + " me@host"


def test_each_recipient_opens_an_export_however_the_files_were_saved():
    mine, plain = pyrage.x25519.Identity.generate(), export_of(ACTIVE).encode()
    pairs = [
        (
            f"# created: today\n{pyrage.x25519.Identity.generate()}\n\n{mine}\n".encode(),
            str(mine.to_public()),
        ),
        ssh_pair(ed25519.Ed25519PrivateKey.generate()),
        ssh_pair(rsa.generate_private_key(65537, 2048)),
    ]
    recipients = age.recipients_in("\r\n".join(["# ops", "", *(p for _, p in pairs)]).encode("utf-8-sig"))
    binary, armored = (age.seal(plain, recipients, armor=armor) for armor in (False, True))
    assert b"active" not in binary
    mailed = f"\r\n{textwrap.indent(armored.decode(), '  ')}".replace("\n", "\r\n").encode("utf-16")
    for private, _ in pairs:
        for identity in (private, codecs.BOM_UTF8 + private.replace(b"\n", b"\r\n")):
            for sealed in (binary, armored, mailed):
                assert exports.decode([sealed], age.identities_in(identity)) == keyring_format.decode(plain)


def test_a_mistake_with_keys_is_named_and_no_key_is_quoted():
    mine, other = pyrage.x25519.Identity.generate(), pyrage.x25519.Identity.generate()
    sealed = age.seal(export_of(ACTIVE).encode(), [mine.to_public()], armor=False)
    for attempt, words in (
        (lambda: age.recipient(str(mine)), "it is a private key"),
        (lambda: age.recipient(""), "not an age1"),
        (lambda: age.recipient(ssh_pair(ec.generate_private_key(ec.SECP256R1()))[1]), "not an age1"),
        (lambda: age.recipients_in(b"# nobody\n"), "it holds no key"),
        (lambda: age.recipients_in(f"{mine.to_public()}\n{mine}".encode()), "line 2: it is a private key"),
        (lambda: age.identities_in(str(mine)[:-1].encode()), "line 1 is not"),
        (
            lambda: age.identities_in(ssh_pair(ec.generate_private_key(ec.SECP256R1()))[0]),
            "Ed25519 or RSA",
        ),
        (lambda: exports.decode([sealed]), "pass --identity"),
        (lambda: exports.decode([sealed], [other]), "none of these identities"),
        (lambda: exports.decode([sealed[:-1]], [mine]), "damaged or cut off"),
    ):
        with pytest.raises((age.BadKey, age.Sealed), match=words) as caught:
            attempt()
        assert str(mine)[20:40] not in str(caught.value)


def test_a_fleet_reads_the_same_however_it_was_saved_and_cut_and_never_without_its_end():
    mine, plain = pyrage.x25519.Identity.generate(), export_of(ACTIVE, RETIRED).encode()
    members = [exports.Member(f"n{number}", "s", "é]}", plain) for number in range(400)]
    ours = b"".join(exports.encode_fleet(members))
    by_jq = json.dumps(json.loads(ours), indent=2, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    sealed = [age.seal(ours, [mine.to_public()], armor=armor) for armor in (False, True)]
    for saved in (ours, by_jq.encode("utf-8-sig"), by_jq.encode("utf-16"), *sealed):
        pieces = [saved[:1], *(saved[at : at + 4099] for at in range(1, len(saved), 4099))]
        found = exports.decode(pieces, [mine])
        assert [each.names for each in found] == [each.names for each in members]
        assert found[-1].decode() == keyring_format.decode(plain)
    for damaged in (ours[:-1], ours[:-2], ours[:-9], ours + b"{}", ours.replace(b"KeyringList", b"List")):
        with pytest.raises(exports.ExportError):
            exports.decode([damaged])


def test_an_endless_file_is_refused():
    for start in (b"", b'{"items": ['):
        with pytest.raises(exports.ExportError, match="16 MiB"):
            exports.decode(itertools.chain([start], itertools.repeat(b"x" * (1 << 20))))


@pytest.mark.parametrize("size", [100, 200_000])
def test_a_disk_that_fills_up_at_the_last_byte_fails_an_encrypted_export(size):
    recipients = [pyrage.x25519.Identity.generate().to_public()]
    written = []

    def write(piece):
        written.append(len(piece))
        if sum(written) > size:
            raise OSError(errno.ENOSPC, "full")

    with pytest.raises(OSError, match="full"):
        age.seal_into(write, [bytes(size)], recipients, armor=False)


def test_a_damaged_export_gives_a_keyring_or_our_own_error():
    rng, mine, plain = random.Random(1), pyrage.x25519.Identity.generate(), export_of(ACTIVE).encode()
    fleet = b"".join(exports.encode_fleet([exports.Member("n", "s", "main", plain)]))
    samples = [fleet, *(age.seal(fleet, [mine.to_public()], armor=armor) for armor in (False, True))]
    refused = 0
    for _ in range(1000):
        data = bytearray(rng.choice(samples))
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 9, 9999])] = rng.randbytes(rng.randrange(3))
        try:
            assert all(member.decode() for member in exports.decode([bytes(data)], [mine]))
        except (exports.ExportError, age.Sealed):
            refused += 1
    assert refused > 800


@pytest.mark.long
async def test_a_fleet_goes_into_one_encrypted_file_and_comes_back_one_by_one(
    sandbox, namespace, policy_crd, tmp_path
):
    mine, file, identity = pyrage.x25519.Identity.generate(), tmp_path / "fleet.age", tmp_path / "key.txt"
    identity.write_text(f"{mine}\n")
    a, b, orphan, broken = homes = [f"{namespace}-{name}" for name in "abcd"]
    secret = keyring_name("Deployment", "kube-apiserver")
    for home in homes:
        await sandbox.create_namespace(home)
        store = KeyringStore(sandbox.client, home, secret)
        await store.write(keyring_format.decode(export_of(Key("aescbc", home, bytes(32))).encode()))
        if home != orphan:
            await Policy(sandbox.client, home).create()
            await sandbox.client.patch(
                ENCRYPTION_POLICIES, home, "main", {"metadata": {"labels": {namespace: ""}}}
            )
    await sandbox.client.patch(SECRETS, broken, secret, {"data": {"keyring.json": b"{"}})
    await sandbox.client.patch(SECRETS, b, secret, {"metadata": {"labels": None}})
    cli, to = Cli(sandbox.kubeconfig), ("-r", mine.to_public())

    def namespaces(content):
        return [member.namespace for member in exports.decode([content], [mine]) if member.namespace in homes]

    done = await cli("keyring", "export", "-A", "-f", file, *to)
    assert (done.code, f"Secret {broken}/{secret} is left out" in done.err) == (1, True)
    assert (namespaces(file.read_bytes()), file.stat().st_mode & 0o777) == ([a, b, orphan], 0o600)
    printed = await cli("keyring", "export", "-A", "-l", namespace, "-f", "-", *to)
    assert namespaces(printed.out.encode()) == [a, b]
    for flags in (("-f", "-"), ("-f", tmp_path / "x", "-r", ""), ("-f", tmp_path / "x", "-r", mine)):
        refused = await cli("keyring", "export", "-A", *flags)
        assert (refused.code, refused.out, str(mine) in refused.err) == (2, "", False)

    await sandbox.client.delete(SECRETS, b, secret)
    source = ("-f", file, "-i", identity)
    assert (await cli("keyring", "import", "main", "-n", b, *source)).out.endswith(f"aescbc key {b}\n")
    moved = await cli("keyring", "import", "main", "-n", a, *source, "--from", f"{orphan}/main", "--force")
    assert moved.out.endswith(f"aescbc key {orphan}\n")
    assert list(local_keys((await render(printed.out, "-i", identity, "--from", f"{a}/main")).out)) == [a]
    unsure = await render(printed.out, "-i", identity)
    assert unsure.err == f"Error: - holds 2 keyrings; pick one with --from: {a}/main, {b}/main\n"
    await sandbox.client.delete(SECRETS, broken, secret)
