"""`planekeeper keyring export`."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

import click

from service.cli.common import files
from service.cli.common.cluster import ClusterFlags, cluster_flags, target_argument
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.selection import selection_flags
from service.cli.common.terminal import Terminal, warn
from service.cli.keyring.inputs import KINDS
from service.keys import age, exports, keyring_format
from service.keys.keyring import Keyring
from service.operations.backups import gather, keys_of, named, with_home
from service.operations.keyrings import keyring_of, required
from service.operations.targets import Selection, Target
from service.operations.wording import counted


def _recipient(text: str) -> age.Recipient:
    try:
        return age.recipient(text)
    except age.BadKey as error:
        raise ValueError(error) from None


@click.command("export")
@target_argument(*KINDS, required=False)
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
def command(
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
    recipients = [*recipient, *files.recipients(recipients_file)]
    if filename == "-" and not recipients:
        raise click.UsageError("An export is never printed in the clear; name a file, or pass --recipient.")
    if armor and not recipients:
        raise click.UsageError("--armor needs --recipient.")

    def write(pieces: Iterable[bytes], what: str) -> None:
        printed = nullcontext(Terminal().write)
        with printed if filename == "-" else files.private(Path(filename), replace=force) as put:
            if recipients:
                age.seal_into(put, pieces, recipients, armor=armor or filename == "-")
            else:
                for piece in pieces:
                    put(piece)
        if filename == "-":
            return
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
                write([keyring_format.encode(ring)], f"{counted(len(keys_of(ring)), 'key')} of {target}")
                _warn_of_revoked(ring, str(target))
                return Exit.OK
            fleet = await gather(reader, selection)
        for policy in fleet.without_keyring:
            warn(f"{policy} has no keyring")
        for problem in fleet.unreadable:
            Terminal(stderr=True).say(f"Error: {problem}")
        if not fleet.members:
            raise CommandError(Exit.NO, "there is no keyring to export, so nothing was written")
        if sum(member.size for member in fleet.members) > exports.MAX_BYTES // 2:  # armor adds a third
            message = f"these keyrings hold over {exports.MAX_BYTES >> 31} GiB; export them in parts, with -l"
            raise CommandError(Exit.BAD_INPUT, message)
        write(exports.encode_fleet(fleet.members), counted(len(fleet.members), "keyring"))
        for member in fleet.members:
            _warn_of_revoked(member.decode(), f"{member.namespace}/{member.owner}")
        return Exit.NO if fleet.unreadable else Exit.OK

    finish(main)


def _warn_of_revoked(ring: Keyring, name: str) -> None:
    if held := [key for key in keys_of(ring) if key.secret and ring.is_revoked(key)]:
        warn(
            f"the export holds the revoked {named(held)}, which {name} still needs. "
            "Export again once it is Ready."
        )
