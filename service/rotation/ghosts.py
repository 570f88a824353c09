"""Ghosts: apiservers that may still be serving although their pod has gone.

Each apiserver renews an identity Lease, named after its hostname, every 10 s. A renewal outranks any record
of its death. Where a Lease cannot tell a ghost from a pod, only a person can say that it is dead.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from service.api.policy import Vanished
from service.api.workloads import Pod, PodSummary, Workload
from service.workloads.attestation import Attestation
from service.workloads.replicas import Watched

GHOST_SECONDS = 30  # three missed renewals


@dataclass(frozen=True, slots=True)
class Departures:
    """How the workload's former pods ended."""

    exited: frozenset[str] = frozenset()  # hostnames
    just_vanished: tuple[Vanished, ...] = ()  # too recently for a missing Lease to mean anything
    untraceable: tuple[Vanished, ...] = ()  # no Lease can clear them
    unseen: tuple[str, ...] = ()  # gone from the list, and the watch has yet to say how
    all_exited: bool = True  # of those that the watch has seen go

    @classmethod
    def of(
        cls,
        workload: Workload,
        pods: Sequence[Pod],
        watched: Watched,
        clock: float,
        *,
        noted: Iterable[Vanished] = (),
        approvals: frozenset[str] = frozenset(),
        leaseless: bool = False,
    ) -> "Departures":
        """`noted` were untraceable before, which a restarted watch would not know."""
        listed = {pod.metadata.uid for pod in pods}
        gone = sorted(watched.departures, key=lambda departure: departure.at)
        ended: list[Pod | PodSummary] = [departure.pod for departure in gone]
        ended += [pod for pod in pods if pod.status.finished and pod.spec.node_name]
        exits = {pod.spec.hostname_of(pod.name): pod.status.exited for pod in ended}
        untraceable = [
            _vanished(pod)
            for pod in ended
            if not pod.status.exited and (leaseless or workload.reuses_hostnames or pod.spec.fixes_hostname)
        ]
        recent = (_vanished(d.pod) for d in gone if not d.pod.status.exited and clock - d.at < GHOST_SECONDS)
        return cls(
            frozenset(hostname for hostname, exited in exits.items() if exited),
            tuple(pod for pod in recent if pod not in untraceable),
            tuple(pod for pod in dict.fromkeys([*noted, *untraceable]) if pod.uid not in approvals),
            tuple(
                pod.name for pod in watched.cached if pod.metadata.uid not in listed and not pod.status.exited
            ),
            all(each.pod.status.exited for each in gone),
        )

    @property
    def may_serve(self) -> bool:
        """Whether one may still run, where there is no Lease to ask."""
        return bool(self.untraceable or self.unseen) or not self.all_exited


@dataclass(frozen=True, slots=True)
class IdentityLease:
    name: str
    hostname: str
    quiet_seconds: float = 0  # since we first saw its present renewTime, by our own clock
    renewed: bool = False  # while it had no pod
    renew_time: str = ""  # from another clock, so it is only ever compared with itself

    def is_named_after(self, hostname: str) -> bool:
        """The kernel's name may be the fully qualified one, or in capitals."""
        mine, theirs = self.hostname.lower(), hostname.lower()
        return mine == theirs or mine.startswith(f"{theirs}.")

    def is_of(self, pod: Pod, answer: Attestation | None) -> bool:
        if answer and answer.id_hash:
            return answer.id_hash == f"sha256:{hashlib.sha256(self.name.encode()).hexdigest()}"
        return self.is_named_after(pod.hostname)


@dataclass(frozen=True, slots=True)
class Orphan:
    """An identity Lease that had no pod when it was last seen."""

    name: str
    renew_time: str
    since: float
    renewed: bool


def timed(
    leases: Sequence[IdentityLease], pods: Sequence[Pod], earlier: Sequence[Orphan], clock: float
) -> tuple[list[IdentityLease], tuple[Orphan, ...]]:
    """The Leases with what the last look adds to them, and what the next look needs of this one."""
    before = {orphan.name: orphan for orphan in earlier}
    orphans = {}
    for lease in leases:
        if not any(lease.is_named_after(pod.hostname) for pod in pods):
            last = before.get(lease.name)
            same = last and last.renew_time == lease.renew_time
            orphans[lease.name] = (
                last if last and same else Orphan(lease.name, lease.renew_time, clock, bool(last))
            )
    return [
        replace(lease, quiet_seconds=clock - it.since, renewed=it.renewed)
        if (it := orphans.get(lease.name))
        else lease
        for lease in leases
    ], tuple(orphans.values())


def haunted(
    leases: Sequence[IdentityLease],
    pods: Sequence[Pod],
    answers: Mapping[str, Attestation],
    departures: Departures,
) -> list[IdentityLease]:
    """The Leases that a ghost may hold."""
    alive = _alive_without_a_pod(leases, pods, answers, departures)
    return alive if len(alive) > len(_unnamed_nodes(leases, pods, answers)) else []


def leaseless(
    leases: Sequence[IdentityLease],
    pods: Sequence[Pod],
    answers: Mapping[str, Attestation],
    departures: Departures,
) -> list[str]:
    """The pods that have no Lease. A ghost of theirs would have none either."""
    enough = len(_alive_without_a_pod(leases, pods, answers, departures)) >= len(
        _unnamed_nodes(leases, pods, answers)
    )
    return [
        pod.name for pod in _unmatched(leases, pods, answers) if not (enough and _is_unnamed(pod, answers))
    ]


def _alive_without_a_pod(
    leases: Sequence[IdentityLease],
    pods: Sequence[Pod],
    answers: Mapping[str, Attestation],
    departures: Departures,
) -> list[IdentityLease]:
    return [
        lease
        for lease in leases
        if lease.quiet_seconds < GHOST_SECONDS
        and not any(lease.is_of(pod, answers.get(pod.name)) for pod in pods)
        and (lease.renewed or not any(map(lease.is_named_after, departures.exited)))
    ]


def _unmatched(
    leases: Sequence[IdentityLease], pods: Sequence[Pod], answers: Mapping[str, Attestation]
) -> list[Pod]:
    return [pod for pod in pods if not any(lease.is_of(pod, answers.get(pod.name)) for lease in leases)]


def _is_unnamed(pod: Pod, answers: Mapping[str, Attestation]) -> bool:
    """Before 1.34 nothing tells a hostNetwork pod's hostname, so its Lease can only be counted."""
    return pod.spec.host_network and not answers.get(pod.name, Attestation()).id_hash


def _unnamed_nodes(
    leases: Sequence[IdentityLease], pods: Sequence[Pod], answers: Mapping[str, Attestation]
) -> set[str]:
    return {pod.spec.node_name for pod in _unmatched(leases, pods, answers) if _is_unnamed(pod, answers)}


def _vanished(pod: Pod | PodSummary) -> Vanished:
    return Vanished(pod.name, pod.metadata.uid, pod.spec.node_name)
