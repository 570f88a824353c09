"""Finds the key that opens a stored value. A name only says which keys are worth trying."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from service.census.stored import PLAIN, StoredKey, key_of, possible_names
from service.decryption import ciphers, envelopes
from service.decryption.envelopes import WrappedKey
from service.keys.key import Key, Kms

_PREFIX = re.compile(rb"k8s:enc:(?:(secretbox|aescbc|aesgcm):v1|kms:(v[12])):")
_MISFIT = "the key of that name does not fit, or the value is damaged"

Unwrap = Callable[[str, WrappedKey], bytes]  # asks the plugin on this endpoint


class PluginFailed(Exception):
    """What `Unwrap` raises. The message is safe to show."""


@dataclass(frozen=True, slots=True)
class Decrypted:
    key: StoredKey  # that opened it, else that it needs
    plain: bytes | None = field(default=None, repr=False)
    why_not: str = ""


class Decrypter:
    def __init__(self, keys: Iterable[Key], unwrap: Unwrap) -> None:
        self._unwrap = unwrap
        self._namesakes: dict[tuple[str, str, str], list[Key]] = {}
        distinct = {(_called(key), key.secret, key.kms and key.kms.endpoint): key for key in keys}
        for key in distinct.values():
            self._namesakes.setdefault(_called(key), []).append(key)

    def decrypt(self, path: str, value: bytes) -> Decrypted:
        """`path` is all of the value's key in etcd. AES-GCM binds a value to it."""
        if not (match := _PREFIX.match(value)):
            if (key := key_of(value)) == PLAIN:
                return Decrypted(PLAIN, value)
            return Decrypted(key, why_not="no apiserver that we know writes this format")
        provider, version = (match[1] or b"kms").decode(), (match[2] or b"").decode()
        failures: dict[StoredKey, str] = {}
        for name, namesakes, body in self._candidates(provider, version, value[match.end() :]):
            for index, candidate in enumerate(namesakes):
                try:
                    plain = self._open(candidate, body, path.encode())
                except PluginFailed as error:
                    failures.setdefault(StoredKey(provider, name), str(error))
                    continue
                if plain is not None:
                    namesakes.insert(0, namesakes.pop(index))  # a fleet may have a thousand called key1
                    return Decrypted(StoredKey(provider, name), plain)
            failures.setdefault(StoredKey(provider, name), _MISFIT)
        needed = key_of(value, failures)
        missing = "pass its plugin's socket with --kms" if version else "no key of that name was given"
        return Decrypted(needed, why_not=failures.get(needed, missing))

    def _candidates(self, provider: str, version: str, rest: bytes) -> Iterator[tuple[str, list[Key], bytes]]:
        """A name may hold colons, and so may the ciphertext, so any colon may be the one between them."""
        for name in possible_names(rest):
            stored = Key(provider, name, kms=Kms("", api_version=version) if version else None)
            if namesakes := self._namesakes.get(_called(stored)):
                yield name, namesakes, rest[len(name.encode()) + 1 :]

    def _open(self, key: Key, body: bytes, path: bytes) -> bytes | None:
        if not key.kms:
            return ciphers.LOCAL[key.provider](key.secret, body, path)
        if not (envelope := envelopes.parse(key.kms.api_version, body)):
            return None
        return envelope.cipher(self._unwrap(key.kms.endpoint, envelope.key), envelope.data, path)


def _called(key: Key) -> tuple[str, str, str]:
    """The same for every alias of a KMS key."""
    return key.provider, key.kms.api_version if key.kms else "", key.base.name
