"""An idle guest is checked again and again, and what a restore undid is put right."""

from pathlib import Path

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG
from tests.support import canary, eventually

VERIFIED = "planekeeper_verified"


async def rotated(make_plane, start_controller, **spec):
    """A verified guest, and a backup of it from before its rotation."""
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    backup = await plane.guest.snapshot()
    controller = await start_controller(args=canary.OFTEN)
    await plane.apply(**spec)
    await plane.policy.ready(completed=1)
    return plane, controller, backup, await canary.verified(plane.policy, "True")


async def swept_again(plane, key):
    async def all_under_it():
        return set(await plane.stored_under()) == {f"secretbox:{key['name']}"}

    await eventually(all_under_it, timeout=240, interval=0.5)
    assert (await plane.policy.ready())["activeKey"] == key
    await canary.verified(plane.policy, "True")
    await plane.guest.settled()
    await plane.assert_all_under(key)


async def metric_is(controller, value):
    return (await controller.metrics()).value(VERIFIED) == value


async def test_a_guest_is_verified_only_while_it_answers_and_a_restore_brings_a_sweep(
    make_plane, start_controller
):
    plane, controller, backup, status = await rotated(make_plane, start_controller)
    await plane.policy.until(lambda later: later["lastVerifiedTime"] > status["lastVerifiedTime"])
    assert await metric_is(controller, 1)

    (pod,) = plane.guest.pods()
    pod.kill(stay_down=True)
    await canary.verified(plane.policy, "False", "NoAPIServer")
    await eventually(lambda: metric_is(controller, 0))

    await plane.guest.restore(backup)
    await swept_again(plane, status["activeKey"])
    assert (await canary.event(plane, "EtcdRestored"))["type"] == "Warning"
    assert (await plane.policy.status())["lastRotationTime"] == status["lastRotationTime"]


@pytest.mark.long
async def test_a_key_that_restored_data_needs_is_put_back_and_dropped_again(make_plane, start_controller):
    plane, _, backup, status = await rotated(make_plane, start_controller, previousKeysLimit=0)
    assert "key1" not in await steps.configured(plane)
    await plane.guest.restore(backup)
    await swept_again(plane, status["activeKey"])
    assert await steps.configured(plane) == [status["activeKey"]["name"]]


@pytest.mark.long
async def test_a_secret_that_cannot_be_read_is_reported_though_the_policy_leaves_secrets_out(
    make_plane, start_controller
):
    plane = await make_plane()
    await start_controller(args=canary.OFTEN)
    await plane.apply(resources=["configmaps"])
    await canary.verified(plane.policy, "True")
    lost = {f"{plane.guest.etcd_prefix}/secrets/default/old": b"k8s:enc:aescbc:v1:long-gone:" + bytes(48)}
    await plane.guest.restore(await plane.guest.snapshot() | lost)
    await canary.verified(plane.policy, "False", "UnreadableData", "import")


@pytest.mark.long
async def test_data_under_a_key_that_nobody_holds_is_reported_with_the_remedy(make_plane, start_controller):
    plane, controller, _, status = await rotated(make_plane, start_controller)
    good = await plane.guest.snapshot()
    lost = {f"{plane.guest.etcd_prefix}/secrets/default/old": b"k8s:enc:aescbc:v1:long-gone:" + bytes(48)}
    await plane.guest.restore(good | lost)
    await canary.verified(plane.policy, "False", "UnreadableData", "import")
    await eventually(lambda: metric_is(controller, 0))

    await plane.guest.restore(good)
    await swept_again(plane, status["activeKey"])


@pytest.mark.long
async def test_a_ready_pod_that_runs_another_config_is_not_verified(make_plane, start_controller):
    plane, _, _, _ = await rotated(make_plane, start_controller)
    (pod,) = plane.guest.pods()
    pod.freeze_volumes()
    mounts = pod.volumes.mounts(pod.apiserver.spec)
    file = Path(mounts["/etc/planekeeper/encryption"], "config.yaml")
    file.chmod(0o600)
    file.write_bytes(file.read_bytes() + b"\n# edited on the node\n")
    pod.kill()
    await plane.guest.settled()
    await steps.stalled(plane.policy, "UnknownConfig", pod.name)
    await canary.verified(plane.policy, "Unknown", "UnknownConfig", pod.name)
