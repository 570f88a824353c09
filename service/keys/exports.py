"""The file that `keyring export` writes: one keyring or a fleet's, in the clear or encrypted with age."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
import pyrage  # type: ignore[import-untyped]

from service import documents
from service.api.meta import Model
from service.keys import keyring
from service.keys.keyring import Keyring

MAX_BYTES = 64 << 20
_AGE_HEADER = b"age-encryption.org/"
_ARMOR = "-----BEGIN AGE ENCRYPTED FILE-----"

# pyrage has no types.
Recipient = Any
Identity = Any


class ExportError(Exception):
    """The message is safe to show: it quotes neither the file nor a key."""


class Sealed(ExportError):
    """It is an age file, and cannot be opened."""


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


def decode(data: bytes, identities: Sequence[Identity] = ()) -> Keyring | list[Member]:
    if len(data) > MAX_BYTES:
        raise ExportError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    if data.startswith(_AGE_HEADER):
        data = _unseal(data, identities)
    elif (text := _text(data)).lstrip().startswith(_ARMOR):
        # As a mail, or a block in YAML, leaves it.
        data = _unseal(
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


def seal(content: bytes, recipients: Sequence[Recipient], *, armor: bool) -> bytes:
    return bytes(pyrage.encrypt(content, list(recipients), armored=armor))


def recipient(text: str) -> Recipient:
    text = text.strip()
    with suppress(pyrage.RecipientError, UnicodeError):
        return (pyrage.ssh if text.startswith("ssh-") else pyrage.x25519).Recipient.from_str(text)
    if re.search("AGE-SECRET-KEY-|PRIVATE KEY", text, re.IGNORECASE):
        raise ExportError("it is a private key; give the public one")
    raise ExportError("it is not an age1... key, an ssh-ed25519 key, or an ssh-rsa key of 2048 to 4096 bits")


def recipients_in(data: bytes) -> list[Recipient]:
    found = []
    for number, line in _key_lines(data):
        try:
            found.append(recipient(line))
        except ExportError as error:
            raise ExportError(f"line {number}: {error}") from None
    return found


def identities_in(data: bytes) -> list[Identity]:
    if data.startswith((_AGE_HEADER, _ARMOR.encode())):
        raise ExportError("it is encrypted; pass `-i <(age -d FILE)`")
    lines = _key_lines(data)
    if lines[0][1].startswith("-----BEGIN "):
        try:
            return [
                pyrage.ssh.Identity.from_buffer("\n".join([*_text(data).strip().splitlines(), ""]).encode())
            ]
        except pyrage.IdentityError:
            raise ExportError(
                "it is not an Ed25519 or RSA key without a passphrase; "
                "with one, pipe the export from `age -d -i KEY`, and pass `-f -`"
            ) from None
    found = []
    for number, line in lines:
        try:
            found.append(pyrage.x25519.Identity.from_str(line))
        except pyrage.IdentityError:
            raise ExportError(f"line {number} is not an AGE-SECRET-KEY-1... key") from None
    return found


def _key_lines(data: bytes) -> list[tuple[int, str]]:
    try:
        lines = enumerate((line.strip() for line in documents.as_text(data).splitlines()), start=1)
    except documents.DocumentError as error:
        raise ExportError(str(error)) from None
    if found := [(number, line) for number, line in lines if line and not line.startswith("#")]:
        return found
    raise ExportError("it holds no key")


def _unseal(data: bytes, identities: Sequence[Identity]) -> bytes:
    if not identities:
        raise Sealed("it is encrypted; pass --identity")
    try:
        return bytes(pyrage.decrypt(data, list(identities)))
    except (pyrage.DecryptError, OSError) as error:
        if "no matching keys" in str(error).lower():
            raise Sealed("it was encrypted to none of these identities") from None
        raise Sealed("it is damaged or cut off") from None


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
