"""Reload delivery where the pod spec does not show the apiserver's flags, as in k0smotron and vcluster."""

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import RELOAD, THEIR_CONFIG, apiserver, pod_spec


@pytest.mark.long
async def test_a_supervised_statefulset_moves_to_kms_with_no_restart(sandbox, make_plane, start_controller):
    kms = sandbox.kms_key("theirs")

    def supervised_with_a_plugin(workload):
        steps.behind_a_shell(workload)
        apiserver(workload)["name"] = "controller"
        apiserver(workload)["volumeMounts"] += kms["volumeMounts"]
        pod_spec(workload)["containers"] += kms["sidecars"]
        pod_spec(workload)["volumes"] += kms["volumes"]

    plane = await make_plane(
        kind="StatefulSet", config=MountedConfig(THEIR_CONFIG, reload=True), edit=supervised_with_a_plugin
    )
    pods = await steps.restarts(plane)
    await start_controller()
    async with plane.under_traffic():
        key = {"kms": {"name": "theirs", "endpoint": kms["endpoint"]}}
        await plane.apply({"container": "controller"}, delivery=RELOAD, key=key, previousKeysLimit=0)
        status = await plane.policy.ready(completed=1, timeout=600)

    assert status["history"][0]["from"]["name"] == "key1"
    assert await steps.configured(plane) == ["theirs"]
    await plane.assert_all_under("kms:theirs")
    assert await steps.restarts(plane) == pods
    assert (await plane.guest.workload())["metadata"]["generation"] == 1
