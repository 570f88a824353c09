"""Finds every value in etcd's database file, a bbolt B+tree, in one pass and with no I/O.

A page is written once and later freed, never wiped. Which pages are in use is known only at the end, when the
tree can be walked, so each record says which page it is on.
"""

import hashlib
import re
import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from service.etcd.messages import TYPES
from service.etcd.values import BadSnapshot

_HEADER = struct.Struct("<QHHI")  # the page's own number, its kind, its elements, the pages that continue it
_META = struct.Struct("<IIIIQQQQQQ")
_LEAF_ELEMENT = struct.Struct("<IIII")  # flags, the key's offset from the element, its size, the value's size
_BRANCH_ELEMENT = struct.Struct("<8xQ")
_BUCKET = struct.Struct("<Q8x")  # its root page, or 0 and then that page inline
_BRANCH, _LEAF, _META_PAGE, _FREELIST = 1, 2, 4, 16
_MAGIC, _VERSION = 0xED0CDAED, 2
_PAGE_SIZES = [1 << power for power in range(10, 17)]
_CHECKSUM_SIZE = 32
_MAX_NODE_BYTES = 48 << 20  # a leaf is not split below five values, and each may have 10 MiB
_MAX_SPARE_BYTES = 1 << 30  # bbolt grows a member's file ahead of its pages, by no more than this

MAX_BYTES = 128 << 30  # etcd advises against more than 8 GiB
MAGIC_END = _HEADER.size + 4

# etcd files a KeyValue under its revision: two big-endian numbers around "_", then "t" for a deletion.
_REVISION = re.compile(rb"\0.{7}_.{8}t?", re.DOTALL)
_VARINT = rb"[\x80-\xff]{0,9}[\0-\x7f]"
_BEFORE_PATH = re.compile(rb"_\0{4}.{4}\x0a(%b)" % _VARINT, re.DOTALL)
_AFTER_PATH = re.compile(rb"\x10%b\x18(%b)\x20%b\x2a(%b)" % ((_VARINT,) * 4))


class Record(NamedTuple):
    page: int
    revision: int
    path: bytes
    value: bytes | None  # None for a deletion

    def __repr__(self) -> str:
        return f"Record({self.path!r}, revision {self.revision})"


class _Meta(NamedTuple):
    transaction: int
    page_size: int
    root: int
    pages: int

    @property
    def greatest_size(self) -> int:
        return self.pages * self.page_size + _MAX_SPARE_BYTES


class _Damaged(Exception):
    pass


