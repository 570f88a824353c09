"""gRPC, which reads its settings as it loads. Import it from here."""

import os
from collections.abc import Awaitable
from typing import Any

import anyio
import anyio.lowlevel

# It would write its own lines into our logs, and hook every fork.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

__all__ = ["awaited", "grpc"]


async def awaited(call: Awaitable[Any]) -> Any:
    """gRPC swaps a cancellation for its own, which no scope catches, and which would end the task group."""
    try:
        return await call
    except anyio.get_cancelled_exc_class():
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise
