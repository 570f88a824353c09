"""A KMS key keeps its name while its settings change, and so may come to reach another key."""

import copy

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import plugins, steps
from tests.rotation_e2e.steps import RELOAD
from tests.support import canary, eventually
from tests.support.rotation import config_text

pytestmark = pytest.mark.long


def with_sidecar(key, **fields):
    changed = copy.deepcopy(key)
    changed["kms"]["sidecars"][0] |= fields
    return changed


def with_flag(key, flag):
    return with_sidecar(key, args=[*key["kms"]["sidecars"][0]["args"], flag])


async def sidecar(plane):
    (only,) = steps.pod_spec(await plane.guest.workload())["initContainers"]
    return only


async def test_a_new_endpoint_is_taken_only_if_it_serves_the_same_key(sandbox, make_plane, start_controller):
    old, wrong, twin = (
        plugins.serving(sandbox, key, at=at, name="main")
        for key, at in (("ours", "old"), ("theirs", "wrong"), ("ours", "twin"))
    )
    provider = {"kms": {"apiVersion": "v2"} | plugins.without_sidecar(old)["kms"]}
    mounted = MountedConfig(config_text(provider), reload=True)
    plane = await make_plane(secrets=10, config=mounted, edit=plugins.adding(old, wrong, twin))
    await start_controller(args=canary.OFTEN)
    async with plugins.loading_at_once(plane):
        await plane.apply(delivery=RELOAD, key=plugins.without_sidecar(old))
        await plane.policy.ready()

    # This config is reloaded for real: a pod that starts with the wrong key never serves, so loses no write.
    before = await steps.config_bytes(plane)
    await plane.policy.set(key=plugins.without_sidecar(wrong))

    async def changed():
        return (content := await steps.config_bytes(plane)) != before and content

    content = await eventually(changed)
    await eventually(lambda: plugins.has_loaded(plane, content), interval=2)
    assert await plane.traffic.unreadable() == []

    async with plugins.loading_at_once(plane), plane.under_traffic() as traffic:
        await steps.stalled(plane.policy, "DecryptFailed")
        writes = traffic.writes
        await eventually(lambda: traffic.writes > writes)
        await plane.policy.set(key=plugins.without_sidecar(old))
        history = (await plane.policy.ready()).get("history")
    assert not await plugins.is_delivered(plane, wrong)
    assert await canary.key_ids(plane.guest, "(ours|theirs)") == {"ours#1"}
    await plane.assert_all_under("kms:main")

    async with plugins.loading_at_once(plane), plane.under_traffic():
        await plane.policy.set(key=plugins.without_sidecar(twin))
        assert (await plane.policy.ready()).get("history") == history
    assert await plugins.is_delivered(plane, twin)
    assert not await plugins.is_delivered(plane, old)
    await plane.assert_all_under("kms:main")


async def test_a_sidecar_that_may_reach_another_key_replaces_a_working_one_only_on_approval(
    sandbox, make_plane, start_controller
):
    plane = await make_plane()
    controller = await start_controller(args=canary.OFTEN)
    key = plugins.serving(sandbox, "ours", at="old", name="main")
    await plane.apply(key=key)
    history = (await plane.policy.ready(completed=1))["history"]

    async def generation():
        return (await plane.guest.workload())["metadata"]["generation"]

    async def applied_in_one_rollout(key, since):
        assert (await plane.policy.ready())["history"] == history
        assert key["kms"]["sidecars"][0].items() <= (await sidecar(plane)).items()
        assert await generation() == since + 1
        await plane.assert_all_under("kms:main")

    async def held(key, since):
        await plane.policy.set(key=key)
        await steps.after_another_look(plane, controller)
        assert await generation() == since, await sidecar(plane)
        await steps.stalled(plane.policy, "SidecarConflict")
        return (await plane.policy.blocked("SidecarConflict"))["approval"]

    since = await generation()
    key = with_sidecar(key, image="example.com/newer", resources={"requests": {"cpu": "10m"}})
    key["kms"]["timeout"] = "5s"
    await plane.policy.set(key=key)
    await applied_in_one_rollout(key, since)

    since = await generation()
    for_another_key = await held(with_flag(key, "--key=theirs"), since)
    await plane.assert_all_under("kms:main")
    key = with_flag(key, "--verbose")
    token = await held(key, since)
    assert token != for_another_key
    await plane.policy.approve(token)
    await applied_in_one_rollout(key, since)

    # With the old plugin dead there is nothing to compare with, and the change may be the repair.
    since, (pod,) = await generation(), plane.guest.pods()
    pod.kill_kms(stay_down=True)
    await eventually(lambda: not pod.apiserver.ready)
    key = with_flag(key, "--repaired")
    await plane.policy.set(key=key)
    await applied_in_one_rollout(key, since)

    # With a container and a socket of its own it can be tried beside the old one.
    async with plane.under_traffic():
        await plane.policy.set(key=plugins.serving(sandbox, "ours", at="twin", name="main"))
        assert (await plane.policy.ready())["history"] == history
    assert steps.containers(await plane.guest.workload()) == {"kube-apiserver", "kms-twin"}
    await plane.assert_all_under("kms:main")
