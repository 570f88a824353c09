"""`planekeeper approve`: lifts the blockers that wait for a person."""

import click

from service import documents
from service.api.meta import Object
from service.api.policy import APPROVE_ANNOTATION, EncryptionPolicy, approvals
from service.cli import following
from service.cli.cluster import Cluster, Target, cluster_flags, target_argument
from service.cli.exits import Exit, Failure, finish
from service.cli.keyrings import keyring_of
from service.cli.terminal import Terminal
from service.kube.resources import ENCRYPTION_POLICIES, HOSTED_CONTROL_PLANES
from service.reconcilers.encryption.reader import Reader

# An approval must outlast its blocker: the controller asks for it again until the phase is over.
_KEPT_APPROVALS = 16


@click.command("approve")
@target_argument(HOSTED_CONTROL_PLANES)
@following.wait_flag
@following.timeout_flag
@cluster_flags
def command(cluster: Cluster, target: Target, wait: bool, timeout: float | None) -> None:
    """Let a held rotation go on. NAME is a policy's, or hostedcontrolplane/NAME.

    It approves all that `planekeeper status NAME` shows as waiting for approval: a phase in holdBefore, or a
    pod that vanished. Approve a vanished pod only once you know that its process is dead.
    """
    waits = wait or bool(timeout)
    if waits and target.resource != ENCRYPTION_POLICIES:
        raise click.UsageError("Only an EncryptionPolicy can be waited for.")

    async def main() -> Exit:
        terminal = Terminal()
        async with cluster.open() as reader:
            owner, pending = await _pending(reader, target)
            if not pending:
                raise Failure(Exit.NO, f"{target} is not waiting for approval")
            earlier = owner.metadata.annotations.get(APPROVE_ANNOTATION, "").replace(",", " ").split()
            tokens = ",".join(dict.fromkeys([*earlier[-_KEPT_APPROVALS:], *pending]))
            patch = {"metadata": {"annotations": {APPROVE_ANNOTATION: tokens}}}
            written = await reader.client.patch(target.resource, *owner.key, patch)
            for token, what in pending.items():
                terminal.say(f"{target}: {'already ' * (token in approvals(owner))}approved {what}")
            if not waits:
                return Exit.OK
            policy = documents.convert(written, EncryptionPolicy)
            return await following.wait(reader, target, policy, terminal, timeout)

    finish(main)


async def _pending(reader: Reader, target: Target) -> tuple[Object, dict[str, str]]:
    """The object, and what each token would approve."""
    if target.resource == ENCRYPTION_POLICIES:
        policy = await target.policy(reader)
        waiting = (blocker for blocker in policy.status.blockers if blocker.approval)
        return policy, {b.approval: f"{b.approval} ({b.reason}: {b.message})" for b in waiting}
    # A HostedControlPlane's status has no room for blockers, and it has no holds.
    ring = (await keyring_of(reader, target)).ring
    return await target.read(reader, Object), {
        pod.uid: f"that {pod.name}, which vanished from node {pod.node}, no longer runs"
        for pod in (ring.vanished if ring else ())
    }
