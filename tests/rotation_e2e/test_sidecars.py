"""A KMS plugin exits on SIGTERM, which a kubelet sends to all of a pod's ordinary containers at once."""

import pytest

from service.sandbox import UNPULLABLE_IMAGE
from tests.rotation_e2e import steps
from tests.support import eventually


def linger(workload):
    steps.apiserver(workload)["args"].append("--shutdown-delay-duration=600s")
    steps.pod_spec(workload)["terminationGracePeriodSeconds"] = 630


@pytest.mark.long
async def test_a_terminating_pod_keeps_its_plugin_and_a_blocker_names_the_one_that_fails(
    make_plane, start_controller
):
    plane = await make_plane()
    await start_controller()
    key = plane.kms("working")
    assert "restartPolicy" not in key["kms"]["sidecars"][0]
    await plane.apply(key=key)
    await plane.policy.ready(completed=1)
    await steps.edit_workload(plane, linger)
    await plane.guest.settled()

    (old,) = plane.guest.servers()
    await plane.guest.delete_pod(old.pod_name)
    await plane.guest.settled(terminating=True)
    await eventually(lambda: not old.pod.apiserver.ready)
    # The new pod writes under a data key of its own, which the old one can only get from its plugin.
    await plane.traffic.write(plane.guest.servers()[-1], "secret-0")
    assert plane.traffic.writes == 1
    assert await plane.traffic.read(old, "secret-0"), plane.traffic.failed_reads
    old.pod.kill()

    await plane.policy.set(key=plane.kms("unpullable", image=UNPULLABLE_IMAGE))
    message = (await plane.policy.blocked("PodNotReady", "ImagePullBackOff"))["message"]
    assert "kms-unpullable" in message
    assert "kms-working" not in message
    assert "PodInitializing" not in message
