"""Loopback addresses for pods, and a stable address in front of them."""

import itertools
import random
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio
from anyio.abc import SocketAttribute, SocketStream, TaskStatus

from service.sandbox.errors import SandboxError

_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)
# Below Linux's ephemeral range, from which any connection, or any bind to port 0, may take a port.
_PORTS = range(20000, 30000)
_next_ports = itertools.cycle(_PORTS)


@contextmanager
def loopback_range() -> Iterator[Iterator[str]]:
    """Claim a 127.x.0.0/16 that no other sandbox on this machine has, and hand out its addresses."""
    with socket.socket(socket.AF_UNIX) as claim:
        for block in random.sample(range(16, 250), 234):
            try:
                # An abstract socket is a lock that the kernel releases when we die.
                claim.bind(f"\0planekeeper-sandbox-{block}")
            except OSError:
                continue
            yield (f"127.{block}.{n // 250 % 256}.{n % 250 + 1}" for n in itertools.count())
            return
    raise SandboxError("Every loopback range is taken by another sandbox. Stop some of them.")


def free_port(address: str, *preferred: int) -> int:
    """A port that nothing listens on, and that stays free until the caller's program binds it."""
    for port in itertools.chain(preferred, itertools.islice(_next_ports, len(_PORTS))):
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
            return port
    raise SandboxError(f"No port of {address} is free.")


async def balance(backends: Callable[[], Sequence[tuple[str, int]]], *, task_status: TaskStatus[int]) -> None:
    """Pass each connection to the next backend, as a Service does. Reports its port."""
    turns = itertools.count()

    async def handle(client: SocketStream) -> None:
        async with client:
            candidates, turn = backends(), next(turns)
            for offset in range(len(candidates)):
                try:
                    server = await anyio.connect_tcp(*candidates[(turn + offset) % len(candidates)])
                except OSError:
                    continue
                async with server, anyio.create_task_group() as pumps:
                    pumps.start_soon(_pump, client, server, pumps.cancel_scope)
                    pumps.start_soon(_pump, server, client, pumps.cancel_scope)
                return

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        task_status.started(listener.extra(SocketAttribute.local_port))
        await listener.serve(handle)


async def _pump(source: SocketStream, sink: SocketStream, connection: anyio.CancelScope) -> None:
    with suppress(*_BROKEN):
        async for chunk in source:
            await sink.send(chunk)
    connection.cancel()
