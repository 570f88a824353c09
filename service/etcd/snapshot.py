"""Tells whether each value in a snapshot is live, history or a stale copy. No value is kept."""

import os
from array import array
from collections import Counter
from collections.abc import AsyncIterable, Callable, Container, Iterator
from typing import IO

import anyio

from service.etcd.bolt import Parser, Record
from service.etcd.values import BadSnapshot, Place, Remains, StoredValue

_PIECE_BYTES = 1 << 20
_EXAMPLES = 5


class _Index:
    """24 bytes for each record: its page, its revision and its path's hash."""

    def __init__(self) -> None:
        self._columns = array("q"), array("q"), array("q")

    def add(self, record: Record) -> None:
        for column, number in zip(self._columns, _row(record), strict=True):
            column.append(number)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        return zip(*self._columns, strict=True)

    def placer(
        self, used: bytearray, paths: Container[int] | None = None
    ) -> Callable[[int, int, int], Place]:
        """For rows with these paths, or any."""
        latest: dict[int, int] = {}
        for page, revision, path in self:
            if used[page] and (paths is None or path in paths) and revision > latest.get(path, 0):
                latest[path] = revision

        def place(page: int, revision: int, path: int) -> Place:
            if not used[page]:
                return Place.FREE_PAGES
            return Place.LIVE if latest.get(path) == revision else Place.HISTORY

        return place


def _row(record: Record) -> tuple[int, int, int]:
    return record.page, record.revision, hash(record.path)


class SnapshotFile:
    """Reads the file twice: first to check all of it, and then for its values. Raises `BadSnapshot`."""

    def __init__(self, file: IO[bytes], prefix: str, wanted: Callable[[bytes], bool] = bool) -> None:
        self._file, self._prefix, self._wanted = file, os.fsencode(prefix), wanted
        parser, index, newest = Parser(), _Index(), array("q")
        for record in self._records(parser):
            newest.extend([0] * (record.page + 1 - len(newest)))
            newest[record.page] = max(newest[record.page], record.revision)
            if self._is_wanted(record.path):
                index.add(record)
        self._used = parser.used_pages()
        self._place = index.placer(self._used)
        self.sha256 = parser.sha256
        self.checksummed = parser.checksummed
        self.revision = max(
            (number for number, used in zip(newest, self._used, strict=False) if used), default=0
        )

    def __iter__(self) -> Iterator[tuple[Place, StoredValue]]:
        parser = Parser()
        for record in self._records(parser):
            if record.page < len(self._used) and record.value is not None and self._is_wanted(record.path):
                yield self._place(*_row(record)), StoredValue(record.path, record.value, record.revision)
        if parser.sha256 != self.sha256:
            raise BadSnapshot("it changed while it was being read")

    def _is_wanted(self, path: bytes) -> bool:
        return path.startswith(self._prefix) and self._wanted(path)

    def _records(self, parser: Parser) -> Iterator[Record]:
        self._file.seek(0)
        while piece := self._file.read(_PIECE_BYTES):
            yield from parser.feed(piece)
        yield from parser.finish()


async def remains_in(
    pieces: AsyncIterable[bytes], prefix: str, unwanted: Callable[[bytes, bytes], bool]
) -> Remains:
    """Reads a snapshot once, as it streams. `unwanted` is asked only about paths under `prefix`."""
    parser, everything, found, start = Parser(), _Index(), _Index(), prefix.encode()
    examples: dict[str, None] = {}

    def note(records: Iterator[Record]) -> None:
        for record in records:
            if record.path.startswith(start):
                everything.add(record)
                if record.value is not None and unwanted(record.path, record.value):
                    found.add(record)
                    if len(examples) < _EXAMPLES:
                        examples[record.path[:512].decode(errors="replace")] = None

    def count() -> Counter[Place]:
        place = everything.placer(parser.used_pages(), {path for _, _, path in found})
        return Counter(place(*row) for row in found)

    async for piece in pieces:
        note(parser.feed(piece))
    note(parser.finish())
    counts = await anyio.to_thread.run_sync(count)
    return Remains(counts[Place.LIVE], counts[Place.HISTORY], counts[Place.FREE_PAGES], tuple(examples))
