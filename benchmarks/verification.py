"""What it costs to keep checking idle guests.

Every control plane is a copy of one real guest's objects, so all their pods have its addresses. Policies
share no connection, TLS context or answer, so the controller works as hard as it would for distinct guests.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import anyio

from benchmarks import planes, rig
from benchmarks.figures import Figures, Row, spread
from benchmarks.sizes import Sizes
from service.api.meta import Object
from service.kube.resources import DEPLOYMENTS, ENCRYPTION_POLICIES, LEASES, PODS, SECRETS
from service.sandbox import Guest
from tests.support.rotation import Plane

_FLEET, _INTERVAL = 1000, 600  # a smaller fleet is checked more often, to make the same work
_TARGET_PERCENT = 5


async def measure(size: Sizes, directory: Path) -> Figures:
    async with rig.cluster(directory) as launcher:
        sandbox = launcher.sandbox
        plane = Plane(sandbox, await sandbox.create_guest("original", replicas=planes.REPLICAS, wait=False))
        controller = await rig.start_controller(launcher)
        await plane.apply()
        await plane.policy.until(lambda status: "lastVerifiedTime" in status)
        await controller.stop()
        await plane.guest.rollout_restart()  # to pods that have read nothing under the old key
        await plane.guest.settled()
        await _drop_old_leases(plane.guest)
        planes.end_rollouts()
        contents = [
            (resource, each["metadata"]["name"], each)
            for resource in (DEPLOYMENTS, PODS, SECRETS, ENCRYPTION_POLICIES)
            for each in await sandbox.client.list(resource, plane.namespace)
        ]
        await planes.store(sandbox, _copies(contents, size.verified - 1))

        interval = _INTERVAL * size.verified / _FLEET
        controller = await rig.start_controller(launcher, f"--verify-interval={interval}s")
        process = controller.process
        while (await controller.metrics()).value("planekeeper_ready") != size.verified:
            await anyio.sleep(2)
        await anyio.sleep(1)
        started, since, before = time.monotonic(), time.time(), process.cpu_seconds()
        await anyio.sleep(size.verify_seconds)
        cpu, seconds, until = process.cpu_seconds() - before, time.monotonic() - started, time.time()
        metrics = await controller.metrics()
        assert all(each.value for each in metrics.select("planekeeper_verified")), "a check failed"
        times = metrics.select("planekeeper_last_verified_timestamp_seconds")
        checks = sum(since <= each.value + 0.5 < until for each in times)  # they are rounded down
        assert checks, f"no check passed: {await plane.policy.status()}"
        return {"share": [100 * cpu / seconds], "checks": [checks], "each": [cpu / checks]}


async def _drop_old_leases(guest: Guest) -> None:
    """As an hour would. Each policy would otherwise watch them for 30 s, as they might be ghosts'."""
    client, serving = guest.servers()[0].client, {server.pod_name for server in guest.servers()}
    leases = await client.list(LEASES, "kube-system", Object, labels="apiserver.kubernetes.io/identity")
    hostnames = {lease.key: lease.metadata.labels["kubernetes.io/hostname"] for lease in leases}
    if serving <= set(hostnames.values()):  # else the pods have no hostnames of their own
        for key in (key for key, hostname in hostnames.items() if hostname not in serving):
            await client.delete(LEASES, *key)


def _copies(contents: list[planes.Content], count: int) -> Iterator[planes.Stored]:
    for namespace in map(planes.name_of, range(count)):
        yield planes.namespace_of(namespace)
        for resource, name, body in contents:
            # On no Node of the sandbox, which would start a process for it.
            changes = {"spec": {"nodeName": "worker-1"}} if resource == PODS else {}
            if resource == ENCRYPTION_POLICIES:  # or all would be checked at once, as their pods have changed
                changes = {"status": {"checkedState": ""}}
            generation = body["metadata"].get("generation", 1)
            yield planes.stored(resource, namespace, name, planes.merged(body, changes), generation)


def rows(_size: Sizes, figures: Figures) -> list[Row]:
    # How many checks fall in the time measured is a matter of chance.
    share = [100 * each * _FLEET / _INTERVAL for each in figures["each"]]
    return [
        Row(
            f"Verifying {_FLEET:,} idle guests of {planes.REPLICAS} pods every 10 minutes: share of a core",
            spread(share, "%"),
            f"{spread(figures['each'], 'ms')} for each of {spread(figures['checks'], '')} checks",
            f"under {_TARGET_PERCENT}%",
            max(share) < _TARGET_PERCENT,
        )
    ]
