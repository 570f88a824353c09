"""The file that `keyring export` writes: one keyring or a fleet's, in the clear or encrypted with age.

A fleet's can run to hundreds of MiB, so it is written and read in pieces.
"""

import codecs
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from service import documents
from service.api.meta import Model
from service.keys import age, keyring_format
from service.keys.keyring import Keyring

MAX_BYTES = 2 << 30
_MAX_PART = 16 << 20  # one keyring, however an editor has indented it
_START = 4096  # enough to tell what a file is
_ITEMS = re.compile(r'\s*\{[^{\[]*"items"\s*:\s*\[')  # a keyring has no such field at its top
_SPACE = re.compile(r"[ \t\r\n]*")


class ExportError(Exception):
    """The message is safe to show: it quotes neither the file nor a key."""


class _Item(Model, frozen=True):
    namespace: str
    secret: str
    owner: str
    keyring: msgspec.Raw


class _Fleet(Model, frozen=True):
    kind: Literal["KeyringList"]
    items: tuple[()]


class Member:
    """One keyring of a fleet. It stays undecoded, so that one that is unreadable spoils no other."""

    __slots__ = ("_packed", "namespace", "owner", "secret", "size")

    def __init__(self, namespace: str, secret: str, owner: str, keyring: bytes | msgspec.Raw) -> None:
        self.namespace, self.secret, self.owner = namespace, secret, owner
        self._packed, self.size = zlib.compress(keyring, 1), len(keyring)

    def __repr__(self) -> str:
        return f"Member({self.namespace}/{self.secret})"

    @property
    def names(self) -> set[str]:
        return {f"{self.namespace}/{self.owner}", f"{self.namespace}/{self.secret}"}

    @property
    def keyring(self) -> bytes:
        return zlib.decompress(self._packed)

    def decode(self) -> Keyring:
        return _decode_one(self.keyring)


def encode_fleet(members: Iterable[Member]) -> Iterator[bytes]:
    yield b'{"kind":"KeyringList","items":['
    for number, each in enumerate(members):
        item = _Item(each.namespace, each.secret, each.owner, msgspec.Raw(each.keyring))
        yield (b"," if number else b"") + msgspec.json.encode(item)
    yield b"]}"


def decode(pieces: Iterable[bytes], identities: Sequence[age.Identity] = ()) -> Keyring | list[Member]:
    """Raises `ExportError`, or `age.Sealed`."""
    pieces, start = _limited(pieces), b""
    while len(start) < _START and (piece := next(pieces, None)) is not None:
        start += piece
    pieces, parser = itertools.chain([start], pieces), _Parser()
    if start.startswith(age.HEADER):
        age.unseal_into(parser.feed, pieces, identities)
    elif start.decode(json.detect_encoding(start), "ignore").lstrip().startswith(age.ARMOR):
        age.unseal_into(parser.feed, _tidied(pieces, json.detect_encoding(start)), identities)
    else:
        for piece in pieces:
            parser.feed(piece)
    return parser.end()


def _limited(pieces: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for piece in pieces:
        if (size := size + len(piece)) > MAX_BYTES:
            raise ExportError(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
        yield piece


def _tidied(pieces: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """age's armor, as a mail or a block in YAML leaves it."""
    text = io.TextIOWrapper(age.as_file(pieces), encoding, "replace")
    for line in iter(lambda: text.readline(_START), ""):
        if line.strip():
            yield f"{line.strip()}\n".encode()


class _Parser:
    """Takes a fleet's members out of the text as each one ends. What is left is decoded at the end."""

    def __init__(self) -> None:
        self._start = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._head = self._text = ""  # up to the list's bracket, and from the last member on
        self._members: list[Member] = []

    def feed(self, piece: bytes, *, final: bool = False) -> None:
        if self._decoder is None:
            piece = self._start = self._start + piece
            if len(piece) < 4 and not final:
                return
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(piece))()
        try:
            self._text += self._decoder.decode(piece, final)
        except UnicodeError:
            raise ExportError("it is not UTF-8 or UTF-16 text") from None
        if not self._head and (opening := _ITEMS.match(self._text, 0, _START)):
            self._head, self._text = opening[0], self._text[opening.end() :]
        # Parsing a member that has yet to end is wasted, so wait for a good stretch of text.
        if self._head and (final or len(self._text) > 1 << 18):
            self._text = self._text[self._take_members() :]
        if len(self._text) > _MAX_PART:
            raise ExportError(f"it is not valid JSON, or a keyring in it is over {_MAX_PART >> 20} MiB")

    def _take_members(self) -> int:
        """Returns how much of the text they took."""
        text, taken = self._text, 0
        while True:
            start = _past_space(text, taken)
            if self._members:
                if not text.startswith(",", start):
                    return taken
                start = _past_space(text, start + 1)
            try:
                _, end = json.JSONDecoder().raw_decode(text, start)
                item = msgspec.json.decode(text[start:end], type=_Item)
            except msgspec.DecodeError as error:
                raise ExportError(f"in item {len(self._members) + 1}, {documents.explain(error)}") from None
            except (ValueError, RecursionError):  # more may come. If not, `end` refuses it
                return taken
            self._members.append(Member(item.namespace, item.secret, item.owner, item.keyring))
            taken = end

    def end(self) -> Keyring | list[Member]:
        self.feed(b"", final=True)
        if not self._head:
            return _decode_one(self._text.encode())
        try:
            msgspec.json.decode(self._head + self._text, type=_Fleet)
        except msgspec.DecodeError as error:
            ended = self._text.lstrip().startswith("]")
            raise ExportError(documents.explain(error) if ended else "it is not valid JSON") from None
        except RecursionError:
            raise ExportError("it is not valid JSON") from None
        return self._members


def _past_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _decode_one(data: bytes) -> Keyring:
    try:
        return keyring_format.decode(data)
    except keyring_format.UnreadableKeyring as error:
        raise ExportError(str(error)) from None
