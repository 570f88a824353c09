"""What an owner wants of its workload, whichever API it said it in."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from service.api.blockers import Blocker
from service.api.meta import span
from service.census.datastore import Check, Datastore
from service.keys.key import Key
from service.keys.keyring import Keyring, Owner, Phase
from service.keys.wish import Wish
from service.rotation.hooks import Hook, Run
from service.rotation.window import Window

_MAX_SPREAD = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Schedule:
    every: timedelta
    spread: float = 0  # from 0 to 1: this workload's place among those that fall due together

    @classmethod
    def parse(cls, every: str, seed: str) -> "Schedule":
        return cls(span(every), zlib.crc32(seed.encode()) / 2**32)

    def due(self, ring: Keyring) -> datetime:
        """When a new key is due."""
        return self._after(ring.key_since)

    def next_start(self, ring: Keyring) -> datetime:
        """A key that we cannot replace gets a sweep at each interval instead, and stays overdue."""
        return self._after(ring.key_since if ring.keys[ring.active].generated else ring.rotated_at)

    def _after(self, last: datetime) -> datetime:
        return last + self.every + self.spread * min(self.every / 10, _MAX_SPREAD)


@dataclass(frozen=True, slots=True)
class Intent(Wish):
    """The wish, and when it may be carried out."""

    owner: Owner
    trigger: str = ""
    schedule: Schedule | None = None
    hold_before: frozenset[Phase] = frozenset()
    approvals: frozenset[str] = frozenset()
    window: Window | Blocker | None = None  # a blocker says why it is invalid
    passes_window: bool = False  # for `trigger`
    hooks: tuple[Hook, ...] = ()
    hook_runs: Mapping[str, Run] = field(default_factory=dict)  # by Job, for the phases that can come next
    datastore: Datastore | None = None
    # Why there is no `key`. With one, a rotation past ReadOnlyDeploy goes on; with none, it stands still.
    refusal: Blocker | None = None

    @property
    def wish(self) -> str:
        """Differs for each thing that a rotation can be asked to bring about."""
        return repr((self.key.id if isinstance(self.key, Key) else self.key, self.resources, self.trigger))

    def census(self, ring: Keyring) -> Check | None:
        """What etcd has to show at the end of a sweep. None without a datastore."""
        return Check.of(ring, self, self.datastore)

    def job_name(self, hook: Hook, ring: Keyring | None) -> str:
        return hook.job_name(ring, self.owner, self.wish)

    def waits_before(self, phase: Phase) -> bool:
        return phase in self.hold_before or any(hook.before is phase for hook in self.hooks)

    def at_open_hours(self, moment: datetime) -> datetime:
        return self.window.open_from(moment) if isinstance(self.window, Window) else moment

    def unhindered(self) -> "Intent":
        """For a look ahead, past all that only delays a start or needs a Job or etcd to answer."""
        window = self.window if isinstance(self.window, Blocker) else None
        holds = self.hold_before - {Phase.READ_ONLY_DEPLOY}
        return replace(self, window=window, hooks=(), hold_before=holds, datastore=None)

    def refused(self, why: Blocker) -> "Intent":
        return replace(self, key=None, refusal=why)
