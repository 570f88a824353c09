import time

import anyio
import pytest

from service.api.meta import ObjectKey
from service.kube.errors import Fenced
from service.kube.resources import LEASES
from service.runtime.leader import LeaderElector, LeadershipLost, LeaseTiming
from service.runtime.manager import Settings
from tests.support.proxy import Proxy, lose_reply
from tests.support.waiting import eventually

SHORT = LeaseTiming(duration=3, renew_deadline=2, retry=0.1)
ENDLESS = LeaseTiming(duration=3600, renew_deadline=1800, retry=0.02)


@pytest.fixture
def lease(namespace):
    return ObjectKey("default", namespace)


@pytest.fixture
async def proxy(sandbox):
    async with Proxy(sandbox.authority, sandbox.url, admin=True) as proxy:
        yield proxy


async def test_a_leader_whose_apiserver_hangs_stops_before_another_takes_over(sandbox, proxy, lease):
    order = []

    async def succeed():
        await LeaderElector(sandbox.client, lease, SHORT).acquire()
        order.append("taken over")

    async with proxy.connect() as client, anyio.create_task_group() as tasks:
        leader = LeaderElector(client, lease, SHORT)
        await leader.acquire()
        proxy.stall()
        tasks.start_soon(succeed)
        with pytest.raises(LeadershipLost):
            await leader.hold()
        order.append("stopped")
        with pytest.raises(Fenced):
            leader.fence()
    assert order == ["stopped", "taken over"]


async def test_of_many_candidates_one_leads_until_it_releases(sandbox, proxy, lease):
    leaders = []
    timing = LeaseTiming(duration=3600, renew_deadline=1800, retry=2)  # a release gives up after one retry

    async def stand(elector):
        await elector.acquire()
        leaders.append(elector)

    async with proxy.connect() as client, anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(stand, LeaderElector(client, lease, timing))
        await eventually(lambda: leaders and len(proxy.requests) > 30)
        assert len(leaders) == 1
        await leaders[0].release()
        await eventually(lambda: len(leaders) == 2)
        tasks.cancel_scope.cancel()
    spec = (await sandbox.client.get(LEASES, *lease))["spec"]
    assert (spec["holderIdentity"], spec["leaseTransitions"]) == (leaders[1].identity, 1)


async def test_a_leader_that_finds_another_holder_stops_and_leaves_the_lease_alone(sandbox, lease):
    leader = LeaderElector(sandbox.client, lease, ENDLESS)
    await leader.acquire()
    await sandbox.client.patch(LEASES, *lease, {"spec": {"holderIdentity": "other"}})
    with pytest.raises(LeadershipLost):
        await leader.hold()
    await leader.release()
    assert (await sandbox.client.get(LEASES, *lease))["spec"]["holderIdentity"] == "other"


async def test_a_lost_reply_does_not_lock_a_candidate_out_of_its_own_lease(proxy, lease):
    rule = proxy.inject(lose_reply, method="POST")
    async with proxy.connect() as client:
        leader = LeaderElector(client, lease, ENDLESS)
        with anyio.fail_after(120):
            await leader.acquire()
    leader.fence()
    assert rule.hits == 1


async def test_the_fence_closes_after_a_freeze_that_the_loops_clock_has_not_seen(sandbox, lease, monkeypatch):
    leader = LeaderElector(sandbox.client, lease, ENDLESS)
    await leader.acquire()
    leader.fence()
    before, after = anyio.current_time(), time.monotonic() + ENDLESS.renew_deadline
    with monkeypatch.context() as frozen:
        frozen.setattr(anyio, "current_time", lambda: before)
        frozen.setattr(time, "monotonic", lambda: after)
        with pytest.raises(Fenced):
            leader.fence()


def test_the_lease_is_named_after_the_work_whatever_the_order_of_flags():
    name = Settings(namespaces=["a", "b"]).lease_name(["x", "y"])
    assert Settings(namespaces=["b", "a"], workers=1).lease_name(["y", "x"]) == name
    assert Settings(namespaces=["a"]).lease_name(["x", "y"]) != name
    assert Settings(namespaces=["a", "b"]).lease_name(["x"]) != name
