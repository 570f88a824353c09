"""Follows a policy until it is Ready, or until only a person can move it on."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import anyio
import click

from service.api.policy import EncryptionPolicy
from service.cli import flags
from service.cli.cluster import Target
from service.cli.exits import Exit, Failure
from service.cli.status_view import Pace, headline, state
from service.cli.terminal import Terminal
from service.cli.text import duration
from service.kube.errors import ApiError, TransportError
from service.reconcilers.encryption.reader import Reader

T = TypeVar("T")

wait_flag = click.option("--wait", is_flag=True, help="Until it is Ready (0), stalled (1) or held (4).")
timeout_flag = click.option(
    "--timeout", type=flags.seconds, metavar="DURATION", help="Wait at most so long, then exit with 5."
)


async def polled(read: Callable[[], Awaitable[T]], seconds: float) -> AsyncIterator[T]:
    """Once the first read has worked, it outlasts an apiserver that goes away for a while."""
    yield await read()
    failing = False
    while True:
        await anyio.sleep(seconds)
        try:
            value = await read()
        except (TransportError, ApiError) as error:
            if isinstance(error, ApiError) and error.code < 500:
                raise
            if not failing:
                Terminal(stderr=True).say(f"Warning: {error}; still trying")
            failing = True
        else:
            failing = False
            yield value


async def wait(
    reader: Reader, target: Target, written: EncryptionPolicy, terminal: Terminal, timeout: float | None
) -> Exit:
    """`written` is the policy as our own write left it."""
    pace, told = Pace(), ""
    with terminal.live() as draw, anyio.move_on_after(timeout):
        async for policy in polled(lambda: target.policy(reader), 0.5):
            if policy.metadata.uid != written.metadata.uid:
                raise Failure(Exit.NO, f"{target} was deleted and made again")
            now = state(policy)
            text = headline(policy, pace.seconds_left(policy.status.progress, anyio.current_time()))
            if now == "Stalled":
                raise Failure(Exit.NO, text.plain)
            if now in ("Ready", "Held", "Paused"):
                draw("")
                terminal.show([text])
                return Exit.OK if now == "Ready" else Exit.HELD
            draw(text)
            if not terminal.interactive and text.plain != told:
                terminal.show([text])
            told = text.plain
    raise Failure(
        Exit.TIMED_OUT, f"{target} is not Ready after {duration(timeout or 0)}; it goes on without us. {told}"
    )
