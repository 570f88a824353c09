"""`planekeeper keyring`: backs a keyring up, and restores one without losing a key."""

from datetime import UTC, datetime
from pathlib import Path

import click

from service.cli import files
from service.cli.cluster import Cluster, Target, cluster_flags, target_argument
from service.cli.exits import Exit, Failure, finish
from service.cli.keyrings import keyring_of, required
from service.cli.terminal import Terminal
from service.cli.text import counted
from service.kube.errors import Conflict
from service.kube.resources import DEPLOYMENTS, HOSTED_CONTROL_PLANES, STATEFUL_SETS, WORKLOADS
from service.reconcilers.encryption.reader import Reader
from service.rotation import adoption, keyring
from service.rotation.keyring import Keyring, Owner
from service.rotation.keys import PLAINTEXT, Key

_ATTEMPTS = 5
_target = target_argument(HOSTED_CONTROL_PLANES, DEPLOYMENTS, STATEFUL_SETS)


@click.group("keyring")
def command() -> None:
    """Back up or restore a keyring.

    NAME is a policy's, hostedcontrolplane/NAME, or, where the policy is gone, deployment/NAME or
    statefulset/NAME.
    """


@command.command("export")
@_target
@click.option(
    "-f", "--filename", required=True, type=click.Path(), metavar="FILE", help="Made with mode 0600."
)
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@cluster_flags
def export(cluster: Cluster, target: Target, filename: str, force: bool) -> None:
    """Write the keyring, with its keys in the clear, to a private file."""
    if filename == "-":
        raise click.UsageError("Keys are never printed; name a file.")

    async def main() -> Exit:
        async with cluster.open() as reader:
            ring = required(await keyring_of(reader, target), target)
        files.write_private(Path(filename), keyring.encode(ring), replace=force)
        Terminal().say(
            f"Wrote {counted(len(_keys(ring)), 'key')} of {target} to {filename}. "
            "Keep it apart from etcd's backups: it decrypts them."
        )
        return Exit.OK

    finish(main)


@command.command("import")
@_target
@click.option("-f", "--filename", required=True, type=click.Path(), metavar="FILE", help="Or - for stdin.")
@click.option("--force", is_flag=True, help="Take a backup that was made for an object of another name.")
@cluster_flags
def import_(cluster: Cluster, target: Target, filename: str, force: bool) -> None:
    """Add a backup's keys to the keyring. No key is ever removed or changed."""
    try:
        backup = keyring.decode(files.read(filename))
    except keyring.UnreadableKeyring as error:
        raise Failure(Exit.BAD_INPUT, f"{filename} is not an exported keyring: {error}") from None
    owner = backup.owner
    if not (force or target.resource.kind in WORKLOADS or owner == Owner(target.resource.kind, target.name)):
        message = f"{filename} is the keyring of {owner.kind} {owner.name}; pass --force if that is meant"
        raise Failure(Exit.BAD_INPUT, message)

    async def main() -> Exit:
        async with cluster.open() as reader:
            added = await restore(reader, target, backup)
        if added:
            names = ", ".join(str(key.ref) for key in added)
            Terminal().say(f"Added {counted(len(added), 'key')} to the keyring of {target}: {names}")
        else:
            Terminal().say(f"The keyring of {target} has every key in {filename} already.")
        return Exit.OK

    finish(main)


async def restore(reader: Reader, target: Target, backup: Keyring) -> list[Key]:
    """The keys that were added. If the controller writes in between, it starts again from what that wrote."""
    for _ in range(_ATTEMPTS):
        store = await keyring_of(reader, target)
        before, now = store.ring, datetime.now(UTC).replace(microsecond=0)
        after = adoption.restore(before, backup, now) if before else backup
        try:
            if after != before:
                # The controller stops for good at a keyring that it cannot read.
                await store.write(keyring.decode(keyring.encode(after)))
        except keyring.UnreadableKeyring as error:
            raise Failure(Exit.NO, f"the two keyrings cannot be joined, as {error}") from None
        except Conflict:
            continue
        return [key for key in _keys(after) if not before or key.id not in before.keys]
    raise Failure(Exit.UNKNOWN, "the keyring keeps changing, so nothing was imported; try again")


def _keys(ring: Keyring) -> list[Key]:
    return [key for key in ring.keys.values() if key.id != PLAINTEXT.id]
