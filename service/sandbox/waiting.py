"""Small helpers over anyio."""

import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


class Signal:
    """Wakes every task that waits for a change. The version lets a busy one see what it missed."""

    def __init__(self) -> None:
        self.version = 0
        self._event = anyio.Event()

    def notify(self) -> None:
        self.version += 1
        self._event.set()
        self._event = anyio.Event()

    async def after(self, version: int) -> int:
        await self.until(lambda: self.version != version)
        return self.version

    async def until(self, condition: Callable[[], bool]) -> None:
        await anyio.lowlevel.checkpoint()
        while not condition():
            await self._event.wait()


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """Background tasks that end with the block. A lone error comes out as itself, not in a group."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
        raise error from error.__cause__


@asynccontextmanager
async def cancelled_by_signal() -> AsyncIterator[None]:
    """SIGINT, SIGTERM or SIGHUP cancels the block, and the code after it runs."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with task_group() as tasks:

            async def stop_on_signal() -> None:
                await anext(signals)
                tasks.cancel_scope.cancel()

            tasks.start_soon(stop_on_signal)
            yield
