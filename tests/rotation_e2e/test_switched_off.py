"""A resource whose API group is switched off is still stored, so it does not count as swept."""

from contextlib import suppress

import pytest

from service.kube.errors import NotFound
from service.kube.resources import CRDS, CRON_JOBS, SECRETS
from tests.rotation_e2e import steps
from tests.rotation_e2e.test_resources import custom
from tests.support import canary, eventually

pytestmark = pytest.mark.long

ON, OFF = "--runtime-config=batch/v1=true", "--runtime-config=batch/v1=false"
POD = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}
NIGHTLY = {
    "metadata": {"name": "nightly"},
    "spec": {"schedule": "0 3 * * *", "jobTemplate": {"spec": {"template": {"spec": POD}}}},
}


async def switch_batch(plane, flag):
    def edit(workload):
        container = steps.apiserver(workload)
        container["args"] = [flag if each in (ON, OFF) else each for each in container["args"]]

    await steps.edit_workload(plane, edit)
    await plane.guest.settled()


def swept(status):
    return {each["resource"]: each["swept"] for each in status["resources"]}


async def blocked_in_a_rotation(make_plane, start_controller, pattern, *others):
    """A guest with a CronJob under its old key, and the token that would drop that key."""
    plane = await make_plane(secrets=5, extra_args=[ON])
    await plane.guest.client.create(CRON_JOBS, "default", NIGHTLY)
    controller = await start_controller(args=canary.OFTEN)
    await plane.apply(resources=["secrets", pattern, *others], previousKeysLimit=0)
    old = (await plane.policy.ready(completed=1))["activeKey"]
    await plane.assert_all_under(old, "cronjobs")

    await switch_batch(plane, OFF)
    await plane.policy.set(rotation={"trigger": "again"})
    blocker = await plane.policy.blocked("SweepBlocked", "cronjobs.batch")
    status = await steps.after_another_look(plane, controller)
    assert not swept(status)[pattern]
    assert not any(name in each["message"] for each in status["blockers"] for name in others)
    assert old["name"] in await steps.configured(plane, pattern)
    await plane.assert_all_under(old, "cronjobs")
    return plane, blocker["approval"]


async def test_a_key_stays_until_a_group_that_was_switched_off_is_back_and_swept(
    make_plane, start_controller
):
    plane, _ = await blocked_in_a_rotation(
        make_plane, start_controller, "cronjobs.batch", "widgets.example.com"
    )
    await switch_batch(plane, ON)
    status = await plane.policy.ready(completed=2)
    assert swept(status)["cronjobs.batch"]
    assert await steps.configured(plane, "cronjobs.batch") == [status["activeKey"]["name"]]
    await plane.assert_all_under(status["activeKey"], "cronjobs")
    assert (await plane.guest.client.get(CRON_JOBS, "default", "nightly"))["spec"]["schedule"] == "0 3 * * *"


async def test_a_wildcard_waits_for_what_it_once_covered_until_that_is_given_up(make_plane, start_controller):
    plane, token = await blocked_in_a_rotation(make_plane, start_controller, "*.batch")
    await plane.client.delete(
        SECRETS, plane.namespace, plane.keyring_name
    )  # which must not stand for approval
    await steps.event(plane, "KeyringLost")
    status = await plane.policy.until(
        lambda it: {b.get("approval") for b in it.get("blockers", [])} - {None, token}
    )
    await plane.policy.approve(next(each["approval"] for each in status["blockers"] if "approval" in each))
    key = (await plane.policy.ready())["activeKey"]
    assert await steps.configured(plane, "*.batch") == [key["name"]]
    await plane.assert_all_under(key)


async def test_a_key_stays_for_the_objects_that_a_force_removed_crd_has_left(make_plane, start_controller):
    plane, name = await make_plane(secrets=3), "widgets.example.com"
    widgets = await custom(plane, "widgets", "example.com")
    guest, held = plane.guest.client, {"metadata": {"finalizers": ["example.com/never"]}}
    await guest.patch(widgets.resource, "default", "object-0", held)
    await start_controller()
    await plane.apply(resources=["secrets", name], previousKeysLimit=0)
    old = (await plane.policy.ready(completed=1))["activeKey"]

    async def is_gone():
        with suppress(NotFound):
            await guest.patch(CRDS, None, name, {"metadata": {"finalizers": None}})
        return await guest.find(CRDS, None, name) is None

    await guest.delete(CRDS, None, name)
    await eventually(is_gone)
    await plane.policy.set(rotation={"trigger": "again"})
    await plane.policy.blocked("SweepBlocked", name)
    assert old["name"] in await steps.configured(plane, name)
    await plane.assert_all_under(old, "example.com/widgets")
