"""Takes a KMS value apart: a data key that only the plugin can unwrap, and the data under that key."""

from typing import NamedTuple

from google.protobuf.message import DecodeError

from service.decryption import ciphers
from service.decryption.messages import TYPES

_BY_SOURCE_TYPE: dict[int, ciphers.Decrypt] = {0: ciphers.aesgcm, 1: ciphers.aesgcm_from_seed}
_MAX_WRAPPED_BYTES = 1 << 16  # an apiserver allows 1 KiB for the key and its id, and 32 for annotations


class WrappedKey(NamedTuple):
    version: str
    ciphertext: bytes
    key_id: str = ""
    annotations: tuple[tuple[str, bytes], ...] = ()


class Envelope(NamedTuple):
    key: WrappedKey
    cipher: ciphers.Decrypt
    data: bytes


def parse(version: str, body: bytes) -> Envelope | None:
    """From what follows the key's name. None if it is damaged."""
    if version == "v1":
        end = 2 + int.from_bytes(body[:2])
        if not 2 < end < len(body):
            return None
        return Envelope(WrappedKey(version, body[2:end]), ciphers.aesgcm_or_aescbc, body[end:])
    try:
        stored = TYPES["EncryptedObject"].FromString(body)
    except DecodeError:
        return None
    cipher, data = _BY_SOURCE_TYPE.get(stored.source_type), stored.data
    if not (cipher and data and stored.source) or len(body) - len(data) > _MAX_WRAPPED_BYTES:
        return None
    annotations = tuple(sorted((each.key, each.value) for each in stored.annotations))
    return Envelope(WrappedKey(version, stored.source, stored.key_id, annotations), cipher, data)
