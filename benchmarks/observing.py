"""Timing from outside: through watches, and by asking again and again."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

from service.api.meta import Identity, Model, Named, ObjectKey
from service.kube.client import Client
from service.kube.resources import Resource
from service.sandbox.waiting import Signal, task_group
from service.watchers.informer import Change, Informer

TIMEOUT = 900


class _Metadata(Identity, frozen=True):
    generation: int = 0


class _Status(Model, frozen=True):
    observed_generation: int = 0
    phase: str = "Idle"


class _Reconciled(Named, frozen=True):
    metadata: _Metadata
    status: _Status = _Status()


class Answers:
    """Times each change of a spec, from its watch event to that of an idle status which has observed it."""

    def __init__(self, informer: Informer[_Reconciled]) -> None:
        self._seconds: list[float] = []
        self._asked: dict[ObjectKey, float] = {}
        self._changed = Signal()
        informer.subscribe(self._handle)

    async def take(self, count: int) -> list[float]:
        """Waits for `count` answers, and forgets them."""
        with anyio.fail_after(TIMEOUT):
            await self._changed.until(lambda: len(self._seconds) >= count)
        taken, self._seconds = self._seconds, []
        return taken

    def _handle(self, change: Change[_Reconciled]) -> None:
        if (new := change.new) is None:
            return
        if new.status != _Status(new.metadata.generation):
            self._asked.setdefault(new.key, time.monotonic())
        elif asked := self._asked.pop(new.key, None):
            self._seconds.append(time.monotonic() - asked)
            self._changed.notify()


@asynccontextmanager
async def running(*informers: Informer) -> AsyncIterator[None]:
    async with task_group() as tasks:
        for informer in informers:
            tasks.start_soon(informer.run)
            await informer.synced.wait()
        yield


@asynccontextmanager
async def answers(client: Client, resource: Resource, *namespaces: str) -> AsyncIterator[Answers]:
    informer = Informer(client, resource, _Reconciled, namespaces=namespaces)
    async with running(informer):
        yield Answers(informer)


async def timed(work: Awaitable[object]) -> float:
    started = time.monotonic()
    await work
    return time.monotonic() - started


@asynccontextmanager
async def probing(ask: Callable[[], Awaitable[object]], pause: float) -> AsyncIterator[list[float]]:
    """How long each call took, of those made one after another during the block."""
    seconds: list[float] = []

    async def keep_asking() -> None:
        while True:
            seconds.append(await timed(ask()))
            await anyio.sleep(pause)

    async with task_group() as tasks:
        tasks.start_soon(keep_asking)
        yield seconds
