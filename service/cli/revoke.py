"""`planekeeper revoke`: adds a key to `spec.revokedKeys`."""

import sys
from collections.abc import Iterator

import click

from service import documents
from service.api.meta import Json, timestamp
from service.api.policy import EncryptionPolicy
from service.cli.common.cluster import ClusterFlags, cluster_flags, target_argument
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.terminal import Terminal
from service.cli.status import following
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import COMPLETED, Keyring
from service.kube.client import JSON_PATCH
from service.operations.keyrings import keyring_of, required
from service.operations.targets import Target


@click.command("revoke")
@target_argument()
@click.argument("key_name", metavar="KEY")
@click.option("--dry-run", is_flag=True, help="Only say what would be lost.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask, even on a terminal.")
@following.wait_flag
@following.timeout_flag
@cluster_flags
def command(
    cluster: ClusterFlags,
    target: Target,
    key_name: str,
    dry_run: bool,
    yes: bool,
    wait: bool,
    timeout: float | None,
) -> None:
    """Retire a leaked key for good. KEY is its name, as `planekeeper status NAME` shows it.

    The controller rotates away from it, sweeps, drops it from the config and removes its bytes. That cannot
    be called off. Backups of etcd that need the key no longer restore.
    """

    async def main() -> Exit:
        terminal = Terminal()
        async with cluster.open() as reader:
            policy, ring = await target.policy(reader), required(await keyring_of(reader, target), target)
            keys = _named(key_name, ring, policy, target)
            for text in dict.fromkeys(_consequences(key_name, keys, ring, policy)):
                terminal.say(text)
            if dry_run:
                return Exit.OK
            if key_name not in policy.spec.revoked_keys:
                if sys.stdin.isatty() and not (yes or click.confirm(f"Revoke {key_name}?", err=True)):
                    raise CommandError(Exit.NO, "nothing was revoked")
                # Appended in place, so that a revocation at the same moment is not lost.
                patch: list[Json]
                if policy.spec.revoked_keys:
                    patch = [{"op": "add", "path": "/spec/revokedKeys/-", "value": key_name}]
                else:
                    patch = [
                        {"op": "test", "path": "/metadata/generation", "value": policy.metadata.generation},
                        {"op": "add", "path": "/spec/revokedKeys", "value": [key_name]},
                    ]
                written = await reader.client.patch(target.resource, *policy.key, patch, kind=JSON_PATCH)
                policy = documents.convert(written, EncryptionPolicy)
            terminal.say(f"{target}: {key_name} is in spec.revokedKeys")
            if not (wait or timeout):
                return Exit.OK
            return await following.wait(reader, target, policy, terminal, timeout)

    finish(main)


def _named(name: str, ring: Keyring, policy: EncryptionPolicy, target: Target) -> list[Key]:
    """Empty if it has been forgotten already."""
    held = [key.base for key in ring.keys.values() if key != PLAINTEXT]
    if name not in {key.name for key in held} | {each.ref.name for each in ring.revoked}:
        names = ", ".join(dict.fromkeys(key.name for key in held)) or "none"
        raise CommandError(Exit.BAD_INPUT, f"the keyring of {target} has no key named {name}; it has {names}")
    if name in policy.spec.keep_keys:
        raise CommandError(
            Exit.BAD_INPUT, f"{name} is in spec.keepKeys of {target}; take it out of there first"
        )
    return [key for key in held if key.name == name]


def _consequences(name: str, keys: list[Key], ring: Keyring, policy: EncryptionPolicy) -> Iterator[str]:
    if not keys:
        yield f"{name} has been revoked already, and its bytes are gone."
    for key in keys:
        made = next((each.started_time for each in reversed(ring.history) if each.to == key.ref), None)
        adopted = not (made or key.generated)
        since = "from any time" if adopted or not key.created else f"from {timestamp(key.created)}"
        left = (each for each in ring.history if each.from_ == key.ref != each.to and each.state == COMPLETED)
        in_use = key.id in (ring.active, ring.target)
        ended = next((each.completion_time for each in left), ring.swept_at)
        until = "the revocation is Ready" if in_use or ring.sweep_owed or not ended else timestamp(ended)
        yield f"Backups of etcd {since} until {until} may need {key.ref}, and will stop being restorable."
        if in_use and policy.spec.key.generated is None:
            yield "It is in use, and goes on writing until you give spec.key another key."
        if key.kms:
            yield "The key itself is in your KMS: disable it there once the policy is Ready."
    if policy.spec.paused:
        yield "The policy is paused, so nothing happens until you set spec.paused to false."
    if not (policy.spec.datastore and policy.spec.datastore.erase):
        yield "Without spec.datastore.erase, etcd's file and new snapshots still hold values under the key."
