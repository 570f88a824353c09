"""Opens an etcd snapshot as people keep it, and finds the guests in it and their sealed keys."""

import gzip
import os
import sys
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from service.census.stored import PLAIN, StoredKey, key_of, resource_of
from service.etcd import bolt
from service.etcd.snapshot import SnapshotFile
from service.etcd.values import BadSnapshot, Place
from service.keys import escrow, patterns
from service.operations.errors import BadInput, Impossible
from service.operations.wording import counted, first_few
from service.reconcilers.encryption.etcd_access import DEFAULT_PREFIX, folder

_GZIP, _ZIP = b"\x1f\x8b", b"PK"
_PIECE_BYTES = 1 << 20
_SHOWN = 10
_COPY = f"{patterns.CANARY_GROUP}/{patterns.ESCROW.partition('.')[0]}/{escrow.NAME}"
_IN_EVERY_GUEST = "namespaces/kube-system"


@dataclass(frozen=True, slots=True)
class Snapshot:
    """An archive is unpacked anew for each pass, so its contents never lie on a disk."""

    name: str
    file: IO[bytes]

    @contextmanager
    def reading(self, prefix: str, wanted: Callable[[bytes], bool] = bool) -> Iterator[SnapshotFile]:
        """The values under the prefix whose paths are wanted. Raises `BadInput`."""
        with _explained(self.name):
            yield SnapshotFile(self.file, prefix, wanted)

    def live(self, prefix: str, endings: Sequence[str]) -> dict[str, bytes]:
        """By path, what a restore would bring back at the paths that end in these ways."""
        ends = tuple(map(os.fsencode, endings))
        with self.reading(prefix, lambda path: path.endswith(ends)) as values:
            return {
                stored.key.decode(errors="replace"): stored.value
                for place, stored in values
                if place is Place.LIVE
            }


@dataclass(frozen=True, slots=True)
class StoredGuest:
    prefix: str
    values: dict[str, bytes] = field(repr=False)  # those that were asked for, by what follows the prefix
    copy: escrow.Copy  # with no keys if there is none


@contextmanager
def opened(name: str) -> Iterator[Snapshot]:
    """A file or a pipe, plain or packed with gzip or zip. `-` is standard input. Raises `BadInput`."""
    shown = "standard input" if name == "-" else name
    with ExitStack() as stack:
        with _explained(shown):
            file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
            if not file.seekable():
                # It has mode 0600 and no name, so not even a kill leaves it behind.
                file = _spool(file, stack.enter_context(tempfile.TemporaryFile()))
            start = file.read(2)
            if start == _GZIP:
                file.seek(0)
                file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
            elif start == _ZIP:
                file = stack.enter_context(_database_in(stack.enter_context(zipfile.ZipFile(file))))
        yield Snapshot(shown, file)


def sealed_copies(snapshot: Snapshot, prefix: str | None = None) -> dict[str, escrow.Copy]:
    """By etcd prefix, with a slash at each end. One that is encrypted or makes no sense has no keys."""
    start = folder(prefix or "/")
    found = snapshot.live(start, [f"/{_COPY}"])
    paths = sorted(path for path in found if not prefix or path == start + _COPY)
    return {path.removesuffix(_COPY): escrow.parse(found[path]) for path in paths}


def sealed_copy(snapshot: Snapshot, prefix: str | None = None) -> tuple[str, escrow.Copy]:
    """The only one, and its prefix."""
    copies = sealed_copies(snapshot, prefix)
    if len(copies) > 1:
        raise _several(snapshot, list(copies))
    for found, copy in copies.items():
        if copy.keys:
            return found, copy
        raise Impossible(
            f"the copy of the keys at {found}{_COPY} in {snapshot.name} is empty, damaged or itself "
            "encrypted; take the keys from another snapshot, or from an export"
        )
    raise Impossible(
        f"{snapshot.name} holds no sealed copy of the keys{f' under {folder(prefix)}' if prefix else ''}; "
        "take them from a snapshot with escrow, or from an export"
    )


