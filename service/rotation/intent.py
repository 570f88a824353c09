"""What an owner wants of its workload, whichever API it said it in."""

import zlib
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from service.rotation.blockers import Blocker
from service.rotation.keyring import Keyring, Owner, Phase
from service.rotation.keys import Generated, Key

_MAX_SPREAD = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Schedule:
    every: timedelta
    spread: float = 0  # from 0 to 1: this workload's place among those that fall due together

    @classmethod
    def parse(cls, every: str, seed: str) -> "Schedule":
        unit = {"m": timedelta(minutes=1), "h": timedelta(hours=1), "d": timedelta(days=1)}[every[-1]]
        return cls(int(every[:-1]) * unit, zlib.crc32(seed.encode()) / 2**32)

    def due(self, ring: Keyring) -> datetime:
        """When a new key is due."""
        return self._after(ring.key_since)

    def next_start(self, ring: Keyring) -> datetime:
        """A key that we cannot replace gets a sweep at each interval instead, and stays overdue."""
        return self._after(ring.key_since if ring.keys[ring.active].generated else ring.rotated_at)

    def _after(self, last: datetime) -> datetime:
        return last + self.every + self.spread * min(self.every / 10, _MAX_SPREAD)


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
    # Why there is no `key`. With one, a rotation past ReadOnlyDeploy goes on; with none, it stands still.
    refusal: Blocker | None = None

    # HyperShift's layout: key names are fixed, a config has room for two keys, and plaintext stays readable.
    fixed_layout: bool = False
    backup_keys: tuple[Key, ...] = ()  # readable until the first whole sweep

    def refused(self, why: Blocker) -> "Intent":
        return replace(self, key=None, refusal=why)
