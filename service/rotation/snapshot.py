"""All that one reconcile knows of the world."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from service.api.blockers import Blocker
from service.api.policy import CanaryUse, Progress, Vanished
from service.api.workloads import Pod
from service.census.datastore import Census
from service.census.witness import Reading
from service.keys.canary import Mark, Proof
from service.keys.key import KeyRef
from service.keys.keyring import Keyring
from service.rotation.ghosts import IdentityLease
from service.rotation.intent import Intent
from service.rotation.ownership import Whereabouts
from service.rotation.status import Verification
from service.workloads.attestation import Attestation
from service.workloads.delivery import Delivery
from service.workloads.replicas import Replicas
from service.workloads.versions import Version


class Now(NamedTuple):
    wall: datetime  # for what is stored and shown
    clock: float  # monotonic, for what is remembered


class Intervals(NamedTuple):
    """Between the checks of an idle guest, in seconds."""

    verify: float = 0
    key_id: float = 0  # for one under a KMS key, if that is shorter


@dataclass(frozen=True, slots=True)
class Request:
    """What the owner says of itself, which is known even if nothing else can be read."""

    generation: int = 0
    paused: bool = False
    attest: bool = True
    canary: CanaryUse = "Disabled"
    previewing: bool = False  # for `plan`, which wants all that the pods can say, and may not reach them
    approvals: frozenset[str] = frozenset()
    # From its status, which outlives a restart and a lost keyring, and is written while it is paused.
    vanished: tuple[Vanished, ...] = ()
    active_key: KeyRef | None = None
    verification: Verification | None = None


@dataclass(frozen=True, slots=True)
class SweepReport:
    """From the sweep that runs in the background. It is read first, so that all else confirms it."""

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
    refusal: Blocker | None = None  # the kubeconfig turned out to be unusable


@dataclass(frozen=True, slots=True)
class Snapshot:
    """If reading was cut short, `problem` says why and the later fields are missing."""

    request: Request
    intervals: Intervals
    background: SweepReport | ErasureReport | None = None
    ring: Keyring | None = None
    ring_version: str | None = None
    replicas: Replicas | None = None
    delivery: Delivery | None = None
    access: bytes | None = None  # a digest of how the guest is reached; None if it cannot be
    intent: Intent | None = None
    may_start: bool = True
    answers: Answers | None = None
    readings: Mapping[str, Reading] | None = None  # by pod, the answer to `ReadAll`
    proof: Proof | None = None  # the answer to `TryKey`
    problem: Blocker | None = None
