"""What a reconcile comes to, also when a read or an action fails."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from service.api.blockers import Blocker, Reason
from service.keys import sealing
from service.keys.revision import Revision
from service.rotation.actions import Action, Cause, Failure, StoreKeyring
from service.rotation.facts import Facts, Memory, Now, Rejection
from service.rotation.judge import Judgement
from service.rotation.status import NOT_CHECKED, Notice, Status, Verification
from service.rotation.sweep import Background
from service.workloads.hooks import CreateJob, DeleteJob
from service.workloads.writes import Parting, PatchWorkload

_LATE_SECONDS = 60  # that a check may take


@dataclass(frozen=True, slots=True)
class Decision:
    """`memory` and `status` hold once every action is done. If one fails, `cut_short` gives the true ones."""

    memory: Memory
    actions: Sequence[Action]
    status: Status
    seen: Judgement | None = None  # if the machine's step was taken. `plan` looks ahead from it
    revision: Revision | None = None  # the one that the actions deliver
    again: bool = False  # the next reconcile can do more, and nothing has to happen first
    stale: bool = False  # a write met a newer object, so of the status only the notices are worth telling


def conclude(
    facts: Facts, memory: Memory, background: Background, actions: Sequence[Action], status: Status
) -> Decision:
    """Adds to the status all that does not depend on the step."""
    memory = replace(memory, sweep=background.sweep, voided=background.voided)
    pods = facts.replicas.pods if facts.replicas else ()
    status = replace(
        _with_intent(facts, status),
        verification=_verification(facts, memory),
        unconfirmed=memory.unconfirmed,
        escrowed=sealing.condition(
            status.ring, facts.request.escrow, memory.escrowed or facts.request.escrowed
        ),
        restarted=memory.voided,
        vanished=facts.departures(memory.leaseless).untraceable,
        terminating=tuple(pod.metadata.uid for pod in pods if pod.terminating),
        notices=[*status.notices, *_notices(memory, background)],
    )
    return Decision(memory, actions, status)


def blocked(
    facts: Facts,
    memory: Memory,
    background: Background,
    why: Blocker | None,
    actions: Sequence[Action] = (),
    notices: Sequence[Notice] = (),
) -> Decision:
    """A sweep outlasts a failed read. Whether it still counts is judged once reads work again."""
    if facts.request.paused or (why and why.reason.stalls):
        background = background.stopped()
    if why and why.reason.stalls:
        memory = unable_to_verify(memory, why, facts.now)
    status = Status(facts.ring, blockers=[why] if why else [], notices=notices)
    return conclude(facts, memory, background, [*background.actions, *actions], status)


def unable_to_verify(memory: Memory, why: Blocker, now: Now) -> Memory:
    """A check that passed before says nothing of a guest that we have lost hold of."""
    verification = Verification(None, why.reason, why.message, now.wall)
    return replace(memory, verification=verification, escrowed=sealing.NOT_CHECKED, next_check=now.clock)


def cut_short(facts: Facts, decision: Decision, done: int, failure: Failure) -> Decision:
    """What holds if the first `done` actions were performed, and the next one failed."""
    performed, failed = decision.actions[:done], decision.actions[done]
    memory = decision.memory
    if seen := decision.seen:  # what the step would have done to the sweep comes after its writes
        memory = replace(memory, sweep=seen.background.sweep, voided=seen.background.voided)
    blocker, rejected = Blocker(Reason.API_ERROR, failure.message), failure.cause is Cause.REJECTED
    if isinstance(failed, CreateJob | DeleteJob):
        message = f"Job {failed.name}, for a hook, cannot be made: {failure.message}"
        blocker = Blocker(Reason.HOOK_FAILED, message) if rejected else blocker
    elif rejected and isinstance(failed, Parting):
        blocker = Blocker(Reason.ACCESS_DENIED, f"The release cannot finish: {failure.message}")
    elif revision := decision.revision:
        memory = replace(memory, reverts=replace(memory.reverts, delivered=""))
        if rejected and not isinstance(failed, StoreKeyring):
            blocker = Blocker(Reason.DELIVERY_REJECTED, f"The new revision was refused: {failure.message}")
            if isinstance(failed, PatchWorkload) and failed.if_version is None:
                memory = replace(
                    memory, rejection=Rejection(revision.encoded_plugins, blocker, facts.now.clock)
                )
    ring = next((action.ring for action in performed if isinstance(action, StoreKeyring)), facts.ring)
    status = replace(decision.status, ring=ring, settled=False, blockers=[blocker], notices=())
    again = memory.rejection != decision.memory.rejection
    return Decision(memory, performed, status, again=again, stale=failure.cause is Cause.CONFLICT)


def _with_intent(facts: Facts, status: Status) -> Status:
    intent, ring, now = facts.intent, status.ring, facts.now.wall
    if intent and ring:
        status = replace(status, writes_as_asked=status.settled or intent.is_met_by(ring))
    if intent and intent.schedule and ring and (start := intent.next_start(ring)):
        opens = intent.at_open_hours(earliest := max(start, now))
        due = intent.at_open_hours(ring.key_since + intent.schedule.every)
        status = replace(status, due=due, next_start=opens if opens > earliest else start)
    if intent and status.waits_for(Reason.OUTSIDE_WINDOW):
        return replace(status, next_start=intent.at_open_hours(now))
    return status


def _verification(facts: Facts, memory: Memory) -> Verification | None:
    last, now = memory.verification or facts.request.verification, facts.now.wall
    if unreadable := memory.unreadable:
        return Verification(False, unreadable.reason, unreadable.message, now)
    lasts = timedelta(seconds=2 * facts.intervals.verify + _LATE_SECONDS)
    if last and last.passed and now - last.time > lasts:
        return Verification(None, NOT_CHECKED, "The last check is too long ago", now)
    return last


def _notices(memory: Memory, background: Background) -> Iterator[Notice]:
    for why in background.restarts:
        yield Notice("SweepRestarted", f"The sweep has to start again: {why}")
    if pod := memory.leaseless:
        message = (
            f"{pod} has no identity Lease, so an apiserver that outlives its pod cannot be seen; "
            "a pod that vanishes will need approval"
        )
        yield Notice("NoIdentityLease", message, warning=True)
