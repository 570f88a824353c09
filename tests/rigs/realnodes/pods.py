"""What can be seen of pods from outside, whichever kubelet runs them."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio

from service.api.meta import Json, Metadata, Object
from service.kube.client import Client
from service.kube.resources import PODS
from service.sandbox.waiting import task_group
from service.watchers.informer import Change, Informer


class _Metadata(Metadata, frozen=True):
    deletion_grace_period_seconds: int = 0


class Pod(Object, frozen=True):
    metadata: _Metadata
    spec: Json
    status: Json

    @property
    def ready(self) -> bool:
        return self.condition("Ready").get("status") == "True"

    def container(self, name: str) -> Json:
        """Its status, which is empty until the kubelet has reported one."""
        statuses = (*self.status.get("initContainerStatuses", []), *self.status.get("containerStatuses", []))
        return next((each for each in statuses if each["name"] == name), {})

    def condition(self, kind: str) -> Json:
        return next((each for each in self.status.get("conditions", []) if each["type"] == kind), {})


@asynccontextmanager
async def watching(
    client: Client, namespace: str, handle: Callable[[Change[Pod]], None]
) -> AsyncIterator[None]:
    informer = Informer(client, PODS, Pod, namespaces=[namespace])
    informer.subscribe(handle)
    async with task_group() as tasks:
        tasks.start_soon(informer.run)
        await informer.synced.wait()
        yield


async def listens(address: str, port: int) -> bool:
    with anyio.move_on_after(5), suppress(OSError):
        async with await anyio.connect_tcp(address, port):
            return True
    return False
