"""Configs and keys as people really write them."""

import base64
import json
import os

import pytest
import yaml

from service.api.blockers import Blocked
from service.documents import DocumentError
from service.keys import config
from service.keys.key import PLAINTEXT, Key, Kms, checked_secret

SECRET = bytes(range(200, 232))
TEXT = f"""\
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - aescbc:
          keys:
            - name: 2024-01-01
              secret: {base64.b64encode(SECRET).decode()}
      - kms: {{name: legacy, endpoint: "unix:///a.sock", cachesize: 10}}
      - identity: {{}}
"""
PROVIDERS = {
    "secrets": (
        Key("aescbc", "2024-01-01", SECRET),
        Key("kms", "legacy", kms=Kms("unix:///a.sock", api_version="v1", cache_size=10)),
        PLAINTEXT,
    )
}
DOCUMENT = yaml.safe_load(config.write(PROVIDERS))


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"# ours\n---\n{TEXT}---\n# nothing more".encode(),
        TEXT.replace("secret: ", "secret: |\n                ").encode(),
        TEXT.replace("cachesize", "timeout: , cachesize").encode(),
        json.dumps(DOCUMENT, indent="\t").encode(),
        config.write(PROVIDERS),
    ],
    ids=[
        "plain",
        "BOM and CRLF",
        "UTF-16",
        "comments",
        "block scalar",
        "empty value",
        "JSON with tabs",
        "our own",
    ],
)
def test_every_spelling_of_a_config_gives_the_same_keys(content):
    assert config.parse(content) == PROVIDERS


@pytest.mark.parametrize(
    "name", ["y", "no", "1e3", "0o17", "010", "null", "~", "a: b", "a\nb", "#a", "é", "12:30"]
)
def test_a_keys_name_stays_text(name):
    providers = {"secrets": (Key("secretbox", name, SECRET),)}
    content = config.write(providers)
    assert config.parse(content) == providers
    assert f"name: {name}\n".encode() not in content or name == "é"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("aescbc", "rot13", "unknown field|invalid value"),
        ("secret: ", "secret: !", "not valid YAML"),
        ("secret: ", "secret: AAAA", "35 bytes"),
        ("secret: ", "secret: .", "not base64"),
        ("secret: ", "secrett: ", "unknown field `secrett`"),
        ("identity: {}", "{}", "names 0 types"),
        ("kind: Encryption", "kind: Other", r"invalid value at `\$.kind`"),
        ("[secrets]", "[secrets", "at line"),
    ],
)
def test_a_config_that_we_cannot_wholly_understand_is_refused_without_being_quoted(old, new, cause):
    with pytest.raises(DocumentError, match=cause) as refusal:
        config.parse(TEXT.replace(old, new).encode())
    assert base64.b64encode(SECRET).decode()[:8] not in str(refusal.value)


@pytest.mark.parametrize(
    ("data", "cipher", "cause"),
    [
        (SECRET + b"\n", "secretbox", "ends with a newline"),
        (SECRET + b"\r\n", "aescbc", "ends with a newline"),
        (SECRET[:31] + b"\n\n", "secretbox", "ends with a newline"),
        (b"x" * 31 + b"\n", "secretbox", "ends with a newline"),
        (base64.b64encode(SECRET), "secretbox", "holds base64 text"),
        (base64.b64encode(SECRET) + b"\n", "aescbc", "holds base64 text"),
        # Both are of a length that AES takes, so either would silently be another key.
        (base64.b64encode(SECRET[:16]), "aescbc", "holds base64 text"),
        (base64.b64encode(SECRET[:24]), "aescbc", "holds base64 text"),
        (SECRET[:16], "secretbox", "is 16 bytes long; secretbox needs 32"),
        (b"", "aesgcm", "is 0 bytes long; aesgcm needs 16 or 24 or 32"),
    ],
)
def test_a_mistaken_key_gets_a_message_that_names_the_mistake(data, cipher, cause):
    with pytest.raises(Blocked, match=f"The key in Secret k {cause}"):
        checked_secret(data, cipher, "Secret k")


@pytest.mark.parametrize("data", [SECRET, SECRET[:31] + b"\n", b"0123456789abcdef" * 2, b"A" * 32])
def test_a_key_of_the_right_length_is_used_as_it_is(data):
    assert checked_secret(data, "aescbc", "Secret k") == data


def test_a_key_never_shows_its_bytes():
    secret = os.urandom(32)
    key = Key("secretbox", "k", secret)
    assert repr(secret)[2:-1] not in f"{key!r} {key} {key.ref} {[key]}"
