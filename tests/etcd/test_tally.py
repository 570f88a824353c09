"""What an audit makes of stored values, with no I/O."""

import hashlib
import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from service.api.blockers import Blocked
from service.census.audit import MAX_ROWS, Audit, AuditClaim, Expected, Held
from service.census.stored import PLAIN, StoredKey, key_of
from service.etcd.messages import TYPES
from service.etcd.values import Place
from service.keys.key import Key, Kms
from service.keys.keyring import Entry, Owner, Revoked, new_keyring
from service.operations.auditing.verdict import problem
from service.reconcilers.encryption import etcd_access
from service.workloads.podspec import UNKNOWN

NOW = datetime(2026, 1, 1, tzinfo=UTC)
VAULT = Key("kms", "vault", kms=Kms("unix:///vault.sock"))
NAMES = ["a", "a:b", "a:", ":", "2026-01-01T10:00:00Z", "clé: déjà", "n" * 5000]


def kms(name, key_id="1"):
    return (
        f"k8s:enc:kms:v2:{name}:".encode()
        + TYPES["EncryptedObject"](key_id=key_id.encode()).SerializeToString()
    )


def local(key, rng):
    return f"k8s:enc:{key.provider}:v1:{key.name}:".encode() + rng.randbytes(64)


def ring_with(resources, *keys, **fields):
    ring = new_keyring(Owner("EncryptionPolicy", "main"), "", NOW).with_keys(list(keys), NOW)
    return replace(ring, resources=resources, **fields)


def audited(expected, values, claim=AuditClaim.EXPECTED):
    audit = Audit("/r/", expected, 10, claim)
    for path, value in values.items():
        audit.add(f"/r/{path}", *(value if isinstance(value, tuple) else [value]))
    return audit.findings()


def offenders(found):
    return [path.removeprefix("/r/") for path, _ in found.offenders]


def test_a_keyring_expects_each_resource_under_its_own_alias_and_the_rest_in_plaintext():
    ring = ring_with({"secrets": Entry(VAULT.id), "*.apps": Entry(VAULT.alias(2).id)}, VAULT, VAULT.alias(2))
    good = {
        "secrets/n/a": kms("vault"),
        "deployments/n/a": kms("vault~2"),
        "pods/n/a": b"",
        "masterleases/a": kms("x"),
    }
    bad = {"secrets/n/b": kms("vault~2"), "daemonsets/n/b": b"k8s\0", "configmaps/n/b": kms("vault")}
    assert offenders(audited(Expected.from_keyring(ring), good | bad)) == list(bad)


def test_a_key_given_by_name_covers_its_aliases_and_only_the_resources_given():
    expected = Expected({"secrets": StoredKey("kms", "vault")})
    values = {"secrets/n/a": kms("vault~3"), "secrets/n/b": kms("vault-2"), "pods/n/a": kms("other")}
    assert offenders(audited(expected, values)) == ["secrets/n/b"]


def test_a_prefix_one_level_too_high_does_not_pass():
    expected = Expected({"secrets": StoredKey("kms")})
    found = audited(expected, {"registry/secrets/n/a": b""})
    assert problem(found) == "etcd holds no secrets under /r/; check --prefix"
    flood = {f"a.b/{n}/x": b"" for n in range(MAX_ROWS + 1)}
    assert "pairs of resource and key" in problem(audited(expected, {"secrets/n/a": kms("a")} | flood))


def test_the_key_ids_of_one_name_are_told_apart():
    values = {"secrets/n/old": kms("vault", "arn:1"), "secrets/n/new": kms("vault", "arn:2")}
    swept = {"vault": f"sha256:{hashlib.sha256(b'arn:2').hexdigest()}"}
    by_name = {"secrets": StoredKey("kms", "vault")}
    ring = ring_with({"secrets": Entry(VAULT.id)}, VAULT, key_ids=swept)
    for expected in (Expected.from_keyring(ring), Expected(by_name, key_id="arn:2")):
        assert offenders(audited(expected, values)) == ["secrets/n/old"]
    rows = audited(Expected(by_name), values).rows
    assert [(row.key_id, row.ok) for row in rows] == [("arn:1", True), ("arn:2", True)]


@pytest.mark.parametrize("cipher", ["aescbc", "aesgcm", "secretbox"])
def test_every_known_name_is_read_whole(cipher):
    rng, keys = random.Random(1), [StoredKey(cipher, name) for name in NAMES]
    wrong = [key for key in keys for _ in range(300) if key_of(local(key, rng), keys) != key]
    # One nonce in 256 under "a" begins with a colon, and only aescbc's block size shows that it is a nonce.
    assert len(wrong) <= (0 if cipher == "aescbc" else 4)
    assert (key_of(b"k8s\0", keys), key_of(kms("a"), keys)) == (PLAIN, StoredKey("kms", "a"))


@pytest.mark.parametrize("known", [[], ["a"]])
@pytest.mark.parametrize("name", NAMES)
def test_an_unknown_name_is_read_whole_where_the_format_shows_its_end(name, known):
    rng = random.Random(1)
    blocks, after_a_length = StoredKey("aescbc", name), StoredKey("kms", name)
    keys = [StoredKey(provider, each) for provider in ("aescbc", "kms") for each in known]
    for _ in range(300):
        assert key_of(local(blocks, rng), keys) == blocks
        value = f"k8s:enc:kms:v1:{name}:\0\x50vault:v1:".encode() + rng.randbytes(200)
        assert key_of(value, keys) == after_a_length


