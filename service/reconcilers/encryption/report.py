"""Tells of a rotation in conditions, Events and metrics."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from prometheus_client import Histogram

from service.api.meta import Condition, ObjectKey
from service.kube.resources import Resource
from service.reconcilers.encryption.outcome import Outcome
from service.reconcilers.encryption.subject import Subject
from service.rotation.blockers import Reason
from service.rotation.keyring import COMPLETED, Keyring, Phase, Rotation
from service.runtime.manager import Manager
from service.runtime.metrics import Family, Sample

PHASE = Family("planekeeper_rotation_phase", "1 for the phase that the rotation is in.")
PHASE_SECONDS = Family("planekeeper_rotation_phase_seconds", "Time in the present phase.", age=True)
KEY_AGE = Family("planekeeper_key_age_seconds", "Time since the active key entered the keyring.", age=True)
DUE = Family("planekeeper_rotation_due_timestamp_seconds", "When the next scheduled rotation is due.")
READY = Family("planekeeper_ready", "1 if the wanted key is active and everything is swept.")
STALLED = Family("planekeeper_stalled", "1 if someone has to change something.")
PAUSED = Family("planekeeper_paused", "1 if paused.")
BLOCKERS = Family("planekeeper_gate_blockers", "What the rotation is waiting for, by reason.")
TERMINATING = Family("planekeeper_terminating_pods", "Apiserver pods with a deletionTimestamp.")
TERMINATING_SECONDS = Family(
    "planekeeper_terminating_pod_seconds", "How long the oldest has been seen terminating.", age=True
)
SWEEP_DONE = Family("planekeeper_sweep_objects_done", "Objects of the resource being swept that are done.")
SWEEP_REMAINING = Family("planekeeper_sweep_objects_remaining", "Objects of that resource still to do.")
FAILURES = Family("planekeeper_rotation_failures_total", "Times that a rotation stalled or its sweep failed.")

_MAX_EVENTS = 10  # a guest decides how many ghosts it shows, and all guests share the backlog of Events
_UNDER_WAY = {
    Phase.READ_ONLY_DEPLOY: "ReadOnlyRolloutInProgress",
    Phase.WRITE_PROMOTE: "WritePromotionInProgress",
    Phase.MIGRATING: "ReEncryptionInProgress",
}


def describe(outcome: Outcome) -> str:
    """One sentence on where things stand."""
    ring = outcome.ring
    if blocker := outcome.stall or next(iter(outcome.blockers), None):
        return blocker.message
    if progress := outcome.progress:
        return f"Rewriting {progress.resource}"
    if ring and outcome.settled:
        return f"Stored objects are under {ring.keys[ring.active].ref}".replace(
            "under plaintext", "in plaintext"
        )
    return f"Phase {ring.phase}" if ring else "Starting"


def up_to_date_condition(outcome: Outcome) -> Condition:
    """HyperShift's condition, with its reasons."""
    ring, status = outcome.ring, "False"
    failing = outcome.stall or any(blocker.reason is Reason.SWEEP_FAILED for blocker in outcome.blockers)
    # Retiring only drops keys that nothing is stored under any more.
    retiring = ring and not ring.sweep_owed and ring.phase in (Phase.MIGRATING, Phase.RETIRING)
    if failing:
        reason = "ReEncryptionFailed"
    elif outcome.settled or retiring:
        status, reason = "True", "ReEncryptionCompleted"
    elif ring is None or ring.phase is Phase.IDLE or (ring.phase is Phase.MIGRATING and not outcome.progress):
        reason = "ReEncryptionWaitingForKASConvergence"
    else:
        reason = _UNDER_WAY.get(ring.phase, "ReEncryptionWaitingForKASConvergence")
    return Condition("EtcdDataEncryptionUpToDate", status, reason, describe(outcome))


@dataclass(slots=True)
class _Tally:
    failures: int = 0
    failing: bool = False
    terminating_since: dict[str, float] = field(default_factory=dict)