def unsealed(snapshot: Snapshot, copies: Mapping[str, escrow.Copy]) -> dict[str, dict[StoredKey, str]]:
    """By prefix, each key that live objects are under and the copy lacks, as after escrow was turned off."""
    if not copies:
        return {}
    sealed = {
        prefix: frozenset(StoredKey(key.provider, key.name) for key in copy.keys.values())
        for prefix, copy in copies.items()
    }
    counts = {prefix: Counter[StoredKey]() for prefix in copies}
    with snapshot.reading(next(iter(copies)) if len(copies) == 1 else "/") as values:
        for place, value in values:
            path = value.key.decode(errors="replace")
            folders = (path[: at + 1] for at, letter in enumerate(path) if letter == "/")
            prefix = next((each for each in folders if each in copies), "")
            if prefix and place is Place.LIVE and resource_of(path.removeprefix(prefix)):
                counts[prefix][key_of(value.value, sealed[prefix])] += 1
    return {
        prefix: {
            key: f"{key.provider} key {key.name}: it is not sealed, yet holds {counted(count, 'object')}"
            for key, count in found.items()
            if key != PLAIN and key not in sealed[prefix]
        }
        for prefix, found in counts.items()
    }


def guest_in(snapshot: Snapshot, prefix: str | None, endings: Sequence[str] = ()) -> StoredGuest:
    """The one under `prefix`, else the only one, with the live values whose paths end in these ways."""
    marks = (f"/{_IN_EVERY_GUEST}", f"/{_COPY}")
    start = folder(prefix or "/")
    found = snapshot.live(start, [*marks, *endings])
    if not prefix:
        marked = {path.removesuffix(mark) + "/" for path in found for mark in marks if path.endswith(mark)}
        outer: list[str] = []
        for each in sorted(marked):
            # A tenant can name an object so that its path ends like a mark, but only below its own prefix.
            if not (outer and each.startswith(outer[-1])):
                outer.append(each)
        if len(outer) > 1:
            raise _several(snapshot, outer)
        start = outer[0] if outer else folder(DEFAULT_PREFIX)
    values = {path.removeprefix(start): value for path, value in found.items() if path.startswith(start)}
    return StoredGuest(start, values, escrow.parse(values.get(_COPY, b"")))


def _several(snapshot: Snapshot, prefixes: list[str]) -> BadInput:
    return BadInput(
        f"{snapshot.name} holds {len(prefixes)} guests; pick one with --prefix: {first_few(prefixes, _SHOWN)}"
    )


def _spool(pipe: IO[bytes], file: IO[bytes]) -> IO[bytes]:
    piece = pipe.read(_PIECE_BYTES)
    limit = bolt.MAX_BYTES if piece.startswith((_GZIP, _ZIP)) else bolt.greatest_size(piece)
    while piece:
        if file.tell() > limit:
            raise BadSnapshot(f"it does not end after {limit:,} bytes")
        try:
            file.write(piece)
            file.flush()
        except OSError as error:
            raise BadInput(
                f"cannot keep the piped snapshot in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR, or give a file"
            ) from None
        piece = pipe.read(_PIECE_BYTES)
    file.seek(0)
    return file


def _database_in(archive: zipfile.ZipFile) -> IO[bytes]:
    """By its content: RKE packs the cluster's state beside it, and macOS a file of the same name."""
    found = []
    for member in archive.infolist():
        if member.flag_bits & 1:
            raise BadSnapshot("it has a password; pipe it from `unzip -p`")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise NotImplementedError  # zipfile unpacks the others with no bound on memory
        with archive.open(member) as file:
            if bolt.is_database(file.read(bolt.MAGIC_END)):
                found.append(member)
    if len(found) > 1:
        names = first_few([member.filename for member in found], _SHOWN)
        raise BadSnapshot(f"it holds {len(found)} databases; pipe one from `unzip -p`: {names}")
    if not found:
        raise BadSnapshot("it is a zip archive with no etcd database in it")
    return archive.open(found[0])


@contextmanager
def _explained(name: str) -> Iterator[None]:
    unusable = f"{name} is not a usable etcd snapshot"
    try:
        yield
    except BadSnapshot as error:
        raise BadInput(f"{unusable}: {error}") from None
    except NotImplementedError:
        raise BadInput(f"{unusable}: its kind of zip is not supported; pipe it from `unzip -p`") from None
    except (EOFError, UnicodeDecodeError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error):
        raise BadInput(f"{unusable}: the archive is damaged or cut off") from None
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
