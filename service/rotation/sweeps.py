"""Whether a sweep still counts. Nothing else decides that."""

from dataclasses import dataclass

from service.rotation.gate import Verdict
from service.rotation.snapshot import Replicas, SweepReport

FRESH_SECONDS = 60  # how long a finished sweep may wait for the gate


@dataclass(frozen=True, slots=True)
class Basis:
    """What must hold still from a sweep's start until it is acted on.

    Each part only ever moves forward, so a change that was undone in between still shows.
    """

    target: tuple[str, int, str]  # the workload's uid and generation, and in Reload the Secret's version
    pods: frozenset[tuple[str, int]]  # their uids and restarts
    arrivals: int  # pods that the watch saw appear, which covers one that came and went
    key_ids: tuple[tuple[str, str], ...] | None  # None while the gate is shut
    access: bytes | None  # a sweep keeps its credentials, and would retry expired ones for ever

    @classmethod
    def of(cls, replicas: Replicas, target_version: str, access: bytes | None, verdict: Verdict) -> "Basis":
        metadata = replicas.workload.metadata
        return cls(
            (metadata.uid, metadata.generation, target_version),
            frozenset((pod.metadata.uid, pod.restarts) for pod in replicas.pods if not pod.status.finished),
            replicas.watched.arrivals,
            tuple(sorted(verdict.key_ids.items())) if verdict.open else None,
            access,
        )


CHANGES = {
    "target": "the workload or its config changed",
    "pods": "an apiserver left or restarted",
    "arrivals": "a pod appeared",
    "key_ids": "a KMS plugin's key_id changed",
    "access": "the guest's kubeconfig changed",
}


def why_void(began: Basis, now: Basis, report: SweepReport, clock: float) -> str | None:
    """What is not known now voids nothing, as when the sweep's own load makes a pod unready for a moment."""
    for part, why in CHANGES.items():
        if getattr(now, part) not in (None, getattr(began, part)):
            return why
    if report.whole_at is not None and clock - report.whole_at > FRESH_SECONDS:
        return f"the gate did not open within {FRESH_SECONDS} s of its end"
    return None
