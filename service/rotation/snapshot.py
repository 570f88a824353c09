"""All that one reconcile knows of the world."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from service.api.meta import Json
from service.api.policy import Progress, Vanished
from service.api.workloads import Pod, Workload
from service.rotation.attestation import Attestation
from service.rotation.blockers import Blocker
from service.rotation.delivery import Delivery
from service.rotation.ghosts import IdentityLease, Watched
from service.rotation.intent import Intent
from service.rotation.keyring import Keyring
from service.rotation.keys import KeyRef
from service.rotation.versions import Version


class Now(NamedTuple):
    wall: datetime  # for what is stored and shown
    clock: float  # monotonic, for what is remembered


@dataclass(frozen=True, slots=True)
class Request:
    """What the owner says of itself, which is known even if nothing else can be read."""

    generation: int = 0
    paused: bool = False
    attest: bool = True
    previewing: bool = False  # for `plan`, which wants all that the pods can say, and may not reach them
    approvals: frozenset[str] = frozenset()
    # From its status, which outlives a restart and a lost keyring, and is written while it is paused.
    vanished: tuple[Vanished, ...] = ()
    active_key: KeyRef | None = None


@dataclass(frozen=True, slots=True)
class Replicas:
    """The apiservers, as they are observed. What is written to reach them is a `Delivery`."""

    workload: Workload
    container: Json
    pods: Sequence[Pod]
    watched: Watched = field(default_factory=Watched)


@dataclass(frozen=True, slots=True)
class SweepReport:
    """From the sweep that runs in the background. It is read first, so that all else confirms it."""

    whole_at: float | None = None
    blockers: Sequence[Blocker] = ()
    progress: Progress | None = None


@dataclass(frozen=True, slots=True)
class Answers:
    """To `AskPods`. A string says why there is no answer."""

    attestations: Mapping[str, Attestation | str] = field(default_factory=dict)
    leases: Sequence[IdentityLease] | str = "they were not asked for"
    leases_at: float = 0.0
    pods_after: Sequence[Pod] | None = None
    version: Version | None = None
    refusal: Blocker | None = None  # the kubeconfig turned out to be unusable


@dataclass(frozen=True, slots=True)
class Snapshot:
    """If reading was cut short, `problem` says why and the later fields are missing."""

    request: Request
    poll_seconds: float  # how often an idle guest is asked for its key_id
    sweep: SweepReport | None = None
    ring: Keyring | None = None
    ring_version: str | None = None
    replicas: Replicas | None = None
    delivery: Delivery | None = None
    access: bytes | None = None  # a digest of how the guest is reached; None if it cannot be
    intent: Intent | None = None
    may_start: bool = True
    answers: Answers | None = None
    problem: Blocker | None = None
