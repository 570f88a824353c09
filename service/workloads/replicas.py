"""The apiservers of one control plane."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from service.api.meta import Json
from service.api.workloads import Pod, PodSummary, Workload
from service.workloads.hosts import Hosts


@dataclass(frozen=True, slots=True)
class Departure:
    pod: PodSummary  # as it was last seen
    at: float


@dataclass(frozen=True, slots=True)
class Watched:
    """What the pod watch has seen of one workload."""

    cached: Sequence[PodSummary] = ()
    departures: Sequence[Departure] = ()
    arrivals: Sequence[str] = ()  # the uids of the latest pods to appear
    gaps: int = 0  # times that it may have missed one that came and went


@dataclass(frozen=True, slots=True)
class Replicas:
    """The apiservers, as they are observed. What is written to reach them is a `Delivery`."""

    workload: Workload
    container: Json
    pods: Sequence[Pod]
    watched: Watched = field(default_factory=Watched)
    hosts: Hosts = field(default_factory=Hosts)  # of static pods


def is_outdated(pod: Pod, annotations: Mapping[str, str]) -> bool:
    """`annotations` are what a pod on the delivered revision carries."""
    return not annotations.items() <= pod.metadata.annotations.items()
