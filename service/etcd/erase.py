"""Removes replaced and deleted values from every member's database file, and checks that they are gone.

Compaction and defragmentation act on the whole of etcd, so on every tenant of a shared one. Neither touches
the write-ahead log, or a backup.
"""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import anyio

from service.etcd.client import DIAL_TIMEOUT, EtcdClient, connect
from service.etcd.snapshot import remains_in
from service.etcd.values import (
    Access,
    BadSnapshot,
    Compacted,
    ErasureResult,
    EtcdError,
    Refused,
    Remains,
    Unsupported,
)

MAINTENANCE_TIMEOUT = 900.0
RECOVERY_TIMEOUT = 60.0  # for a member to catch up after it was defragmented
_DIALS_PER_MEMBER = 12  # a Service that picks at random then hides one of three about once in a million
_ALARMS = {1: "NOSPACE", 2: "CORRUPT"}

_turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()  # by cluster id


@dataclass(frozen=True, slots=True)
class _EtcdMember:
    id: int
    name: str
    client: EtcdClient

    async def status(self) -> Any:
        """Raises if the connection was remade, and now leads to another member."""
        status = await self.client.call("Status", timeout=DIAL_TIMEOUT)
        if status.header.member_id != self.id:
            raise EtcdError(f"{self.client.endpoint} no longer leads to member {self.name}")
        return status


async def erase(
    access: Access, prefix: str, unwanted: Callable[[bytes, bytes], bool], fence: Callable[[], None]
) -> ErasureResult:
    """`unwanted` gets the full path and the value. `fence` is called before each change, and may raise."""
    async with connect(access) as etcd, AsyncExitStack() as connections:
        cluster_id = await _check_able(etcd)
        await connections.enter_async_context(_turns.setdefault(cluster_id, asyncio.Lock()))
        members = await _reach_members(etcd, access, connections)
        done: list[_EtcdMember] = []
        try:
            leader = await _healthy_leader(members)
            revision = (await leader.status()).header.revision
            while waiting := [member for member in members if member not in done]:
                member = next((each for each in waiting if each is not leader), leader)
                await _rewrite_file(member, members, revision, fence)
                done.append(member)
                leader = await _recovered_leader(members)
        except EtcdError as error:
            if left := ", ".join(member.name for member in members if member not in done):
                raise type(error)(f"{error}. Not defragmented: {left}") from None
            raise
        found = [await _remains_on(member, prefix, unwanted) for member in members]
        await _recovered_leader(members)  # one that has joined since was not checked
        worst = max(found, key=lambda remains: remains.total)
        return ErasureResult(cluster_id, revision, tuple(member.name for member in done), worst)


async def _check_able(etcd: EtcdClient) -> int:
    """Before anything is changed: etcd 3.4 lets anyone compact, but only root defragment."""
    cluster_id = 0
    try:
        with suppress(Unsupported):
            cluster_id = (await etcd.call("Status", timeout=DIAL_TIMEOUT)).header.cluster_id
        if cluster_id:
            await etcd.call("RoleList", timeout=DIAL_TIMEOUT)
            return cluster_id
    except Refused:
        raise Refused(f"{etcd.endpoint}: erasing needs a user with etcd's root role") from None
    raise Unsupported(
        f"{etcd.endpoint} is not etcd itself, but kine or the like, which cannot be defragmented or give a "
        "snapshot. Turn erase off, and purge old rows with its database's own tools"
    )


