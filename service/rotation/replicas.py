"""The apiservers of one control plane."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from service.api.meta import Json
from service.api.workloads import Pod, Workload
from service.rotation.ghosts import Watched
from service.rotation.hosts import Hosts


@dataclass(frozen=True, slots=True)
class Replicas:
    """The apiservers, as they are observed. What is written to reach them is a `Delivery`."""

    workload: Workload
    container: Json
    pods: Sequence[Pod]
    watched: Watched = field(default_factory=Watched)
    hosts: Hosts = field(default_factory=Hosts)  # of static pods
