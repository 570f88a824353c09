"""Whether a key really decrypts a stored value. Only its first bytes are decrypted, and none is kept."""

import functools
import hashlib
import struct
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tests.oracle import values

_STARTS = (b"k8s\0", b'{"ap', b'{"ki')  # of an object in protobuf, and in JSON
_DEK_FIELD = 3  # of the protobuf message EncryptedObject
_WORD = 0xFFFFFFFF
_ROUNDS = 10 * (
    *((0, 4, 8, 12), (5, 9, 13, 1), (10, 14, 2, 6), (15, 3, 7, 11)),
    *((0, 1, 2, 3), (5, 6, 7, 4), (10, 11, 8, 9), (15, 12, 13, 14)),
)


@functools.lru_cache(maxsize=8192)
def opens_locally(provider, data):
    """`data` starts with the provider's name."""
    if provider.kind == "identity":
        return True
    sealed, key = data.removeprefix(f"k8s:enc:{provider.kind}:v1:{provider.name}:".encode()), provider.secret
    if provider.kind == "secretbox":  # a nonce of 24 bytes and a tag of 16; the stream's first 32 key the tag
        start = bytes(a ^ b for a, b in zip(sealed[40:44], _xsalsa20(key, sealed[:24])[32:], strict=False))
    elif provider.kind == "aescbc":
        start = _aes(key, modes.CBC(sealed[:16]), sealed[16:32])
    else:
        start = _aes(key, modes.CTR(sealed[:12] + b"\0\0\0\2"), sealed[12:28])
    return start.startswith(_STARTS)


@functools.lru_cache(maxsize=8192)
def kms_version(data, keys):
    """Which of the sandbox's `keys` has wrapped the value's data key, and in which version, or None."""
    if (key_id := values.key_id(data)) is None:
        return None
    number, wrapped = int(key_id.rpartition("#")[2]), _field(data.split(b":", 5)[5], _DEK_FIELD)
    for key in keys:
        with suppress(InvalidTag):
            material = hashlib.sha256(f"planekeeper sandbox {key}#{number}".encode()).digest()
            AESGCM(material).decrypt(wrapped[:12], wrapped[12:], None)
            return key, number
    return None


def _aes(key, mode, block):
    return Cipher(algorithms.AES(key), mode).decryptor().update(block)


def _xsalsa20(key, nonce):
    """The first block of its stream."""
    _, mixed = _salsa20(key, nonce[:16])
    subkey = struct.pack("<8I", *(mixed[at] for at in (0, 5, 10, 15, 6, 7, 8, 9)))
    start, mixed = _salsa20(subkey, nonce[16:] + bytes(8))
    return struct.pack("<16I", *((a + b) & _WORD for a, b in zip(start, mixed, strict=True)))


def _salsa20(key, middle):
    start = struct.unpack("<16I", b"expa" + key[:16] + b"nd 3" + middle + b"2-by" + key[16:] + b"te k")
    words = list(start)
    for a, b, c, d in _ROUNDS:
        for target, x, y, bits in ((b, a, d, 7), (c, b, a, 9), (d, c, b, 13), (a, d, c, 18)):
            total = (words[x] + words[y]) & _WORD
            words[target] ^= (total << bits | total >> 32 - bits) & _WORD
    return start, words


def _field(message, wanted):
    """The fields up to it all have a length."""
    while True:
        number, length, at = message[0] >> 3, 0, 1
        while message[at] & 0x80:
            length, at = length | (message[at] & 0x7F) << 7 * (at - 1), at + 1
        end = at + 1 + (length | message[at] << 7 * (at - 1))
        if number == wanted:
            return message[at + 1 : end]
        message = message[end:]
