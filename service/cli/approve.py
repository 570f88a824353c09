"""`planekeeper approve`: lifts the blockers that wait for a person."""

from collections.abc import Iterable

import click

from service.api.blockers import Reason
from service.api.meta import Json, Object, ObjectKey
from service.api.policy import APPROVE_ANNOTATION, BlockerStatus, EncryptionPolicy, approvals
from service.cli.common.cluster import ClusterFlags, cluster_flags, target_argument
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.selection import change_each, confirm, selection_flags, worst, yes_flag
from service.cli.common.terminal import Terminal, warn
from service.cli.common.text import table
from service.cli.status import following
from service.kube.resources import ENCRYPTION_POLICIES, HOSTED_CONTROL_PLANES
from service.operations.keyrings import keyring_of
from service.operations.targets import Selection, Target, as_policy
from service.operations.wording import counted
from service.reconcilers.encryption.reader import Reader

# An approval must outlast its blocker: the controller asks for it again until the phase is over.
_KEPT_APPROVALS = 16


@click.command("approve")
@target_argument(HOSTED_CONTROL_PLANES, required=False)
@selection_flags(changes=True)
@yes_flag
@following.wait_flag
@following.timeout_flag
@cluster_flags
def command(
    cluster: ClusterFlags,
    target: Target | None,
    selection: Selection,
    yes: bool,
    wait: bool,
    timeout: float | None,
) -> None:
    """Let a held rotation go on. NAME is a policy's, or hostedcontrolplane/NAME.

    It approves all that `planekeeper status NAME` shows as waiting for approval: a phase in holdBefore, or a
    blocker that only a person can judge, such as a pod that vanished. Read its message first. With -l or -A,
    it approves only phases.
    """
    waits = wait or bool(timeout)
    if waits and target and target.resource != ENCRYPTION_POLICIES:
        raise click.UsageError("Only an EncryptionPolicy can be waited for.")

    async def main() -> Exit:
        terminal = Terminal()
        async with cluster.open() as reader:
            if target is None:
                changed, code = await _approve_many(reader, selection, terminal, yes=yes)
                if not (waits and changed):
                    return code
                return worst(
                    code, await following.wait_for_many(reader, selection, changed, terminal, timeout)
                )
            owner, pending = await _pending(reader, target)
            if not pending:
                raise CommandError(Exit.NO, f"{target} is not waiting for approval")
            written = await reader.client.patch(target.resource, *owner.key, _approving(owner, pending))
            for token, what in pending.items():
                verb = "already approved" if token in approvals(owner) else "approved"
                terminal.say(f"{target}: {verb} {what}")
            if not waits:
                return Exit.OK
            return await following.wait(reader, target, as_policy(written), terminal, timeout)

    finish(main)


def _approving(owner: Object, tokens: Iterable[str]) -> Json:
    earlier = owner.metadata.annotations.get(APPROVE_ANNOTATION, "").replace(",", " ").split()
    joined = ",".join(dict.fromkeys([*earlier[-_KEPT_APPROVALS:], *tokens]))
    return {"metadata": {"annotations": {APPROVE_ANNOTATION: joined}}}


async def _approve_many(
    reader: Reader, selection: Selection, terminal: Terminal, *, yes: bool
) -> tuple[list[EncryptionPolicy], Exit]:
    found = await selection.policies(reader)
    if not found:
        raise CommandError(Exit.NO, f"there is {selection.nothing(reader)}")
    holds: dict[ObjectKey, list[BlockerStatus]] = {}
    code = Exit.OK
    for policy in found:
        for blocker in policy.status.blockers:
            if blocker.approval and blocker.reason == Reason.AWAITING_APPROVAL:
                holds.setdefault(policy.key, []).append(blocker)
            elif blocker.approval not in {"", *approvals(policy)}:  # someone has to look at that very case
                warn(f"approve {policy.key} by name: {blocker.message}")
                code = Exit.HELD
    if not holds:
        raise CommandError(Exit.NO, "no policy of these is held before a phase")
    rows = ([*key, blocker.message] for key, blockers in holds.items() for blocker in blockers)
    listing = table(rows, header=("NAMESPACE", "NAME", "WAITING"))
    confirm(listing, f"Approve {counted(len(holds), 'rotation')}?", yes=yes)

    async def approve(policy: EncryptionPolicy) -> Json:
        # Only the tokens that were listed, beside any approval given while the question was open.
        tokens = [blocker.approval for blocker in holds[policy.key]]
        present = await reader.client.get(ENCRYPTION_POLICIES, *policy.key, Object)
        written = await reader.client.patch(ENCRYPTION_POLICIES, *policy.key, _approving(present, tokens))
        terminal.say(f"{policy.key}: approved {', '.join(tokens)}")
        return written

    changed, refused = await change_each([policy for policy in found if policy.key in holds], approve)
    return changed, worst(code, refused)


async def _pending(reader: Reader, target: Target) -> tuple[Object, dict[str, str]]:
    """The object, and what each token would approve."""
    if target.resource == ENCRYPTION_POLICIES:
        policy = await target.policy(reader)
        waiting = (blocker for blocker in policy.status.blockers if blocker.approval)
        return policy, {b.approval: f"{b.approval} ({b.reason}: {b.message})" for b in waiting}
    # A HostedControlPlane's status has no room for blockers, and it has no holds.
    ring = (await keyring_of(reader, target)).ring
    vanished = {
        pod.uid: f"that {pod.name}, which vanished from node {pod.node}, no longer runs"
        for pod in (ring.vanished if ring else ())
    }
    doubts = {token: f"{token} ({message})" for token, message in (ring.doubts if ring else {}).items()}
    return await target.read(reader, Object), vanished | doubts
