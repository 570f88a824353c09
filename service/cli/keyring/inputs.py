"""The flags that say where keys come from: an export, a snapshot, or the guest."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from service.cli.common import files, flags
from service.cli.common.exits import CommandError, Exit
from service.cli.common.kms import kms_flag
from service.keys import age
from service.kube.resources import DEPLOYMENTS, HOSTED_CONTROL_PLANES, STATEFUL_SETS
from service.operations import snapshots
from service.operations.backups import Export
from service.operations.escrowed import Escrowed

KINDS = (HOSTED_CONTROL_PLANES, DEPLOYMENTS, STATEFUL_SETS)

_FLAGS = (
    click.option("-f", "--filename", type=click.Path(), metavar="FILE", help="An export. Or - for stdin."),
    click.option("--from", "member", metavar="NAMESPACE/NAME", help="Which keyring of a fleet's export."),
    click.option("--snapshot", type=click.Path(), metavar="FILE", help="An etcd snapshot. Or - for stdin."),
    click.option("--prefix", metavar="PREFIX", help="Which guest of a shared etcd's snapshot."),
    click.option(
        "-i",
        "--identity",
        multiple=True,
        type=click.Path(),
        metavar="FILE",
        help="An age or SSH private key. Repeatable.",
    ),
)
_FROM_GUEST = click.option("--from-guest", is_flag=True, help="Ask the guest's pods for the sealed copy.")


@dataclass(frozen=True, slots=True)
class Source:
    """As given. No file has been read."""

    filename: str | None
    member: str | None
    snapshot: str | None
    prefix: str | None
    identity: Sequence[str]
    from_guest: bool = False
    kms: Mapping[str, str] = field(default_factory=dict)

    def identities(self) -> list[age.Identity]:
        return files.identities(self.identity)

    def export(self) -> Export:
        assert self.filename is not None
        return Export.decode(self.filename, files.pieces(self.filename), self.identities(), self.member)

    def read(self) -> Export | Escrowed:
        if self.filename is not None:
            return self.export()
        identities = self.identities()
        if self.snapshot is None:
            return Escrowed("the guest", None, identities, self.kms)
        with snapshots.opened(self.snapshot) as snapshot:
            prefix, copy = snapshots.sealed_copy(snapshot, self.prefix)
            unsealed = snapshots.unsealed(snapshot, {prefix: copy})[prefix]
        return Escrowed(snapshot.name, copy, identities, self.kms, unsealed)


def source_flags(*, restores: bool) -> flags.Decorator:
    """Passes them on as one argument, `source`. A command that `restores` can ask the guest too."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_source(**given: Any) -> None:
            source = Source(**{name: given.pop(name) for name in Source.__slots__ if name in given})
            _check(source, "-f, --snapshot and --from-guest" if restores else "-f and --snapshot")
            command(source=source, **given)

        decorated: Callable[..., None] = with_source
        for flag in reversed((*_FLAGS, *((_FROM_GUEST, kms_flag) if restores else ()))):
            decorated = flag(decorated)
        return decorated

    return decorate


def _check(source: Source, choices: str) -> None:
    has_export, has_snapshot = source.filename is not None, source.snapshot is not None
    if has_export + has_snapshot + source.from_guest != 1:
        raise click.UsageError(f"Give one of {choices}.")
    if source.member and not has_export:
        raise click.UsageError("--from is for an export; pick a snapshot's guest with --prefix.")
    if source.prefix and not has_snapshot:
        raise click.UsageError("--prefix needs --snapshot.")
    if source.kms and has_export:
        raise click.UsageError("--kms is for a sealed copy; an export has its KMS keys' settings.")
    if [source.filename, source.snapshot, *source.identity].count("-") > 1:
        raise CommandError(Exit.BAD_INPUT, "only one of the files can be standard input")
