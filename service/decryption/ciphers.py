"""The apiserver's ciphers. Each takes a key, what follows the key's name, and the value's path in etcd.

Each gives None if the key does not fit or the value is damaged. No cipher can tell those two apart.
"""

from collections.abc import Callable
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from cryptography.hazmat.primitives.padding import PKCS7
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from service.decryption.objects import is_object

Decrypt = Callable[[bytes, bytes, bytes], bytes | None]

_BLOCK, _NONCE, _INFO = 16, 12, 32


def secretbox(key: bytes, data: bytes, path: bytes) -> bytes | None:
    with suppress(CryptoError):
        return SecretBox(key).decrypt(data)
    return None


def aesgcm(key: bytes, data: bytes, path: bytes) -> bytes | None:
    with suppress(InvalidTag, ValueError):
        return AESGCM(key).decrypt(data[:_NONCE], data[_NONCE:], path)
    return None


def aescbc(key: bytes, data: bytes, path: bytes) -> bytes | None:
    """It has no checksum, and one wrong key in 256 gives valid padding. So the result must be an object."""
    with suppress(ValueError):
        decryptor = Cipher(algorithms.AES(key), modes.CBC(data[:_BLOCK])).decryptor()
        unpadder = PKCS7(8 * _BLOCK).unpadder()
        plain = unpadder.update(decryptor.update(data[_BLOCK:]) + decryptor.finalize()) + unpadder.finalize()
        return plain if is_object(plain) else None
    return None


def aesgcm_or_aescbc(key: bytes, data: bytes, path: bytes) -> bytes | None:
    """KMS v1 wrote with CBC before Kubernetes 1.25, and nothing in a value says which it is."""
    return aesgcm(key, data, path) or aescbc(key, data, path)


def aesgcm_from_seed(seed: bytes, data: bytes, path: bytes) -> bytes | None:
    """KMS v2 derives a key for each value from one seed and the value's first bytes."""
    return aesgcm(HKDFExpand(SHA256(), 32, data[:_INFO]).derive(seed), data[_INFO:], path)


LOCAL: dict[str, Decrypt] = {"secretbox": secretbox, "aescbc": aescbc, "aesgcm": aesgcm}
