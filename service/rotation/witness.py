"""What must hold still for a sweep to count."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from service.rotation.gate import Evidence, Verdict


@dataclass(frozen=True, slots=True)
class Witness:
    """Taken from uncached reads at a sweep's start and again at its end. If they differ, it is void.

    Each part only ever moves forward, so a change that was undone in between still shows.
    """

    workload: tuple[str, int]  # its uid and generation
    target_version: str  # of the Secret, in Reload
    keyring_version: str
    pods: frozenset[tuple[str, int]]  # their uids and restarts
    arrivals: int  # pods that the watch saw appear, which covers one that came and went
    key_ids: Mapping[str, str] | None  # None while the gate is shut

    @classmethod
    def of(cls, evidence: Evidence, verdict: Verdict, target: str, keyring: str, arrivals: int) -> "Witness":
        metadata = evidence.workload.metadata
        pods = frozenset((pod.metadata.uid, pod.restarts) for pod in evidence.active)
        key_ids = verdict.key_ids if verdict.open else None
        return cls((metadata.uid, metadata.generation), target, keyring, pods, arrivals, key_ids)

    def voids(self, start: "Witness") -> bool:
        """A gate that shuts for a moment, as when the sweep's load makes a pod unready, voids nothing."""
        return replace(self, key_ids=start.key_ids if self.key_ids is None else self.key_ids) != start
