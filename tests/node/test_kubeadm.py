"""Static pods that kubeadm wrote, with Planekeeper inside the cluster that it encrypts."""

import stat
from pathlib import Path

import pytest
import yaml

from service.guest.questions import attest
from service.keys import config
from service.kube.resources import LEASES, NODES, PODS
from service.workloads import kubeadm
from tests.node.scenario import PATIENCE, SECRETS, Scenario
from tests.rigs.realnodes.cluster import RELEASE_NAMESPACE
from tests.rigs.realnodes.kubeadm import KubeadmCluster
from tests.rigs.realnodes.site import CURRENT, Site
from tests.support import eventually

pytestmark = [pytest.mark.node, pytest.mark.timeout(2400)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "static-pods.yaml"
VALUES = (
    "--set=staticPods.enabled=true",
    '--set-json=tolerations=[{"key":"node-role.kubernetes.io/control-plane"}]',
)


def file_of(member):
    return member.node.machine.outside(kubeadm.HOST_PATH)


async def processes(nodes):
    """When each apiserver started, by its own word."""
    request = ("get", "--raw=/metrics/slis")
    said = [await nodes.cluster.kubectl(f"--server={each.client.server}", *request) for each in nodes.members]
    return [text.partition("\nprocess_start_time_seconds ")[2].split()[0] for text in said]


async def has_loaded_its_file(member):
    return (await attest(member.client)).config_hash == config.digest(file_of(member).read_bytes())


async def node_of_the_leader(client):
    (lease,) = await client.list(LEASES, RELEASE_NAMESPACE)
    pods = await client.list(PODS, RELEASE_NAMESPACE)
    holder = lease["spec"]["holderIdentity"]
    return next(pod["spec"]["nodeName"] for pod in pods if holder.startswith(pod["metadata"]["name"]))


async def set_up(nodes):
    """As the manual has it."""
    plane = Scenario(nodes.cluster, nodes)
    await plane.traffic.seed(SECRETS)
    await nodes.cluster.install(CURRENT, nodes.cluster.escrow_value(), *VALUES)

    await nodes.cluster.kubectl("apply", f"--filename={EXAMPLE}")
    await plane.blocked("NotMounted", "Every node has the file")
    assert all(file_of(member).exists() for member in nodes.members)
    assert set(await plane.stored_under()) == {"identity"}
    await nodes.reconfigure(yaml.safe_load(kubeadm.Change.of(kubeadm.HOST_PATH).text("v1beta4")))
    return plane


async def test_kubeadm_cluster(report):
    async with KubeadmCluster.start(Site.attach(), "kubeadm") as nodes:
        plane = await set_up(nodes)
        policy = plane.policy
        started = await processes(nodes)

        async with plane.under_traffic(interval=1) as traffic:
            first = (await plane.ready(1))["activeKey"]
            assert set(await plane.stored_under()) == {f"secretbox:{first['name']}"}
            await policy.set(rotation={"trigger": "second"}, previousKeysLimit=0)
            second = (await plane.ready(2))["activeKey"]
            assert second != first
            await plane.escrowed()
            assert await processes(nodes) == started
            for member in nodes.members:
                assert [key.name for key in config.parse(file_of(member).read_bytes())["secrets"]] == [
                    second["name"]
                ]
                assert stat.S_IMODE(file_of(member).stat().st_mode) == 0o600
                names = {each.name for each in file_of(member).parent.iterdir()}
                assert names == {"config.yaml", "config.yaml.identities"}

            # One node is down, and another loses its file. The leader's is spared only to save time.
            leader = await node_of_the_leader(nodes.client)
            down = next(member for member in nodes.members[1:] if member.name != leader)
            await nodes.power_off(down)
            await policy.set(rotation={"trigger": "third"})
            await plane.blocked("PodNotReady", down.pod_name, phase="ReadOnlyDeploy")
            file_of(nodes.members[0]).unlink()

            async def the_others_are_ahead():
                content, *others = {file_of(member).read_bytes() for member in nodes.servers()}
                loaded = [await has_loaded_its_file(member) for member in nodes.servers()]
                return all(loaded) and not others and len(config.parse(content)["secrets"]) == 2

            await eventually(file_of(nodes.members[0]).exists, timeout=PATIENCE, interval=1)
            await eventually(the_others_are_ahead, timeout=PATIENCE, interval=3)
            await plane.stays_in("ReadOnlyDeploy", 40)  # longer than a dead apiserver's Lease would hold it
            assert len(config.parse(file_of(down).read_bytes())["secrets"]) == 1

        await nodes.start_cold()
        await plane.assert_all_under(second)
        await policy.phase("WritePromote", PATIENCE)
        assert await traffic.unreadable() == []
        report(
            f"kubeadm: {traffic.reads} reads, {len(traffic.failed_reads)} failed; {traffic.writes} writes, "
            f"{len(traffic.wrong_values)} lost; 0 restarts from plaintext through two keys"
        )


async def test_kubeadm_join_and_reset():
    async with KubeadmCluster.start(Site.attach(), "joining", size=1) as nodes:
        plane = await set_up(nodes)
        (old,), policy = nodes.members, plane.policy
        first = (await plane.ready(1))["activeKey"]

        new = await nodes.new_machine()
        await policy.set(paused=True)
        new.node.machine.write(kubeadm.HOST_PATH, file_of(old).read_bytes())
        await nodes.join(new)
        await policy.set(paused=False, rotation={"trigger": "joined"})
        second = (await plane.ready(2))["activeKey"]
        assert second != first
        assert file_of(new).read_bytes() == file_of(old).read_bytes()
        assert await has_loaded_its_file(new)

        await nodes.reset(new)
        assert file_of(new).exists(), "kubeadm leaves the keys behind, so the manual says to remove them"
        await nodes.client.delete(NODES, None, new.name)
        await policy.set(rotation={"trigger": "left"})
        third = (await plane.ready(3))["activeKey"]
        await plane.assert_all_under(third)
        assert third["name"].encode() not in file_of(new).read_bytes()