class Parser:
    """Holds one node of the tree at a time, and about 15 bytes for each page."""

    def __init__(self) -> None:
        self.checksummed = False  # a snapshot ends with its SHA-256; a copy of a member's file does not
        self.sha256 = ""  # of the whole file, once it is finished
        self._meta: _Meta | None = None
        self._hash = hashlib.sha256()
        self._buffer = bytearray()  # starts at page `_first`
        self._first = 0
        self._seen = 1  # how many of the buffer's pages belong to the node that starts it
        self._lengths = array("I")  # by page: how many pages the sound node that starts there has, else 0
        self._children: dict[int, array[int]] = {}
        self._has_keys: set[int] = set()  # the leaves that hold etcd's bucket

    def feed(self, data: bytes) -> Iterator[Record]:
        self._buffer += data
        if self._meta is None:
            if len(self._buffer) < 2 * _PAGE_SIZES[-1]:
                return
            self._meta = _newest_meta(self._buffer)
        if self._first * self._meta.page_size > self._meta.greatest_size:
            raise BadSnapshot("something was added to its end")
        yield from self._split(self._meta.page_size)

    def finish(self) -> Iterator[Record]:
        meta = self._meta = self._meta or _newest_meta(self._buffer)
        yield from self._split(meta.page_size)
        whole, extra = divmod(len(self._buffer), meta.page_size)
        if self._first + whole < meta.pages or extra not in (0, _CHECKSUM_SIZE):
            size, wanted = self._first * meta.page_size + len(self._buffer), meta.pages * meta.page_size
            if size < wanted + _CHECKSUM_SIZE:
                raise BadSnapshot(f"it is cut off after {size:,} of {wanted + _CHECKSUM_SIZE:,} bytes")
            raise BadSnapshot("it is cut off, or something was added to its end")
        yield from self._take(whole, meta.page_size)
        self.checksummed = bool(extra)
        if extra and self._hash.digest() != self._buffer:
            raise BadSnapshot("it is damaged: its checksum does not match")
        self._hash.update(self._buffer)
        self.sha256 = self._hash.hexdigest()

    def used_pages(self) -> bytearray:
        """By page, whether the tree reaches it. Call it after `finish`."""
        assert self._meta
        used, waiting, has_keys = bytearray(len(self._lengths)), [self._meta.root], False
        while waiting:
            page = waiting.pop()
            if page >= self._meta.pages or used[page] or not (length := self._lengths[page]):
                raise BadSnapshot(f"it is damaged at page {page}")
            used[page : page + length] = b"\1" * length
            waiting += self._children.get(page, ())
            has_keys = has_keys or page in self._has_keys
        if not has_keys:
            raise BadSnapshot("it is a bbolt database, but not etcd's")
        return used

    def _split(self, size: int) -> Iterator[Record]:
        """At each page that has a header. The length in a freed node's header may cover newer nodes."""
        while len(self._buffer) >= (self._seen + 1) * size:
            number, kind, _, _ = _HEADER.unpack_from(self._buffer, self._seen * size)
            starts_node = number == self._first + self._seen and kind in (
                _BRANCH,
                _LEAF,
                _META_PAGE,
                _FREELIST,
            )
            if starts_node or self._is_long_enough(size):
                yield from self._take(self._seen, size)
            else:
                self._seen += 1

    def _is_long_enough(self, size: int) -> bool:
        """A member's file ends in zeros, which need not be gathered."""
        assert self._meta
        return self._seen * size >= (
            _MAX_NODE_BYTES if self._first + self._seen < self._meta.pages else 1 << 20
        )

    def _take(self, count: int, size: int) -> Iterator[Record]:
        page, data = self._first, bytes(memoryview(self._buffer)[: count * size])
        del self._buffer[: count * size]
        self._hash.update(data)
        self._first, self._seen = page + count, 1
        self._lengths.extend([0] * count)
        number, kind, _, continued = _HEADER.unpack_from(data)
        end = 0
        if number == page and kind in (_BRANCH, _LEAF) and continued < count:
            node = memoryview(data)[: (continued + 1) * size]
            try:
                records = list(self._leaf(page, node)) if kind == _LEAF else self._branch(page, node)
            except (_Damaged, DecodeError, struct.error):
                pass  # only a fault if the tree reaches it
            else:
                self._lengths[page], end = continued + 1, len(node)
                yield from records
        for offset, revision, path, value in _carve(data, end):
            yield Record(page + offset // size, revision, path, value)

    def _branch(self, page: int, node: memoryview) -> list[Record]:
        self._children[page] = array("Q", (child for (child,) in _BRANCH_ELEMENT.iter_unpack(_table(node))))
        return []

    def _leaf(self, page: int, node: memoryview, *, inline: bool = False) -> Iterator[Record]:
        end = 0
        for index, (is_bucket, offset, key_size, size) in enumerate(_LEAF_ELEMENT.iter_unpack(_table(node))):
            start = _HEADER.size + index * _LEAF_ELEMENT.size + offset
            if start < end or (end := start + key_size + size) > len(node) or (is_bucket and inline):
                raise _Damaged
            key, value = bytes(node[start : start + key_size]), node[start + key_size : end]
            if is_bucket:
                if key == b"key":
                    self._has_keys.add(page)
                if root := _BUCKET.unpack_from(value)[0]:
                    self._children.setdefault(page, array("Q")).append(root)
                elif key == b"key":
                    yield from self._leaf(page, value[_BUCKET.size :], inline=True)
            elif _REVISION.fullmatch(key):
                pair = TYPES["KeyValue"].FromString(value)
                yield Record(page, int.from_bytes(key[:8]), pair.key, None if key_size > 17 else pair.value)


def _table(node: memoryview) -> memoryview:
    """A node's elements, which have one size in both kinds."""
    end = _HEADER.size + _HEADER.unpack_from(node)[2] * _LEAF_ELEMENT.size
    if end > len(node):
        raise _Damaged
    return node[_HEADER.size : end]


def _carve(data: bytes, position: int) -> Iterator[tuple[int, int, bytes, bytes]]:
    """Records in what is left of a node that was partly overwritten. Each has its revision twice."""
    while before := _BEFORE_PATH.search(data, position):
        position, start = before.start() + 1, before.start() - 8
        after = _AFTER_PATH.match(data, min(len(data), before.end() + _number(before[1])))
        if (
            after
            and start >= 0
            and (revision := _number(after[1])) == int.from_bytes(data[start : start + 8])
        ):
            position = min(len(data), after.end() + _number(after[2]))
            if revision < 1 << 56:
                yield start, revision, data[before.end() : after.start()], data[after.end() : position]


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(varint))


def is_database(start: bytes | bytearray) -> bool:
    return start[_HEADER.size : MAGIC_END] == _MAGIC.to_bytes(4, "little")


def greatest_size(start: bytes) -> int:
    """Of a file whose first 128 KiB or more are these. Raises `BadSnapshot`."""
    return _newest_meta(bytearray(start)).greatest_size


def _newest_meta(start: bytearray) -> _Meta:
    """The first two pages each describe the tree. A crash may tear one, and then the other holds."""
    first = _meta_at(start, 0)
    places = [first.page_size] if first else _PAGE_SIZES
    if found := [meta for meta in (first, *(_meta_at(start, place) for place in places)) if meta]:
        newest = max(found)
        if newest.pages * newest.page_size > MAX_BYTES:
            raise BadSnapshot(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
        return newest
    if not start:
        raise BadSnapshot("it is empty")
    if is_database(start):
        raise BadSnapshot("it is cut off, or its first pages are damaged")
    if start.startswith((b"\x1f\x8b", b"PK\3\4", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")):
        raise BadSnapshot("it is packed twice, or not with gzip or zip; unpack it into a pipe")
    if start[257:262] == b"ustar":
        raise BadSnapshot("it is a tar archive; pipe the snapshot from `tar -xOf ARCHIVE MEMBER`")
    if start.startswith(b"SQLite format 3"):
        raise BadSnapshot("it is an SQLite database; serve it with kine and audit that")
    raise BadSnapshot("it is not a file that `etcdctl snapshot save` writes")


def _meta_at(data: bytearray, offset: int) -> _Meta | None:
    fields = data[offset + _HEADER.size :][: _META.size]
    if len(fields) < _META.size:
        return None
    magic, version, page_size, _, root, _, _, pages, transaction, checksum = _META.unpack(fields)
    fnv = 0xCBF29CE484222325
    for byte in fields[:-8]:
        fnv = (fnv ^ byte) * 0x100000001B3 % (1 << 64)
    valid = (magic, version, checksum) == (_MAGIC, _VERSION, fnv) and page_size in _PAGE_SIZES
    return _Meta(transaction, page_size, root, pages) if valid else None
