"""`rescue` and `audit --decrypt`, on snapshots of made-up guests."""

import base64
import gzip
import json
import os
import pty
from datetime import UTC, datetime

import anyio
import msgspec
import pytest
import yaml
from click.testing import CliRunner

from service import cli
from service.keys import age, exports, keyring, keyring_format
from service.keys.key import Key
from tests.cli.running import Cli, Done
from tests.support.escrow import IDENTITY, OTHER_IDENTITY
from tests.support.rotation import config_text, local_provider
from tests.support.snapshots import COPY, snapshot_of, stored_copy, stored_object, under, under_kms

NOW = datetime(2026, 1, 1, tzinfo=UTC)
OURS, THEIRS = Key("aescbc", "key1", bytes(32)), Key("aescbc", "key1", b"t" * 32)
COLON = Key("secretbox", "team:a", b"c" * 32)
HUNTER2 = base64.b64encode(b"hunter2").decode()
POD = stored_object("db", {"odd": b"\xff"}, "Pod")


def custom(group, kind):
    return json.dumps({"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "db"}}).encode()


def guest(prefix, key, objects):
    values = {f"{prefix}/{path}": under(key, f"{prefix}/{path}", plain) for path, plain in objects.items()}
    return values | {f"{prefix}/namespaces/kube-system": stored_object("kube-system", {}, "Namespace")}


@pytest.fixture(scope="module")
async def home(tmp_path_factory):
    home, db = tmp_path_factory.mktemp("rescue"), stored_object("db", {"password": "hunter2"})
    objects = {
        "secrets/default/db": db,
        "secrets/namespaces/kube-system": db,  # its path ends as a guest's mark does
        "pods/default/db": POD,
        "cloud.example.com/secrets/default/db": custom("cloud.example.com", "Secret"),
        "a.example.com/widgets/db": custom("a.example.com", "Widget"),
        "b.example.com/widgets/db": custom("b.example.com", "Widget"),
        "b.example.com/gadgets/db": custom("b.example.com", "Gadget"),
    }
    before = guest("/ours", THEIRS, {"secrets/default/db": db, "secrets/default/gone": db})
    ours = guest("/ours", OURS, objects) | guest("/ours", COLON, {"secrets/default/colon": db})
    ours |= {f"/ours/{COPY}": stored_copy(OURS, COLON), "/ours/secrets/default/gone": None}
    ours["/ours/configmaps/default/open"] = stored_object(
        "open", {"y": "1e3", "escape": "\x1b[2J"}, "ConfigMap"
    )
    theirs = guest("/theirs", THEIRS, {"secrets/default/db": db})
    theirs["/theirs/secrets/default/kms"] = under_kms("v2 seed", "vault", "/theirs/secrets/default/kms", db)
    for name, rounds in (("one", (before, ours)), ("two", (ours, theirs))):
        (home / f"etcd-{name}").mkdir()
        (await snapshot_of(home / f"etcd-{name}", *rounds)).rename(home / name)

    def member(name, *keys):
        ring = keyring.new_keyring(keyring.Owner("EncryptionPolicy", "main"), "", NOW).with_keys(keys, NOW)
        return exports.Member(name, "keyring", "main", msgspec.Raw(keyring_format.encode(ring)))

    broken = exports.Member("broken", "keyring", "main", msgspec.Raw(b"{}"))
    fleet = b"".join(exports.encode_fleet([member("theirs", THEIRS), broken, member("ours", OURS, COLON)]))
    (home / "fleet").write_bytes(age.seal(fleet, [OTHER_IDENTITY.to_public()], armor=True))
    (home / "export").write_bytes(bytes(member("ours", OURS, COLON).keyring))
    (home / "identity").write_text(str(IDENTITY))
    (home / "other-identity").write_text(str(OTHER_IDENTITY))
    for name, keys in (("config", (THEIRS, OURS, COLON)), ("wrong-config", (THEIRS,))):
        (home / name).write_text(config_text(*(local_provider(k.provider, k.name, k.secret) for k in keys)))
    return home


@pytest.fixture
def run(home, monkeypatch):
    """In this process, since starting one takes most of a second."""
    monkeypatch.chdir(home)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(line):
        result = CliRunner().invoke(cli.main, line.split(), catch_exceptions=False)
        assert not any(
            secret in result.stderr for secret in ("hunter2", HUNTER2, str(IDENTITY)[-20:], "dHR0dHR0")
        )
        return Done(result.exit_code, result.stdout_bytes.decode(errors="surrogateescape"), result.stderr)

    return run


@pytest.mark.parametrize(
    "keys", ["-i identity", "--config config", "--keyring export", "--keyring fleet -i other-identity"]
)
def test_each_source_of_keys_reads_everything(run, keys):
    done = run(f"rescue --snapshot one {keys} secrets/default/db secrets/default/colon")
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db", "namespace": "default"}}
    assert (done.code, done.err) == (0, "")
    assert list(yaml.safe_load_all(done.out)) == [secret | {"data": {"password": HUNTER2}}] * 2
    done = run(f"audit --snapshot one --decrypt {keys}")
    assert (done.code, done.err, HUNTER2 in done.out) == (0, "", False)
    assert ["secrets", "secretbox:team:a", "1", "ok"] in done.rows
    assert "Passed: 8 objects decrypted" in done.out


def test_plaintext_needs_no_key_and_the_rest_says_which_it_needs(run):
    for keys, why, gap in (
        ("", "no key of that name was given", "pass --identity"),
        ("-i other-identity", "no key of that name was given", "none of these identities"),
        ("--config wrong-config", "the key of that name does not fit", "pass --identity"),
    ):
        done = run(f"rescue --snapshot one {keys} secrets/default/db configmaps/default/open")
        assert (done.code, gap in done.err) == (1, True)
        assert f"secrets/default/db needs the key aescbc:key1: {why}" in done.err
        # Go would read these as a boolean and a number.
        assert '"y": "1e3"' in done.out
        assert "\x1b" not in done.out
        audit = run(f"audit --snapshot one --decrypt {keys} -ojson")
        assert (audit.code, gap in audit.err) == (1, True)
        assert audit.json.items() >= {"passed": False, "claim": "decrypted", "offending": 8}.items()
        assert audit.json["offenders"][0]["why"].startswith(why)


def test_a_guest_among_several_needs_its_prefix_and_a_kms_key_its_socket(run, tmp_path):
    for command in ("rescue secrets/default/kms", "audit --decrypt"):
        line = f"{command} --snapshot two --keyring fleet -i other-identity"
        several, unnamed = run(line), run(f"{line} --prefix theirs")
        assert (several.code, "--prefix: /ours/, /theirs/" in several.err) == (2, True)
        assert unnamed.code == 1
        for words in ("kms:vault (key_id id-7)", "with --kms", "broken/keyring in fleet", "no sealed copy"):
            assert words in unnamed.out + unnamed.err
        down = run(f"{line} --prefix theirs --kms vault={tmp_path}/none.sock")
        assert (down.code, "no plugin answers" in down.out + down.err) == (3, True)


def test_a_reference_names_one_live_object_or_is_told_what_there_is(run):
    def rescue(references):
        return run(f"rescue --snapshot one -i identity -ojson {references}")

    found = rescue("secrets.cloud.example.com/default/db widgets.b.example.com//db gadgets/db").json
    assert [(each["apiVersion"], each["kind"]) for each in found["items"]] == [
        ("cloud.example.com/v1", "Secret"),
        ("b.example.com/v1", "Widget"),
        ("b.example.com/v1", "Gadget"),
    ]
    for reference, code, words in (
        ("widgets/db", 1, "any of widgets.a.example.com/db, widgets.b.example.com/db"),
        ("secrets/default/gone", 1, "has no secrets/default/gone under /ours/\n"),
        ("secrets/db", 1, "it has secrets/default/db, "),
        ("secret/default/colon", 1, "it has secrets/default/colon"),
        ("secrets", 2, "is not RESOURCE/NAMESPACE/NAME"),
        ("pods/default/db", 2, "only as raw bytes"),
    ):
        done = rescue(reference)
        assert (done.code, done.out, words in done.err) == (code, "", True)


def test_another_kind_is_raw_bytes_and_a_file_is_private(run, tmp_path):
    line = "rescue --snapshot one -i identity"
    assert run(f"{line} pods/default/db").out.encode(errors="surrogateescape") == POD
    assert run(f"{line} pods/default/db secrets/default/db").code == 2
    (path := tmp_path / "out").touch(0o644)
    assert run(f"{line} secrets/default/db -f {path}").code == 2
    done = run(f"{line} secrets/default/db -f {path} --force")
    assert (done.code, HUNTER2 in done.out, HUNTER2 in path.read_text()) == (0, False, True)
    assert path.stat().st_mode & 0o777 == 0o600


async def test_a_copy_that_is_older_than_the_objects_fails_the_check_of_a_backup(run, tmp_path):
    objects = guest("/ours", COLON, {"secrets/default/db": stored_object("db", {})})
    copy = {"keys": json.loads(stored_copy(OURS))["spec"]["keys"], "resources": {"secrets": [OURS.id]}}
    path = await snapshot_of(tmp_path, objects | {f"/ours/{COPY}": json.dumps({"spec": copy}).encode()})
    for verb in ("show", "render"):
        done = await anyio.to_thread.run_sync(run, f"keyring {verb} --snapshot {path} -i identity")
        assert done.code == 1
        assert "it is not sealed, yet holds 1 object" in done.err
    assert (await anyio.to_thread.run_sync(run, "keyring show --snapshot one -i identity")).code == 0


def test_force_replaces_neither_an_identity_nor_the_snapshot(run):
    for name in ("identity", "one"):
        assert run(f"rescue --snapshot one -i identity secrets/default/db -f {name} --force").code == 2
    assert HUNTER2 in run("rescue --snapshot one -i identity secrets/default/db").out


def test_wrong_files_and_flags_are_named_and_never_quoted(run):
    for line, words in (
        ("rescue a/b --snapshot one --config identity", "identity is not an EncryptionConfiguration"),
        ("rescue a/b --snapshot one --keyring config", "config is not an exported keyring"),
        ("rescue a/b --snapshot one --keyring fleet -i identity", "cannot decrypt fleet"),
        ("rescue a/b --snapshot one -i config", "config is not an identity"),
        ("rescue a/b --snapshot config", "config is not a usable etcd snapshot"),
        ("rescue a/b --snapshot - -i -", "only one of the files"),
        ("rescue a/b --snapshot one --kms vault=127.0.0.1:1", "does not look like"),
        ("rescue a/b --snapshot one --kms a=/a --kms a=unix:///b", "two sockets"),
        ("audit --snapshot one -i identity", "need --decrypt"),
        ("audit --snapshot one --decrypt --expect aescbc", "takes neither"),
    ):
        done = run(line)
        assert (done.code, done.out, words in done.err) == (2, "", True), line


@pytest.mark.long
async def test_a_piped_archive_is_read_and_raw_bytes_never_reach_a_terminal(home):
    packed, flags = gzip.compress((home / "one").read_bytes()), ("--snapshot=-", "-i", home / "identity")
    assert (await Cli()("audit", "--decrypt", *flags, "-ojson", stdin=packed)).json["checked"] == 8
    ours, terminal = pty.openpty()
    try:
        done = await Cli()("rescue", *flags, "pods/default/db", stdin=packed, stdout=terminal)
    finally:
        os.close(ours)
        os.close(terminal)
    assert (done.code, "only as raw bytes" in done.err) == (2, True)
