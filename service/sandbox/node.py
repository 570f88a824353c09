"""One Node and its stand-in kubelet, which runs the pods that the scheduler hands it."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import aiohttp
import anyio

from service.kube import resources
from service.kube.client import Client
from service.kube.errors import ApiError, KubeError
from service.sandbox.containers import now
from service.sandbox.pod import Pod
from service.sandbox.runtime import Runtime
from service.sandbox.volumes import Json

UNPULLABLE_IMAGE = "planekeeper.local/unpullable"

T = TypeVar("T")


class Node:
    def __init__(
        self, client: Client, http: aiohttp.ClientSession, runtime: Runtime, directory: Path, name: str
    ) -> None:
        self.name = name
        self.hostname: str | None = None  # the kernel's, which hostNetwork pods get; None is this machine's
        self.labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
        self.runtime = runtime
        self.directory = directory
        self.unpullable = {UNPULLABLE_IMAGE}
        self.has_kubelet = True
        self.deleted = False
        self.assigned: dict[str, Pod] = {}
        self._client = client
        self._http = http

    def sibling(self, name: str, hostname: str, labels: Mapping[str, str]) -> "Node":
        """Another Node, not yet registered, that pulls from the same registry."""
        node = Node(self._client, self._http, self.runtime, self.directory, name)
        node.hostname, node.unpullable = hostname, self.unpullable
        node.labels |= labels
        return node

    def pods(self, namespace: str) -> list[Pod]:
        """Oldest first, including those that are gone from the API while their processes live on."""
        return [
            pod for pod in self.assigned.values() if pod.namespace == namespace and not pod.exited.is_set()
        ]

    async def register(self) -> None:
        node = {"metadata": {"name": self.name, "labels": self.labels}, "status": self._status()}
        await self._client.create(resources.NODES, None, node)

    async def delete(self) -> None:
        """Delete the Node object. Its processes are left as they are."""
        self.deleted = True
        await self._client.delete(resources.NODES, None, self.name)

    async def kill_kubelet(self) -> None:
        """Its pods keep serving. None is started, stopped, restarted, reported on or given new files."""
        await self._set_kubelet(False)

    async def start_kubelet(self) -> None:
        await self._set_kubelet(True)

    async def _set_kubelet(self, alive: bool) -> None:
        self.has_kubelet = alive
        for pod in self.assigned.values():
            pod.wake()
        patch = {"status": self._status()}
        await persist(
            lambda: self._client.patch(resources.NODES, None, self.name, patch, subresource="status")
        )

    def _status(self) -> Json:
        # No node controller runs here. It would write Unknown some 40 s after the kubelet's last word.
        status, reason = ("True", "KubeletReady") if self.has_kubelet else ("Unknown", "NodeStatusUnknown")
        return {
            "conditions": [{"type": "Ready", "status": status, "reason": reason, "lastTransitionTime": now()}]
        }

    async def lookup(self, kind: str, namespace: str, name: str) -> Json | None:
        resource = resources.SECRETS if kind == "secret" else resources.CONFIG_MAPS
        return await persist(lambda: self._client.get(resource, namespace, name))

    async def report(self, pod: Pod, status: Json) -> None:
        # The uid keeps a late write off a StatefulSet's next pod of the same name.
        patch = {"metadata": {"uid": pod.uid}, "status": status}
        await persist(
            lambda: self._client.patch(resources.PODS, pod.namespace, pod.name, patch, subresource="status")
        )

    async def remove(self, pod: Pod) -> None:
        await persist(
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


async def persist(call: Callable[[], Awaitable[T]]) -> T | None:
    """Retry through an outage of the management apiserver. None if the object is gone or was replaced."""
    while True:
        try:
            return await call()
        except KubeError as error:
            # A patch that names a replaced pod's uid is refused as invalid.
            if isinstance(error, ApiError) and error.code in (404, 409, 422):
                return None
            await anyio.sleep(0.25)
