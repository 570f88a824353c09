"""Observe mode, beside a scripted operator."""

import pytest

from service.hypershift.sources import aescbc_key
from service.kube.resources import SECRETS
from tests.hostedcontrolplane.planes import aescbc
from tests.support import eventually

OLD, NEW = aescbc_key("old", b"\xf1" * 32), aescbc_key("new", b"\xf2" * 32)
SERVING, PREMATURE = "planekeeper_serving_configs", "planekeeper_premature_config_changes_total"


async def until(controller, hosted, *, serving, premature, blocked_by=None):
    labels = {"namespace": hosted.namespace, "name": "main", "kind": "HostedControlPlane"}

    async def shown():
        metrics = await controller.metrics()
        reasons = {
            sample.labels["reason"] for sample in metrics.select("planekeeper_gate_blockers", **labels)
        }
        assert (metrics.value(SERVING, **labels), metrics.value(PREMATURE, **labels)) == (serving, premature)
        assert blocked_by in reasons if blocked_by else not reasons, reasons
        return True

    await eventually(shown, timeout=120)


async def test_a_correct_rotation_is_quiet_and_a_premature_promotion_is_caught(make_hosted, start):
    hosted = await make_hosted(OLD)
    await hosted.create(aescbc("new"), "observe")
    plane, secrets = await hosted.get(), await hosted.client.list(SECRETS, hosted.namespace)
    controller = await start()
    await until(controller, hosted, serving=1, premature=0)

    # Correct: each step waits for the old pod to exit, but not for the observer to notice that it has.
    for keys in ((OLD, NEW), (NEW, OLD)):
        (old,) = hosted.guest.pods()
        old.hold()
        await hosted.hypershift_rolls_out(*keys)
        await until(controller, hosted, serving=2, premature=0, blocked_by="PodTerminating")
        old.release()
        await hosted.guest.settled()
    await until(controller, hosted, serving=1, premature=0)
    assert await hosted.events("PrematureConfigChange") == []

    # Premature: the rollout's counters are satisfied, and the old pod still serves.
    third = aescbc_key("third", b"\xf3" * 32)
    (old,) = hosted.guest.pods()
    old.hold()
    await hosted.hypershift_rolls_out(NEW, third, OLD)
    await until(controller, hosted, serving=2, premature=0, blocked_by="PodTerminating")
    await hosted.guest.settled(terminating=True)
    await hosted.hypershift_rolls_out(third, NEW, OLD)
    (event,) = await eventually(lambda: hosted.events("PrematureConfigChange"))
    assert (event["type"], old.name in event["message"]) == ("Warning", True)
    old.release()
    await until(controller, hosted, serving=1, premature=1)

    assert await hosted.get() == plane
    assert len(await hosted.client.list(SECRETS, hosted.namespace)) == len(secrets)
    assert await hosted.generation() == 5

    await hosted.patch({"metadata": {"labels": {"planekeeper.io/mode": None}}})
    await until(controller, hosted, serving=None, premature=None)


@pytest.mark.long
async def test_a_change_is_premature_while_a_force_deleted_pod_lives_on(sandbox, make_hosted, start):
    if not sandbox.isolated:
        pytest.skip("pods that share a hostname share a Lease")
    hosted = await make_hosted(OLD)
    await hosted.create(aescbc("new"), "observe")
    controller = await start()
    await until(controller, hosted, serving=1, premature=0)
    (ghost,) = hosted.guest.pods()
    ghost.hold()
    await hosted.guest.delete_pod(ghost.name, force=True)
    await hosted.guest.settled(terminating=True)
    await until(controller, hosted, serving=1, premature=0, blocked_by="GhostAPIServer")

    await hosted.hypershift_rolls_out(OLD, NEW)
    (event,) = await eventually(lambda: hosted.events("PrematureConfigChange"), timeout=120)
    assert "was running with no pod" in event["message"]