async def _reach_members(etcd: EtcdClient, access: Access, connections: AsyncExitStack) -> list[_EtcdMember]:
    """A connection to each, known by the id that it answers with: a URL may be a Service, or not for us."""
    listing = await etcd.call("MemberList", timeout=DIAL_TIMEOUT)
    names = {each.id: each.name or f"{each.id:x}" for each in listing.members}
    if joining := [names[each.id] for each in listing.members if each.is_learner or not each.name]:
        raise EtcdError(f"member {', '.join(joining)} is still joining, so nothing was erased")
    reached: dict[int, _EtcdMember] = {}
    failures: dict[str, str] = {}

    async def dial(url: str) -> None:
        if url in failures or len(reached) == len(names):
            return
        try:
            async with AsyncExitStack() as attempt:
                client = EtcdClient(url, access)
                attempt.push_async_callback(client.close)
                header = (await client.call("Status", timeout=DIAL_TIMEOUT)).header
                if header.cluster_id != listing.header.cluster_id:
                    raise EtcdError(f"{url}: it belongs to another cluster")
                if (id_ := header.member_id) in names and id_ not in reached:
                    reached[id_] = _EtcdMember(id_, names[id_], client)
                    connections.push_async_exit(attempt.pop_all())
        except EtcdError as error:
            failures[url] = str(error)

    for url in access.endpoints:
        await dial(url)
    scheme = etcd.endpoint.partition(":")[0]  # a member must not talk us out of TLS
    for member in listing.members:
        for url in member.client_urls:
            if member.id not in reached and url.startswith(f"{scheme}://"):
                await dial(url)
    for url in access.endpoints * (_DIALS_PER_MEMBER * len(names)):
        await dial(url)
    if missing := [name for id_, name in names.items() if id_ not in reached]:
        why = f" ({'; '.join(failures.values())})" if failures else ""
        raise EtcdError(
            f"member {', '.join(missing)} cannot be reached{why}, so nothing was erased. "
            "If it is running, add an endpoint that leads to it"
        )
    return sorted(reached.values(), key=lambda member: member.name)


async def _healthy_leader(members: list[_EtcdMember]) -> _EtcdMember:
    """Raises unless the cluster could spare any one member."""
    names, leaders = {member.id: member.name for member in members}, set()
    for member in members:
        try:
            await member.client.check()
            leaders.add((await member.status()).leader)
        except EtcdError as error:
            raise EtcdError(f"member {member.name} is not healthy: {error}") from None
    client = members[0].client
    for alarm in (await client.call("Alarm", timeout=DIAL_TIMEOUT)).alarms:
        if alarm.alarm:
            name = names.get(alarm.member_id, f"{alarm.member_id:x}")
            raise EtcdError(
                f"member {name} has the alarm {_ALARMS.get(alarm.alarm, alarm.alarm)}; "
                "mend the cause, then run `etcdctl alarm disarm`"
            )
    if {each.id for each in (await client.call("MemberList", timeout=DIAL_TIMEOUT)).members} != names.keys():
        raise EtcdError("the cluster's members have changed")
    for member in members:
        if leaders == {member.id}:
            return member
    raise EtcdError("the members do not agree on a leader")


async def _recovered_leader(members: list[_EtcdMember]) -> _EtcdMember:
    deadline = anyio.current_time() + RECOVERY_TIMEOUT
    while anyio.current_time() < deadline:
        with suppress(EtcdError):
            return await _healthy_leader(members)
        await anyio.sleep(1)
    return await _healthy_leader(members)


async def _rewrite_file(
    member: _EtcdMember, members: list[_EtcdMember], revision: int, fence: Callable[[], None]
) -> None:
    # Each member compacts in the background, and a physical compaction waits only for the one that is asked.
    # Asked again for the same revision, a member refuses, but only once it has finished too.
    fence()
    with suppress(Compacted):
        await member.client.call("Compact", timeout=MAINTENANCE_TIMEOUT, revision=revision, physical=True)
    await _healthy_leader(members)  # that may have taken minutes
    fence()
    await member.client.call("Defragment", timeout=MAINTENANCE_TIMEOUT)
    await member.status()


async def _remains_on(member: _EtcdMember, prefix: str, unwanted: Callable[[bytes, bytes], bool]) -> Remains:
    try:
        async with member.client.snapshot() as pieces:
            remains = await remains_in(pieces, prefix, unwanted)
    except BadSnapshot as error:
        raise EtcdError(f"the snapshot of member {member.name} cannot be checked: {error}") from None
    await member.status()
    return remains
