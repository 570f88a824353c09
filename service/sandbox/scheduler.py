"""Watches for pods that run kube-apiserver, and hands each to a Node. It leaves all other pods alone."""

from collections.abc import Iterator

from anyio.abc import TaskGroup

from service.api.meta import Named, Object
from service.kube import resources
from service.kube.client import Client
from service.sandbox.node import Node, persist
from service.sandbox.pod import Pod
from service.sandbox.runtime import apiserver_arguments
from service.sandbox.volumes import Json
from service.watchers.informer import Change, Informer

BINDINGS = resources.Resource("", "v1", "bindings", "Binding")
# A Node with this label takes only the pods that select it, so that its death is one guest's alone.
POOL_LABEL = "sandbox.planekeeper.io/pool"


class _PodObject(Object, frozen=True):
    spec: Json


class Scheduler:
    def __init__(self, client: Client, addresses: Iterator[str], tasks: TaskGroup) -> None:
        self.nodes: list[Node] = []
        self._client = client
        self._addresses = addresses
        self._tasks = tasks
        self._pods: dict[str, Pod] = {}
        self._unplaced: dict[str, _PodObject] = {}

    def pods(self, namespace: str) -> list[Pod]:
        """Oldest first, including those that are gone from the API while their processes live on."""
        return [pod for pod in self._pods.values() if pod.namespace == namespace and not pod.exited.is_set()]

    async def start(self) -> None:
        pods = Informer(self._client, resources.PODS, _PodObject)
        pods.subscribe(self._pod_changed)
        secrets = Informer(self._client, resources.SECRETS, Named, metadata_only=True)
        secrets.subscribe(self._secret_changed)
        for informer in (pods, secrets):
            self._tasks.start_soon(informer.run)
            await informer.synced.wait()

    async def add(self, node: Node) -> None:
        await node.register()
        self.nodes.append(node)
        for waiting in list(self._unplaced.values()):
            self._pod_changed(Change(None, waiting))

    def _pod_changed(self, change: Change[_PodObject]) -> None:
        metadata, spec, removed = change.latest.metadata, change.latest.spec, change.new is None
        # After a relist, a StatefulSet's pod may have been replaced unseen.
        if change.old and change.old.metadata.uid != metadata.uid:
            self._pod_changed(Change(change.old, None))
        self._unplaced.pop(metadata.uid, None)
        pod = self._pods.get(metadata.uid)
        if pod is None:
            ours = spec["schedulerName"] == "default-scheduler"
            if removed or not ours or not any(map(apiserver_arguments, spec["containers"])):
                return
            if (node := self._place(metadata.namespace, spec)) is None:
                self._unplaced[metadata.uid] = change.latest
                return
            pod = Pod(node, metadata, spec, next(self._addresses))
            self._pods[pod.uid] = node.assigned[pod.uid] = pod
            self._tasks.start_soon(self._run, pod)
        if removed:
            pod.terminate(0, removed=True)
            self._forget(pod)
        elif metadata.deletion_timestamp:
            pod.terminate(spec["terminationGracePeriodSeconds"])

    def _place(self, namespace: str, spec: Json) -> Node | None:
        if name := spec.get("nodeName"):
            return next((node for node in self.nodes if node.name == name), None)
        pool = spec.get("nodeSelector", {}).get(POOL_LABEL)
        usable = [node for node in self.nodes if node.labels.get(POOL_LABEL) == pool and not node.deleted]
        return min(usable, key=lambda node: (not node.has_kubelet, len(node.pods(namespace))), default=None)

    def _secret_changed(self, change: Change[Named]) -> None:
        namespace, name = change.latest.key
        for pod in self.pods(namespace):
            if pod.volumes.uses_secret(name):
                pod.refresh_volumes()

    async def _run(self, pod: Pod) -> None:
        binding = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"name": pod.node.name}}
        if not pod.spec.get("nodeName"):
            await persist(lambda: self._client.create(BINDINGS, pod.namespace, binding))
        await pod.live()
        self._forget(pod)

    def _forget(self, pod: Pod) -> None:
        # Any earlier, and a late event would start the pod again.
        if pod.removed and pod.exited.is_set():
            self._pods.pop(pod.uid, None)
            pod.node.assigned.pop(pod.uid, None)
