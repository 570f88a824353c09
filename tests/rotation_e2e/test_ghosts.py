"""A force-deleted pod leaves the API at once, while its process may go on serving."""

import pytest

from service.kube.resources import NODES
from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG, reasons
from tests.support import eventually


async def force_delete(plane):
    (ghost,) = plane.guest.servers()
    ghost.pod.hold()
    await plane.guest.delete_pod(ghost.pod_name, force=True)
    await plane.guest.settled(terminating=True)
    return ghost


@pytest.mark.long
async def test_a_ghost_that_only_its_lease_shows_holds_the_gate_until_it_dies(
    sandbox, make_plane, start_controller
):
    if not sandbox.isolated:
        pytest.skip("without user namespaces, every apiserver shares one Lease")
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    ghost = await force_delete(plane)  # before any controller could see it go
    await start_controller()
    await plane.apply()
    await plane.policy.blocked("GhostAPIServer", ghost.pod_name)

    renewals = set()
    async with plane.under_traffic():
        # Five renewals span 40 s, which is longer than a quiet Lease holds the gate.
        async def renewed_five_times():
            leases = (await plane.guest.stored("leases/kube-system")).values()
            renewals.update(lease for lease in leases if ghost.pod_name.encode() in lease)
            return len(renewals) > 5

        await eventually(renewed_five_times, timeout=300, interval=1)
    status = await plane.policy.status()
    assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["GhostAPIServer"])
    assert ghost in plane.guest.servers()
    await plane.assert_all_under("aescbc:key1")

    ghost.pod.release()
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])


async def held_by_a_vanished_pod(make_plane, start):
    plane = await make_plane(kind="StatefulSet", config=MountedConfig(THEIR_CONFIG))
    controller = await start()
    await plane.apply(rotation={"holdBefore": ["WritePromote"]})
    await plane.policy.blocked("AwaitingApproval")
    ghost = await force_delete(plane)
    await plane.policy.blocked("PodVanished", ghost.pod_name)
    await plane.policy.set(rotation={})
    return plane, controller, ghost


async def test_a_vanished_statefulset_pod_is_remembered_across_a_restart_until_approved(
    make_plane, start_controller
):
    plane, controller, ghost = await held_by_a_vanished_pod(make_plane, start_controller)
    await controller.kill()
    status = await steps.after_another_look(plane, await start_controller())
    assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["PodVanished"])
    await plane.assert_all_under("aescbc:key1")

    ghost.pod.release()
    await ghost.pod.exited.wait()
    await plane.policy.approve(status["blockers"][0]["approval"])
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
    assert (await plane.keyring()).vanished == ()


@pytest.mark.long
async def test_a_vanished_statefulset_pod_is_forgotten_when_its_node_is_gone(
    sandbox, make_plane, start_controller
):
    # Only a cluster-wide installation may read nodes.
    plane, controller, ghost = await held_by_a_vanished_pod(
        make_plane, lambda: start_controller(namespaces=[])
    )
    assert reasons(await steps.after_another_look(plane, controller)) == ["PodVanished"]

    ghost.pod.release()
    await ghost.pod.exited.wait()
    node = await sandbox.client.get(NODES, None, sandbox.node.name)
    await sandbox.client.delete(NODES, None, sandbox.node.name)
    try:
        await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
    finally:
        del node["metadata"]["resourceVersion"]
        await sandbox.client.create(NODES, None, node)
