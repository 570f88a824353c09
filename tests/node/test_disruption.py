"""Trouble on a node in the middle of a rotation."""

import pytest

from service.kube.resources import NODES, PODS
from tests.node.scenario import PATIENCE, first_config, pin_to, prefer, scenario, spare_node
from tests.support import eventually

pytestmark = pytest.mark.node

OUT_OF_SERVICE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
# Longer than a Lease may go unrenewed before its apiserver counts as dead.
GHOST_WATCH = 45


@pytest.mark.parametrize("remedy", ["deleted", "tainted"])
async def test_lost_node(cluster, namespace, report, remedy):
    """The pod garbage collector marks the pod Failed and removes it, while its apiserver serves on."""
    async with (
        spare_node(cluster, namespace, maxPods=1) as node,
        scenario(cluster, namespace, report, config=first_config(), edit=prefer(node)) as plane,
    ):
        ghost = plane.server_on(node)
        ghost.stranded = True
        await cluster.kubectl("cordon", node.name)
        await node.kill_kubelet()
        await plane.apply(previousKeysLimit=0)
        await plane.blocked("PodTerminating", ghost.pod_name)

        if remedy == "deleted":
            await cluster.client.delete(NODES, None, node.name)
        else:
            await cluster.kubectl("taint", "node", node.name, OUT_OF_SERVICE)

        async def collected():
            return await cluster.client.find(PODS, namespace, ghost.pod_name) is None

        await eventually(collected, timeout=PATIENCE, interval=1)
        await plane.stays_in("ReadOnlyDeploy", GHOST_WATCH)
        await plane.blocked("GhostAPIServer", ghost.pod_name)
        assert await plane.traffic.read(ghost, "secret-1")

        ghost.stranded = False
        await node.power_off()
        await plane.ready()


async def test_kubelet_restart(cluster, namespace, report):
    async with (
        spare_node(cluster, namespace) as node,
        scenario(cluster, namespace, report, grace=15, config=first_config(), edit=pin_to(node)) as plane,
    ):
        await plane.apply(previousKeysLimit=0)
        for phase in ("ReadOnlyDeploy", "WritePromote"):
            await plane.blocked("PodTerminating", phase=phase)
            await node.kill_kubelet()
            # Old pods that had their SIGTERM exit meanwhile, and nobody is there to say so.
            await plane.stays_in(phase, 20)
            node.start_kubelet()
        await plane.ready()


async def test_drain(cluster, namespace, report):
    async with (
        spare_node(cluster, namespace) as node,
        scenario(cluster, namespace, report, grace=10, config=first_config(), edit=prefer(node)) as plane,
    ):
        await plane.apply(previousKeysLimit=0)
        await plane.policy.phase("WritePromote", PATIENCE)
        assert node.name in {server.node_name for server in plane.guest.servers()}
        await cluster.kubectl("drain", node.name, "--timeout=8m")
        await plane.ready()
        assert node.name not in {
            pod["spec"]["nodeName"] for pod in await cluster.client.list(PODS, namespace)
        }
