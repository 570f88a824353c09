"""`helm upgrade` from an earlier release: its chart, its CRD, its image and the keyring that it wrote."""

import pytest

from service.kube.resources import PODS
from tests.node.scenario import Scenario, first_config, scenario
from tests.rigs.realnodes import images
from tests.rigs.realnodes.cluster import RELEASE_NAMESPACE, Cluster
from tests.rigs.realnodes.guest import create_guest
from tests.rigs.realnodes.site import CURRENT
from tests.support import eventually

pytestmark = pytest.mark.node


async def test_helm_upgrade(cluster, namespace, report):
    (old,) = cluster.site.releases()
    loaded = [images.APISERVER, images.KMS_PLUGIN, *(f"{images.PLANEKEEPER}:{tag}" for tag in (old, CURRENT))]

    # A cluster of its own, because the release owns the CRD.
    async with Cluster.start(cluster.site, namespace) as own, own.node(namespace, loaded):

        async def only_the_new_image_runs():
            pods = await own.client.list(PODS, RELEASE_NAMESPACE)
            return {pod["spec"]["containers"][0]["image"] for pod in pods} == {loaded[-1]}

        async def pods_of(plane):
            return {pod["metadata"]["uid"] for pod in await own.client.list(PODS, plane.namespace)}

        await own.install(old)
        async with (
            create_guest(own, "idle", replicas=1, grace=0) as idle_guest,
            scenario(own, namespace, report, grace=20, config=first_config()) as plane,
        ):
            # The old release made this key's sidecar an ordinary container, and it has to stay one.
            idle = Scenario(own, idle_guest)
            await idle.apply(key=idle.kms("vault-1"))
            await plane.apply(previousKeysLimit=0, rotation={"holdBefore": ["WritePromote"]})
            await idle.ready()
            idle_pods = await pods_of(idle)
            await plane.blocked("AwaitingApproval")
            target = plane.policy.seen["targetKey"]

            await plane.policy.set(rotation={"holdBefore": ["Retiring"]})
            await plane.blocked("PodTerminating", phase="WritePromote")
            await own.install(CURRENT, own.escrow_value())
            await eventually(only_the_new_image_runs, interval=1)

            # The hold leaves the new release some of the work, however slow the upgrade was.
            hold = await plane.blocked("AwaitingApproval")
            await plane.policy.approve(hold["approval"])
            assert (await plane.ready())["activeKey"] == target

            await idle.policy.set(rotation={"every": "90d"})  # so that the new release has to answer for it
            await idle.ready()
            await plane.escrowed()
            assert await pods_of(idle) == idle_pods
