"""A reconciler that copies each Widget's generation to its status, on the controller's own runtime."""

import gc
import sys

import anyio
from prometheus_client import CollectorRegistry

from service.api.meta import Model, Object, ObjectKey
from service.kube.client import connect
from service.kube.credentials import load_credentials
from service.kube.resources import Resource
from service.runtime.controller import Result
from service.runtime.logs import configure_logging
from service.runtime.manager import Manager, Settings

WIDGETS = Resource("bench.planekeeper.io", "v1", "widgets", "Widget")


class Status(Model, frozen=True):
    observed_generation: int = 0


class Widget(Object, frozen=True):
    status: Status = Status()


async def main(namespace: str) -> None:
    async with connect(await load_credentials()) as client:
        manager = Manager(client, CollectorRegistry(), Settings(namespaces=[namespace]))
        widgets = manager.informer(WIDGETS, Widget)

        async def reconcile(key: ObjectKey) -> Result:
            if widget := widgets.get(key):
                status = Status(widget.metadata.generation)
                await client.patch(WIDGETS, *key, {"status": status}, subresource="status")
            return Result()

        def on_change(change) -> None:
            if (new := change.new) and new.status.observed_generation != new.metadata.generation:
                controller.enqueue(new.key)

        controller = manager.controller("widget", reconcile, needs=[widgets])
        widgets.subscribe(on_change)
        gc.freeze()
        await manager.run(anyio.Event())


if __name__ == "__main__":
    configure_logging()
    anyio.run(main, sys.argv[1], backend_options={"use_uvloop": True})
