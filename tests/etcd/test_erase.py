"""Erasure on real clusters with TLS and auth. The members' own files are the judge."""

import asyncio
import os
from dataclasses import replace

import pytest

from service.etcd.client import EtcdClient, connect
from service.etcd.erase import erase
from service.etcd.snapshot import remains_in
from service.etcd.values import EtcdError, Refused, Remains
from service.sandbox.network import balance
from service.sandbox.waiting import task_group
from tests.cli.conftest import dead_port  # noqa: F401

OLD = b"under-the-leaked-key"


def is_old(path, value):
    assert path.startswith(b"/ours/")
    return value.startswith(OLD)


async def rotate(cluster, count=300):
    for mark in (OLD, b"new"):
        await cluster.put_all((f"/ours/secrets/{n}", mark + os.urandom(n * 40)) for n in range(count))


def copies(member):
    return (member.data / "member/snap/db").read_bytes().count(OLD)


@pytest.fixture
def changes(monkeypatch):
    """Each call that changes etcd, and where it went."""
    made, call = [], EtcdClient.call

    async def recording(self, method, **request):
        if method in ("Compact", "Defragment"):
            made.append((method, self.endpoint))
        return await call(self, method, **request)

    monkeypatch.setattr(EtcdClient, "call", recording)
    return made


@pytest.mark.long
async def test_every_member_is_erased_with_the_leader_last_and_only_while_all_are_well(make_cluster, changes):
    cluster = await make_cluster()
    await rotate(cluster)
    async with connect(cluster.access) as client, client.snapshot() as pieces:
        before = await remains_in(pieces, "/ours/", is_old)
    assert (before.live, before.history) == (0, 300)

    def deposed():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await erase(cluster.access, "/ours/", is_old, deposed)
    with pytest.raises(Refused, match="root role"):
        await erase(await cluster.add_user("reader", reads="/ours/"), "/ours/", is_old, deposed)
    leader = await cluster.leader()
    follower = next(member for member in cluster.members if member is not leader)
    await follower.stop()
    with pytest.raises(EtcdError, match=f"member {follower.name} cannot be reached .*connection refused"):
        await erase(cluster.access, "/ours/", is_old, deposed)
    assert not changes

    # With one endpoint, the others are found by what they advertise. Two erasures take turns.
    await cluster.start_members()
    leader = await cluster.leader()
    access = replace(await cluster.add_user("admin", password="hunter2"), endpoints=(leader.url,))
    erasures = await asyncio.gather(
        *(erase(access, "/ours/", is_old, lambda: changes.append(("fence", ""))) for _ in range(2))
    )
    assert [method for method, _ in changes] == ["fence", "Compact", "fence", "Defragment"] * 6
    assert [url for method, url in changes if method == "Defragment"][2::3] == [leader.url] * 2
    for erasure in erasures:
        assert (erasure.remains, len(erasure.members), erasure.members[-1]) == (Remains(), 3, leader.name)
    assert [copies(member) for member in cluster.members] == [0, 0, 0]

    await cluster.put_all([("/ours/secrets/stale", OLD), ("/theirs/secrets/s", OLD)])
    remains = (await erase(cluster.access, "/ours/", is_old, lambda: None)).remains
    assert (remains.live, remains.history, remains.examples) == (1, 0, ("/ours/secrets/stale",))


@pytest.mark.long
async def test_members_behind_a_service_are_each_found_or_named(make_cluster, dead_port, monkeypatch):  # noqa: F811
    monkeypatch.setattr("service.etcd.erase.RECOVERY_TIMEOUT", 0)
    cluster = await make_cluster(advertised=f"https://127.0.0.1:{dead_port}")
    await rotate(cluster, 50)
    backends = [(member.address, member.port) for member in cluster.members[:2]]
    async with task_group() as tasks:
        port = await tasks.start(balance, lambda: backends)
        access = replace(cluster.access, endpoints=(f"https://127.0.0.1:{port}",))
        with pytest.raises(EtcdError, match="member etcd-2 cannot be reached"):
            await erase(access, "/ours/", is_old, lambda: None)
        backends.append((cluster.members[2].address, cluster.members[2].port))
        assert (await erase(access, "/ours/", is_old, lambda: None)).remains == Remains()
    assert [copies(member) for member in cluster.members] == [0, 0, 0]

    leader = await cluster.leader()
    second, fences = [member for member in cluster.members if member is not leader][1], []

    def lose_a_member_during_the_first_defragmentation():
        fences.append(None)
        if len(fences) == 2:
            second.process.kill()

    with pytest.raises(
        EtcdError, match=rf"{second.name} is not healthy.*Not defragmented: etcd-\d, etcd-\d$"
    ):
        await erase(cluster.access, "/ours/", is_old, lose_a_member_during_the_first_defragmentation)
    assert len(fences) == 2


async def test_an_alarm_stops_it(make_cluster, changes):
    cluster = await make_cluster(1, [f"--quota-backend-bytes={1 << 18}"])
    with pytest.raises(EtcdError, match="space exceeded"):
        await cluster.put("/ours/large", bytes(1 << 19))
    with pytest.raises(EtcdError, match="etcd-0 has the alarm NOSPACE"):
        await erase(cluster.access, "/ours/", is_old, lambda: None)
    assert not changes
