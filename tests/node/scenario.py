"""What every scenario does: a guest under traffic, and at the end a count of etcd's bytes."""

import secrets
from contextlib import asynccontextmanager

import anyio

from service.sandbox import MountedConfig
from tests.rigs.realnodes import images
from tests.rigs.realnodes.guest import create_guest
from tests.support.escrow import escrowed
from tests.support.rotation import Plane, condition, config_text, local_provider

SECRETS = 100
PATIENCE = 600


def first_config(**options):
    """A guest that encrypts already, so that a single rotation goes from key to key."""
    return MountedConfig(config_text(local_provider("aescbc", "first", secrets.token_bytes(32))), **options)


class Scenario(Plane):
    async def ready(self, completed=1):
        return await self.policy.ready(completed=completed, timeout=PATIENCE)

    async def blocked(self, reason, naming="", **options):
        return await self.policy.blocked(reason, naming, timeout=PATIENCE, **options)

    async def escrowed(self):
        await self.policy.until(lambda status: escrowed(status, "Sealed"), timeout=PATIENCE)

    async def stays_in(self, phase, seconds):
        with anyio.move_on_after(seconds):
            while True:
                status = await self.policy.status()
                assert status["phase"] == phase, status
                assert condition(status, "Ready")["status"] == "False", status
                await anyio.sleep(1)

    def server_on(self, node):
        (server,) = (each for each in self.guest.servers() if each.node_name == node.name)
        return server


@asynccontextmanager
async def scenario(cluster, namespace, report, **options):
    """The block has to leave the policy Ready on a new key."""
    async with create_guest(cluster, namespace, **options) as guest:
        plane = Scenario(cluster, guest)
        await plane.traffic.seed(SECRETS)
        before = await plane.stored_under()
        async with plane.under_traffic(interval=1) as traffic:
            yield plane
            await guest.settled()
        status = await plane.policy.status()
        assert condition(status, "Ready")["status"] == "True"
        await plane.assert_all_under(status["activeKey"])
        after = await plane.stored_under()
        assert after.total() == SECRETS
        assert not after.keys() & before.keys()
        assert traffic.writes > 0
        assert traffic.failed_reads == []
        report(
            f"{namespace}: {traffic.reads} reads, {len(traffic.failed_reads)} failed; "
            f"{traffic.writes} writes, {len(traffic.wrong_values)} lost; etcd holds {dict(after)}"
        )


def spare_node(cluster, name, **settings):
    """A node for one test to disturb. Its taint keeps the other tests' pods off it."""
    taints = [{"key": name, "effect": "NoSchedule"}]
    return cluster.node(
        name, [images.APISERVER, images.KMS_PLUGIN], {"registerWithTaints": taints, **settings}
    )


def prefer(node):
    """An `edit` that puts pods on `node` while it has room."""

    def edit(workload):
        match = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}
        preferred = [{"weight": 100, "preference": {"matchExpressions": [match]}}]
        workload["spec"]["template"]["spec"] |= {
            "tolerations": [{"key": node.name}],
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
        }

    return edit


def pin_to(node):
    def edit(workload):
        workload["spec"]["template"]["spec"] |= {
            "tolerations": [{"key": node.name}],
            "nodeSelector": {"kubernetes.io/hostname": node.name},
        }

    return edit
