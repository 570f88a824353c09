"""`planekeeper release`: ends the management of one workload."""

import anyio
import click
from rich.text import Text

from service.api.policy import EncryptionPolicy
from service.cli.common.cluster import ClusterFlags, cluster_flags, target_argument
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.selection import confirm
from service.cli.common.terminal import Terminal
from service.cli.common.text import line
from service.cli.status import following
from service.cli.status.view import headline
from service.fleet.standing import state
from service.operations import releasing
from service.operations.errors import BadInput
from service.operations.releasing import Proposal
from service.operations.targets import Target
from service.reconcilers.encryption.reader import Reader
from service.release.request import Release

_ENDS = {"Held": Exit.HELD, "Paused": Exit.HELD, "Stalled": Exit.NO}
_EVENT_SECONDS = 15.0  # the controller sends its Event after it has deleted the policy


@click.command("release")
@target_argument()
@click.option("--delete-keyring", is_flag=True, help="With every retired key. Export it first.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--wait", is_flag=True, help="Until it is released (0), stalled (1) or held (4).")
@following.timeout_flag
@cluster_flags
def command(
    cluster: ClusterFlags, target: Target, delete_keyring: bool, yes: bool, wait: bool, timeout: float | None
) -> None:
    """Stop managing a control plane, and leave it working.

    The controller finishes what is under way, and checks the guest. It leaves an encrypted workload on a
    config of its own, and a decrypted one as it was found. Then it deletes what it wrote into the guest, and
    the policy. To call that off, remove the policy's annotation planekeeper.io/release.
    """

    async def main() -> Exit:
        terminal = Terminal()
        async with cluster.open() as reader:
            try:
                policy = await target.policy(reader)
            except BadInput:
                if not await releasing.has_ended(reader, target.name, deletes_keyring=delete_keyring):
                    raise
                terminal.say(f"{target}: released already")
                return Exit.OK
            proposal = await releasing.propose(reader, policy, deletes_keyring=delete_keyring)
            confirm(map(line, proposal.consequences()), f"Release {policy.key}?", yes=yes)
            await proposal.submit(reader)
            terminal.say(f"{target}: release requested")
            return await _wait(reader, target, proposal, terminal, timeout) if wait or timeout else Exit.OK

    finish(main)


async def _wait(
    reader: Reader, target: Target, asked: Proposal, terminal: Terminal, timeout: float | None
) -> Exit:
    uid, last_seen = asked.policy.metadata.uid, anyio.current_time()

    async def look() -> tuple[Exit | None, Text]:
        nonlocal last_seen
        policy = await reader.find(target.resource, target.name, EncryptionPolicy)
        if policy is None:
            if await releasing.has_ended(reader, target.name, uid, deletes_keyring=asked.deletes_keyring):
                return Exit.OK, line(f"{target}: released")
            if anyio.current_time() - last_seen < _EVENT_SECONDS:
                return None, line("The policy is gone; waiting for the controller to confirm the release")
            raise CommandError(
                Exit.NO,
                f"{target} is gone, but no Event confirms the release that you asked for. Its workload may "
                "still need Planekeeper's Secrets: apply the policy again, and release that",
            )
        last_seen = anyio.current_time()
        if policy.metadata.uid != uid:
            raise CommandError(Exit.NO, f"{target} was deleted, but something has made it again")
        if not Release.of(policy):
            raise CommandError(Exit.NO, f"the release of {target} was called off")
        # Such a status is from before the request, which does not change the generation.
        waits_for_window = any(each.reason == "OutsideWindow" for each in policy.status.blockers)
        if state(policy) == "Ready" or waits_for_window:
            return None, line("Pending: no controller has seen the request yet")
        return _ENDS.get(state(policy)), headline(policy)

    return await following.follow(str(target), look, 0.5, terminal, timeout, goal="released")
