"""The policy or the template changes while a rotation is under way."""

from contextlib import suppress

import pytest

from service.kube.errors import KubeError
from service.kube.resources import SECRETS
from service.sandbox import UNPULLABLE_IMAGE, MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG, THEIR_KEY, reasons, states
from tests.support import eventually

THEIRS = {"secretRef": {"name": "my-key", "cipher": "aescbc"}}


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
async def test_a_kms_key_whose_plugin_never_starts_is_backed_out(make_plane, start_controller, kind):
    plane = await make_plane(kind=kind, config=MountedConfig(THEIR_CONFIG))
    await plane.put_secret("my-key", key=THEIR_KEY)
    await start_controller()
    await plane.apply(key=plane.kms("dead", image=UNPULLABLE_IMAGE))
    await plane.policy.blocked("PodNotReady", "ImagePullBackOff", phase="ReadOnlyDeploy")

    await plane.policy.set(key=THEIRS)
    status = await plane.policy.ready()
    assert (states(status), status["activeKey"]["name"]) == (["Interrupted"], "key1")
    assert await steps.configured(plane) == ["key1"]
    assert steps.containers(await plane.guest.workload()) == {"kube-apiserver"}
    await plane.assert_all_under("aescbc:key1")


@pytest.mark.long
async def test_a_new_key_replaces_one_that_has_not_written_and_waits_for_one_that_has(
    make_plane, start_controller
):
    plane = await make_plane()
    await start_controller()
    async with plane.under_traffic():
        await plane.apply(key=plane.kms("first"), rotation={"holdBefore": ["WritePromote"]})
        unused = (await plane.policy.blocked("AwaitingApproval"))["approval"]
        await plane.policy.set(key=plane.kms("second"))
        await plane.policy.approve(unused)
        hold = await plane.policy.blocked("AwaitingApproval")
        assert await steps.configured(plane) == ["identity", "second"]

        (lingering,) = plane.guest.pods()
        lingering.hold()
        await plane.policy.approve(hold["approval"])
        await plane.policy.blocked("PodTerminating", phase="WritePromote")
        await plane.policy.set(key=plane.kms("third"), rotation={})
        status = await plane.policy.until(bool)
        assert (status["phase"], status["targetKey"]["name"]) == ("WritePromote", "second")
        lingering.release()
        status = await plane.policy.ready()

    assert [(entry["to"]["name"], entry["state"]) for entry in status["history"]] == [
        ("third", "Completed"),
        ("second", "Completed"),
        ("first", "Interrupted"),
    ]
    await plane.assert_all_under("kms:third")


@pytest.mark.long
async def test_a_sidecar_and_a_timeout_are_repaired_in_any_phase(make_plane, start_controller):
    plane = await make_plane()
    await start_controller()
    await plane.apply(
        key=plane.kms("vault", image=UNPULLABLE_IMAGE), rotation={"holdBefore": ["WritePromote"]}
    )
    await plane.policy.blocked("PodNotReady", "ImagePullBackOff", phase="ReadOnlyDeploy")

    async def repair(timeout):
        await plane.policy.set(key={"kms": plane.kms("vault")["kms"] | {"timeout": timeout}})
        status = await plane.policy.until(bool)
        assert f"timeout: {timeout}".encode() in await steps.config_bytes(plane)
        return status["phase"]

    async with plane.under_traffic():
        assert await repair("4s") == "ReadOnlyDeploy"
        await plane.policy.blocked("AwaitingApproval")
        (lingering,) = plane.guest.pods()
        lingering.hold()
        await steps.approve(plane, "WritePromote")
        await plane.policy.blocked("PodTerminating", phase="WritePromote")
        assert await repair("5s") == "WritePromote"
        lingering.release()
        await plane.policy.ready()
        assert await repair("6s") == "Idle"
        assert states(await plane.policy.ready()) == ["Completed"]
    await plane.assert_all_under("kms:vault")


@pytest.mark.long
async def test_a_reverted_template_is_repaired_and_swept_until_the_reverts_repeat(
    make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    original = await plane.guest.workload()
    controller = await start_controller()
    await plane.apply()
    key = (await plane.policy.ready(completed=1))["activeKey"]
    ours = await steps.revision(plane)

    async def repaired():
        return await steps.revision(plane) == ours

    # A pod on the reverted template cannot read, and so never turns Ready. Yet it writes, with the old key.
    (good,) = plane.guest.servers()
    await controller.kill()
    await steps.revert_template(plane, original)
    (run,) = await eventually(lambda: [p.run for p in plane.guest.pods() if p is not good.pod and p.run])

    async def stray():
        with suppress(KubeError):
            reverted = good.client.at(f"https://{run.address}:{run.port}")
            await reverted.create(SECRETS, "default", {"metadata": {"name": "stray"}, "data": {"a": b"b"}})
        return (await plane.stored_under())["aescbc:key1"]

    async def swept():
        return "aescbc:key1" not in await plane.stored_under()

    await eventually(stray)
    await start_controller()
    await eventually(repaired)
    await eventually(swept)
    assert states(await plane.policy.ready()) == ["Completed"]
    await plane.assert_all_under(key)

    for _ in range(3):
        await steps.revert_template(plane, original, "argocd-controller")
        await eventually(repaired)
    await steps.revert_template(plane, original, "argocd-controller")
    await steps.stalled(plane.policy, "RepeatedlyReverted", "argocd-controller")
    assert await steps.revision(plane) is None


@pytest.mark.long
async def test_a_statefulset_on_delete_moves_as_its_pods_are_deleted(make_plane, start_controller):
    plane = await make_plane(
        kind="StatefulSet",
        replicas=2,
        edit=lambda workload: workload["spec"].update(updateStrategy={"type": "OnDelete"}),
    )
    controller = await start_controller()
    async with plane.under_traffic():
        await plane.apply()
        for phase in ("ReadOnlyDeploy", "WritePromote"):
            for name in ("kube-apiserver-0", "kube-apiserver-1"):
                await plane.policy.until(
                    lambda s, name=name, phase=phase: (
                        s["phase"] == phase
                        and reasons(s)[:2] == ["UpdateStrategy", "PodOutdated"]
                        and name in s["blockers"][1]["message"]
                        and not {"PodNotReady", "PodTerminating"} & set(reasons(s))
                    )
                )
                status = await steps.after_another_look(plane, controller)
                assert "OnDelete" in status["blockers"][0]["message"]
                await plane.guest.delete_pod(name)
        status = await plane.policy.ready(completed=1)
    await plane.assert_all_under(status["activeKey"])
