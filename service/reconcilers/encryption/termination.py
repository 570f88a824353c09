"""The pod-termination checker: which of a workload's pods are still there, and how the others ended.

Pod events wake it, but what it lists comes straight from the apiserver. It fails closed: a list that
fails is a blocker, never an empty list.
"""

from collections.abc import Sequence

import anyio

from service.api.meta import Named
from service.api.workloads import Pod, Workload
from service.kube.client import Client
from service.kube.errors import KubeError
from service.kube.resources import NODES, PODS
from service.rotation.blockers import Blocked, Reason
from service.rotation.gate import GHOST_SECONDS, Departures
from service.rotation.keyring import Vanished
from service.watchers.pods import PodTracker


async def list_pods(client: Client, workload: Workload) -> Sequence[Pod]:
    """By the workload's own selector, terminating pods included."""
    try:
        return await client.list(PODS, workload.metadata.namespace, Pod, labels=str(workload.spec.selector))
    except KubeError as error:
        raise Blocked(Reason.POD_LIST_FAILED, f"Cannot list the pods of {workload}: {error}") from None


class TerminationChecker:
    def __init__(self, client: Client, tracker: PodTracker) -> None:
        self._client = client
        self._tracker = tracker

    async def departures(
        self, workload: Workload, pods: Sequence[Pod], noted: Sequence[Vanished], approvals: frozenset[str]
    ) -> Departures:
        """`noted` are the pods that the keyring remembers as vanished, since a restart would forget them."""
        namespace, selector = workload.metadata.namespace, workload.spec.selector
        seen = self._tracker.departures(namespace, selector)
        listed = {pod.metadata.uid for pod in pods}
        unseen = [
            pod.name
            for pod in self._tracker.cached(namespace, selector)
            if pod.metadata.uid not in listed and not pod.status.finished
        ]
        hostnames = {d.pod.spec.hostname_of(d.pod.name): d.exited for d in sorted(seen, key=lambda d: d.at)}
        vanished = {
            Vanished(d.pod.name, d.pod.metadata.uid, d.pod.spec.node_name): d.at for d in seen if not d.exited
        }

        recent, untraceable = [], []
        if workload.reuses_hostnames:
            for pod in dict.fromkeys([*noted, *vanished]):
                if pod.uid in approvals or await self._node_is_gone(pod.node):
                    self._tracker.dismiss(namespace, pod.uid)
                else:
                    untraceable.append(pod)
        else:
            recent = [pod for pod, at in vanished.items() if anyio.current_time() - at < GHOST_SECONDS]
        exited = frozenset(hostname for hostname, did_exit in hostnames.items() if did_exit)
        return Departures(exited, tuple(recent), tuple(untraceable), tuple(unseen))

    async def _node_is_gone(self, node: str) -> bool:
        try:
            return await self._client.find(NODES, None, node, Named) is None
        except KubeError:  # a namespaced installation may not read nodes
            return False
