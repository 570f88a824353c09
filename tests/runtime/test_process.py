"""The real process, with the chart's arguments and its ServiceAccount."""

import json
import socket

import pytest

from service.kube.resources import LEASES
from service.sandbox import SandboxError
from tests.support.proxy import Proxy, reply
from tests.support.waiting import eventually

# Nobody outwaits this Lease, so a takeover proves a release.
ELECTED = {"enabled": True, "leaseDuration": "1h", "renewDeadline": "30m", "retryPeriod": "100ms"}
CONTROLLERS = ["encryptionpolicy", "kubevirt"]


async def test_sigterm_hands_the_lease_to_a_warm_standby_and_exits_zero(sandbox, start_controller):
    leader = await start_controller(CONTROLLERS, values={"leaderElection": ELECTED})
    await eventually(leader.leading)
    async with Proxy(sandbox.authority, sandbox.url) as proxy:
        standby = await start_controller(CONTROLLERS, values={"leaderElection": ELECTED}, server=proxy.url)
        assert "[+]informer-nodes ok" in (await standby.get("/readyz?verbose"))[1]
        assert not await standby.leading()
        assert proxy.writes() == []

        assert await leader.stop() == 0
        await eventually(standby.leading)
        node_lists = [s for s in proxy.requests if s.path == "/api/v1/nodes" and "watch" not in s.query]
        assert len(node_lists) == 1
    assert all(
        {"level", "event", "timestamp"} <= json.loads(line).keys() for line in leader.log().splitlines()
    )


async def test_each_shard_leads_on_its_own_lease_and_exits_when_it_loses_it(sandbox, start_controller):
    shards = [
        await start_controller(values={"leaderElection": ELECTED, "watchLabelSelector": f"shard={name}"})
        for name in "ab"
    ]
    for shard in shards:
        await eventually(shard.leading)
    (status,) = (await shards[0].metrics()).select("leader_election_master_status")
    lease = (shards[0].release_namespace, status.labels["name"])
    await sandbox.client.patch(LEASES, *lease, {"spec": {"holderIdentity": "other"}})
    assert await shards[0].wait() == 1
    assert "leadership lost" in shards[0].log()
    assert await shards[1].leading()


async def test_without_an_apiserver_it_is_alive_but_not_ready_until_its_caches_sync(
    sandbox, start_controller
):
    async with Proxy(sandbox.authority, sandbox.url) as proxy:
        outage = proxy.inject(reply(503), times=None)
        controller = await start_controller(CONTROLLERS, server=proxy.url, wait=False)
        await eventually(lambda: outage.hits)
        status, text = await controller.get("/readyz")
        assert status == 500
        assert "[-]informer-nodes failed: not synced" in text
        assert await controller.get("/healthz") == (200, "ok")
        assert "[+]tasks ok" in (await controller.get("/healthz?verbose"))[1]

        proxy.heal()
        await eventually(controller.ready)
        metrics = await controller.metrics()
    assert metrics.value("rest_client_requests_total", code="503") >= 1
    assert metrics.value("planekeeper_watch_restarts_total", reason="error") >= 1
    assert metrics.value("process_resident_memory_bytes") > 0


async def test_a_port_in_use_fails_at_start_with_one_line(start_controller):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(
            SandboxError, match=f":\nError: cannot listen on {address}: address already in use$"
        ):
            await start_controller(args=[f"--metrics-bind-address={address}"])


async def test_the_harness_notices_a_missing_permission(start_controller):
    unbound = {"rbac": {"create": False}}
    controller = await start_controller(["kubevirt"], values=unbound, wait=False)
    controller.allow_forbidden = True
    await eventually(lambda: ("list", "nodes") in controller.denials())
    assert not await controller.ready()