class Reporter:
    def __init__(self, manager: Manager, resource: Resource, durations: Histogram) -> None:
        self._events, self._metrics = manager.events, manager.object_metrics
        self._resource, self._durations = resource, durations
        self._tallies: dict[ObjectKey, _Tally] = {}

    def failures(self, key: ObjectKey) -> int:
        return self._tallies[key].failures

    def report(self, subject: Subject, outcome: Outcome) -> None:
        tally = self._tallies.setdefault(subject.object.key, _Tally())
        failing = bool(outcome.stall) or any(b.reason is Reason.SWEEP_FAILED for b in outcome.blockers)
        tally.failures += failing and not tally.failing
        tally.failing = failing
        now = datetime.now(UTC).timestamp()
        uids = (pod.metadata.uid for pod in outcome.pods if pod.terminating)
        tally.terminating_since = {uid: tally.terminating_since.get(uid, now) for uid in uids}
        self._metrics.set(self._resource.kind, subject.object.key, self._samples(subject, outcome, tally))
        if not subject.paused:
            self._announce(subject, outcome)

    def forget(self, key: ObjectKey) -> None:
        self._tallies.pop(key, None)
        self._metrics.forget(self._resource.kind, key)

    def _announce(self, subject: Subject, outcome: Outcome) -> None:
        about, before, ring = (self._resource, subject.object), outcome.before, outcome.ring
        if ring and ring is not before:
            if adopted := _adopted(before, ring):
                self._events.normal(*about, "KeysAdopted", f"Adopted {adopted}")
            for rotation in _ended(before, ring):
                self._events.normal(
                    *about, f"Rotation{rotation.state}", f"From {rotation.from_} to {rotation.to}"
                )
                if rotation.state == COMPLETED and rotation.completion_time:
                    self._durations.observe(
                        (rotation.completion_time - rotation.started_time).total_seconds()
                    )
            if ring.phase is not (before.phase if before else Phase.IDLE):
                key = ring.keys[ring.target or ring.active].ref
                self._events.normal(
                    *about, ring.phase, f"Entered {ring.phase} for {key}, at serial {ring.serial}"
                )
        for blocker in outcome.blockers[:_MAX_EVENTS]:
            emit = self._events.warning if blocker.reason.stalls else self._events.normal
            emit(*about, blocker.reason, blocker.message)

    def _samples(self, subject: Subject, outcome: Outcome, tally: _Tally) -> Iterator[Sample]:
        kind = {"kind": self._resource.kind}
        yield Sample(READY, outcome.settled, kind)
        yield Sample(STALLED, outcome.stall is not None, kind)
        yield Sample(PAUSED, subject.paused, kind)
        yield Sample(FAILURES, tally.failures, kind)
        yield Sample(TERMINATING, len(tally.terminating_since), kind)
        if tally.terminating_since:
            yield Sample(TERMINATING_SECONDS, min(tally.terminating_since.values()), kind)
        reasons = [blocker.reason.value for blocker in outcome.blockers]
        for reason in dict.fromkeys(reasons):
            yield Sample(BLOCKERS, reasons.count(reason), kind | {"reason": reason})
        if ring := outcome.ring:
            yield Sample(PHASE, 1, kind | {"phase": ring.phase.value})
            yield Sample(PHASE_SECONDS, ring.phase_since.timestamp(), kind)
            if (active := ring.keys[ring.active]).created:
                yield Sample(KEY_AGE, active.created.timestamp(), kind | {"provider": active.provider})
        if outcome.due:
            yield Sample(DUE, outcome.due.timestamp(), kind)
        if progress := outcome.progress:
            yield Sample(SWEEP_DONE, progress.done, kind)
            yield Sample(SWEEP_REMAINING, progress.total - progress.done, kind)


def _adopted(before: Keyring | None, ring: Keyring) -> str:
    known = {"identity", *(before.keys if before else ())}
    new = (key for id_, key in ring.keys.items() if id_ not in known and key.base.id != ring.target)
    return ", ".join(str(key.ref) for key in new)


def _ended(before: Keyring | None, ring: Keyring) -> list[Rotation]:
    return [r for r in ring.history if r.completion_time and r not in (before.history if before else ())]
