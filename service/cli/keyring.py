"""`planekeeper keyring`: backs a keyring up, restores one without losing a key, or makes a config of one."""

import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import click
from msgspec.structs import replace

from service import documents
from service.cli import files
from service.cli.cluster import Cluster, Target, cluster_flags, target_argument
from service.cli.exits import Exit, Failure, finish
from service.cli.keyrings import keyring_of, required
from service.cli.terminal import Terminal
from service.cli.text import counted
from service.kube.errors import Conflict
from service.kube.resources import DEPLOYMENTS, HOSTED_CONTROL_PLANES, STATEFUL_SETS, WORKLOADS
from service.reconcilers.encryption.reader import Reader
from service.rotation import config, keyring, recovery
from service.rotation.keyring import Keyring, Owner
from service.rotation.keys import PLAINTEXT, Key, Plugin

_ATTEMPTS = 5
_target = target_argument(HOSTED_CONTROL_PLANES, DEPLOYMENTS, STATEFUL_SETS)
_export_flag = click.option(
    "-f", "--filename", required=True, type=click.Path(), metavar="FILE", help="Or - for stdin."
)


@click.group("keyring")
def command() -> None:
    """Back up or restore a keyring, or make a config from a backup.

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
        raise click.UsageError("An export is never printed; name a file.")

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
@_export_flag
@click.option("--force", is_flag=True, help="Take a backup that was made for an object of another name.")
@cluster_flags
def import_(cluster: Cluster, target: Target, filename: str, force: bool) -> None:
    """Add a backup's keys to the keyring. No key is ever removed or changed."""
    backup = _read_export(filename)
    owner = backup.owner
    if not (force or target.resource.kind in WORKLOADS or owner == Owner(target.resource.kind, target.name)):
        message = f"{filename} is the keyring of {owner.kind} {owner.name}; pass --force if that is meant"
        raise Failure(Exit.BAD_INPUT, message)

    async def main() -> Exit:
        async with cluster.open() as reader:
            before, after = await restore(reader, target, backup)
        if added := [key for key in _keys(after) if not before or key.id not in before.keys]:
            names = ", ".join(str(key.ref) for key in added)
            Terminal().say(f"Added {counted(len(added), 'key')} to the keyring of {target}: {names}")
        else:
            again = (
                "" if after == before else " Those that had left the config go back in until the next sweep."
            )
            Terminal().say(f"The keyring of {target} has every key in {filename} already.{again}")
        return Exit.OK

    finish(main)


@command.command("render")
@_export_flag
@click.option(
    "--keep-key", "kept", multiple=True, metavar="NAME", help="Add this retired KMS key. Repeatable."
)
@click.option("--force", is_flag=True, help="Print the keys even on a terminal.")
def render(filename: str, kept: tuple[str, ...], force: bool) -> None:
    """Print an EncryptionConfiguration with the keys of a backup. Needs no cluster."""
    backup = _keeping(_read_export(filename), kept)

    async def main() -> Exit:
        content = recovery.rescue_config(backup)
        providers = [key for keys in config.parse(content).values() for key in keys]
        if any(key.secret for key in providers):
            if sys.stdout.isatty() and not force:
                message = "the config holds keys in the clear; send it to a file or a pipe, or pass --force"
                raise Failure(Exit.BAD_INPUT, message)
            Terminal(stderr=True).say(
                "This config holds keys in the clear. Keep it apart from etcd's backups."
            )
        Terminal().write(content.decode())
        for need in dict.fromkeys(_needs(providers, backup)):
            Terminal(stderr=True).say(need)
        return Exit.OK

    finish(main)


def _keeping(backup: Keyring, names: tuple[str, ...]) -> Keyring:
    for name in set(names) - {key.base.name for key in _keys(backup)}:
        raise Failure(Exit.BAD_INPUT, f"the backup has no key named {name}")
    resources = {
        pattern: entry.reading(*(id_ for id_ in entry.earlier if backup.keys[id_].base.name in names))
        for pattern, entry in backup.resources.items()
    }
    return replace(backup, resources=resources)


def _needs(providers: list[Key], backup: Keyring) -> Iterator[str]:
    """What an apiserver must have beside the config. Only names: a sidecar's spec may hold credentials."""
    plugins = {(key.name, key.kms.endpoint): key.kms.plugin for key in backup.keys.values() if key.kms}
    for key in providers:
        if key.kms is None:
            continue
        plugin = plugins.get((key.name, key.kms.endpoint), Plugin())
        sidecars = ", ".join(sidecar["name"] for sidecar in plugin.sidecars)
        source = (
            f"The backup has its sidecars: {sidecars}" if sidecars else "The backup has no sidecar for it"
        )
        yield f"KMS key {key.base.name} needs its plugin on {key.kms.endpoint}. {source}."
    if any(key.kms and key.kms.api_version == "v1" for key in providers):
        yield "KMS v1 needs --feature-gates=KMSv1=true on Kubernetes 1.29 and later."
    rendered = {(key.name, key.kms.endpoint) for key in providers if key.kms}
    for key in (backup.keys[id_] for entry in backup.resources.values() for id_ in entry.earlier):
        if key.kms and (key.name, key.kms.endpoint) not in rendered:
            yield (
                f"The retired KMS key {key.base.name} is left out, as its plugin would have to run. "
                f"For an etcd backup from its time, add --keep-key {key.base.name}."
            )


def _read_export(filename: str) -> Keyring:
    try:
        return keyring.decode(documents.as_text(files.read(filename)).encode())
    except (documents.DocumentError, keyring.UnreadableKeyring) as error:
        raise Failure(Exit.BAD_INPUT, f"{filename} is not an exported keyring: {error}") from None


async def restore(reader: Reader, target: Target, backup: Keyring) -> tuple[Keyring | None, Keyring]:
    """The keyring before and after. If the controller writes in between, it starts again from that."""
    for _ in range(_ATTEMPTS):
        store = await keyring_of(reader, target)
        before, now = store.ring, datetime.now(UTC).replace(microsecond=0)
        after = recovery.restore(before, backup, now)
        try:
            if after != before:
                # The controller stops for good at a keyring that it cannot read.
                await store.write(keyring.decode(keyring.encode(after)))
        except keyring.UnreadableKeyring as error:
            raise Failure(Exit.NO, f"the two keyrings cannot be joined, as {error}") from None
        except Conflict:
            continue
        return before, after
    raise Failure(Exit.UNKNOWN, "the keyring keeps changing, so nothing was imported; try again")


def _keys(ring: Keyring) -> list[Key]:
    return [key for key in ring.keys.values() if key.id != PLAINTEXT.id]
