"""No apiserver becomes ready with a dead KMS plugin in its config, so none may get there, or stay there."""

import pytest

from service.guest import questions
from service.kube.resources import SECRETS
from service.rotation.actions import AskPods
from service.sandbox import MountedConfig
from tests.rotation_e2e import plugins, steps
from tests.rotation_e2e.steps import RELOAD, THEIR_CONFIG
from tests.rotation_e2e.test_canary_rights import SWEEP_ONLY, limit_to
from tests.support import canary, eventually
from tests.support.rotation import GENERATED

pytestmark = pytest.mark.long


async def test_an_old_config_secret_that_no_pod_uses_brings_no_retired_kms_key_back(
    sandbox, make_plane, start_controller, namespace
):
    plane = await make_plane()
    controller = await start_controller(args=canary.OFTEN)
    await plane.apply(key=plane.kms(namespace), previousKeysLimit=0)
    await plane.policy.ready(completed=1)
    name = await steps.config_secret(plane)
    backup = await plane.client.get(SECRETS, plane.namespace, name)
    await plane.policy.set(key=GENERATED)
    active = (await plane.policy.ready(completed=2))["activeKey"]
    for call in ("Status", "Encrypt", "Decrypt"):
        sandbox.refuse_kms(namespace, call, "this key has been deleted")

    async def is_deleted():
        return await plane.client.find(SECRETS, plane.namespace, name) is None

    await eventually(is_deleted)
    await plane.client.create(SECRETS, plane.namespace, steps.manifest_of(backup))
    await steps.after_another_look(plane, controller)
    assert await steps.configured(plane) == [active["name"]]

    await eventually(is_deleted)
    await plane.guest.rollout_restart()
    await plane.guest.settled()
    await plane.policy.ready(completed=2)
    assert await steps.configured(plane) == [active["name"]]
    assert steps.containers(await plane.guest.workload()) == {"kube-apiserver"}
    await plane.assert_all_under(active)


async def test_a_dead_key_whose_sidecar_still_runs_can_be_dropped(
    sandbox, make_plane, start_controller, namespace
):
    def overlook_kms(workload):
        steps.apiserver(workload)["readinessProbe"]["httpGet"]["path"] = "/readyz?exclude=kms-providers"

    plane = await make_plane(secrets=3)
    await start_controller()
    await plane.apply(key=plane.kms(namespace))
    await plane.policy.ready(completed=1)
    await plane.policy.set(key=GENERATED)
    active = (await plane.policy.ready(completed=2))["activeKey"]
    sandbox.refuse_kms(namespace, "Status", "this key has been deleted")

    await steps.edit_workload(plane, overlook_kms)
    await plane.policy.set(previousKeysLimit=0)
    await plane.policy.ready(completed=2)
    assert await steps.configured(plane) == [active["name"]]
    await plane.assert_all_under(active)


async def test_a_config_that_a_pod_refused_is_taken_back_until_there_is_cause_to_try_again(
    sandbox, make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG, reload=True))
    controller = await start_controller(args=canary.OFTEN)
    typo, right = (plugins.serving(sandbox, "ours", at=at, name="main") for at in ("typo", "right"))

    async def tried_and_taken_back(key):
        async def taken_back():
            assert not await plugins.is_delivered(plane, key), (await plane.policy.status()).get("blockers")
            return True

        await eventually(lambda: plugins.is_delivered(plane, key))
        await eventually(lambda: plugins.has_refused_a_config(plane), timeout=180, interval=2)
        await eventually(taken_back, timeout=60)
        await steps.stalled(plane.policy, "KMSUnhealthy")
        await steps.after_another_look(plane, controller)
        await steps.restart_apiserver(plane)
        await steps.after_another_look(plane, controller)
        await taken_back()
        await plane.assert_all_under("aescbc:key1")
        return (await plane.policy.blocked("KMSUnhealthy"))["approval"]

    await plane.apply(delivery=RELOAD, key=plugins.without_sidecar(typo))
    await plane.policy.approve(await tried_and_taken_back(typo))
    await tried_and_taken_back(typo)

    await steps.edit_workload(plane, plugins.adding(right))
    await plane.guest.settled()
    await plane.policy.set(key=plugins.without_sidecar(right))
    async with plugins.loading_at_once(plane):
        await plane.policy.ready(completed=1, timeout=300)
    await plane.assert_all_under("kms:main")


async def test_a_failing_readyz_is_blamed_on_a_plugin_only_if_it_names_one(
    sandbox, make_plane, start_controller, namespace
):
    plane, asked = (
        await make_plane(secrets=1, grace=10),
        AskPods((), gate=False, thorough=False, kms_health=True),
    )
    (old,) = plane.guest.servers()
    await plane.guest.delete_pod(old.pod_name)
    await eventually(lambda: _is_unready(sandbox, old))
    assert (await questions.attest(old.client, asked)).unhealthy == {}

    await start_controller()
    await plane.apply(key=plane.kms(namespace))
    await plane.policy.ready(completed=1)
    await limit_to(plane, SWEEP_ONLY)  # which may not ask the check itself
    sandbox.refuse_kms(namespace, "Status", "this key has been deleted")
    await plane.policy.set(rotation={"trigger": "now"})
    await canary.says(plane.policy, "KMSUnhealthy", "its /readyz fails")


async def _is_unready(sandbox, server):
    return not await sandbox.node.probe(f"{server.url}/readyz")
