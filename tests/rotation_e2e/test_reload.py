"""Reload delivery on a Deployment. An apiserver looks at its config once a minute."""

import base64
import hashlib

import pytest

from service.kube.resources import PODS, SECRETS
from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import RELOAD, THEIR_CONFIG, apiserver, pod_spec, reasons
from tests.support import eventually
from tests.support.proxy import Proxy, reply

DIRECTORY = "/etc/kubernetes/encryption"
FLAGS = [
    f"--encryption-provider-config={DIRECTORY}/config.yaml",
    "--encryption-provider-config-automatic-reload=true",
]


def mount(workload):
    pod_spec(workload)["volumes"].append({"name": "enc", "secret": {"secretName": "encryption-config"}})
    apiserver(workload)["volumeMounts"].append({"name": "enc", "mountPath": DIRECTORY, "readOnly": True})
    apiserver(workload)["args"] += FLAGS


@pytest.mark.long
async def test_reload_restarts_nothing_and_waits_for_a_ready_pod_on_an_old_config(
    make_plane, start_controller
):
    plane = await make_plane(replicas=2)
    controller = await start_controller()
    await plane.apply(delivery=RELOAD, rotation={"holdBefore": ["WritePromote"]})
    await steps.stalled(plane.policy, "NotMounted", *FLAGS)
    generation = await steps.edit_workload(plane, mount)
    await plane.guest.settled()
    pods = await steps.restarts(plane)

    async with plane.under_traffic():
        await plane.policy.blocked("AwaitingApproval", timeout=300)
        laggard = plane.guest.pods()[0]
        laggard.freeze_volumes()
        await steps.approve(plane, "WritePromote")
        await plane.policy.until(
            lambda s: s["phase"] == "WritePromote" and reasons(s) == ["ConfigNotLoaded"], timeout=300
        )
        status = await steps.after_another_look(plane, controller)
        assert (status["phase"], laggard.ready) == ("WritePromote", True)
        assert laggard.name in status["blockers"][0]["message"]

        laggard.thaw_volumes()
        await plane.policy.blocked("DrainingWrites", timeout=300)
        status = await plane.policy.ready(completed=1, timeout=300)

    await plane.assert_all_under(status["activeKey"])
    assert await steps.restarts(plane) == pods == dict.fromkeys(pods, 0)
    assert (await plane.guest.workload())["metadata"]["generation"] == generation


async def test_reload_makes_a_plaintext_secret_and_adds_no_key_until_it_can_be_reloaded(
    make_plane, start_controller
):
    plane = await make_plane()
    await start_controller()
    await plane.apply(delivery=RELOAD)
    await steps.stalled(plane.policy, "NotMounted", "secretName: encryption-config", DIRECTORY, *FLAGS)
    assert b"identity" in await steps.config_bytes(plane, "encryption-config")
    generation, secrets = await steps.footprint(plane)
    assert generation == 1

    def with_sub_path(workload):
        mount(workload)
        apiserver(workload)["volumeMounts"][-1] |= {
            "mountPath": f"{DIRECTORY}/config.yaml",
            "subPath": "config.yaml",
        }

    await steps.edit_workload(plane, with_sub_path)
    await plane.guest.settled()
    await steps.stalled(plane.policy, "SubPathMount", "encryption-config")
    assert await steps.footprint(plane) == (2, secrets)
    await plane.assert_all_under("identity")


@pytest.mark.long
async def test_a_refusal_to_annotate_the_pods_holds_nothing_up(sandbox, make_plane, start_controller):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG, reload=True))
    plane.guest.pods()[0].freeze_volumes()
    async with Proxy(sandbox.authority, sandbox.url) as proxy:
        refusals = proxy.inject(reply(403), method="PATCH", path="/pods/", times=None)
        controller = await start_controller(server=proxy.url)
        await plane.apply(delivery=RELOAD)
        await plane.policy.blocked("ConfigNotLoaded", phase="ReadOnlyDeploy")
        status = await steps.after_another_look(plane, controller)
        assert (reasons(status), refusals.hits) == (["ConfigNotLoaded"], 1)
        await controller.stop()


async def test_a_reverted_secret_is_repaired_with_new_bytes_until_the_reverts_repeat(
    make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG, reload=True))
    plane.guest.pods()[0].freeze_volumes()
    await start_controller()
    await plane.apply(delivery=RELOAD)
    await plane.policy.blocked("ConfigNotLoaded", phase="ReadOnlyDeploy")
    keys, seen = await steps.configured(plane), [THEIR_CONFIG.encode(), await steps.config_bytes(plane)]

    async def revert():
        body = {"data": {"config.yaml": base64.b64encode(THEIR_CONFIG.encode()).decode()}}
        await steps.write_as("argocd-controller", plane, SECRETS, "encryption-config", body)

    async def repaired():
        return await steps.config_bytes(plane) != seen[0]

    async def annotated():
        """So that a kubelet would sync at once."""
        (pod,) = await plane.client.list(PODS, plane.guest.namespace)
        digest = hashlib.sha256(seen[-1]).hexdigest()[:14]
        return pod["metadata"].get("annotations", {}).get("planekeeper.io/delivered", "").startswith(digest)

    for _ in range(3):
        await revert()
        await eventually(repaired)
        # Old bytes would let a pod that still attests them pass, with the reverted file yet to reach it.
        assert await steps.config_bytes(plane) not in seen
        assert await steps.configured(plane) == keys
        seen.append(await steps.config_bytes(plane))
        await eventually(annotated)
    await revert()
    await steps.stalled(plane.policy, "RepeatedlyReverted", "argocd-controller")
    await plane.assert_all_under("aescbc:key1")
