"""Tenants come and go while one guest rotates. `PLANEKEEPER_SOAK_MINUTES` changes how long for."""

import itertools
import os
from statistics import median

import anyio
import pytest

from service.kube.resources import DEPLOYMENTS, NAMESPACES, PODS, SECRETS
from tests.support import eventually
from tests.support.rotation import Policy

MINUTES = float(os.environ.get("PLANEKEEPER_SOAK_MINUTES", "30"))
ROUND_SECONDS = 5
ROTATIONS = max(3, round(MINUTES / 2))
# What the median of the last third may exceed that of the middle third by. The first third is warm-up.
ALLOWED_GROWTH = {"rss_mib": 2, "descriptors": 2, "tasks": 2, "series": 3}


class Tenant:
    """A policy whose workload never runs, so that it gets a keyring and a config but costs no apiserver.

    It borrows the one real guest, so it does without the canary, whose mark names that guest's owner.
    """

    def __init__(self, sandbox, namespace, kubeconfig):
        self.sandbox, self.client, self.namespace = sandbox, sandbox.client, namespace
        self.policy = Policy(sandbox.client, namespace)
        self._kubeconfig = kubeconfig

    async def arrive(self):
        labels = {"app": "kube-apiserver"}
        container = {"name": "kube-apiserver", "image": "none", "command": ["kube-apiserver"]}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
        await self.sandbox.create_namespace(self.namespace)
        await self.policy.create(api_server={"canary": "Disabled"})
        await self.policy.blocked("WorkloadNotFound")
        await self._create(SECRETS, "admin-kubeconfig", data={"kubeconfig": self._kubeconfig})
        spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
        await self._create(DEPLOYMENTS, "kube-apiserver", spec=spec)
        await self.policy.blocked("ScaledToZero", phase="ReadOnlyDeploy")
        for number in range(3):
            pod = {"nodeName": "elsewhere", "containers": [{"name": "other", "image": "none"}]}
            await self._create(PODS, f"pod-{number}", labels, spec=pod)
            await self._create(SECRETS, f"secret-{number}", data={"value": os.urandom(4096)})
        await self.policy.blocked("PodOutdated")
        for number in range(3):
            await self.client.delete(PODS, self.namespace, f"pod-{number}", grace_seconds=0)

    async def leave(self, *, policy_first):
        if policy_first:
            await self.policy.delete()
        await self.client.delete(NAMESPACES, None, self.namespace)

    async def _create(self, resource, name, labels=None, **body):
        metadata = {"name": name, "labels": labels or {}}
        await self.client.create(resource, self.namespace, {"metadata": metadata, **body})


async def measure(controller, but_for):
    """Series of the tenants that are meant to exist are left out, so that only leftovers count."""
    metrics = await controller.metrics()
    return {
        "rss_mib": round(metrics.value("process_resident_memory_bytes") / 2**20, 1),
        "descriptors": metrics.value("process_open_fds"),
        "tasks": metrics.value("planekeeper_tasks"),
        "series": sum(sample.labels.get("namespace") not in but_for for sample in metrics.samples),
    }


@pytest.mark.long
@pytest.mark.timeout(MINUTES * 60 + 600)
async def test_memory_descriptors_tasks_and_series_stay_flat_under_churn(
    sandbox, make_plane, start_controller, report
):
    plane = await make_plane(secrets=200)
    controller = await start_controller(namespaces=[])
    await plane.apply(previousKeysLimit=0)
    await plane.policy.ready()
    started, seconds = anyio.current_time(), MINUTES * 60
    tenants, samples = [], []

    async def rotate():
        for number in range(ROTATIONS):
            await anyio.sleep_until(started + seconds * number / ROTATIONS)
            await plane.policy.set(rotation={"trigger": str(number)})
            await plane.policy.ready(timeout=600)

    async def churn():
        for number in itertools.count():
            await anyio.sleep_until(started + number * ROUND_SECONDS)
            if anyio.current_time() > started + seconds:
                return
            tenants.append(Tenant(sandbox, f"{plane.namespace}-{number}", kubeconfig))
            await tenants[-1].arrive()
            if number >= 3:
                await tenants[-4].leave(policy_first=number % 2)
            samples.append(await measure(controller, {tenant.namespace for tenant in tenants[-10:]}))

    kubeconfig = plane.guest.kubeconfig.read_bytes()
    async with plane.under_traffic(interval=1) as traffic, anyio.create_task_group() as tasks:
        tasks.start_soon(rotate)
        tasks.start_soon(churn)
    for tenant in tenants[-3:]:
        await tenant.leave(policy_first=True)

    async def only_the_guest_has_series():
        named = {sample.labels.get("namespace") for sample in (await controller.metrics()).samples}
        return not named & {tenant.namespace for tenant in tenants}

    third = len(samples) // 3
    thirds = samples[:third], samples[third:-third], samples[-third:]
    figures = {name: [median(each[name] for each in part) for part in thirds] for name in ALLOWED_GROWTH}
    reconciles = (await controller.metrics()).value("controller_runtime_reconcile_total")
    report(
        f"soak: {MINUTES:g} min, {len(tenants)} tenants, {ROTATIONS} rotations, "
        f"{reconciles:.0f} reconciles, {traffic.reads} reads, {traffic.writes} writes, "
        f"{controller.process.cpu_seconds():.0f} s of the controller's CPU"
    )
    for name, medians in figures.items():
        report(f"soak: {name}: medians by third {medians}, peak {max(each[name] for each in samples)}")

    await eventually(only_the_guest_has_series)
    await plane.assert_all_under((await plane.policy.ready())["activeKey"])
    assert '"exception"' not in controller.log()
    for name, (_, middle, last) in figures.items():
        assert last - middle <= ALLOWED_GROWTH[name], name