@pytest.mark.parametrize("cipher", ["aesgcm", "secretbox"])
def test_any_other_unknown_name_ends_at_its_first_colon(cipher):
    value = local(StoredKey(cipher, "2026-01-01T10:00:00Z"), random.Random(1))
    assert key_of(value) == StoredKey(cipher, "2026-01-01T10")


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (b"k8s:enc:aescbc:v1:a:b:cut off", StoredKey("aescbc", "a:b")),
        (b"k8s:enc:aescbc:v1:c:cut off", StoredKey("aescbc", "c")),
        (b"k8s:enc:aescbc:v1:no end", StoredKey("unknown")),
        (b"k8s:enc:aescbc:v1:\xff:", StoredKey("unknown")),
        (b"k8s:enc:", StoredKey("unknown")),
    ],
)
def test_a_damaged_value_is_never_taken_for_plaintext(value, key):
    assert key_of(value, [StoredKey("aescbc", "a:b")]) == key


def test_a_nonce_that_looks_like_text_is_never_taken_for_a_name():
    rng, key = random.Random(2), Key("secretbox", "prod")
    values = {f"secrets/n/{n}": local(key, rng) for n in range(20_000)}
    unlucky = b"k8s:enc:secretbox:v1:prod:old:" + bytes(60)
    values |= {f"secrets/copy/{n}": (unlucky, Place.FREE_PAGES) for n in range(50)}
    found = audited(Expected({"secrets": StoredKey("secretbox", "prod")}), values, AuditClaim.ERASED)
    assert ({row.key.name for row in found.rows}, found.offending) == ({"prod"}, 0)


def test_a_known_name_may_hold_anything():
    key = Key("aesgcm", "a:\n:b", bytes(32))
    expected = Expected.from_keyring(ring_with({"secrets": Entry(key.id)}, key))
    assert problem(audited(expected, {"secrets/n/a": local(key, random.Random(3))})) is None


def test_each_claim_about_a_snapshot_has_its_own_offenders():
    rng = random.Random(4)
    new, kept, retired, lost = (Key("aescbc", name, bytes(32)) for name in ("new", "kept", "retired", "lost"))
    entry = Entry(new.id, read=(kept.id,), earlier=(kept.id, retired.id))
    expected = Expected.from_keyring(ring_with({"secrets": entry}, new, kept, retired))
    values = {"secrets/n/history": (local(lost, rng), Place.HISTORY), "secrets/n/plain": b"k8s\0"}
    values |= {f"secrets/n/{key.name}": local(key, rng) for key in (new, kept, retired, lost)}
    values |= {"configmaps/n/kept": local(kept, rng), "pods/n/plain": b"k8s\0"}
    unreadable = audited(expected, values, AuditClaim.READABLE)
    assert [(path.removeprefix("/r/"), row.held) for path, row in unreadable.offenders] == [
        ("secrets/n/plain", Held.KEYRING),
        ("secrets/n/retired", Held.KEYRING),
        ("secrets/n/lost", Held.NOWHERE),
        ("configmaps/n/kept", Held.KEYRING),
    ]
    revoked = replace(expected.ring, revoked=(Revoked(lost.id, lost.ref, lost.material, NOW),))
    assert Expected.from_keyring(revoked).held("secrets", StoredKey("aescbc", "lost")) is Held.REVOKED
    assert audited(expected, values).offending == 5
    assert offenders(audited(expected, values, AuditClaim.ERASED))[5:] == ["secrets/n/history"]


@pytest.mark.parametrize(
    ("arguments", "prefix"),
    [
        ([], "/registry/"),
        (["--etcd-prefix", "tenant//a/./"], "/tenant/a/"),
        (["--etcd-prefix=//a"], "/a/"),
        (["--etcd-prefix="], "/"),
        (["--openshift-config=/config.json"], "/kubernetes.io/"),
    ],
)
def test_the_prefix_is_the_apiservers(arguments, prefix):
    assert etcd_access.prefix_of({"command": ["kube-apiserver"], "args": arguments}) == prefix


def test_a_prefix_that_is_not_known_is_not_guessed():
    with pytest.raises(Blocked, match=r"spec\.datastore\.prefix"):
        etcd_access.prefix_of({"args": [f"--etcd-prefix=/{UNKNOWN}"]})


def test_resources_in_another_etcd_are_named():
    flag = "--etcd-servers-overrides"
    arguments = [f"{flag}=/events#https://a:1;https://b:1,apps/deployments#https://c:1", flag, "/secrets#d:1"]
    container = {"command": ["kube-apiserver"], "args": arguments}
    assert etcd_access.stored_elsewhere(container) == ("deployments.apps", "events", "secrets")
    script = {"command": ["sh", "-c", f"exec kube-apiserver '{flag}=/events#https://a:1'"]}
    assert etcd_access.stored_elsewhere(script) == ("events",)
    assert etcd_access.stored_elsewhere({"args": [f"{flag}={UNKNOWN}"]}) == (f"what {flag} names",)
