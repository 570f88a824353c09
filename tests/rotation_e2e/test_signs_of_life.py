"""What the API says of a pod's death never outranks a sign that its apiserver lives."""

import pytest

from service.kube.resources import PODS
from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG, reasons
from tests.support import eventually

pytestmark = pytest.mark.long

HELD = {"holdBefore": ["WritePromote"]}


@pytest.fixture(autouse=True)
def _own_hostnames(sandbox):
    if not sandbox.isolated:
        pytest.skip("without user namespaces, every apiserver shares one Lease")


async def until_collected(plane, pod):
    """Deletes the pod's Node. The garbage collector then marks the pod Failed, and removes it."""
    await pod.node.delete()

    async def gone():
        return pod.uid not in [
            each["metadata"]["uid"] for each in await plane.client.list(PODS, pod.namespace)
        ]

    await eventually(gone, timeout=300, interval=0.5)


async def test_a_pod_that_the_garbage_collector_failed_holds_the_gate_while_it_serves(
    make_plane, start_controller
):
    plane = await make_plane(nodes=2, config=MountedConfig(THEIR_CONFIG))
    (ghost,) = plane.guest.servers()
    await ghost.pod.node.kill_kubelet()
    await start_controller(namespaces=[])  # so that it may see the Node go
    await plane.apply(previousKeysLimit=0)
    await plane.policy.blocked("PodTerminating", ghost.pod_name)

    await until_collected(plane, ghost.pod)
    await plane.policy.blocked("GhostAPIServer", ghost.pod_name)
    await steps.outlast_a_quiet_lease(plane, ghost.pod_name)
    status = await plane.policy.status()
    assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["GhostAPIServer"])
    await plane.traffic.write(ghost, "secret-1")
    assert plane.traffic.writes == 1
    await plane.assert_all_under("aescbc:key1")

    ghost.pod.kill()
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])


async def test_a_statefulset_pod_whose_node_was_deleted_holds_the_gate_until_approved(
    cli, make_plane, start_controller
):
    plane = await make_plane(kind="StatefulSet", nodes=2, config=MountedConfig(THEIR_CONFIG))
    (ghost,) = plane.guest.servers()
    await ghost.pod.node.kill_kubelet()
    controller = await start_controller(namespaces=[])
    await plane.apply()
    await plane.policy.blocked("PodTerminating", ghost.pod_name)

    await until_collected(plane, ghost.pod)
    await plane.policy.until(lambda status: reasons(status) == ["PodVanished"])
    status = await steps.after_another_look(plane, controller)
    assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["PodVanished"])
    await plane.assert_all_under("aescbc:key1")

    ghost.pod.kill()
    assert (await cli("approve", "main")).code == 0
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])


async def test_a_renewed_lease_outranks_a_pod_that_is_reported_to_have_exited(make_plane, start_controller):
    plane = await make_plane(nodes=2, config=MountedConfig(THEIR_CONFIG))
    (ghost,) = plane.guest.servers()
    await ghost.pod.node.kill_kubelet()
    await start_controller()
    await plane.apply(rotation=HELD)
    await plane.policy.blocked("PodTerminating", ghost.pod_name)

    (container,) = (await plane.client.get(PODS, plane.namespace, ghost.pod_name))["status"][
        "containerStatuses"
    ]
    exited = container | {"ready": False, "state": {"terminated": {"exitCode": 137}}}
    report = {"status": {"phase": "Failed", "containerStatuses": [exited]}}
    await plane.client.patch(PODS, plane.namespace, ghost.pod_name, report, subresource="status")
    await plane.client.delete(PODS, plane.namespace, ghost.pod_name, grace_seconds=0)

    await plane.policy.blocked("GhostAPIServer", ghost.pod_name)
    await plane.policy.set(rotation={})
    await steps.outlast_a_quiet_lease(plane, ghost.pod_name)
    status = await plane.policy.status()
    assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["GhostAPIServer"])
    await plane.assert_all_under("aescbc:key1")


def with_another_hostname(workload):
    steps.pod_spec(workload)["hostnameOverride"] = "apiserver.example"


@pytest.mark.parametrize(
    "options",
    [{"host_network": True, "nodes": ["kernel-name"]}, {"edit": with_another_hostname}],
    ids=["a kernel hostname", "hostnameOverride"],
)
async def test_a_pod_older_than_1_34_is_not_its_own_ghost_with(make_plane, start_controller, options):
    plane = await make_plane(version="1.29", config=MountedConfig(THEIR_CONFIG), **options)
    await start_controller()
    await plane.apply()
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])

    # All its pods share that hostname, so no Lease could tell of one that lives on.
    await plane.policy.set(rotation=HELD | {"trigger": "again"})
    await plane.policy.blocked("AwaitingApproval")
    ghost = await steps.force_delete(plane)
    await plane.policy.blocked("PodVanished", ghost.pod_name)
