"""Reload before 1.34, where no metric names the loaded config. An apiserver looks at it once a minute."""

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import RELOAD, THEIR_CONFIG, reasons
from tests.support.rotation import GENERATED

pytestmark = pytest.mark.long


async def test_on_1_29_a_pod_left_on_the_old_file_holds_the_gate_and_nothing_restarts(
    make_plane, start_controller
):
    plane = await make_plane(version="1.29", replicas=2, config=MountedConfig(THEIR_CONFIG, reload=True))
    pods = await steps.restarts(plane)
    other, laggard = plane.guest.pods()
    laggard.freeze_volumes()
    controller = await start_controller()

    def only_the_laggard_is_behind(status):
        messages = " ".join(blocker["message"] for blocker in status.get("blockers", []))
        named = [pod for pod in (other, laggard) if pod.name in messages]
        return (reasons(status), named) == (["ConfigNotLoaded"], [laggard])

    async with plane.under_traffic():
        await plane.apply(delivery=RELOAD)
        await plane.policy.until(only_the_laggard_is_behind)
        status = await steps.after_another_look(plane, controller)
        assert (status["phase"], laggard.ready) == ("ReadOnlyDeploy", True)
        assert (await steps.configured(plane))[0] == "key1"

        laggard.thaw_volumes()
        status = await plane.policy.ready(completed=1, timeout=480)

    await plane.assert_all_under(status["activeKey"])
    assert await steps.restarts(plane) == pods


async def test_on_1_32_a_failed_reload_is_named_and_another_key_gets_through(make_plane, start_controller):
    plane = await make_plane(version="1.32", config=MountedConfig(THEIR_CONFIG, reload=True))
    pods = await steps.restarts(plane)
    await start_controller()
    async with plane.under_traffic():
        nowhere = {"kms": {"name": "absent", "endpoint": "unix:///proc/self/cwd/absent.sock"}}
        await plane.apply(delivery=RELOAD, key=nowhere)
        await steps.stalled(plane.policy, "KMSUnhealthy", plane.guest.pods()[0].name, "taken back")
        assert await steps.configured(plane) == ["key1"]

        await plane.policy.set(key=GENERATED)
        status = await plane.policy.ready(completed=1, timeout=480)

    await plane.assert_all_under(status["activeKey"])
    assert await steps.restarts(plane) == pods
