"""One request fails. The work that was done stays done, and is still reported."""

import secrets
from collections import Counter

import pytest

from service.keys.keyring import Phase
from tests.faults.rig import Moment, Rig
from tests.rotation_e2e import steps
from tests.support.proxy import lose_reply, reply
from tests.support.rotation import GENERATED


@pytest.fixture(scope="module")
async def rig(sandbox, policy_crd):
    async with Rig.start(sandbox, f"small-{secrets.token_hex(3)}", GENERATED) as rig:
        yield rig


async def rotate_up_to(rig, phase, moment):
    rig.reset()
    rig.stop_at([(phase, moment)])
    await rig.policy.set(rotation={"trigger": secrets.token_hex(4)})
    await rig.stopped()


@pytest.mark.long
@pytest.mark.parametrize(
    ("path", "reason"),
    [(r"/pods\?.*labelSelector=app", "PodListFailed"), ("/deployments/kube-apiserver$", "APIError")],
    ids=["the pods", "the workload"],
)
async def test_a_sweep_outlasts_a_failed_read_of(rig, path, reason):
    rig.pods.requests.clear()
    await rotate_up_to(rig, Phase.MIGRATING, Moment.SWEEPING)
    rig.pods.stall()
    rig.management.inject(reply(500), method="GET", path=path, times=None)
    rig.resume()
    await rig.policy.blocked(reason)
    rig.reset()

    status = await rig.policy.ready()
    patches = Counter(seen.path for seen in rig.pods.writes() if "/secrets/" in seen.path)
    assert Counter(patches.values()) == {1: len(rig.plane.traffic)}
    assert rig.early == []
    await rig.plane.assert_all_under(status["activeKey"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "path"),
    [
        (reply(409), "/deployments/"),
        (lose_reply, "/deployments/"),
        (reply(409), "/status"),
    ],
    ids=["409 on the workload", "no reply from the workload", "409 on status"],
)
async def test_a_completed_rotation_is_announced_and_counted_once_despite(rig, fault, path):
    async def counted():
        return (await rig.controller.metrics()).value("planekeeper_rotation_duration_seconds_count")

    before = await counted()
    await rotate_up_to(rig, Phase.RETIRING, Moment.STORED)
    rule = rig.management.inject(fault, method="PATCH", path=path)
    rig.resume()

    key = (await rig.policy.ready())["activeKey"]
    assert (rule.hits, await counted()) == (1, before + 1)
    assert (await steps.event(rig.plane, "RotationCompleted", f"to secretbox key {key['name']}"))[
        "count"
    ] == 1
