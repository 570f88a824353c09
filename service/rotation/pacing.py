"""When an owner is next reconciled, and whether it counts toward the limit on rotations at once."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto

from service.api.blockers import Reason
from service.keys.keyring import Phase
from service.rotation.memory import Memory
from service.rotation.snapshot import Now
from service.rotation.status import Status

PROGRESS_SECONDS = 2.0
RETRIAL_SECONDS = 15  # after a trial that failed
RECHECK_SECONDS = 30  # after a check that did not pass
START_UP_SECONDS = 30  # an apiserver that is unready for longer is asked why
_UNREADY_POLL = 10.0  # one that cannot read its own objects exits after 30 s
_MIN_POLL, _MAX_POLL = 3.0, 30.0
_MIN_SERIAL_POLL = 10.0  # to find its config that way, a pod has to render all its metrics three times
_AWAITED = (Reason.OUTSIDE_WINDOW, Reason.AWAITING_APPROVAL)  # a timer or a watch tells when these end
_SLOT_TIME = timedelta(minutes=30)  # a phase that takes longer stops counting toward the limit


@dataclass(frozen=True, slots=True)
class Requeue:
    after: float | None = None  # None: nothing is due before the next resync
    urgent: bool = False  # it ranks with fresh changes
    retry: bool = False  # after the rate limiter's delay


RETRY = Requeue(retry=True)


class Slot(Enum):
    HOLD = auto()
    KEEP = auto()  # as it is, since nothing is known
    WAIT = auto()
    RELEASE = auto()


def next_run(status: Status, memory: Memory, now: Now) -> Requeue:
    """Watches wake us for what changes in the management cluster. What changes in a guest must be polled."""
    if status.waits_for(Reason.API_ERROR):
        return RETRY
    if memory.sweep and memory.sweep.servers and not status.blockers:
        return Requeue(PROGRESS_SECONDS, urgent=True)
    if status.waits_for(Reason.AWAITING_SLOT):
        return Requeue()
    idle = not status.ring or status.ring.phase is Phase.IDLE
    parked = idle and status.blockers and all(each.reason in _AWAITED for each in status.blockers)
    if not (status.settled or parked):
        least = _MIN_SERIAL_POLL if status.ring and status.ring.names_serial else _MIN_POLL
        return Requeue(min(max((now.clock - memory.waiting_since) / 30, least), _MAX_POLL))
    delays = [(memory.next_check or 0) - now.clock]
    if memory.unready:
        delays.append(_UNREADY_POLL)
    if status.next_start and status.next_start > now.wall:
        delays.append((status.next_start - now.wall).total_seconds())
    return Requeue(max(min(delays), 1))


def slot(status: Status, now: datetime) -> Slot:
    """A rotation that waits for a person, or has been stuck for long, leaves its slot to another."""
    ring = status.ring
    if status.waits_for(Reason.AWAITING_SLOT):
        return Slot.WAIT
    if ring is None and status.waits_for(Reason.API_ERROR):
        return Slot.KEEP
    parked = status.stall or status.waits_for(
        Reason.AWAITING_APPROVAL, Reason.PAUSED, Reason.SCALED_TO_ZERO, Reason.KEYRING_MOVED
    )
    under_way = ring and ring.phase is not Phase.IDLE and now - ring.phase_since < _SLOT_TIME
    return Slot.HOLD if under_way and not parked else Slot.RELEASE
