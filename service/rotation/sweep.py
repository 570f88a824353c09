"""Whether a sweep still counts. Nothing else decides that.

It counts if every apiserver that has served since it began wrote with the present key, and etcd has not gone
back. A change that puts the first in doubt voids it. One that puts only the second in doubt interrupts it,
and it goes on from the mark that is then in etcd.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from service.api.blockers import Blocker
from service.api.policy import Progress
from service.census.datastore import Census, Check
from service.keys import canary
from service.keys.canary import Marking
from service.keys.key import PLAINTEXT
from service.keys.keyring import Keyring, Phase
from service.rotation.actions import Action, CancelSweep, StartErasure, StartSweep
from service.rotation.gate import Evidence, Verdict
from service.workloads.delivery import Delivery
from service.workloads.replicas import Replicas

FRESH_SECONDS = 60  # how long a finished sweep may wait for the gate
_RUNS_KEPT = 16

Servers = frozenset[tuple[str, int]]  # pods' uids and restarts


@dataclass(frozen=True, slots=True)
class SweepReport:
    """From the sweep that runs in the background."""

    whole_at: float | None = None
    blockers: Sequence[Blocker] = ()
    progress: Progress | None = None
    mark: str = ""  # the id of the one that it left at its end
    lacks_key: bool = False  # it has met an object that no key in the config can read
    restarted: str = ""  # why it could not go on from the mark, if work was lost by that
    census: Census | None = None


@dataclass(frozen=True, slots=True)
class ErasureReport:
    token: bytes
    failure: str = ""  # of its last try
    left: str | None = None  # once it has ended, what it could not remove


@dataclass(frozen=True, slots=True)
class Basis:
    """What must hold still. Each part only moves forward, so a change that was undone still shows."""

    target: tuple[str, str]  # the config's hash, and in Reload the Secret's version
    gaps: int
    key_ids: tuple[tuple[str, str], ...] | None  # None while the gate is shut

    @classmethod
    def of(cls, replicas: Replicas, delivery: Delivery, verdict: Verdict) -> "Basis":
        key_ids = tuple(sorted(verdict.key_ids.items())) if verdict.open else None
        return cls((delivery.config_hash, delivery.version), replicas.watched.gaps, key_ids)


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

    def marking(
        self, ring: Keyring, patterns: Sequence[str], replicas: Replicas, evidence: Evidence
    ) -> Marking:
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
            if_gone="its mark is gone from etcd, as after a restore" if self.has_marked else "",
            if_unfinished="" if self.salt else "the workload or its pods changed while no one was sweeping",
            last=ring.mark,
            served=ring.served,
            encrypted_before=tuple(patterns),
            encrypted_after=tuple(p for p, entry in ring.resources.items() if entry.write != PLAINTEXT.id),
        )


@dataclass(frozen=True, slots=True)
class Background:
    """The sweep or the erasure that runs behind the reconciles, as far as it still counts."""

    sweep: Sweep | None = None
    voided: str = ""  # why the last sweep does not count, until one does
    report: SweepReport | None = None  # None unless a run of that sweep is going on, or has ended
    erasure: ErasureReport | None = None
    actions: tuple[Action, ...] = ()  # which make it so
    restarts: tuple[str, ...] = ()  # why work was lost

    @classmethod
    def of(cls, sweep: Sweep | None, voided: str, report: SweepReport | ErasureReport | None) -> "Background":
        if isinstance(report, ErasureReport):
            return cls(sweep, voided, erasure=report).interrupted()
        found = cls(sweep, voided, report)
        return found if report and sweep and sweep.servers else found.interrupted()

    def judged(
        self,
        basis: Basis,
        replicas: Replicas,
        access: bytes | None,
        clock: float,
        *,
        proven: Collection[str],
        wrong: Collection[str],
    ) -> "Background":
        """Held against the world as it is now. `proven` and `wrong` are the pods on and off the config."""
        if self.sweep is None:
            return self
        report, sweep = self.report, self.sweep.proving(replicas, proven)
        now = replace(self, sweep=replace(sweep, has_marked=True) if report and report.progress else sweep)
        if report and report.restarted:
            now = now._again(report.restarted)
        if why := sweep.why_void(basis, replicas, wrong, report, clock):
            return now.void(why)
        if report and (why := sweep.why_interrupted(replicas, access)):
            unmarked = f"{why}, and without the canary that may have been a restore"
            return now.interrupted() if sweep.tokens else now.void(unmarked)
        return now

    def following(self, ring: Keyring, *, delivers: bool, is_over: bool) -> "Background":
        """Held against the step that we are about to take. `is_over` if that has used the sweep up."""
        if is_over or ring.phase is not Phase.MIGRATING:
            return self.ended()
        return self.void(CHANGES["target"]) if delivers else self

    def whole(self, check: Check | None) -> SweepReport | None:
        """The report, if every object has just been rewritten, and the census was of the keys that leave."""
        report = self.report
        if report is None or report.whole_at is None:
            return None
        return (
            report
            if check is None or (report.census and report.census.check.digest == check.digest)
            else None
        )

    @property
    def is_working(self) -> bool:
        """Whether its run may yet end by itself."""
        report = self.report
        return bool(report and report.whole_at is None and not (report.census and report.census.stranded))

    def sweeping(self, sweep: Sweep, start: StartSweep) -> "Background":
        return replace(self, sweep=sweep, actions=(*self.actions, start))

    def interrupted(self, why: str = "") -> "Background":
        actions = (*self.actions, CancelSweep(why)) if self.report else self.actions
        sweep = replace(self.sweep, servers=frozenset()) if self.sweep else None
        return replace(self, sweep=sweep, report=None, actions=actions)

    def void(self, why: str) -> "Background":
        return replace(self.interrupted(why), sweep=None)._again(why) if self.sweep else self

    def ended(self) -> "Background":
        return replace(self.interrupted(), sweep=None, voided="")

    def erasing(self, start: StartErasure) -> "Background":
        return replace(self, erasure=ErasureReport(start.token), actions=(*self.actions, start))

    def without_erasure(self) -> "Background":
        return replace(self, erasure=None, actions=(*self.actions, CancelSweep())) if self.erasure else self

    def stopped(self) -> "Background":
        return self.ended().without_erasure()

    def _again(self, why: str) -> "Background":
        return replace(self, voided=why, restarts=(*self.restarts, why))


def access_of(guest: bytes | None, ring: Keyring | None, check: Check | None) -> bytes | None:
    """All that a run of the sweep is given at its start, and would keep for ever."""
    return guest and guest + repr((ring and ring.served, check and check.digest)).encode()


def servers(replicas: Replicas) -> Servers:
    return frozenset((pod.metadata.uid, pod.restarts) for pod in replicas.pods if not pod.status.finished)


def _pods_seen(replicas: Replicas) -> set[str]:
    return {*replicas.watched.arrivals, *(pod.metadata.uid for pod in replicas.pods)}
