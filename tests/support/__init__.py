"""Helpers shared by the tests."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio

T = TypeVar("T")


async def eventually(
    check: Callable[[], T | Awaitable[T]], *, timeout: float = 120, interval: float = 0.1
) -> T:
    """Call `check` until it returns something true without failing an assertion, and return that."""
    deadline = anyio.current_time() + timeout
    while True:
        try:
            result = check()
            value = await result if inspect.isawaitable(result) else result
            assert value, f"{getattr(check, '__name__', check)} still gives {value!r} after {timeout:g} s"
            return value
        except AssertionError:
            if anyio.current_time() > deadline:
                raise
        await anyio.sleep(interval)


@asynccontextmanager
async def meanwhile(step: Callable[[], Awaitable[object]], interval: float) -> AsyncIterator[None]:
    """Repeat `step` until the block ends. If it has failed, that is raised then."""

    async def repeat() -> None:
        while True:
            await step()
            await asyncio.sleep(interval)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
