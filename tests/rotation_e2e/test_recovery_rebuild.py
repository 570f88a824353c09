"""docs/recovery.md, step by step: a lost control plane, with Planekeeper and without."""

import json

import pytest

from service.sandbox import MountedConfig
from tests.cli.running import Cli, manifest
from tests.rotation_e2e import steps
from tests.rotation_e2e.recovering import HELD, lose_the_control_plane, recovered, run
from tests.rotation_e2e.steps import THEIR_CONFIG
from tests.support.rotation import policy_body

pytestmark = pytest.mark.long


@pytest.mark.parametrize("order", ["keys first", "keys last"])
async def test_an_export_from_before_the_promotion_rebuilds_a_lost_control_plane(
    cli, make_plane, start_controller, tmp_path, order
):
    plane, export = await make_plane(config=MountedConfig(THEIR_CONFIG)), tmp_path / "export"
    workload = await plane.guest.workload()
    steps.without_config(workload)
    controller = await start_controller()
    await plane.apply(rotation=HELD)
    await plane.policy.blocked("AwaitingApproval")
    await run(cli, "keyring", "export", "main", "-f", export)
    await run(cli, "approve", "main", "--timeout=5m")
    await lose_the_control_plane(plane)

    if order == "keys first":
        await run(cli, "keyring", "import", "deployment/kube-apiserver", "-f", export)
    await plane.apply()
    await steps.create_workload(plane, workload)
    if order == "keys last":
        await steps.until_a_pod_answers(plane)
        await steps.after_another_look(plane, controller)
        await run(cli, "keyring", "import", "main", "-f", export)
    await recovered(cli, plane, controller)


async def test_an_export_brings_back_a_kms_key_with_its_sidecar(cli, make_plane, start_controller, tmp_path):
    plane, export = await make_plane(), tmp_path / "export"
    workload = await plane.guest.workload()
    controller = await start_controller()
    await plane.apply(key=plane.kms("vault"))
    await plane.policy.ready(completed=1)
    await run(cli, "keyring", "export", "main", "-f", export)
    await lose_the_control_plane(plane)

    await run(cli, "keyring", "import", "deployment/kube-apiserver", "-f", export)
    await steps.create_workload(plane, workload)
    await steps.until_a_pod_answers(plane)
    await plane.apply()
    status = await recovered(cli, plane, controller)
    assert [key["name"] for key in status["previousKeys"]] == ["vault"]


async def test_a_rendered_config_starts_an_apiserver_that_reads_all_and_is_adopted_later(
    cli, make_plane, start_controller, tmp_path
):
    plane, export = await make_plane(), tmp_path / "export"
    workload = await plane.guest.workload()
    controller = await start_controller()
    await plane.apply(key=plane.kms("vault"))
    await plane.policy.ready(completed=1)
    await plane.policy.set(key={"generated": {}}, rotation=HELD)
    await plane.policy.blocked("AwaitingApproval")
    await run(cli, "keyring", "export", "main", "-f", export)
    await run(cli, "approve", "main", "--timeout=5m")
    await lose_the_control_plane(plane)

    rendered = await run(Cli(), "keyring", "render", "-f", export)
    assert "kms-vault" in rendered.err
    await plane.put_secret("rescue", **{"config.yaml": rendered.out.encode()})
    spec, apiserver = steps.pod_spec(workload), steps.apiserver(workload)
    spec["volumes"].append({"name": "encryption-config", "secret": {"secretName": "rescue"}})
    apiserver["volumeMounts"].append({"name": "encryption-config", "mountPath": "/etc/rescue"})
    apiserver["args"].append("--encryption-provider-config=/etc/rescue/config.yaml")
    (plugin,) = (
        key["kms"]["plugin"] for key in json.loads(export.read_text())["keys"].values() if "kms" in key
    )
    for sidecar in plugin["sidecars"]:
        spec.setdefault("initContainers" if "restartPolicy" in sidecar else "containers", []).append(sidecar)
    spec["volumes"] += plugin["volumes"]
    apiserver["volumeMounts"] += plugin["volumeMounts"]
    await steps.create_workload(plane, workload)
    await plane.guest.settled()
    assert await plane.traffic.unreadable() == []

    async with plane.under_traffic():
        await run(cli, "keyring", "import", "deployment/kube-apiserver", "-f", export)
        await plane.apply()
        await plane.policy.ready()
    await recovered(cli, plane, controller)


async def test_plan_says_nothing_false_of_an_apiserver_that_lacks_its_keys(cli, make_plane):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    workload = await plane.guest.workload()
    steps.without_config(workload)
    await steps.delete_workload(plane)
    await steps.create_workload(plane, workload)
    await steps.until_a_pod_answers(plane)

    done = await cli("plan", "-f", "-", stdin=manifest(policy_body()))
    assert "Nothing is encrypted" not in done.out
    assert "refused the kubeconfig" not in done.out
    assert (done.code, "import" in done.out) == (1, True), done.out
