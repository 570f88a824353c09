"""Which key opens a value, and what becomes of damaged values and objects."""

import json
import random
from collections import Counter

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from service.decryption.decrypter import Decrypter, PluginFailed
from service.decryption.objects import is_object, manifest
from service.keys.key import KEY_LENGTHS, Key, Kms
from tests.support.snapshots import DATA_KEY, KMS_FORMS, stored_object, under, under_kms

PATH, PLAIN = "/registry/secrets/default/db", stored_object("db", {"password": "hunter2"})
METADATA = {"name": "w", "labels": {"a": "b"}, "annotations": {"c": "d"}}
WIDGET = {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": METADATA, "spec": {}, "status": [1]}


def unwrap(endpoint, key):
    if endpoint == "down" or key.ciphertext != b"wrapped":
        raise PluginFailed("refused")
    return DATA_KEY if endpoint == "right" else b"of no key's length"


def kms(name, version, endpoint="right"):
    return Key("kms", name, kms=Kms(endpoint, api_version=version))


def outcome(value, *keys, path=PATH):
    found = Decrypter(keys, unwrap).decrypt(path, value)
    assert "hunter2" not in repr(found)
    assert (found.plain is None) == bool(found.why_not)
    return str(found.key), found.why_not or found.plain


@pytest.mark.parametrize("cipher", KEY_LENGTHS)
def test_the_key_that_fits_is_found_among_namesakes_and_names_with_colons(cipher):
    rng = random.Random(1)
    names = ("a", "a", "a:b", "a:b", "a:", "a:fifteen letters", "é 10:00:00")
    keys = [Key(cipher, name, rng.randbytes(rng.choice(KEY_LENGTHS[cipher]))) for name in names]
    for key in keys:
        value = under(key, PATH, PLAIN, rng.randbytes)
        assert outcome(value, *keys) == (f"{cipher}:{key.name}", PLAIN)
        assert outcome(value, *(other for other in keys if other != key))[1] != PLAIN
    # A ciphertext may begin as the rest of a longer name does.
    value = under(keys[0], PATH, PLAIN, lambda size: b"b:".ljust(size))
    assert outcome(value, *reversed(keys)) == (f"{cipher}:a", PLAIN)


def test_a_wrong_aescbc_key_that_gives_valid_padding_is_not_believed():
    rng = random.Random(1)
    right, *wrong = (Key("aescbc", "key1", rng.randbytes(32)) for _ in range(2000))
    value = under(right, PATH, PLAIN, rng.randbytes)

    def last_byte(key):
        return (
            Cipher(algorithms.AES(key.secret), modes.CBC(value[-32:-16])).decryptor().update(value[-16:])[-1]
        )

    assert any(last_byte(key) == 1 for key in wrong)
    assert "does not fit" in outcome(value, *wrong)[1]
    assert outcome(value, *wrong, right)[1] == PLAIN


@pytest.mark.parametrize("form", KMS_FORMS)
def test_a_kms_value_opens_under_any_alias_and_past_a_namesakes_plugin(form):
    version, value = form[:2], under_kms(form, "vault~3", PATH, PLAIN)
    down, wrong, right = (kms("vault", version, endpoint) for endpoint in ("down", "wrong", "right"))
    assert outcome(value, down, wrong, right) == ("kms:vault~3", PLAIN)
    assert outcome(value, down) == ("kms:vault~3", "refused")
    assert "does not fit" in outcome(value, wrong)[1]
    assert (
        "--kms" in outcome(value, kms("vault", "v1" if version == "v2" else "v2"), kms("other", version))[1]
    )
    assert (outcome(value, right, path=PATH + "2")[1] == PLAIN) == (form == "v1 aescbc")


def test_plaintext_needs_no_key_and_an_unknown_format_is_never_taken_for_it():
    assert outcome(PLAIN) == ("identity", PLAIN)
    assert outcome(b"k8s:enc:aescbc:v1:k:" + bytes(32)) == ("aescbc:k", "no key of that name was given")
    for value in (b"k8s:enc:", b"k8s:enc:kms:v3:k:x", b"k8s:enc:rot13:v1:k:x"):
        assert "format" in outcome(value)[1]


def damaged(data, rng, start=0):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(start, len(data) + 1)
        end = at + rng.choice([0, 1, 1, 1, 16, len(data)])
        data[at:end] = rng.choice(
            [b"", b":", b"\0", b"\xff" * 10, b"[" * 2000, rng.randbytes(1), rng.randbytes(16)]
        )
    return bytes(data)


def test_a_damaged_value_is_refused_or_gives_the_original_unless_it_is_cbc():
    rng, outcomes = random.Random(1), Counter()
    local = [Key(cipher, "a:b", rng.randbytes(32)) for cipher in KEY_LENGTHS]
    values = {key.provider: under(key, PATH, PLAIN, rng.randbytes) for key in local}
    values |= {form: under_kms(form, "vault", PATH, PLAIN, entropy=rng.randbytes) for form in KMS_FORMS}
    for form, value in list(values.items()) * 1000:
        found = outcome(damaged(value, rng, len("k8s:enc:")), *local, kms("vault", "v1"), kms("vault", "v2"))[
            1
        ]
        assert isinstance(found, str) or found == PLAIN or ("aescbc" in form and is_object(found))
        outcomes[type(found)] += 1
    assert outcomes[str] > 5000 > outcomes[bytes] > 100


def test_a_damaged_object_gives_a_manifest_that_is_json_or_none():
    rng, outcomes = random.Random(1), Counter()
    for plain in [PLAIN, stored_object("c", {"a": "b"}, "ConfigMap"), json.dumps(WIDGET).encode()] * 2000:
        found = manifest(data := damaged(plain, rng))
        assert not found or (json.loads(json.dumps(found)) == found and found["metadata"]["name"])
        outcomes[bool(found), is_object(data)] += 1
    assert min(outcomes[True, True], outcomes[False, False]) > 300
    assert not any(is_object(rng.randbytes(rng.randrange(64))) for _ in range(5000))


def test_a_manifest_has_nothing_that_belonged_to_the_old_object():
    old = {"uid": "1", "ownerReferences": [{}], "finalizers": ["a"], "deletionTimestamp": "", "generation": 2}
    old["annotations"] = {"c": "d", "kubectl.kubernetes.io/last-applied-configuration": "{}"}
    assert manifest(json.dumps(WIDGET | {"metadata": METADATA | old}).encode()) == WIDGET


def test_bytes_that_are_no_text_move_to_a_config_maps_binary_data():
    found = manifest(stored_object("c", {"text": "é", "empty": "", "odd": b"\xff"}, "ConfigMap"))
    assert (found["data"], found["binaryData"]) == ({"text": "é", "empty": ""}, {"odd": "/w=="})


def test_other_kinds_and_encodings_are_objects_with_no_manifest():
    crd = json.dumps(WIDGET | {"apiVersion": "apiextensions.k8s.io/v1beta1"}).encode()
    for plain in (stored_object("p", {}, "Pod"), crd, b"\xd9\xd9\xf7\xa1\x4aapiVersion\x42v1"):
        assert (is_object(plain), manifest(plain)) == (True, None)
