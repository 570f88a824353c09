"""The kinds of work, what each waits for besides the gate, and how urgent it is."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, Flag, auto

from service.api.blockers import Blocker, Reason
from service.api.meta import timestamp
from service.keys import revocation
from service.keys.key import PLAINTEXT
from service.keys.keyring import Keyring, Phase
from service.rotation import hooks
from service.rotation.hooks import Run
from service.rotation.turn import Turn, Waiting


class Work(Enum):
    REPAIR = auto()  # the keyring's config is put back in place
    REVOCATION = auto()
    FIRST_ENCRYPTION = auto()  # or a takeover, which restarts the workload too
    ROTATION = auto()
    SWEEP = auto()  # one that is owed, as after a restore or a new key_id
    TRIAL = auto()  # of a new key_id, where that restarts a lone pod
    RETIREMENT = auto()  # a key leaves the config
    ERASURE = auto()  # one that follows a new key or a revocation is a part of that, and waits for nothing


class Wait(Flag):
    NOTHING = 0
    OWNER = auto()  # until the guest is known to be ours
    HOLD = auto()  # spec.rotation.holdBefore
    WINDOW = auto()  # only at its start
    SLOT = auto()  # only at its start: --max-concurrent-rotations
    HOOK = auto()
    WAVE = auto()  # a set hands out the spec that asks for it in waves


class Urgency(Enum):
    """The order in which owners get a worker."""

    URGENT = auto()  # as a change that has just been made
    NORMAL = auto()
    IDLE = auto()  # as a check
    SILENT = auto()  # of any work in a guest that does not answer


OWNER, HOLD, WINDOW, SLOT, HOOK, WAVE = Wait

# fmt: off
TABLE = {
    Work.REPAIR:           (Urgency.URGENT, Wait.NOTHING),
    Work.REVOCATION:       (Urgency.URGENT, OWNER | HOLD                 | HOOK),
    Work.FIRST_ENCRYPTION: (Urgency.NORMAL, OWNER | HOLD | WINDOW | SLOT | HOOK | WAVE),
    Work.ROTATION:         (Urgency.NORMAL, OWNER | HOLD | WINDOW | SLOT | HOOK | WAVE),
    Work.SWEEP:            (Urgency.NORMAL, OWNER),
    Work.TRIAL:            (Urgency.NORMAL, OWNER        | WINDOW),
    Work.RETIREMENT:       (Urgency.NORMAL, OWNER | HOLD | WINDOW | SLOT | HOOK | WAVE),
    Work.ERASURE:          (Urgency.IDLE,   OWNER        | WINDOW),
}
# fmt: on


def waits_for(work: Work, wait: Wait) -> bool:
    return wait in TABLE[work][1]


def urgency(work: Work) -> Urgency:
    return TABLE[work][0]


def under_way(ring: Keyring | None) -> Work:
    """What a keyring that has not settled is busy with."""
    if ring is None or (ring.target and ring.active == PLAINTEXT.id):
        return Work.FIRST_ENCRYPTION
    if revocation.held(ring):
        return Work.REVOCATION
    if ring.target:
        return Work.ROTATION
    if ring.phase is Phase.IDLE or not ring.settled:
        return Work.REPAIR
    return Work.SWEEP if ring.sweep_owed else Work.RETIREMENT


def waiting_to_begin(turn: Turn, work: Work, phase: Phase | None = None) -> Turn | None:
    """The turn with its waits noted, or None if the work may begin. Holds and hooks are those of `phase`."""
    if revocation.writes(turn.ring):
        work = Work.REVOCATION
    elif turn.takes_over:
        work = Work.FIRST_ENCRYPTION
    phase = Phase.READ_ONLY_DEPLOY if turn.takes_over else phase

    # The first two are told together, so that an approval can be given ahead of the window.
    waits = list(_owner(turn, work))
    if not waits and phase is Phase.READ_ONLY_DEPLOY:
        waits += _hold(turn, work, phase, f"{turn.before.serial}/{turn.intent.wish}")
    waits += _window(turn, work)
    # Hooks come last: a Job holds the slot, and work begins as soon as the last has ended.
    waits = waits or list(_slot(turn, work)) or list(_hook(turn, work, phase, at_start=True))
    return replace(turn, waits=(*turn.waits, *waits), deferred=turn.takes_over) if waits else None


def waiting_to_enter(turn: Turn, phase: Phase) -> Turn | None:
    """The same for a later phase of work that has begun."""
    work = Work.RETIREMENT if phase is Phase.RETIRING else under_way(turn.ring)
    occasion = f"{turn.numbered().serial}/{turn.revision().name}"
    waits = list(_hold(turn, work, phase, occasion)) or list(_hook(turn, work, phase, at_start=False))
    return replace(turn, waits=(*turn.waits, *waits)) if waits else None


def _owner(turn: Turn, work: Work) -> Iterator[Waiting]:
    yield from map(Waiting, turn.seen.standing.doubts if waits_for(work, OWNER) else ())


def _hold(turn: Turn, work: Work, phase: Phase, occasion: str) -> Iterator[Waiting]:
    """The token is tied to `occasion`, so that one left on the object does not pass the next rotation."""
    token = f"{phase}-{hashlib.sha256(occasion.encode()).hexdigest()[:8]}"
    if waits_for(work, HOLD) and phase in turn.intent.hold_before and token not in turn.intent.approvals:
        message = f"{phase} waits for `planekeeper approve`"
        yield Waiting(Blocker(Reason.AWAITING_APPROVAL, message, token), before=phase)


def _window(turn: Turn, work: Work) -> Iterator[Waiting]:
    intent = turn.intent
    is_passed = intent.passes_window and (turn.takes_over or intent.trigger != turn.ring.trigger)
    if is_passed or not waits_for(work, WINDOW):
        return
    if isinstance(intent.window, Blocker):
        yield Waiting(intent.window)
    elif (opens := intent.at_open_hours(turn.now)) > turn.now:
        message = f"The window opens at {timestamp(opens)}; `planekeeper rotate --now` passes it once"
        yield Waiting(Blocker(Reason.OUTSIDE_WINDOW, message))


def _slot(turn: Turn, work: Work) -> Iterator[Waiting]:
    """A rotation that was interrupted just now hands its slot on to the next."""
    has_one = turn.seen.facts.has_slot or turn.before.phase is Phase.READ_ONLY_DEPLOY
    if waits_for(work, SLOT) and not has_one:
        yield Waiting(Blocker(Reason.AWAITING_SLOT, "The limit on rotations at once has been reached"))


def _hook(turn: Turn, work: Work, phase: Phase | None, *, at_start: bool) -> Iterator[Waiting]:
    intent, ring = turn.intent, None if turn.is_first_contact else turn.ring
    due = (h for h in intent.hooks if h.before is phase and str(h) not in turn.ring.hooks_done)
    names = {intent.job_name(hook, ring): hook for hook in due if waits_for(work, HOOK)}
    # A Job has not been read if the phase changed in this very turn.
    runs = [intent.hook_runs.get(name) or Run.awaited(hook, name) for name, hook in names.items()]
    run = (hooks.outdated(runs, turn.now) if at_start else None) or hooks.unfinished(runs)
    if run and run.blocker:
        yield Waiting(run.blocker, run=run)
