"""The node agent: scheduler and kubelet for the pods that run kube-apiserver. It leaves all others alone."""

import re
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import aiohttp
import anyio
from anyio.abc import TaskGroup

from service.api.meta import Named, Object
from service.kube import resources
from service.kube.client import Client
from service.kube.errors import ApiError, KubeError
from service.sandbox.containers import now
from service.sandbox.pod import Pod
from service.sandbox.runtime import Runtime, apiserver_arguments
from service.sandbox.volumes import Json
from service.watchers.informer import Change, Informer

UNPULLABLE_IMAGE = "planekeeper.local/unpullable"

BINDINGS = resources.Resource("", "v1", "bindings", "Binding")

T = TypeVar("T")


class _PodObject(Object, frozen=True):
    spec: Json


class Node:
    def __init__(
        self,
        client: Client,
        http: aiohttp.ClientSession,
        runtime: Runtime,
        directory: Path,
        addresses: Iterator[str],
        tasks: TaskGroup,
    ) -> None:
        # A hostNetwork pod's hostname is its node's name.
        self.name = re.sub("[^a-z0-9.]+", "-", socket.gethostname().lower()).strip("-.")[:63] or "sandbox"
        self.runtime = runtime
        self.directory = directory
        self.unpullable = {UNPULLABLE_IMAGE}
        self._client = client
        self._http = http
        self._addresses = addresses
        self._tasks = tasks
        self._pods: dict[str, Pod] = {}

    def pods(self, namespace: str) -> list[Pod]:
        """Oldest first, including those that are gone from the API while their processes live on."""
        return [pod for pod in self._pods.values() if pod.namespace == namespace and not pod.exited.is_set()]

    async def start(self) -> None:
        labels = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux"}
        ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "lastTransitionTime": now()}
        node = {"metadata": {"name": self.name, "labels": labels}, "status": {"conditions": [ready]}}
        await self._client.create(resources.NODES, None, node)
        pods = Informer(self._client, resources.PODS, _PodObject)
        pods.subscribe(self._pod_changed)
        secrets = Informer(self._client, resources.SECRETS, Named, metadata_only=True)
        secrets.subscribe(self._secret_changed)
        for informer in (pods, secrets):
            self._tasks.start_soon(informer.run)
            await informer.synced.wait()

    def _pod_changed(self, change: Change[_PodObject]) -> None:
        metadata, spec, removed = change.latest.metadata, change.latest.spec, change.new is None
        # After a relist, a StatefulSet's pod may have been replaced unseen.
        if change.old and change.old.metadata.uid != metadata.uid:
            self._pod_changed(Change(change.old, None))
        pod = self._pods.get(metadata.uid)
        if pod is None:
            ours = (
                spec.get("nodeName", self.name) == self.name and spec["schedulerName"] == "default-scheduler"
            )
            if removed or not ours or not any(map(apiserver_arguments, spec["containers"])):
                return
            pod = self._pods[metadata.uid] = Pod(self, metadata, spec, next(self._addresses))
            self._tasks.start_soon(self._run, pod)
        if removed:
            pod.terminate(0, removed=True)
            self._forget(pod)
        elif metadata.deletion_timestamp:
            pod.terminate(spec["terminationGracePeriodSeconds"])

    def _secret_changed(self, change: Change[Named]) -> None:
        namespace, name = change.latest.key
        for pod in self.pods(namespace):
            if pod.volumes.uses_secret(name):
                pod.refresh_volumes()

    async def _run(self, pod: Pod) -> None:
        binding = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"name": self.name}}
        if not pod.spec.get("nodeName"):
            await _persist(lambda: self._client.create(BINDINGS, pod.namespace, binding))
        await pod.live()
        self._forget(pod)

    def _forget(self, pod: Pod) -> None:
        # Any earlier, and a late event would start the pod again.
        if pod.removed and pod.exited.is_set():
            self._pods.pop(pod.uid, None)

    async def lookup(self, kind: str, namespace: str, name: str) -> Json | None:
        resource = resources.SECRETS if kind == "secret" else resources.CONFIG_MAPS
        return await _persist(lambda: self._client.get(resource, namespace, name))

    async def report(self, pod: Pod, status: Json) -> None:
        # The uid keeps a late write off a StatefulSet's next pod of the same name.
        patch = {"metadata": {"uid": pod.uid}, "status": status}
        await _persist(
            lambda: self._client.patch(resources.PODS, pod.namespace, pod.name, patch, subresource="status")
        )

    async def remove(self, pod: Pod) -> None:
        await _persist(
            lambda: self._client.delete(
                resources.PODS, pod.namespace, pod.name, if_uid=pod.uid, grace_seconds=0
            )
        )

    async def probe(self, url: str) -> bool:
        # The kubelet does not verify a probe's certificate either.
        with suppress(aiohttp.ClientError, OSError):
            async with self._http.get(url, ssl=False, allow_redirects=False) as response:
                await response.read()
                return response.status == 200
        return False


async def _persist(call: Callable[[], Awaitable[T]]) -> T | None:
    """Retry through an outage of the management apiserver. None if the object is gone or was replaced."""
    while True:
        try:
            return await call()
        except KubeError as error:
            # A patch that names a replaced pod's uid is refused as invalid.
            if isinstance(error, ApiError) and error.code in (404, 409, 422):
                return None
            await anyio.sleep(0.25)
