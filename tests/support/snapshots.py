"""Snapshots that a real etcd wrote with no apiserver, and values to put in them."""

import hmac
import os

import msgspec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from nacl.secret import SecretBox

from service.keys import age, escrow
from service.keys.patterns import CANARY_GROUP
from service.sandbox.etcd import Etcd
from service.sandbox.network import loopback_range
from service.sandbox.processes import ProcessGroup
from tests.support.escrow import IDENTITY

COPY = f"{CANARY_GROUP}/escrows/keys"


async def snapshot_of(home, *rounds):
    """Each round maps paths to values, or to None for a deletion."""
    with ProcessGroup.open() as processes, loopback_range() as addresses:
        etcd = await Etcd.start(processes, home, next(addresses))
        for values in rounds:
            await etcd.put_all((path, value) for path, value in values.items() if value is not None)
            await etcd.delete_all(path for path, value in values.items() if value is None)
        saved = await etcd.save_snapshot(home / f"{os.urandom(4).hex()}.db")
        await etcd.process.stop()
    return saved


def stored_copy(*keys, identity=IDENTITY):
    def sealed(key):
        if key.kms:
            return escrow.SealedKey("kms", key.name, key.kms.api_version)
        content = msgspec.json.encode(escrow.Content("", key.secret))
        return escrow.SealedKey(key.provider, key.name, sealed=age.seal(content, [identity.to_public()]))

    return msgspec.json.encode({"spec": escrow.Copy({key.id: sealed(key) for key in keys})})


def field(number, content):
    """One of protobuf's fields that have a length, written without the product's declarations."""
    content = content.encode() if isinstance(content, str) else content
    size, length = len(content), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def stored_object(name, data, kind="Secret"):
    entries = b"".join(field(2, field(1, key) + field(2, value)) for key, value in data.items())
    raw = field(1, field(1, name) + field(3, "default") + field(5, "a-uid")) + entries
    return b"k8s\0" + field(1, field(1, "v1") + field(2, kind)) + field(2, raw)


def encrypt(cipher, secret, path, plain, entropy=os.urandom):
    if cipher == "secretbox":
        return bytes(SecretBox(secret).encrypt(plain, entropy(24)))
    if cipher == "aesgcm":
        return (nonce := entropy(12)) + AESGCM(secret).encrypt(nonce, plain, path.encode())
    iv, padding = entropy(16), 16 - len(plain) % 16
    return iv + Cipher(algorithms.AES(secret), modes.CBC(iv)).encryptor().update(
        plain + bytes([padding]) * padding
    )


def under(key, path, plain, entropy=os.urandom):
    """As an apiserver stores it. tests/cli/test_rescue_guests.py holds the product to real ones."""
    return f"k8s:enc:{key.provider}:v1:{key.name}:".encode() + encrypt(
        key.provider, key.secret, path, plain, entropy
    )


def under_kms(form, name, path, plain, wrapped=b"wrapped", entropy=os.urandom):
    """With `DATA_KEY`, in one of `KMS_FORMS`."""
    version, cipher = form.split()
    start = f"k8s:enc:kms:{version}:{name}:".encode()
    if version == "v1":
        return start + len(wrapped).to_bytes(2) + wrapped + encrypt(cipher, DATA_KEY, path, plain, entropy)
    info, secret, source_type = b"", DATA_KEY, b""
    if cipher == "seed":
        info, source_type = entropy(32), b"\x28\1"
        secret = hmac.digest(DATA_KEY, info + b"\1", "sha256")
    data = info + encrypt("aesgcm", secret, path, plain, entropy)
    return start + field(1, data) + field(2, "id-7") + field(3, wrapped) + ANNOTATION + source_type


DATA_KEY = bytes(range(32))
KMS_FORMS = ("v1 aescbc", "v1 aesgcm", "v2 aesgcm", "v2 seed")
ANNOTATION = field(4, field(1, "version.example.com") + field(2, b"\xff1"))
