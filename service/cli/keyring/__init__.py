"""`planekeeper keyring`: backs a keyring up, restores one without losing a key, or makes a config of one."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec.structs import replace

from service.cli.common import files
from service.cli.common.cluster import ClusterFlags, cluster_flags, target_argument
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.selection import selection_flags
from service.cli.common.terminal import Terminal, warn
from service.cli.keyring import keygen
from service.keys import age, config, exports, keyring, recovery
from service.keys.key import Key
from service.keys.keyring import Keyring
from service.kube.resources import DEPLOYMENTS, HOSTED_CONTROL_PLANES, STATEFUL_SETS
from service.operations.backups import Export, gather, keeping, keys_of, needs, restore, with_home
from service.operations.keyrings import keyring_of, required, workload_of
from service.operations.targets import Selection, Target
from service.operations.wording import counted
from service.reconcilers.encryption.store import keyring_name

T = TypeVar("T")

_KINDS = (HOSTED_CONTROL_PLANES, DEPLOYMENTS, STATEFUL_SETS)


def _export_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Passes them on as one argument, `backups`."""

    @click.option(
        "-f", "--filename", required=True, type=click.Path(), metavar="FILE", help="Or - for stdin."
    )
    @click.option(
        "-i",
        "--identity",
        multiple=True,
        type=click.Path(),
        metavar="FILE",
        help="An age or SSH private key. Repeatable.",
    )
    @click.option("--from", "source", metavar="NAMESPACE/NAME", help="Which keyring of a fleet's export.")
    @functools.wraps(command)
    def with_export(filename: str, identity: tuple[str, ...], source: str | None, **rest: Any) -> None:
        command(backups=_read_export(filename, identity, source), **rest)

    return with_export


def _read_export(filename: str, identity_files: Sequence[str], source: str | None) -> Export:
    if [filename, *identity_files].count("-") > 1:
        raise CommandError(Exit.BAD_INPUT, "only one of the files can be standard input")
    identities = _keys_from(identity_files, age.identities_in, "an identity")
    return Export.decode(filename, files.read(filename, exports.MAX_BYTES), identities, source)


def _keys_from(names: Sequence[str], parse: Callable[[bytes], list[T]], what: str) -> list[T]:
    found = []
    for name in names:
        try:
            found += parse(files.read(name))
        except age.BadKey as error:
            raise CommandError(Exit.BAD_INPUT, f"{name} is not {what}: {error}") from None
    return found


def _recipient(text: str) -> age.Recipient:
    try:
        return age.recipient(text)
    except age.BadKey as error:
        raise ValueError(error) from None


@click.group("keyring")
def command() -> None:
    """Back up or restore a keyring, or make a config from a backup.

    NAME is a policy's, hostedcontrolplane/NAME, or, where the policy is gone, deployment/NAME or
    statefulset/NAME.
    """


