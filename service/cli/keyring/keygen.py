"""`planekeeper keyring keygen`."""

import os
from datetime import UTC, datetime
from pathlib import Path

import click

from service.cli.common import files
from service.cli.common.exits import CommandError, Exit
from service.cli.common.terminal import Terminal
from service.keys import age


@click.command("keygen")
@click.option(
    "-f", "--filename", required=True, type=click.Path(), metavar="FILE", help="Made with mode 0600."
)
def command(filename: str) -> None:
    """Make an identity for escrow and exports, and print its recipient. Needs no cluster."""
    if filename == "-":
        raise click.UsageError("An identity is never printed; name a file.")
    if os.path.lexists(filename):
        message = f"{filename} exists, and may be all that opens a backup; choose another name"
        raise CommandError(Exit.BAD_INPUT, message)
    identity, recipient = age.new_identity()
    # As age-keygen writes it, so that age reads it too.
    text = f"# created: {datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}\n# public key: {recipient}\n{identity}\n"
    files.write_private(Path(filename), text.encode(), replace=False)
    Terminal(stderr=True).say(
        f"Wrote an identity to {filename}. Keep it outside every cluster, and apart from etcd's backups."
    )
    Terminal().write(f"{recipient}\n")
