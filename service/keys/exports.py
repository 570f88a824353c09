"""The file that `keyring export` writes: one keyring or a fleet's, in the clear or encrypted with age."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from service import documents
from service.api.meta import Model
from service.keys import age, keyring
from service.keys.keyring import Keyring

MAX_BYTES = 64 << 20


class ExportError(Exception):
    """The message is safe to show: it quotes neither the file nor a key."""


class Member(Model, frozen=True):
    """One keyring of a fleet. It stays undecoded, so that one that is unreadable spoils no other."""

    namespace: str
    secret: str
    owner: str
    keyring: msgspec.Raw

    def __repr__(self) -> str:
        return f"Member({self.namespace}/{self.secret})"

    def is_called(self, name: str) -> bool:
        return name in (f"{self.namespace}/{self.owner}", f"{self.namespace}/{self.secret}")

    def decode(self) -> Keyring:
        return _decode_one(bytes(self.keyring))


class _Fleet(Model, frozen=True):
    kind: Literal["KeyringList"]
    items: list[Member]


class _Kind(Model, frozen=True):
    kind: str = ""


def encode_fleet(members: Sequence[Member]) -> bytes:
    return msgspec.json.encode(_Fleet("KeyringList", list(members)))


def decode(data: bytes, identities: Sequence[age.Identity] = ()) -> Keyring | list[Member]:
    """Raises `ExportError`, or `age.Sealed`."""
    if len(data) > MAX_BYTES:
        raise ExportError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    if data.startswith(age.HEADER):
        data = age.unseal(data, identities)
    elif (text := _text(data)).lstrip().startswith(age.ARMOR):
        # As a mail, or a block in YAML, leaves it.
        data = age.unseal(
            "".join(f"{line.strip()}\n" for line in text.strip().splitlines()).encode(), identities
        )
    data = _text(data).encode()
    with suppress(msgspec.DecodeError, RecursionError):
        if msgspec.json.decode(data, type=_Kind).kind == "KeyringList":
            try:
                return msgspec.json.decode(data, type=_Fleet).items
            except msgspec.DecodeError as error:
                raise ExportError(documents.explain(error)) from None
    return _decode_one(data)


def _text(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ExportError("it is not UTF-8 or UTF-16 text") from None


def _decode_one(data: bytes) -> Keyring:
    try:
        return keyring.decode(data)
    except keyring.UnreadableKeyring as error:
        raise ExportError(str(error)) from None
