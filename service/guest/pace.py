"""Lets a sweep's objects through in batches that fit into etcd. `room` decides how large they are."""

import math
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import anyio

from service.api.blockers import Blocker
from service.etcd import gauges
from service.etcd.values import Access, EtcdError
from service.guest import mark, questions
from service.guest.mark import Marker
from service.guest.room import Refusal, Room
from service.kube import tls
from service.kube.client import METADATA_LIST, Client, Page, UnexpectedReply, decode
from service.kube.errors import ApiError, CredentialsError, Expired, KubeError
from service.kube.resources import LEASES
from service.kube.transport import Request

T = TypeVar("T")

_BATCH_SECONDS = 300  # at most, as others write to etcd too
_COMMIT_SECONDS = 0.15  # a write shows in the file's size once etcd has committed it, within 0.1 s
_MIN_POLL, _MAX_POLL = 1.0, 15.0


class Pace:
    def __init__(
        self, server: Client, marker: Marker, access: Access | None, stated: int, writes: int, size: int
    ) -> None:
        """`size` is that of etcd's file, if it has just been read. The marker keeps what a refusal taught."""
        self.blocker: Blocker | None = None
        self._server, self._marker, self._stated, self._writes = server, marker, stated, writes
        self._access = access
        self._size, self._reported = size, 0
        self._is_fresh = bool(size) and self._access is None
        self._ceiling: int | None = None
        self._left, self._until = 0.0, 0.0

    async def batches(self, items: AsyncIterator[T]) -> AsyncIterator[AsyncIterator[T]]:
        """The caller finishes each batch before it asks for the next."""

        async def batch(item: T | None) -> AsyncIterator[T]:
            while item is not None:
                self._left -= 1
                yield item
                item = await anext(items, None) if self._is_open else None

        async for first in items:
            if not self._is_open:
                room = await self._wait_for_room()
                self._left = room.batch if room else math.inf
                self._until = anyio.current_time() + _BATCH_SECONDS
            yield batch(first)

    def end_batch(self) -> None:
        """The next object waits for a new look at etcd."""
        self._left, self._is_fresh = 0, False

    async def refused(self) -> None:
        """etcd is out of space, which shows its quota. Its alarm outlasts a defragmentation."""
        self.end_batch()
        earlier = self._marker.refusal
        with suppress(KubeError):
            await self._look()
        size = max(self._size, earlier.size if earlier.stated == self._stated else 0)
        self._marker.refusal, self._ceiling = Refusal(size, self._stated), None

    @property
    def _is_open(self) -> bool:
        return self._left > 0 and anyio.current_time() < self._until

    async def _wait_for_room(self) -> Room | None:
        if self._until and self._size:
            await anyio.sleep(_COMMIT_SECONDS)
        if (room := await self._look()) is None:
            return None
        if room.is_full or room.size > (self._ceiling or math.inf):
            room, self._ceiling = await self._wait_for_compaction(room), None
        if self._ceiling is None or not room.is_crowded:
            self._ceiling = room.ceiling
        return room

    async def _wait_for_compaction(self, room: Room) -> Room:
        since, written, compacted = anyio.current_time(), await _revision(self._server), False
        try:
            while room.is_full or (room.is_crowded and not compacted):
                waited = anyio.current_time() - since
                self.blocker = room.blocker(waited)
                compacted = compacted or await _is_compacted(self._server, written)
                # Also after a compaction, as etcd frees the pages in the background.
                await anyio.sleep(min(max(waited / 4, _MIN_POLL), _MAX_POLL))
                room = await self._look() or room
        finally:
            self.blocker = None
        return room

    async def _look(self) -> Room | None:
        """None for a guest that does not tell the size, and never has."""
        if not self._is_fresh:
            size, reported = await measure(self._server, self._access)
            if self._size and not size:
                raise UnexpectedReply("its metrics no longer give the size of etcd's file")
            self._size, self._reported = size, reported or self._reported
        self._is_fresh = False
        room = Room.of(self._size, reported=self._reported, stated=self._stated, refusal=self._marker.refusal)
        return replace(room, writes=self._writes) if room.size else None


async def measure(server: Client, access: Access | None) -> tuple[int, int]:
    """The size of etcd's file and its quota, each 0 if unknown."""
    if access and (found := await gauges_of(access)):
        return found
    try:
        return await questions.etcd_size(server), 0
    except ApiError as error:
        if error.code not in (403, 404):
            raise
    return 0, 0


async def gauges_of(access: Access) -> tuple[int, int] | None:
    """Any member will do, as all hold the same objects. kine has no such metrics."""
    for endpoint in access.endpoints:
        with suppress(EtcdError, CredentialsError):
            return await _from_etcd(endpoint, access)
    return None


async def _from_etcd(endpoint: str, access: Access) -> tuple[int, int]:
    if endpoint.startswith("https:"):
        context = tls.context(tls.Pems(access.ca or None, access.cert or None, access.key))
        return await gauges.size_and_quota(endpoint, context, access.server_name)
    return await gauges.size_and_quota(endpoint)


async def _revision(server: Client, query: dict[str, str] | None = None) -> int:
    """Leases change all the time, so no cache answers for long in place of etcd."""
    request = Request(
        "GET", LEASES.path(mark.NAMESPACE), {"limit": "1", **(query or {})}, accept=METADATA_LIST
    )
    version = decode(await server.send(request), Page, request.path).metadata.resource_version
    if not (version.isdecimal() and len(version) < 20):
        raise UnexpectedReply(f"{request}: the list has no revision")
    return int(version)


async def _is_compacted(server: Client, revision: int) -> bool:
    try:
        await _revision(server, {"resourceVersion": str(revision - 1), "resourceVersionMatch": "Exact"})
    except Expired:
        return True
    return False
