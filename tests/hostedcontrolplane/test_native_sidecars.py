"""A kubelet sends SIGTERM to all ordinary containers at once, and to native sidecars only after them."""

import pytest

from service.kube.resources import SECRETS
from tests.hostedcontrolplane.planes import azure, key
from tests.rotation_e2e import steps
from tests.rotation_e2e.test_sidecars import linger
from tests.support import eventually


@pytest.mark.long
async def test_from_the_next_config_on_a_terminating_apiserver_keeps_its_plugin(make_hosted, start):
    hosted = await make_hosted(key(azure("1")))
    plane = hosted.plane
    await hosted.create(azure("1"))
    controller = await start()
    await hosted.done()
    assert await hosted.generation() == 1
    await hosted.set(azure("2"))
    await hosted.done()
    await steps.edit_workload(plane, linger)
    await plane.guest.settled()

    (old,) = plane.guest.servers()
    await plane.guest.delete_pod(old.pod_name)
    await plane.guest.settled(terminating=True)
    await eventually(lambda: not old.pod.apiserver.ready)
    # The new pod writes under a data key of its own, which the old one can only get from its plugin.
    await plane.traffic.write(plane.guest.servers()[-1], "secret-0")
    assert await plane.traffic.read(old, "secret-0"), plane.traffic.failed_reads
    old.pod.kill()

    await controller.stop()
    generation = await hosted.generation()
    await hosted.client.delete(SECRETS, hosted.namespace, plane.keyring_name)
    await start()
    await eventually(plane.keyring_bytes)
    await hosted.done()
    assert await hosted.generation() == generation
    await hosted.assert_all_under(key(azure("2")))
