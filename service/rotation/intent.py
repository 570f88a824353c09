"""What an owner wants of its workload, and when, whichever API it said so in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from service.api.blockers import Blocker
from service.api.window import Schedule, Window
from service.census.datastore import Check, Datastore
from service.keys import targets
from service.keys.key import Key
from service.keys.keyring import Keyring, Owner, Phase
from service.keys.wish import Wish
from service.workloads.hooks import Hook, Run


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
    refusal: Blocker | None = (
        None  # why there is no `key`. A rotation whose key writes already still finishes
    )

    @property
    def stands_still(self) -> bool:
        """No key is asked for, so no work begins or goes on."""
        return self.key is None and self.refusal is None

    @property
    def request_id(self) -> str:
        """Differs for each thing that a rotation can be asked to bring about."""
        return repr((self.key.id if isinstance(self.key, Key) else self.key, self.resources, self.trigger))

    def triggers(self, ring: Keyring) -> bool:
        """A policy that is applied from Git lacks the trigger that `rotate` wrote, and asks for nothing."""
        return self.trigger not in ("", ring.trigger)

    def is_met_by(self, ring: Keyring) -> bool:
        """Whether each resource writes with the key that is asked for, and no new one is."""
        key = self.key and targets.wanted_key(ring, self.key, entropy=bytes)  # a new one is only compared
        return not (key and (self.triggers(ring) or targets.changes(ring, self, key)))

    def census(self, ring: Keyring) -> Check | None:
        """What etcd has to show at the end of a sweep. None without a datastore."""
        return Check.of(ring, self, self.datastore)

    def erasure_token(self, ring: Keyring) -> bytes:
        """An erasure counts only for the sweep and the datastore that it began with."""
        return f"{ring.swept_at}/{ring.mark}".encode() + (self.datastore.digest if self.datastore else b"")

    def job_name(self, hook: Hook, ring: Keyring | None) -> str:
        return hook.job_name(ring, self.owner, self.request_id)

    def waits_before(self, phase: Phase) -> bool:
        return phase in self.hold_before or any(hook.before is phase for hook in self.hooks)

    def next_start(self, ring: Keyring) -> datetime | None:
        """A key that we cannot replace gets a sweep at each interval instead, and stays overdue."""
        last = ring.key_since if ring.keys[ring.active].generated else ring.rotated_at
        window = self.window if isinstance(self.window, Window) else None
        return self.schedule.start(last, window) if self.schedule else None

    def at_open_hours(self, moment: datetime) -> datetime:
        return self.window.open_from(moment) if isinstance(self.window, Window) else moment

    def unhindered(self) -> "Intent":
        """For `plan`, which looks past all that only delays a start or needs a Job or etcd to answer."""
        window = self.window if isinstance(self.window, Blocker) else None
        holds = self.hold_before - {Phase.READ_ONLY_DEPLOY}
        return replace(self, window=window, hooks=(), hold_before=holds, datastore=None)

    def refused(self, why: Blocker) -> "Intent":
        return replace(self, key=None, refusal=why)
