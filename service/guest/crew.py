"""Works through a stream of any length with a number of tasks that may change on the way.

A task goes straight from one item to the next. Handing each over through a channel and a limiter would
cost more CPU than the request that it stands for.
"""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar("T")

_AHEAD = 500  # items that are read before any task has room for them


async def work_through(
    items: AsyncIterator[T], work: Callable[[T], Awaitable[None]], wanted: Callable[[], int]
) -> None:
    """By `wanted()` tasks at a time, which is one or more. The first error ends them all."""
    backlog, working, has_room = deque[T](), 0, anyio.Event()

    def hire() -> None:
        nonlocal working
        while working < min(wanted(), working + len(backlog)):
            working += 1
            tasks.start_soon(keep_working, backlog.popleft())

    async def keep_working(item: T) -> None:
        nonlocal working
        while True:
            await work(item)
            if len(backlog) <= _AHEAD // 2:
                has_room.set()
            if not backlog or working > wanted():
                working -= 1
                return
            item = backlog.popleft()
            hire()

    async with anyio.create_task_group() as tasks:
        async for each in items:
            backlog.append(each)
            hire()
            if len(backlog) >= _AHEAD:
                has_room = anyio.Event()
                await has_room.wait()
