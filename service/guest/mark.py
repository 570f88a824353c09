"""The mark in a guest, which a sweep moves along behind its writes. See `keys.canary`."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

import anyio
import msgspec
from msgspec.structs import replace

from service.api.meta import MANAGED_BY, Json, Object, ObjectKey
from service.guest.room import Refusal
from service.keys.canary import Mark, Marking
from service.kube.client import Client, decode
from service.kube.errors import KubeError, TransportError
from service.kube.resources import LEASES, Resource
from service.rotation.ownership import Claim

NAMESPACE, NAME, ANNOTATION = "kube-system", "planekeeper-mark", "planekeeper.io/mark"
OWNER, CLAIMS = "planekeeper.io/owner", "planekeeper.io/claims"
_EVERY, _EVERY_SECONDS = 50, 0.25  # between two marks, at least: each costs the guest as much as an object
# A restore stops every apiserver for longer than this. What was rewritten before a silence may have been
# undone in it, so no mark may vouch for that afterwards.
_SILENCE_SECONDS = 2.5
_RETRY_SECONDS = 0.5


async def read(server: Client) -> tuple[Mark, Claim]:
    """An empty one if there is none, or none that makes sense."""
    lease = await server.find(LEASES, NAMESPACE, NAME, Object)
    if lease is None:
        return Mark(), Claim()
    try:
        mark = msgspec.json.decode(lease.metadata.annotations.get(ANNOTATION, ""), type=Mark)
    except msgspec.DecodeError:
        mark = Mark()
    owner, count = (lease.metadata.annotations.get(name, "") for name in (OWNER, CLAIMS))
    version = lease.metadata.resource_version
    return mark, Claim(owner[:200], int(count[:15]) if count.isdecimal() else 0, version)


async def claim(server: Client, wanted: Claim) -> None:
    await _send(server, {"annotations": {OWNER: wanted.owner, CLAIMS: str(wanted.count)}}, wanted.version)


async def _send(server: Client, metadata: Json, version: str | None) -> Json:
    if version:
        return await server.patch(LEASES, NAMESPACE, NAME, {"metadata": metadata}, if_version=version)
    body = {"metadata": {"name": NAME, "labels": MANAGED_BY, **metadata}}
    return await server.create(LEASES, NAMESPACE, body)


class Marker:
    """With no `Marking` it writes nothing, and every pass starts at the beginning."""

    def __init__(self, marking: Marking | None) -> None:
        self._marking = marking
        self.restarted = ""
        self.refusal = Refusal()  # it is handed on from mark to mark, for every later sweep
        self._mark = Mark()  # as far as the sweep has come, which may be ahead of what is written
        self._written = Mark()
        self._version: str | None = None
        self._pending: OrderedDict[ObjectKey, bool] = (
            OrderedDict()
        )  # one resource ends before the next begins
        self._frozen = True
        self._distrusted = False
        self._heard_at = self._written_at = 0.0
        self._unwritten = 0
        self._due = anyio.Event()

    async def can_resume(self, server: Client) -> bool:
        with suppress(KubeError):
            return bool(
                self._marking and self._marking.may_resume((await read(server))[0], datetime.now(UTC))
            )
        return False

    @asynccontextmanager
    async def keeping(self, server: Client) -> AsyncIterator[Mark]:
        """For one pass, which goes on from the mark that this gives."""
        if self._marking is None:
            yield Mark()
            return
        found, claimed = await read(server)
        self._version = claimed.version
        self.refusal = self.refusal if self.refusal.size else Refusal(*found.refusal)
        self._heard_at, self._frozen, self._unwritten = anyio.current_time(), False, 0
        self._pending.clear()
        begun = found
        if self._distrusted:
            begun, self._distrusted = Mark(), False
        elif not self._marking.may_resume(found, datetime.now(UTC)):
            begun, self.restarted = Mark(), self._marking.why_again(found)
        self._mark = replace(
            begun,
            count=found.count % 10**15,
            keys=self._marking.keys_before,
            served=self._marking.served,
            encrypted=self._marking.encrypted_before,
        )
        await self._write(server)
        over = False

        async def keep() -> None:
            while not over:
                await self._due.wait()
                self._due, self._unwritten = anyio.Event(), 0
                if not over:
                    self.heard()
                    await self._write(server)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep)
            yield begun
            over = True  # a write is never cancelled half-way, which would lose the version
            self._due.set()

    def is_mark(self, resource: Resource, key: ObjectKey) -> bool:
        return bool(self._marking) and key == (NAMESPACE, NAME) and str(resource) == str(LEASES)

    def start_over(self) -> None:
        """The next pass goes on from no mark, as there are objects to rewrite behind it."""
        self._distrusted = True

    def done_of(self, resource: Resource) -> int:
        return self._mark.passed if self._mark.resource == str(resource) else 0

    def heard(self) -> None:
        now = anyio.current_time()
        if now - self._heard_at > _SILENCE_SECONDS:
            self._mark = self._written
            self.freeze()
        self._heard_at = now

    def freeze(self) -> None:
        """For the rest of this pass."""
        self._frozen = True
        self._pending.clear()

    def listed(self, key: ObjectKey) -> None:
        if not self._frozen:
            self._pending[key] = False

    def rewritten(self, resource: Resource, key: ObjectKey) -> None:
        self.heard()
        if key not in self._pending:
            return
        self._pending[key], moved = True, 0
        while self._pending and self._pending[next(iter(self._pending))]:
            key, moved = self._pending.popitem(last=False)[0], moved + 1
        if not moved:
            return
        passed = self.done_of(resource) + moved
        self._mark = replace(self._mark, resource=str(resource), after=str(key), passed=passed)
        self._unwritten += moved
        if self._unwritten >= _EVERY and self._heard_at - self._written_at >= _EVERY_SECONDS:
            self._due.set()

    async def finish(self, server: Client) -> str:
        """Returns the id of the last mark."""
        if self._marking is None:
            return ""
        self.heard()
        done, after = self._mark.done or not self._frozen, self._marking
        self._mark = replace(self._mark, done=done, keys=after.keys_after, encrypted=after.encrypted_after)
        await self._write(server)
        return self._mark.id

    async def _write(self, server: Client) -> None:
        """Fails if the mark is not the one that we left, as after a restore."""
        assert self._marking
        now = datetime.now(UTC).replace(microsecond=0)
        self._written = self._mark = replace(
            self._mark, sweep=self._marking.token, count=self._mark.count + 1, time=now, refusal=self.refusal
        )
        metadata = {"annotations": {ANNOTATION: msgspec.json.encode(self._mark).decode()}}
        written, self._written_at = None, anyio.current_time()
        while written is None:
            try:
                written = await _send(server, metadata, self._version)
            except TransportError:
                # One broken connection should not cost a pass. A long try might span a restore.
                if anyio.current_time() - self._written_at > _RETRY_SECONDS:
                    raise
                await anyio.sleep(_RETRY_SECONDS / 5)
        self._version = decode(msgspec.json.encode(written), Object, "the mark").metadata.resource_version
