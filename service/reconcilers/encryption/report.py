"""Tells of a rotation in Events and metrics."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from prometheus_client import Histogram

from service.api.blockers import Reason
from service.api.meta import ObjectKey
from service.fleet import standing
from service.keys import sealing
from service.keys.key import PLAINTEXT
from service.keys.keyring import Phase
from service.kube.resources import Resource
from service.reconcilers.encryption.shell import Subject
from service.rotation.status import NOT_CHECKED, Notice, Status
from service.runtime.manager import Manager
from service.runtime.metrics import Family, Sample

PHASE = Family("planekeeper_rotation_phase", "1 for the phase that the rotation is in.")
PHASE_SECONDS = Family("planekeeper_rotation_phase_seconds", "Time in the present phase.", age=True)
KEY_AGE = Family("planekeeper_key_age_seconds", "The age of the active key, or of its version.", age=True)
DUE = Family("planekeeper_rotation_due_timestamp_seconds", "When the schedule wants a new key.")
READY = Family("planekeeper_ready", "1 if the wanted key is active and everything is swept.")
ENCRYPTED = Family("planekeeper_encrypted", "1 if every Secret has been shown to be under a key.")
STALLED = Family("planekeeper_stalled", "1 if someone has to change something.")
PAUSED = Family("planekeeper_paused", "1 if paused.")
BLOCKERS = Family("planekeeper_gate_blockers", "What the rotation is waiting for, by reason.")
TERMINATING = Family("planekeeper_terminating_pods", "Apiserver pods with a deletionTimestamp.")
TERMINATING_SECONDS = Family(
    "planekeeper_terminating_pod_seconds", "How long the oldest has been seen terminating.", age=True
)
SWEEP_DONE = Family("planekeeper_sweep_objects_done", "Objects of the resource being swept that are done.")
SWEEP_REMAINING = Family("planekeeper_sweep_objects_remaining", "Objects of that resource still to do.")
VERIFIED = Family("planekeeper_verified", "1 if the last check of the idle guest passed, 0 if it failed.")
VERIFIED_AT = Family("planekeeper_last_verified_timestamp_seconds", "When a check last passed.")
ESCROWED = Family("planekeeper_escrowed", "1 if the guest's etcd is known to hold every key, sealed.")
UNVERIFIABLE = Family("planekeeper_unverifiable", "1 while the guest should be checked, and cannot be.")
FAILURES = Family("planekeeper_rotation_failures_total", "Times that a rotation stalled or its sweep failed.")

_MAX_EVENTS = 10  # a guest decides how many ghosts it shows, and all guests share the backlog of Events


@dataclass(slots=True)
class _Tally:
    failures: int = 0
    failing: bool = False
    verified: bool | None = None
    verified_at: float | None = None
    unverifiable: bool = False
    terminating_since: dict[str, float] = field(default_factory=dict)


class Reporter:
    def __init__(self, manager: Manager, resource: Resource, durations: Histogram) -> None:
        self._events, self._metrics = manager.events, manager.object_metrics
        self._resource, self._durations = resource, durations
        self._tallies: dict[ObjectKey, _Tally] = {}

    def failures(self, key: ObjectKey) -> int:
        return self._tallies[key].failures

    def report(self, subject: Subject, status: Status) -> None:
        tally = self._tallies.setdefault(subject.object.key, _Tally())
        tally.failures += status.failing and not tally.failing
        tally.failing = status.failing
        if check := status.verification:
            tally.verified = check.passed
            tally.verified_at = check.time.timestamp() if check.passed else tally.verified_at
        tally.unverifiable = _is_unverifiable(subject, status, before=tally.unverifiable)
        now = datetime.now(UTC).timestamp()
        tally.terminating_since = {uid: tally.terminating_since.get(uid, now) for uid in status.terminating}
        self._metrics.set(self._resource.kind, subject.object.key, self._samples(subject, status, tally))
        blockers = status.blockers[:_MAX_EVENTS]
        self.announce(subject, (Notice(each.reason, each.message, each.reason.stalls) for each in blockers))

    def forget(self, key: ObjectKey) -> None:
        self._tallies.pop(key, None)
        self._metrics.forget(self._resource.kind, key)

    def announce(self, subject: Subject, notices: Iterable[Notice]) -> None:
        for notice in notices:
            if subject.request.paused and not notice.warning:
                continue
            emit = self._events.warning if notice.warning else self._events.normal
            emit(self._resource, subject.object, notice.reason, notice.message)
            if notice.rotation_seconds is not None:
                self._durations.observe(notice.rotation_seconds)

    def _samples(self, subject: Subject, status: Status, tally: _Tally) -> Iterator[Sample]:
        kind = {"kind": self._resource.kind}
        yield Sample(READY, bool(status.ready), kind)
        yield Sample(ENCRYPTED, is_encrypted(status), kind)
        yield Sample(STALLED, status.stall is not None, kind)
        yield Sample(PAUSED, subject.request.paused, kind)
        yield Sample(UNVERIFIABLE, tally.unverifiable, kind)
        if status.escrowed.reason != sealing.DISABLED:
            yield Sample(
                ESCROWED, status.escrowed.status == "True", kind | {"reason": status.escrowed.reason}
            )
        yield Sample(FAILURES, tally.failures, kind)
        yield Sample(TERMINATING, len(tally.terminating_since), kind)
        if tally.terminating_since:
            yield Sample(TERMINATING_SECONDS, min(tally.terminating_since.values()), kind)
        reasons = [blocker.reason.value for blocker in status.blockers]
        for reason in dict.fromkeys(reasons):
            yield Sample(BLOCKERS, reasons.count(reason), kind | {"reason": reason})
        if ring := status.ring:
            yield Sample(PHASE, 1, kind | {"phase": ring.phase.value})
            yield Sample(PHASE_SECONDS, ring.phase_since.timestamp(), kind)
            if since := (active := ring.keys[ring.active]).since:
                yield Sample(KEY_AGE, since.timestamp(), kind | {"provider": active.provider})
        for family, value in ((VERIFIED, tally.verified), (VERIFIED_AT, tally.verified_at)):
            if value is not None:
                yield Sample(family, value, kind)
        if status.due:
            yield Sample(DUE, status.due.timestamp(), kind)
        if progress := status.progress:
            yield Sample(SWEEP_DONE, progress.done, kind)
            yield Sample(SWEEP_REMAINING, progress.total - progress.done, kind)


def is_encrypted(status: Status) -> bool:
    """It stays true through a rotation from one key to another."""
    if (ring := status.ring) is None or ring.swept_at is None or status.is_out_of_hand:
        return False
    secrets = ring.entry("secrets")
    was_plaintext = PLAINTEXT.id in secrets.read and secrets.earlier[0] == PLAINTEXT.id
    moving = ring.phase in (Phase.WRITE_PROMOTE, Phase.MIGRATING)
    return secrets.write != PLAINTEXT.id and not (was_plaintext and moving)


def _is_unverifiable(subject: Subject, status: Status, *, before: bool) -> bool:
    if status.waits_for(Reason.ATTESTATION_FAILED, Reason.GUEST_UNREACHABLE):
        return True
    if status.ring and status.ring.phase is not Phase.IDLE:
        return False
    check = status.verification or subject.request.verification  # a new leader's first may be far off
    verified = check.condition if check else None
    if verified is None or verified.reason == NOT_CHECKED:
        return before  # or pods that keep restarting would keep the alert from firing
    return standing.is_unverifiable(verified)
