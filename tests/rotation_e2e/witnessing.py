"""Values that reach etcd behind the controller's back, and what a test then waits for."""

from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import SocketAttribute

from tests.rotation_e2e import steps
from tests.support import canary, eventually
from tests.support.proxy import Proxy
from tests.support.rotation import condition

UNDER_A_LOST_KEY = b"k8s:enc:aescbc:v1:long-gone:" + bytes(48)


def path(plane, resource, name):
    return f"{plane.guest.etcd_prefix}/{resource}/default/{name}"


async def plant(plane, resource, name, value):
    """Returns the bytes that were there."""
    key = path(plane, resource, name)
    before = (await plane.guest.stored(resource))[key]
    await plane.guest.etcd.put(key, value)
    return before


async def swept(plane, key, resource="secrets"):
    async def all_under_it():
        stored = await plane.stored_under(resource)
        assert set(stored) == {f"{key['provider']}:{key['name']}"}, (stored, await plane.policy.status())
        return stored

    await eventually(all_under_it, interval=0.5)


async def metric_is(controller, value):
    async def shown():
        assert (await controller.metrics()).value("planekeeper_verified") == value
        return True

    await eventually(shown, timeout=20)


async def named_as_unreadable(plane, controller, name):
    await steps.stalled(plane.policy, "UnreadableData", name)
    status = await canary.verified(plane.policy, "False", "UnreadableData", name)
    await metric_is(controller, 0)
    return status


async def ready_and_verified(plane, controller):
    await canary.verified(plane.policy, "True")
    await metric_is(controller, 1)
    return await plane.policy.ready()


async def ready_after_reloads(plane, loaded):
    """Restarts the apiserver for each config after `loaded`, which spares a minute each time."""

    async def ready():
        nonlocal loaded
        if (delivered := await steps.config_bytes(plane)) != loaded:
            loaded = delivered
            await anyio.sleep(0.5)  # for the volume
            await steps.restart_apiserver(plane)
        status = await plane.policy.status()
        assert status and condition(status, "Ready")["status"] == "True", plane.policy.seen  # noqa: PT018
        return status

    return await eventually(ready, timeout=300)


@asynccontextmanager
async def proxy_before_the_pod(plane):
    """A proxy, and the port at the only pod's own address that leads to it."""
    (server,) = plane.guest.servers()

    async def pump(source, sink, connection):
        with suppress(OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for chunk in source:
                await sink.send(chunk)
        connection.cancel()

    async def pass_on(client):
        port = int(proxy.url.rpartition(":")[2])
        async with (
            client,
            await anyio.connect_tcp("127.0.0.1", port) as upstream,
            anyio.create_task_group() as pumps,
        ):
            pumps.start_soon(pump, client, upstream, pumps.cancel_scope)
            pumps.start_soon(pump, upstream, client, pumps.cancel_scope)

    async with (
        Proxy(plane.guest.authority, server.url, admin=True) as proxy,
        await anyio.create_tcp_listener(local_host=server.pod.address) as listener,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(listener.serve, pass_on)
        yield proxy, listener.extra(SocketAttribute.local_port)
        tasks.cancel_scope.cancel()