@command.command("export")
@target_argument(*_KINDS, required=False)
@selection_flags(changes=False)
@click.option(
    "-f",
    "--filename",
    required=True,
    type=click.Path(),
    metavar="FILE",
    help="Made with mode 0600. If encrypted, - prints it.",
)
@click.option(
    "-r",
    "--recipient",
    multiple=True,
    type=_recipient,
    metavar="KEY",
    help="Encrypt to this age or SSH public key. Repeatable.",
)
@click.option(
    "-R",
    "--recipients-file",
    multiple=True,
    type=click.Path(),
    metavar="FILE",
    help="Encrypt to each key in it. Repeatable.",
)
@click.option("-a", "--armor", is_flag=True, help="Write the encrypted file as text.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@cluster_flags
def export(
    cluster: ClusterFlags,
    target: Target | None,
    selection: Selection,
    filename: str,
    recipient: tuple[age.Recipient, ...],
    recipients_file: tuple[str, ...],
    armor: bool,
    force: bool,
) -> None:
    """Write a keyring, or a fleet's, to a private file. With no recipient, its keys are in the clear."""
    if not (target or selection):
        raise click.UsageError("Give NAME, or choose keyrings with -l or -A.")
    recipients = [*recipient, *_keys_from(recipients_file, age.recipients_in, "a list of recipients")]
    if filename == "-" and not recipients:
        raise click.UsageError("An export is never printed in the clear; name a file, or pass --recipient.")
    if armor and not recipients:
        raise click.UsageError("--armor needs --recipient.")

    def write(content: bytes, what: str) -> None:
        if recipients:
            content = age.seal(content, recipients, armor=armor or filename == "-")
        if len(content) > exports.MAX_BYTES:
            message = (
                f"an import takes at most {exports.MAX_BYTES >> 20} MiB; export the fleet in parts, with -l"
            )
            raise CommandError(Exit.BAD_INPUT, message)
        if filename == "-":
            Terminal().write(content.decode())
            return
        files.write_private(Path(filename), content, replace=force)
        safety = (
            f", encrypted to {counted(len(recipients), 'recipient')}."
            if recipients
            else ". Keep it apart from etcd's backups: it decrypts them."
        )
        Terminal().say(f"Wrote {what} to {filename}{safety}")

    async def main() -> Exit:
        async with cluster.open() as reader:
            if target:
                ring = with_home(required(await keyring_of(reader, target), target), reader.namespace)
                write(keyring.encode(ring), f"{counted(len(keys_of(ring)), 'key')} of {target}")
                _warn_of_revoked(ring, str(target))
                return Exit.OK
            fleet = await gather(reader, selection)
        for policy in fleet.without_keyring:
            warn(f"{policy} has no keyring")
        for problem in fleet.unreadable:
            Terminal(stderr=True).say(f"Error: {problem}")
        if not fleet.members:
            raise CommandError(Exit.NO, "there is no keyring to export, so nothing was written")
        write(exports.encode_fleet(fleet.members), counted(len(fleet.members), "keyring"))
        for member in fleet.members:
            _warn_of_revoked(member.decode(), f"{member.namespace}/{member.owner}")
        return Exit.NO if fleet.unreadable else Exit.OK

    finish(main)


def _warn_of_revoked(ring: Keyring, name: str) -> None:
    if held := [key for key in keys_of(ring) if key.secret and ring.is_revoked(key)]:
        warn(
            f"the export holds the revoked {_names(held)}, which {name} still needs. "
            "Export again once it is Ready."
        )


@command.command("import")
@target_argument(*_KINDS)
@_export_flags
@click.option("--force", is_flag=True, help="Take a backup that is, or may be, of another guest.")
@click.option("--allow-revoked", is_flag=True, help="Let its revoked keys read until the next sweep.")
@cluster_flags
def import_(cluster: ClusterFlags, target: Target, backups: Export, force: bool, allow_revoked: bool) -> None:
    """Add a backup's keys to the keyring. No key is ever removed or changed."""
    # Only a fleet's export with no --from needs the cluster to say which keyring is meant.
    chosen = backups.pick() if backups.source or isinstance(backups.content, Keyring) else None

    async def main() -> Exit:
        async with cluster.open() as reader:
            backup = chosen or backups.pick(
                f"{reader.namespace}/{keyring_name(*await workload_of(reader, target))}"
            )
            before, after = await restore(reader, target, backup, with_revoked=allow_revoked, force=force)
        for sentence in _imported(before, after, backup, target, backups.filename):
            Terminal().say(sentence)
        if returned := [key for key in keys_of(backup) if after.is_revoked(key) and key.id in after.keys]:
            warn(f"revoked, and back in use until the next sweep: {_names(returned)}")
        return Exit.OK

    finish(main)


def _imported(
    before: Keyring | None, after: Keyring, backup: Keyring, target: Target, filename: str
) -> Iterator[str]:
    left_out = [key for key in keys_of(backup) if after.is_revoked(key) and key.id not in after.keys]
    if added := [key for key in keys_of(after) if not before or key.id not in before.keys]:
        yield f"Added {counted(len(added), 'key')} to the keyring of {target}: {_names(added)}"
    else:
        same = before and after == replace(before, home=None)
        again = "" if same else " Those that had left the config go back in until the next sweep."
        every = "every other" if left_out else "every"
        yield f"The keyring of {target} has {every} key in {filename} already.{again}"
    if left_out:
        yield (
            f"Left out {counted(len(left_out), 'revoked key')}: {_names(left_out)}. "
            "To read an etcd backup from before the revocation, pass --allow-revoked."
        )


@command.command("render")
@_export_flags
@click.option(
    "--keep-key", "kept", multiple=True, metavar="NAME", help="Add this retired KMS key. Repeatable."
)
@click.option("--force", is_flag=True, help="Print the keys even on a terminal.")
def render(backups: Export, kept: tuple[str, ...], force: bool) -> None:
    """Print an EncryptionConfiguration with the keys of a backup. Needs no cluster."""
    backup = keeping(backups.pick(), kept)

    async def main() -> Exit:
        content = recovery.rescue_config(backup)
        providers = [key for keys in config.parse(content).values() for key in keys]
        if any(key.secret for key in providers):
            if sys.stdout.isatty() and not force:
                message = "the config holds keys in the clear; send it to a file or a pipe, or pass --force"
                raise CommandError(Exit.BAD_INPUT, message)
            Terminal(stderr=True).say(
                "This config holds keys in the clear. Keep it apart from etcd's backups."
            )
        Terminal().write(content.decode())
        for need in dict.fromkeys(needs(providers, backup)):
            Terminal(stderr=True).say(need)
        return Exit.OK

    finish(main)


def _names(keys: list[Key]) -> str:
    return ", ".join(str(key.ref) for key in keys)


command.add_command(keygen.command)
