"""An export as people keep it, and the config that `keyring render` makes of it with no cluster."""

import base64
import codecs
import json
import os
import pty
from datetime import UTC, datetime

import pytest
import yaml
from msgspec.structs import replace

from service.rotation import keyring
from service.rotation.keyring import Entry, Owner
from service.rotation.keys import Key, Kms, Plugin
from tests.cli.running import Cli
from tests.support.controller import ROOT

NOW = datetime(2026, 1, 1, tzinfo=UTC)
RETIRED, ACTIVE = (Key("aescbc", name, name[0].encode() * 32) for name in ("retired", "active"))


def export_of(write, *earlier):
    ring = keyring.new_keyring(Owner("EncryptionPolicy", "main"), "déjà", NOW).with_keys(
        [write, *earlier], NOW
    )
    entry = Entry(write.id, earlier=tuple(key.id for key in earlier))
    return keyring.encode(replace(ring, resources={"secrets": entry}, active=write.id)).decode()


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
    assert keyring.decode((tmp_path / "again").read_bytes()).keys == keyring.decode(text.encode()).keys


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
