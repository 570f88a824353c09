"""What a phase waits for besides the gate: an approval, the window, a slot and hooks."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import Json, timestamp
from service.keys.keyring import Keyring, Phase
from service.rotation import hooks
from service.rotation.intent import Intent


class Deferred(Blocked):
    """A first contact has to wait, and so must write nothing: taking a workload over restarts it too."""

    def __init__(self, waits: "Waits") -> None:
        super().__init__(waits.blockers[0].reason, waits.blockers[0].message)
        self.blocker, self.waits = waits.blockers[0], waits


@dataclass(slots=True)
class Waits:
    """Of one decision. Each method returns whether the phase has to wait, and notes what for."""

    intent: Intent
    now: datetime
    blockers: list[Blocker] = field(default_factory=list)
    jobs: list[Json] = field(default_factory=list)  # to create

    def for_approval(self, phase: Phase, occasion: str) -> bool:
        """The token is tied to `occasion`, so that one left on the object does not pass the next rotation."""
        token = f"{phase}-{hashlib.sha256(occasion.encode()).hexdigest()[:8]}"
        if phase not in self.intent.hold_before or token in self.intent.approvals:
            return False
        return self._on(Blocker(Reason.AWAITING_APPROVAL, f"{phase} waits for `planekeeper approve`", token))

    def for_owner(self, doubts: list[Blocker]) -> bool:
        self.blockers += doubts
        return bool(doubts)

    def for_window(self) -> bool:
        window = self.intent.window
        if window is None:
            return False
        if isinstance(window, Blocker):
            return self._on(window)
        opens = window.open_from(self.now)
        message = f"The window opens at {timestamp(opens)}; `planekeeper rotate --now` passes it once"
        return opens > self.now and self._on(Blocker(Reason.OUTSIDE_WINDOW, message))

    def for_slot(self, *, has_room: bool) -> bool:
        message = "The limit on rotations at once has been reached"
        return not has_room and self._on(Blocker(Reason.AWAITING_SLOT, message))

    def for_hooks(self, phase: Phase, ring: Keyring | None) -> bool:
        """They run one after another."""
        for hook in self.intent.hooks:
            if hook.before is phase and str(hook) not in (ring.hooks_done if ring else ()):
                name = self.intent.job_name(hook, ring)
                # It has not been read if the phase changed in this very decision.
                run = self.intent.hook_runs.get(name) or hooks.Run(hooks.waiting(hook, name))
                if run.blocker:
                    self.jobs += [run.to_create] if run.to_create else []
                    return self._on(run.blocker)
        return False

    def _on(self, blocker: Blocker) -> bool:
        self.blockers.append(blocker)
        return True


def with_hooks_done(ring: Keyring, intent: Intent) -> Keyring:
    """So that a Job which is cleaned away is not made again. In Idle the Job itself is the only record."""
    if ring.phase is Phase.IDLE:
        return ring
    runs = ((hook, intent.hook_runs.get(intent.job_name(hook, ring))) for hook in intent.hooks)
    done = [str(hook) for hook, run in runs if run and not run.blocker and str(hook) not in ring.hooks_done]
    return replace(ring, hooks_done=(*ring.hooks_done, *done)) if done else ring
