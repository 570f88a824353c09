"""`planekeeper keyring render`."""

import sys

import click

from service.cli.common.cluster import ClusterFlags, cluster_flags, target_argument
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.terminal import Terminal
from service.cli.keyring.inputs import KINDS, Source, source_flags
from service.keys import config, recovery
from service.operations import destinations
from service.operations.backups import Backup, keeping, needs
from service.operations.targets import Target


@click.command("render")
@target_argument(*KINDS, required=False)
@source_flags(restores=True)
@click.option(
    "--keep-key", "kept", multiple=True, metavar="NAME", help="Add this retired KMS key. Repeatable."
)
@click.option("--force", is_flag=True, help="Print the keys even on a terminal.")
@cluster_flags
def command(
    cluster: ClusterFlags, target: Target | None, source: Source, kept: tuple[str, ...], force: bool
) -> None:
    """Print an EncryptionConfiguration with the keys of a backup.

    It needs no cluster without NAME, which gives --from-guest its guest, and a sealed copy its KMS settings.
    """
    backups = source.read()

    async def chosen() -> Backup:
        if target is None:
            return await backups.backup_for(None)
        async with cluster.open() as reader:
            destination = await destinations.of_target(reader, target)
            backup = await backups.backup_for(destination)
        if backup.witness and backup.ring.guest not in ("", backup.witness):
            raise CommandError(Exit.BAD_INPUT, f"the sealed copy in the guest of {target} is another guest's")
        return backup

    async def main() -> Exit:
        backup = await chosen()
        ring = keeping(backup.ring, kept)
        content = recovery.rescue_config(ring)
        providers = [key for keys in config.parse(content).values() for key in keys]
        if any(key.secret for key in providers):
            if sys.stdout.isatty() and not force:
                message = "the config holds keys in the clear; send it to a file or a pipe, or pass --force"
                raise CommandError(Exit.BAD_INPUT, message)
            Terminal(stderr=True).say(
                "This config holds keys in the clear. Keep it apart from etcd's backups."
            )
        Terminal().write(content.decode())
        for need in dict.fromkeys(needs(providers, ring)):
            Terminal(stderr=True).say(need)
        for why in backup.left_out:
            Terminal(stderr=True).say(f"Error: the config lacks the {why}")
        return Exit.NO if backup.left_out else Exit.OK

    finish(main)
