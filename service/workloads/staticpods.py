"""Static pods, put in the terms of a workload and its pods, so that the same gate and sweep apply.

There is one pod for each control-plane Node, whether or not anything runs there. Its spec is its mirror's.
Its status is what the apiserver itself says: a mirror stays Ready while no process runs, and deleting a
mirror leaves the process alone.
"""

import ipaddress
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from service.api.meta import ManagedMetadata, Selector
from service.api.policy import STATIC_POD
from service.api.workloads import (
    ContainerState,
    ContainerStatus,
    ControlPlaneNode,
    Placement,
    Pod,
    PodCondition,
    PodIdentity,
    PodMetadata,
    PodSpec,
    PodStatus,
    PodSummary,
    PodTemplate,
    Workload,
    WorkloadSpec,
    WorkloadStatus,
)
from service.workloads import installers, podspec
from service.workloads.replicas import Departure, Watched

NAMESPACE = "kube-system"
CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
MIRROR = "kubernetes.io/config.mirror"


@dataclass(frozen=True, slots=True)
class Process:
    """What an apiserver says of itself."""

    started: int  # by its own clock, so it is only ever compared with itself
    ready: bool


def selector(name: str) -> Selector:
    return Selector({"component": name})


def mirrors(name: str, pods: Iterable[Pod]) -> dict[str, Pod]:
    """By node."""
    return {
        pod.spec.node_name: pod
        for pod in pods
        if MIRROR in pod.metadata.annotations and pod.name == f"{name}-{pod.spec.node_name}"
    }


def pods(name: str, nodes: Mapping[str, ControlPlaneNode], mirrors: Mapping[str, Pod]) -> list[Pod]:
    """None is Ready until it is `heard`. `status.message` says what would keep it from being so even then."""
    addresses = {node: _address(nodes.get(node), mirrors.get(node)) for node in sorted({*nodes, *mirrors})}
    uses = Counter(addresses.values())

    def trouble(node: str) -> str:
        if node not in nodes:
            return f"Node {node} is gone"
        if not nodes[node].ready:  # with no kubelet, the mirror may no longer be what the manifest says
            return f"Node {node} is not Ready"
        if node not in mirrors:
            return f"Node {node} shows no such mirror pod"
        if not addresses[node] or uses[addresses[node]] > 1:
            return f"Node {node} has no address of its own"
        return ""

    def pod(node: str, address: str) -> Pod:
        mirror = mirrors.get(node)
        metadata = mirror.metadata if mirror else PodMetadata(f"{name}-{node}", NAMESPACE, uid=f"node/{node}")
        annotations = metadata.annotations | installers.marks_of(nodes.get(node))
        return Pod(
            replace(metadata, annotations=annotations, deletion_timestamp=None),
            mirror.spec if mirror else PodSpec(node, host_network=True),
            PodStatus("Unknown", message=trouble(node), pod_ip=address if uses[address] == 1 else ""),
        )

    return [pod(node, address) for node, address in addresses.items()]


def workload(name: str, pods: Sequence[Pod]) -> Workload | None:
    """None if no node shows a mirror."""
    spec = next((pod.spec for pod in pods if pod.spec.containers), None)
    if spec is None:
        return None
    count, ready = len(pods), sum(pod.ready for pod in pods)
    return Workload(
        ManagedMetadata(name, NAMESPACE),
        STATIC_POD,
        WorkloadSpec(selector(name), PodTemplate(spec=spec), count),
        WorkloadStatus(0, count, count, ready, ready),
    )


def heard(pod: Pod, container: str, said: Process | str) -> Pod:
    """With the status that its apiserver gave. A string says why it gave none, and then it may be serving."""
    if isinstance(said, str):
        state, why = ContainerStatus(container), f"it does not answer ({said})"
    else:
        # Restarts are counted only to be compared, and its start changes with each.
        state = ContainerStatus(container, said.ready, said.started, ContainerState(running={}))
        why = "" if said.ready else "its /readyz fails"
    why = pod.status.message or why
    status = replace(
        pod.status,
        phase="Running" if state.state.running is not None else "Unknown",
        message=why,
        conditions=(PodCondition("Ready", str(not why)),),
        container_statuses=(state,),
    )
    return replace(pod, status=status)


def watched(name: str, seen: Watched, departed: Mapping[str, str]) -> Watched:
    """A mirror's end says nothing of its process. A node that has left, given with a token, does count.

    Its apiserver may serve on. Its identity Lease shows that, and where there are none a person must say.
    """
    gone = (
        PodSummary(PodIdentity(f"{name}-{node}", NAMESPACE, uid=token), Placement(node))
        for node, token in departed.items()
    )
    return Watched(
        [pod for pod in seen.cached if pod.name == f"{name}-{pod.spec.node_name}"],
        [Departure(pod, -math.inf) for pod in gone],
        seen.arrivals,
        seen.gaps,
    )


def _address(node: ControlPlaneNode | None, mirror: Pod | None) -> str:
    """The advertised address alone will not do: it may be a load balancer's, and answer for another node."""

    def flags(name: str) -> list[str]:
        containers = [podspec.resolved(each, mirror, {}) for each in mirror.spec.containers] if mirror else []
        return _usable(podspec.flag_value(container, name) or "" for container in containers)

    known = sorted(node.status.addresses if node else (), key=lambda each: each.type != "InternalIP")
    own = _usable(each.address for each in known)
    advertised = [address for address in flags("--advertise-address") if address in own or not own]
    return next(iter([*flags("--bind-address"), *advertised, *own]), "")


def _usable(texts: Iterable[str]) -> list[str]:
    addresses = []
    for text in texts:
        try:
            address = ipaddress.ip_address(text)
        except ValueError:
            continue
        if not address.is_unspecified:
            addresses.append(str(address))
    return addresses
