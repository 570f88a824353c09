"""What a reconcile has to say, whichever API it is said in."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from service.api.blockers import Blocker, Reason
from service.api.meta import Condition
from service.api.policy import Progress, Vanished
from service.keys import sealing
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Keyring

NOT_CHECKED, UNASKED = "NotChecked", "AttestationDisabled"
_NO_DOUBT = (NOT_CHECKED, UNASKED, Reason.PAUSED)


@dataclass(frozen=True, slots=True)
class Notice:
    """Becomes an Event."""

    reason: str
    message: str
    warning: bool = False
    rotation_seconds: float | None = None  # of the rotation whose completion it tells of


@dataclass(frozen=True, slots=True)
class Verification:
    """A check of a guest."""

    passed: bool | None  # None: it could not be told
    reason: str
    message: str
    time: datetime
    state: str = ""  # a digest of the spec, the pods and the config that it was about

    @property
    def condition(self) -> Condition:
        return Condition(
            "Verified", "Unknown" if self.passed is None else str(self.passed), self.reason, self.message
        )


def unconfirmed(result: Verification | None) -> Verification | None:
    """The check, if it failed or could not tell. One that was not made leaves no doubt."""
    return result if result and not result.passed and result.reason not in _NO_DOUBT else None


@dataclass(frozen=True, slots=True)
class Status:
    ring: Keyring | None = None  # as stored now; None if there is none, or it could not be read
    settled: bool = False  # the wanted key is active, swept, and the gate has opened on the final config
    blockers: Sequence[Blocker] = ()
    progress: Progress | None = None
    writes_as_asked: bool = False  # so no other rotation waits its turn
    due: datetime | None = None  # when the schedule wants a new key
    next_start: datetime | None = None
    verification: Verification | None = None  # None: there is no news of it
    unconfirmed: Verification | None = None  # a check since it settled, which failed or could not tell
    escrowed: Condition = sealing.NOT_CHECKED
    returned: Sequence[Key] = ()  # revoked, and found in a config that we may not touch while paused
    restarted: str = ""  # why the sweep began again
    vanished: tuple[Vanished, ...] = ()
    terminating: tuple[str, ...] = ()  # pods' uids
    notices: Sequence[Notice] = ()

    @property
    def ready(self) -> bool | None:
        """None while there is nothing to do, but the guest does not show that all is well."""
        return None if self.settled and self.unconfirmed else self.settled

    @property
    def stall(self) -> Blocker | None:
        return next((blocker for blocker in self.blockers if blocker.reason.stalls), None)

    @property
    def is_out_of_hand(self) -> bool:
        """Whether the pods may be on any config, as one could not be read, adopted or repaired."""
        check = unconfirmed(self.verification)
        return bool(check and (self.stall or check.reason == Reason.CONFIG_NOT_LOADED))

    @property
    def failing(self) -> bool:
        return bool(self.stall) or self.waits_for(Reason.SWEEP_FAILED)

    def waits_for(self, *reasons: Reason) -> bool:
        return any(blocker.reason in reasons for blocker in self.blockers)

    @property
    def message(self) -> str:
        """One sentence on where things stand."""
        ring = self.ring
        if blocker := self.stall or next(iter(self.blockers), None):
            return blocker.message
        if self.progress:
            again = f", again from the start: {self.restarted}" if self.restarted else ""
            return f"Rewriting {self.progress.resource}{again}"
        if self.settled and self.unconfirmed:
            return f"The guest's last check did not pass: {self.unconfirmed.message}"
        if ring and self.settled:
            return _at_rest(ring)
        return f"Phase {ring.phase}" if ring else "Starting"


def _at_rest(ring: Keyring) -> str:
    if ring.active == PLAINTEXT.id:
        return "Stored objects are in plaintext"
    by_key: dict[str, list[str]] = {}
    for pattern, entry in ring.resources.items():
        key = ring.keys[entry.write].base
        by_key.setdefault("in plaintext" if key == PLAINTEXT else f"under {key.ref}", []).append(pattern)
    said = "Stored objects are " + "; ".join(f"{key} for {', '.join(names)}" for key, names in by_key.items())
    if ring.etcd and ring.etcd.unswept:
        said += ", except for some that no sweep reaches: see status.datastore"
    if ring.entry("secrets").write != PLAINTEXT.id:
        return said
    return f"Secrets are in plaintext: to encrypt them, list secrets in spec.resources with the rest. {said}"
