"""What follows from a decision once it has been carried out: its Events, its slot and the next run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from service.api.blockers import Reason
from service.keys.keyring import Phase
from service.reconcilers.encryption.news import Announced
from service.reconcilers.encryption.slots import Slot
from service.rotation import work
from service.rotation.actions import Action
from service.rotation.decision import Decision
from service.rotation.facts import Facts, Memory, Now
from service.rotation.status import Status
from service.rotation.work import Urgency, Work

_PROGRESS_SECONDS = 2.0
_UNREADY_POLL = 10.0  # an apiserver that cannot read its own objects exits after 30 s
_MIN_POLL, _MAX_POLL = 3.0, 30.0
_MIN_SERIAL_POLL = 10.0  # to find its config that way, a pod has to render all its metrics three times
_SLOT_SECONDS = 1800  # a phase or a hook that takes longer stops counting toward the limit
# A timer, a watch or the slots tell when these end. The guest is checked meanwhile.
_AWAITED = (Reason.OUTSIDE_WINDOW, Reason.AWAITING_APPROVAL, Reason.AWAITING_SLOT)
_PARKED = (Reason.AWAITING_APPROVAL, Reason.PAUSED, Reason.SCALED_TO_ZERO, Reason.KEYRING_MOVED)


@dataclass(frozen=True, slots=True)
class Requeue:
    after: float | None = None  # None: nothing is due before the next resync
    urgency: Urgency = Urgency.IDLE
    retry: bool = False  # after the rate limiter's delay


@dataclass(frozen=True, slots=True)
class Past:
    """All that is kept of one owner between reconciles."""

    memory: Memory = field(default_factory=Memory)
    announced: Announced | None = None
    waiting_for: int = 0  # a hash of the spec's generation and the blockers
    waiting_since: float = 0


@dataclass(frozen=True, slots=True)
class Outcome:
    past: Past
    actions: Sequence[Action]  # those that were done
    status: Status
    requeue: Requeue
    slot: Slot
    stale: bool


def outcome_of(facts: Facts, decision: Decision, past: Past) -> Outcome:
    status, now, past = decision.status, facts.now, replace(past, memory=decision.memory)
    if status.ring:
        news = (past.announced or Announced.of(facts.ring)).news(status.ring)
        status = replace(status, notices=[*status.notices, *news])
        past = replace(past, announced=Announced.of(status.ring))
    if (waiting_for := hash((facts.request.generation, *status.blockers))) != past.waiting_for:
        past = replace(past, waiting_for=waiting_for, waiting_since=now.clock)
    if decision.again or status.waits_for(Reason.API_ERROR):
        requeue = Requeue(retry=True)
    else:
        requeue = Requeue(_delay(status, past, now), _urgency(status, past.memory))
    return Outcome(past, decision.actions, status, requeue, _slot(status, past, now), decision.stale)


def _delay(status: Status, past: Past, now: Now) -> float:
    """Watches wake us for what changes in the management cluster. What changes in a guest must be polled."""
    memory = past.memory
    if memory.sweep and memory.sweep.servers and not status.blockers:
        return _PROGRESS_SECONDS
    idle = not status.ring or status.ring.phase is Phase.IDLE
    awaits = idle and status.blockers and all(each.reason in _AWAITED for each in status.blockers)
    if not (status.settled or awaits):
        least = _MIN_SERIAL_POLL if status.ring and status.ring.names_serial else _MIN_POLL
        return max(least, min((now.clock - past.waiting_since) / 30, _MAX_POLL), memory.back_off(now.clock))
    delays = [(memory.next_check or 0) - now.clock]
    if memory.unready:
        delays.append(max(_UNREADY_POLL, memory.back_off(now.clock)))
    if status.next_start and status.next_start > now.wall:
        delays.append((status.next_start - now.wall).total_seconds())
    return max(min(delays), 1)


def _urgency(status: Status, memory: Memory) -> Urgency:
    if memory.silent_since is not None:
        return Urgency.SILENT
    if status.settled or status.stall or status.waits_for(*_PARKED, *_AWAITED):
        return Urgency.IDLE
    return work.urgency(Work.ERASURE if status.waits_for(Reason.ERASING) else work.under_way(status.ring))


def _slot(status: Status, past: Past, now: Now) -> Slot:
    """Work that waits for a person, or has been stuck for long, leaves its slot to another."""
    ring = status.ring
    if status.waits_for(Reason.AWAITING_SLOT):
        return Slot.WAIT
    if ring is None and status.waits_for(Reason.API_ERROR):
        return Slot.KEEP
    if ring and ring.phase is not Phase.IDLE:
        under_way = (now.wall - ring.phase_since).total_seconds() < _SLOT_SECONDS
    else:
        under_way = status.waits_for(Reason.HOOK_RUNNING) and now.clock - past.waiting_since < _SLOT_SECONDS
    return Slot.HOLD if under_way and not (status.stall or status.waits_for(*_PARKED)) else Slot.RELEASE
