"""`planekeeper rotate`: changes `spec.rotation.trigger`."""

from datetime import UTC, datetime

import click

from service import documents
from service.api.policy import EncryptionPolicy
from service.cli import following
from service.cli.cluster import Cluster, Target, cluster_flags, target_argument
from service.cli.exits import Exit, Failure, finish
from service.cli.terminal import Terminal


@click.command("rotate")
@target_argument()
@following.wait_flag
@following.timeout_flag
@cluster_flags
def command(cluster: Cluster, target: Target, wait: bool, timeout: float | None) -> None:
    """Start a rotation.

    A generated key is replaced. Any other key stays, and every object is rewritten with it.
    """

    async def main() -> Exit:
        terminal = Terminal()
        async with cluster.open() as reader:
            policy = await target.policy(reader)
            if policy.spec.paused:
                raise Failure(Exit.HELD, f"{target} is paused; set spec.paused to false first")
            trigger = datetime.now(UTC).strftime("manual-%Y%m%dT%H%M%S.%fZ")
            patch = {"spec": {"rotation": {"trigger": trigger}}}
            written = await reader.client.patch(target.resource, *policy.key, patch)
            terminal.say(f"{target}: {_effect(policy)}")
            if not (wait or timeout):
                return Exit.OK
            policy = documents.convert(written, EncryptionPolicy)
            return await following.wait(reader, target, policy, terminal, timeout)

    finish(main)


def _effect(policy: EncryptionPolicy) -> str:
    generated, phase = policy.spec.key.generated, policy.status.phase
    effect = (
        f"asked for a new {generated.cipher} key"
        if generated is not None
        else "asked for a fresh sweep; the key stays until you change spec.key"
    )
    return effect if phase in (None, "Idle") else f"{effect} (after the rotation that is now in {phase})"
