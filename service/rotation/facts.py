"""All that one reconcile knows: what it has read, what the guest has answered, and what it remembers."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from service.api.blockers import Blocker
from service.api.meta import Condition
from service.api.policy import CanaryUse, EscrowSpec, Vanished
from service.api.workloads import Pod
from service.census.witness import Reading
from service.keys.canary import Mark, Proof
from service.keys.key import Entropy, KeyRef
from service.keys.keyring import Keyring
from service.keys.sealing import Found
from service.rotation.ghosts import Departures, IdentityLease, Orphan
from service.rotation.intent import Intent
from service.rotation.ownership import Whereabouts
from service.rotation.status import Verification
from service.rotation.sweep import ErasureReport, Sweep, SweepReport
from service.workloads.attestation import Attestation
from service.workloads.delivery import Delivery
from service.workloads.replicas import Replicas
from service.workloads.reverts import Reverts
from service.workloads.versions import Version

_MAX_BACK_OFF = 300


class Now(NamedTuple):
    wall: datetime  # for what is stored and shown
    clock: float  # monotonic, for what is remembered


class Intervals(NamedTuple):
    """Between the checks of an idle guest, in seconds."""

    verify: float = 0
    key_id: float = 0  # for one under a KMS key, if that is shorter


@dataclass(frozen=True, slots=True)
class OwnerRequest:
    """What the owner says of itself, which is known even if nothing else can be read."""

    generation: int = 0
    paused: bool = False
    attest: bool = True
    canary: CanaryUse = "Disabled"
    escrow: EscrowSpec = field(default_factory=EscrowSpec)  # with the default recipients filled in
    previewing: bool = False  # for `plan`, which wants all that the pods can say, and may not reach them
    approvals: frozenset[str] = frozenset()
    # From its status, which outlives a restart and a lost keyring, and is written while it is paused.
    is_new: bool = False  # it names no key yet
    vanished: tuple[Vanished, ...] = ()
    active_key: KeyRef | None = None
    verification: Verification | None = None
    escrowed: Condition | None = None


@dataclass(frozen=True, slots=True)
class Answers:
    """To `AskPods`. A string says why there is no answer."""

    attestations: Mapping[str, Attestation | str] = field(default_factory=dict)
    leases: Sequence[IdentityLease] | str = "they were not asked for"
    thorough: bool = False  # as it was asked
    leases_at: float = 0.0
    pods_after: Sequence[Pod] | None = None
    version: Version | None = None
    unserved: Sequence[str] | None = None
    served: Sequence[str] = ()  # but for CRDs under a wildcard
    whereabouts: Whereabouts = field(default_factory=Whereabouts)
    rights_missing: Sequence[str] = ()  # of the canary's
    mark: Mark | None = None  # None if it was not read; an empty one if there is none
    escrow: Found | None = None  # None if it was not read
    refusal: Blocker | None = None  # the kubeconfig turned out to be unusable


@dataclass(frozen=True, slots=True)
class Rejection:
    """KMS plugins that the management cluster refused in a dry run."""

    plugins: bytes
    blocker: Blocker
    at: float


@dataclass(frozen=True, slots=True)
class LastTrial:
    """It stands for these pods, this config and these approvals."""

    occasion: Hashable
    proof: Proof
    at: float
    key_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Memory:
    """What is kept of one owner between reconciles. Losing it costs time, never safety."""

    orphans: tuple[Orphan, ...] = ()
    leaseless: str = ""  # a pod that had no identity Lease at the last look
    reverts: Reverts = field(default_factory=Reverts)
    rejection: Rejection | None = None
    tried: LastTrial | None = None
    sweep: Sweep | None = None
    voided: str = ""  # why the last sweep does not count, until one does
    next_check: float | None = None
    checked: str = ""  # the state that the last one was about
    must_ask: bool = False  # the guest's last answers stood in the way, and only new ones can change that
    read_all: frozenset[str] = frozenset()  # processes, with their config and failed reads at the time
    unreadable: Blocker | None = None  # as the last check found

    # These decide only what is said, and how soon we look again.
    verification: Verification | None = field(default=None, compare=False)
    unconfirmed: Verification | None = field(default=None, compare=False)  # until a check passes
    escrowed: Condition | None = field(default=None, compare=False)
    heard: tuple[str, ...] = field(default=(), compare=False)  # digests of the pods' answers, if all was well
    turn: int = field(default=0, compare=False)  # whose it is to confirm that
    unready: tuple[tuple[str, float], ...] = field(default=(), compare=False)  # pods' uids, and since when
    silent_since: float | None = field(default=None, compare=False)  # the guest has not answered since

    def back_off(self, clock: float) -> float:
        """Each look at a silent guest holds a worker until it times out, so they grow further apart."""
        return 0 if self.silent_since is None else min((clock - self.silent_since) / 4, _MAX_BACK_OFF)


@dataclass(frozen=True, slots=True)
class Facts:
    """If reading was cut short, `problem` says why and the later fields are missing."""

    request: OwnerRequest
    intervals: Intervals
    memory: Memory
    now: Now
    entropy: Entropy = os.urandom
    has_slot: bool = True  # the limit on rotations at once leaves room
    background: SweepReport | ErasureReport | None = None  # read first, so that all else confirms it
    ring: Keyring | None = None
    ring_version: str | None = None
    replicas: Replicas | None = None
    delivery: Delivery | None = None
    access: bytes | None = None  # a digest of how the guest is reached; None if it cannot be
    intent: Intent | None = None
    answers: Answers | None = None
    readings: Mapping[str, Reading] | None = None  # by pod, the answer to `ReadAll`
    proof: Proof | None = None  # the answer to `TryKey`
    sealed: Found | None = None  # the answer to `Seal`
    problem: Blocker | None = None

    def departures(self, leaseless: str) -> Departures:
        noted = (*(self.ring.vanished if self.ring else ()), *self.request.vanished)
        approvals, replicas = self.request.approvals, self.replicas
        if replicas is None:
            return Departures(untraceable=tuple(p for p in dict.fromkeys(noted) if p.uid not in approvals))
        workload, pods, watched, clock = replicas.workload, replicas.pods, replicas.watched, self.now.clock
        return Departures.of(
            workload, pods, watched, clock, noted=noted, approvals=approvals, leaseless=bool(leaseless)
        )
