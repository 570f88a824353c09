"""Whether a sweep still counts. Nothing else decides that.

It counts if every apiserver that has served since it began wrote with the present key, and etcd has not gone
back. A change that puts the first in doubt voids it. One that puts only the second in doubt interrupts it,
and it goes on from the mark that is then in etcd.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from service.keys import canary
from service.keys.canary import Marking
from service.keys.keyring import Keyring
from service.rotation.gate import Evidence, Verdict
from service.rotation.snapshot import SweepReport
from service.workloads.replicas import Replicas

FRESH_SECONDS = 60  # how long a finished sweep may wait for the gate
_RUNS_KEPT = 16

Servers = frozenset[tuple[str, int]]  # pods' uids and restarts


@dataclass(frozen=True, slots=True)
class Basis:
    """What must hold still. Each part only moves forward, so a change that was undone still shows."""

    target: tuple[str, str]  # the config's hash, and in Reload the Secret's version
    gaps: int
    key_ids: tuple[tuple[str, str], ...] | None  # None while the gate is shut

    @classmethod
    def of(cls, replicas: Replicas, target: tuple[str, str], verdict: Verdict) -> "Basis":
        return cls(
            target, replicas.watched.gaps, tuple(sorted(verdict.key_ids.items())) if verdict.open else None
        )


CHANGES = {
    "target": "the config was changed",
    "gaps": "the watch on pods was broken, and may have missed one",
    "key_ids": "a KMS plugin's key_id changed",
}


@dataclass(frozen=True, slots=True)
class Sweep:
    basis: Basis
    began: float
    salt: str  # keeps the marks of a sweep that was voided from being taken for this one's
    accounted: frozenset[str]  # uids of pods that are proven to be on the revision, or had gone before
    # Of its present run. It has none while it is interrupted.
    servers: Servers = frozenset()
    access: bytes | None = None
    tokens: tuple[str, ...] = ()  # on the marks of its runs; none without the canary
    has_marked: bool = False  # one of them got far enough to have left one

    @classmethod
    def begin(cls, basis: Basis, replicas: Replicas, clock: float, salt: str) -> "Sweep":
        return cls(basis, clock, salt, frozenset(_pods_seen(replicas)))

    def proving(self, replicas: Replicas, proven: Collection[str]) -> "Sweep":
        return replace(self, accounted=self.accounted.union(proven).intersection(_pods_seen(replicas)))

    def why_void(
        self, now: Basis, replicas: Replicas, wrong: Collection[str], report: SweepReport | None, clock: float
    ) -> str | None:
        """What is not known now voids nothing, as when the sweep's own load makes a pod unready."""
        for part, why in CHANGES.items():
            if getattr(now, part) not in (None, getattr(self.basis, part)):
                return why
        for name in wrong:
            return f"{name} is on another config"
        present = {pod.metadata.uid for pod in replicas.pods} | {
            pod.metadata.uid for pod in replicas.watched.cached
        }
        if set(replicas.watched.arrivals) - self.accounted - present:
            return "a pod came and went before its config could be checked"
        if report and report.whole_at is not None and clock - report.whole_at > FRESH_SECONDS:
            return f"the gate did not open within {FRESH_SECONDS} s of its end"
        return None

    def why_interrupted(self, replicas: Replicas, access: bytes | None) -> str | None:
        if not self.servers <= servers(replicas):  # every restore of etcd restarts them
            return "an apiserver left or restarted"
        if access not in (None, self.access):  # a run keeps its credentials, and would retry them for ever
            return (
                "the guest's kubeconfig, its datastore, its resources or the keys that are to leave changed"
            )
        return None

    def running(self, replicas: Replicas, access: bytes | None, marking: Marking | None) -> "Sweep":
        tokens = (*self.tokens, marking.token)[-_RUNS_KEPT:] if marking else ()
        return replace(self, servers=servers(replicas), access=access, tokens=tokens)

    def marking(self, ring: Keyring, replicas: Replicas, evidence: Evidence) -> Marking:
        """A new leader has watched nothing, so it gets the same token only if nothing at all has changed.

        A pod that came and went meanwhile has left its identity Lease.
        """
        metadata = replicas.workload.metadata
        leases = (
            evidence.leases
            if isinstance(evidence.leases, str)
            else sorted(each.name for each in evidence.leases)
        )
        pods = (metadata.uid, metadata.generation, sorted(servers(replicas)), leases)
        token = canary.digest(
            self.salt, ring.mark, ring.swept_at, self.basis.target, self.basis.key_ids, pods
        )
        entries = ring.resources.values()
        return Marking(
            token,
            frozenset(self.tokens),
            keys_before=tuple(dict.fromkeys(key for entry in entries for key in entry.configured)),
            keys_after=tuple(dict.fromkeys(entry.write for entry in entries)),
            if_gone="its mark is gone from etcd, as after a restore" * self.has_marked,
            if_unfinished="the workload or its pods changed while no one was sweeping" * (not self.salt),
            last=ring.mark,
            served=ring.served,
        )


def servers(replicas: Replicas) -> Servers:
    return frozenset((pod.metadata.uid, pod.restarts) for pod in replicas.pods if not pod.status.finished)


def _pods_seen(replicas: Replicas) -> set[str]:
    return {*replicas.watched.arrivals, *(pod.metadata.uid for pod in replicas.pods)}
