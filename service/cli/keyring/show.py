"""`planekeeper keyring show`."""

import click

from service.cli.common.cluster import output_flag
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.terminal import Terminal
from service.cli.common.text import long_table
from service.cli.keyring.inputs import Source, source_flags
from service.operations import contents, snapshots
from service.operations.contents import Listing


@click.command("show")
@source_flags(restores=False)
@output_flag
def command(source: Source, output: str | None) -> None:
    """List the keys in an export or a snapshot, without their bytes. Needs no cluster.

    It exits with 1 if a snapshot needs a key that is not sealed in it, or --identity does not open one.
    """
    listings = _listings(source)

    async def main() -> Exit:
        if output:
            Terminal().dump({"keyrings": listings}, output)
        else:
            rows = (
                (
                    each.name,
                    key.provider,
                    key.name,
                    key.state,
                    key.created.date().isoformat() if key.created else "-",
                )
                for each in listings
                for key in each.keys
            )
            Terminal().show(long_table(rows, header=("KEYRING", "PROVIDER", "NAME", "STATE", "CREATED")))
        problems = [f"Error: {each.name}: {problem}" for each in listings for problem in each.problems]
        for problem in problems:
            Terminal(stderr=True).say(problem)
        return Exit.NO if problems else Exit.OK

    finish(main)


def _listings(source: Source) -> list[Listing]:
    if source.snapshot is None:
        return contents.of_export(source.export())
    identities = source.identities()
    with snapshots.opened(source.snapshot) as snapshot:
        copies = snapshots.sealed_copies(snapshot, source.prefix)
        unsealed = snapshots.unsealed(snapshot, copies)
    if not copies:
        under = f" under {source.prefix}" if source.prefix else ""
        raise CommandError(Exit.NO, f"{snapshot.name} holds no sealed copy of the keys{under}")
    return [
        contents.of_copy(prefix, copy, identities, unsealed[prefix].values())
        for prefix, copy in copies.items()
    ]
