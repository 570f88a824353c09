"""Files that the user names."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from service import documents
from service.api.meta import Json
from service.cli.common.exits import CommandError, Exit
from service.keys import age
from service.operations.policy_file import objects_in

_PIECE_BYTES = 1 << 20


def read(name: str, limit: int = documents.MAX_BYTES) -> bytes:
    """`-` is standard input. It reads one byte past the limit, so that the parser can refuse the rest."""
    try:
        if name == "-":
            return sys.stdin.buffer.read(limit + 1)
        with Path(name).open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise CommandError(Exit.BAD_INPUT, f"cannot read {name}: {error.strerror}") from None


def pieces(name: str) -> Iterator[bytes]:
    """For a file that is too large to hold."""
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")
    except OSError as error:
        raise CommandError(Exit.BAD_INPUT, f"cannot read {name}: {error.strerror}") from None


def objects(name: str) -> list[Json]:
    """Its policies and sets."""
    try:
        return objects_in(read(name, documents.MAX_OWN_BYTES))
    except documents.DocumentError as error:
        raise CommandError(Exit.BAD_INPUT, f"{name}: {error}") from None


def write_private(path: Path, content: bytes, *, replace: bool) -> None:
    with private(path, replace=replace) as write:
        write(content)


@contextmanager
def private(path: Path, *, replace: bool) -> Iterator[Callable[[bytes], object]]:
    """Never readable by others, even for a moment. A failure leaves an earlier file as it was."""
    try:
        if not replace:
            descriptor, written = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), path
        elif path.is_symlink() or (path.exists() and not path.is_file()):
            raise CommandError(Exit.BAD_INPUT, f"{path} is not a regular file")
        elif _is_an_identity(path):
            raise CommandError(Exit.BAD_INPUT, f"{path} is an identity, and may be all that opens a backup")
        else:
            descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
            written = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file.write
                file.flush()
                os.fsync(descriptor)
            written.replace(path)
        except BaseException:
            written.unlink(missing_ok=True)
            raise
    except FileExistsError:
        raise CommandError(Exit.BAD_INPUT, f"{path} exists; choose another name, or pass --force") from None
    except OSError as error:
        raise CommandError(Exit.BAD_INPUT, f"cannot write {path}: {error.strerror}") from None


def _is_an_identity(path: Path) -> bool:
    with suppress(age.BadKey, CommandError):
        return bool(age.identities_in(read(str(path))))
    return False


def identities(names: Sequence[str]) -> list[age.Identity]:
    return _keys(names, age.identities_in, "an identity")


def recipients(names: Sequence[str]) -> list[age.Recipient]:
    return _keys(names, age.recipients_in, "a list of recipients")


def _keys(names: Sequence[str], parse: Callable[[bytes], list[Any]], what: str) -> list[Any]:
    found = []
    for name in names:
        try:
            found += parse(read(name))
        except age.BadKey as error:
            raise CommandError(Exit.BAD_INPUT, f"{name} is not {what}: {error}") from None
    return found
