"""A force-deleted pod leaves the API at once, while its process may go on serving."""

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG, reasons


@pytest.mark.long
async def test_a_ghost_that_only_its_lease_shows_holds_the_gate_until_it_dies(
    sandbox, make_plane, start_controller
):
    if not sandbox.isolated:
        pytest.skip("without user namespaces, every apiserver shares one Lease")
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    ghost = await steps.force_delete(plane)  # before any controller could see it go
    await start_controller()
    await plane.apply()
    await plane.policy.blocked("GhostAPIServer", ghost.pod_name)

    async with plane.under_traffic():
        await steps.outlast_a_quiet_lease(plane, ghost.pod_name)
    status = await plane.policy.status()
    assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["GhostAPIServer"])
    assert ghost in plane.guest.servers()
    await plane.assert_all_under("aescbc:key1")

    ghost.pod.release()
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])


async def held_before_promotion(make_plane, start_controller, **options):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG), **options)
    controller = await start_controller()
    await plane.apply(rotation={"holdBefore": ["WritePromote"]})
    await plane.policy.blocked("AwaitingApproval")
    return plane, controller


async def only_approval_lets_it_go_on(plane, controller, ghost):
    status = await steps.after_another_look(plane, controller)
    assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["PodVanished"])
    await plane.assert_all_under("aescbc:key1")

    ghost.pod.release()
    await ghost.pod.exited.wait()
    await plane.policy.approve(status["blockers"][0]["approval"])
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
    assert (await plane.keyring()).vanished == ()


async def test_a_vanished_statefulset_pod_is_remembered_across_a_restart_until_approved(
    make_plane, start_controller
):
    plane, controller = await held_before_promotion(make_plane, start_controller, kind="StatefulSet")
    ghost = await steps.force_delete(plane)
    await plane.policy.blocked("PodVanished", ghost.pod_name)
    await plane.policy.set(rotation={})
    await controller.kill()
    await only_approval_lets_it_go_on(plane, await start_controller(), ghost)


async def test_a_pod_that_vanishes_during_a_pause_is_remembered_across_a_restart(
    make_plane, start_controller
):
    plane, controller = await held_before_promotion(make_plane, start_controller, kind="StatefulSet")
    await plane.policy.set(paused=True, rotation={})
    await plane.policy.blocked("Paused")
    before = await steps.footprint(plane)
    ghost = await steps.force_delete(plane)
    await steps.after_another_look(plane, controller)

    await controller.kill()
    controller = await start_controller()
    while_paused = await steps.after_another_look(plane, controller)
    assert await steps.footprint(plane) == before
    await plane.policy.set(paused=False)
    await only_approval_lets_it_go_on(plane, controller, ghost)
    assert set(reasons(while_paused)) == {"Paused", "PodVanished"}


@pytest.mark.long
async def test_without_identity_leases_a_warning_says_so_and_a_vanished_pod_needs_approval(
    make_plane, start_controller
):
    plane, controller = await held_before_promotion(
        make_plane, start_controller, extra_args=["--feature-gates=APIServerIdentity=false"]
    )
    ghost = await steps.force_delete(plane)
    await plane.policy.set(rotation={})
    await plane.policy.blocked("PodVanished", ghost.pod_name)
    assert (await steps.event(plane, "NoIdentityLease"))["type"] == "Warning"

    await controller.kill()
    await only_approval_lets_it_go_on(plane, await start_controller(), ghost)
