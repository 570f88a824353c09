"""`planekeeper keyring import`."""

from collections.abc import Iterator

import click
from msgspec.structs import replace

from service.cli.common.cluster import ClusterFlags, cluster_flags, target_argument
from service.cli.common.exits import Exit, finish
from service.cli.common.selection import selection_flags, worst
from service.cli.common.terminal import Terminal, warn
from service.cli.keyring.inputs import KINDS, Source, source_flags
from service.kube.errors import KubeError
from service.operations import destinations, imports
from service.operations.backups import Export, keys_of, named
from service.operations.errors import Unanswered
from service.operations.imports import Failure, Restored
from service.operations.targets import Selection, Target
from service.operations.wording import counted


@click.command("import")
@target_argument(*KINDS, required=False)
@selection_flags(changes=True)
@source_flags(restores=True)
@click.option("--force", is_flag=True, help="Take a backup that is, or may be, of another guest.")
@click.option("--allow-revoked", is_flag=True, help="Let its revoked keys read until the next sweep.")
@cluster_flags
def command(
    cluster: ClusterFlags,
    target: Target | None,
    selection: Selection,
    source: Source,
    force: bool,
    allow_revoked: bool,
) -> None:
    """Add a backup's keys to a keyring, or to a fleet's. No key is ever removed or changed.

    With -l or -A, the backup is a fleet's export, or each guest's own sealed copy.
    """
    if selection and (source.snapshot or source.member or force):
        raise click.UsageError("--snapshot, --from and --force are for one keyring; give NAME.")
    backups = source.read()
    if isinstance(backups, Export) and backups.source:
        backups.pick()  # so that a wrong --from is told without a cluster

    async def one(target: Target) -> Exit:
        async with cluster.open() as reader:
            destination = await destinations.of_target(reader, target)
            backup = await backups.backup_for(destination)
            restored = await imports.restore(destination, backup, with_revoked=allow_revoked, force=force)
        return _report(str(target), restored)

    async def many() -> Exit:
        codes: list[Exit] = []

        def tell(name: str, outcome: Restored | Failure) -> None:
            if isinstance(outcome, Restored):
                codes.append(_report(name, outcome))
            else:
                Terminal(stderr=True).say(f"Error: {name}: {outcome}")
                codes.append(Exit.UNKNOWN if isinstance(outcome, Unanswered | KubeError) else Exit.NO)

        async with cluster.open() as reader:
            await imports.restore_many(reader, selection, backups, tell, with_revoked=allow_revoked)
        Terminal().say(f"Restored {codes.count(Exit.OK):,} of {counted(len(codes), 'keyring')}.")
        return worst(*codes)

    finish(lambda: one(target) if target else many())


def _report(name: str, restored: Restored) -> Exit:
    backup, after = restored.backup, restored.after
    for sentence in _sentences(name, restored):
        Terminal().say(sentence)
    if returned := [key for key in keys_of(backup.ring) if after.is_revoked(key) and key.id in after.keys]:
        warn(f"{name}: revoked, and back in use until the next sweep: {named(returned)}")
    for why in backup.left_out:
        Terminal(stderr=True).say(f"Error: {name} may still lack the {why}")
    writers = {entry.write for entry in backup.ring.resources.values()}
    return Exit.NO if backup.left_out or (backup.sealed and writers - after.keys.keys()) else Exit.OK


def _sentences(name: str, restored: Restored) -> Iterator[str]:
    backup, before, after = restored.backup, restored.before, restored.after
    revoked = [key for key in keys_of(backup.ring) if after.is_revoked(key) and key.id not in after.keys]
    if added := [key for key in keys_of(after) if not before or key.id not in before.keys]:
        yield f"Added {counted(len(added), 'key')} to the keyring of {name}: {named(added)}"
    else:
        same = before and after == replace(before, home=after.home)
        again = "" if same else " Those that had left the config go back in until the next sweep."
        every = "every other" if revoked or backup.left_out else "every"
        yield f"The keyring of {name} has {every} key in {backup.origin} already.{again}"
    if revoked:
        yield (
            f"Left out {counted(len(revoked), 'revoked key')}: {named(revoked)}. "
            "To read an etcd backup from before the revocation, pass --allow-revoked."
        )
