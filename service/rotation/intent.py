"""What an owner wants of its workload, whichever API it said it in."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime, timedelta

from service.api.meta import span
from service.etcd.values import Access
from service.rotation.blockers import Blocker
from service.rotation.hooks import Hook, Run
from service.rotation.keyring import Keyring, Owner, Phase
from service.rotation.keys import Generated, Key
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
class Datastore:
    """The guest's etcd."""

    access: Access | Blocker
    prefix: str  # with a slash at each end
    source: str  # a digest of the endpoints and the prefix
    erase: bool = False
    elsewhere: tuple[str, ...] = ()  # resources that the apiserver keeps in another etcd

    @property
    def digest(self) -> bytes:
        """Of the credentials too."""
        return hashlib.sha256(repr(astuple(self)).encode()).digest()


@dataclass(frozen=True, slots=True)
class Intent:
    owner: Owner
    # A local key with no name stands for any key with its bytes. None asks for no new key.
    key: Key | Generated | None
    resources: tuple[str, ...] | None = None  # None: what is encrypted already, else secrets
    trigger: str = ""
    schedule: Schedule | None = None
    hold_before: frozenset[Phase] = frozenset()
    approvals: frozenset[str] = frozenset()
    previous_keys_limit: int = 1
    keep_keys: frozenset[str] = frozenset()  # by name
    revoked_keys: frozenset[str] = frozenset()  # by name
    window: Window | Blocker | None = None  # a blocker says why it is invalid
    passes_window: bool = False  # for `trigger`
    hooks: tuple[Hook, ...] = ()
    hook_runs: Mapping[str, Run] = field(default_factory=dict)  # by Job, for the phases that can come next
    datastore: Datastore | None = None
    # Why there is no `key`. With one, a rotation past ReadOnlyDeploy goes on; with none, it stands still.
    refusal: Blocker | None = None

    # HyperShift's layout: key names are fixed, a config has room for two keys, and plaintext stays readable.
    fixed_layout: bool = False
    backup_keys: tuple[Key, ...] = ()  # readable until the first whole sweep

    @property
    def wish(self) -> str:
        """Differs for each thing that a rotation can be asked to bring about."""
        return repr((self.key.id if isinstance(self.key, Key) else self.key, self.resources, self.trigger))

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
