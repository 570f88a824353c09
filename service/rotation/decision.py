"""What a reconcile comes to, and how that is put together, also when a read or an action fails."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from service.api.blockers import Blocker, Reason
from service.keys.key import Entropy
from service.keys.revision import Revision
from service.rotation import pacing
from service.rotation.actions import Action, CancelSweep, Cause, CreateJob, Failure, StoreKeyring
from service.rotation.machine import Observed
from service.rotation.memory import Memory, Rejection
from service.rotation.snapshot import ErasureReport, Now, Snapshot, SweepReport
from service.rotation.status import NOT_CHECKED, Announced, Notice, Status, Verification
from service.rotation.view import departures
from service.workloads.writes import PatchWorkload

_LATE_SECONDS = 60  # that a check may take


@dataclass(frozen=True, slots=True)
class Decision:
    """`memory` and `status` hold once every action is done. If one fails, `cut_short` gives the true ones."""

    memory: Memory
    actions: Sequence[Action]
    status: Status
    requeue: pacing.Requeue
    seen: Observed | None = None  # what the state machine was told, from which `plan` looks ahead
    revision: Revision | None = None  # the one that the actions deliver
    stale: bool = False  # a write met a newer object, so of the status only the notices are worth telling


def cut_short(
    snapshot: Snapshot, before: Memory, now: Now, decision: Decision, done: int, failure: Failure
) -> Decision:
    """What holds if the first `done` actions were performed, and the next one failed."""
    performed, failed = decision.actions[:done], decision.actions[done]
    memory = replace(decision.memory, announced=before.announced)
    if not any(isinstance(action, CancelSweep) for action in performed):
        memory = replace(
            memory, sweep=before.sweep, voided=before.voided
        )  # the next reconcile judges it again
    blocker = Blocker(Reason.API_ERROR, failure.message)
    if isinstance(failed, CreateJob):
        message = f"Job {failed.body['metadata']['name']}, for a hook, cannot be made: {failure.message}"
        blocker = Blocker(Reason.HOOK_FAILED, message) if failure.cause is Cause.REJECTED else blocker
    elif revision := decision.revision:
        memory = replace(memory, reverts=replace(memory.reverts, delivered=""))
        if failure.cause is Cause.REJECTED and not isinstance(failed, StoreKeyring):
            blocker = Blocker(Reason.DELIVERY_REJECTED, f"The new revision was refused: {failure.message}")
            if isinstance(failed, PatchWorkload) and failed.if_version is None:
                memory = replace(memory, rejection=Rejection(revision.encoded_plugins, blocker, now.clock))
    stored = (action.ring for action in performed if isinstance(action, StoreKeyring))
    status = replace(
        decision.status, ring=next(stored, snapshot.ring), settled=False, blockers=[blocker], notices=()
    )
    result = _concluded(snapshot, memory, now, performed, status)
    retry = blocker.reason is Reason.API_ERROR or memory.rejection != decision.memory.rejection
    return replace(
        result, requeue=pacing.RETRY if retry else result.requeue, stale=failure.cause is Cause.CONFLICT
    )


def _concluded(
    snapshot: Snapshot, memory: Memory, now: Now, actions: Sequence[Action], status: Status
) -> Decision:
    if status.ring:
        news = (memory.announced or Announced.of(snapshot.ring)).news(status.ring)
        status = replace(status, notices=[*status.notices, *news])
        memory = replace(memory, announced=Announced.of(status.ring))
    if (waiting_for := hash((snapshot.request.generation, *status.blockers))) != memory.waiting_for:
        memory = replace(memory, waiting_for=waiting_for, waiting_since=now.clock)
    return Decision(memory, actions, status, pacing.next_run(status, memory, now))


class Draft:
    """A decision in the making. By itself it is all that is needed if the snapshot is not whole."""

    def __init__(self, snapshot: Snapshot, memory: Memory, now: Now, entropy: Entropy) -> None:
        self.snapshot, self.memory, self.now, self.entropy = snapshot, memory, now, entropy
        self.request, self.ring = snapshot.request, snapshot.ring
        self.actions: list[Action] = []
        self.notices: list[Notice] = []
        self.sweep = snapshot.background if isinstance(snapshot.background, SweepReport) else None
        self.erasure = snapshot.background if isinstance(snapshot.background, ErasureReport) else None
        if not (self.sweep and memory.sweep and memory.sweep.servers):
            self.interrupt_sweep()

    def remember(self, **changes: Any) -> None:
        self.memory = replace(self.memory, **changes)

    def blocked(self, blocker: Blocker | None) -> Decision:
        """A sweep outlasts a failed read. Whether it still counts is judged once reads work again."""
        if self.request.paused or (blocker and blocker.reason.stalls):
            self.end_sweep()
            self.end_erasure()
        if blocker and blocker.reason.stalls:
            self.cannot_verify(blocker)
        return self.conclude(Status(self.ring, blockers=[blocker] if blocker else []))

    def cannot_verify(self, why: Blocker) -> None:
        """A check that passed before says nothing of a guest that we have lost hold of."""
        self.remember(verification=Verification(None, why.reason, why.message, self.now.wall))
        self.remember(next_check=self.now.clock)

    def interrupt_sweep(self, why: str = "") -> None:
        self.actions += [CancelSweep(why)] if self.sweep else []
        self.sweep, sweep = None, self.memory.sweep
        self.remember(sweep=replace(sweep, servers=frozenset()) if sweep else None)

    def void_sweep(self, why: str) -> None:
        if self.memory.sweep:
            self.interrupt_sweep(why)
            self.remember(sweep=None)
            self.say_why_again(why)

    def say_why_again(self, why: str) -> None:
        self.remember(voided=why)
        self.notices.append(Notice("SweepRestarted", f"The sweep has to start again: {why}"))

    def end_sweep(self) -> None:
        self.interrupt_sweep()
        self.remember(sweep=None, voided="")

    def end_erasure(self) -> None:
        self.actions += [CancelSweep()] if self.erasure else []
        self.erasure = None

    def conclude(self, status: Status) -> Decision:
        replicas, intent, ring = self.snapshot.replicas, self.snapshot.intent, status.ring
        if pod := self.memory.leaseless:
            message = (
                f"{pod} has no identity Lease, so an apiserver that outlives its pod cannot be seen; "
                "a pod that vanishes will need approval"
            )
            self.notices.append(Notice("NoIdentityLease", message, warning=True))
        if intent and intent.schedule and ring:
            start = intent.schedule.next_start(ring)
            earliest = max(start, self.now.wall)
            opens = intent.at_open_hours(earliest)
            due = intent.at_open_hours(intent.schedule.due(ring))
            status = replace(status, due=due, next_start=opens if opens > earliest else start)
        if intent and status.waits_for(Reason.OUTSIDE_WINDOW):
            status = replace(status, next_start=intent.at_open_hours(self.now.wall))
        verification = self.memory.verification or self.request.verification
        lasts = timedelta(seconds=2 * self.snapshot.intervals.verify + _LATE_SECONDS)
        if verification and verification.passed and self.now.wall - verification.time > lasts:
            verification = Verification(None, NOT_CHECKED, "The last check is too long ago", self.now.wall)
        if unreadable := self.memory.unreadable:
            verification = Verification(False, unreadable.reason, unreadable.message, self.now.wall)
        status = replace(
            status,
            verification=verification,
            restarted=self.memory.voided,
            vanished=departures(self.snapshot, self.memory.leaseless, self.now.clock).untraceable,
            terminating=tuple(p.metadata.uid for p in (replicas.pods if replicas else ()) if p.terminating),
            notices=self.notices,
        )
        return _concluded(self.snapshot, self.memory, self.now, self.actions, status)
