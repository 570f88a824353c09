"""Each way of bringing a config to the pods, with a kubelet's real delays."""

import anyio
import pytest

from service.kube.resources import PODS
from tests.node.scenario import PATIENCE, first_config, scenario
from tests.rigs.realnodes.controlplane import PORT
from tests.rigs.realnodes.pods import listens

pytestmark = pytest.mark.node


async def test_reload(cluster, namespace, report):
    async def containers():
        pods = await cluster.client.list(PODS, namespace)
        return {each["containerID"] for pod in pods for each in pod["status"]["containerStatuses"]}

    async with scenario(cluster, namespace, report, config=first_config(reload=True)) as plane:
        before = await containers()
        started = anyio.current_time()
        reload = {"mode": "Reload", "reload": {"secretName": "encryption-config"}}
        await plane.apply(delivery=reload, previousKeysLimit=0)
        await plane.ready()
        report(f"{namespace}: a Reload rotation with Retiring took {anyio.current_time() - started:.0f} s")
        assert await containers() == before


async def test_kms_to_kms(cluster, namespace, report):
    async with scenario(cluster, namespace, report, grace=8) as plane:
        await plane.apply(key=plane.kms("vault-1"))
        await plane.ready()
        assert set(await plane.stored_under()) == {"kms:vault-1"}

        await plane.policy.set(key=plane.kms("vault-2"), previousKeysLimit=0)
        assert (await plane.ready(completed=2))["activeKey"]["name"] == "vault-2"
        for pod in await cluster.client.list(PODS, namespace):
            assert [each["name"] for each in pod["spec"].get("initContainers", [])] == ["kms-vault-2"]


async def test_long_grace(cluster, namespace, report):
    async with scenario(cluster, namespace, report, grace=50, config=first_config()) as plane:
        old = plane.guest.servers()
        await plane.apply(previousKeysLimit=0)
        await plane.blocked("PodTerminating", phase="ReadOnlyDeploy")
        await plane.policy.until(lambda status: status["phase"] != "ReadOnlyDeploy", PATIENCE)
        assert [server.pod_name for server in old if await listens(server.address, PORT)] == []
        await plane.ready()


async def test_statefulset(cluster, namespace, report):
    async with scenario(cluster, namespace, report, kind="StatefulSet", config=first_config()) as plane:
        await plane.apply(previousKeysLimit=0)
        await plane.ready()
