"""Has a guest's apiserver store one object again, under its present write key."""

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio

from service.api.meta import FIELD_MANAGER, ObjectKey
from service.guest.window import Window
from service.kube.client import JSON_PATCH, METADATA, Client, UnexpectedReply
from service.kube.errors import ApiError, Conflict, NotFound, ReplyTooLarge, Throttled, TransportError
from service.kube.resources import Resource
from service.kube.transport import TIMEOUT, Request

NOT_SERVED = "its resource is no longer served"

_ATTEMPTS = 3
_RETRY_SECONDS = 5  # an object that is slow to fail, as behind a dead webhook, waits for the next round
_HEAD_BYTES = 4096
_THROTTLED_ATTEMPTS = 30
_QUERY = {"fieldManager": FIELD_MANAGER}


class Rewriter:
    """An empty patch rewrites an object only if it is stale, and cannot overwrite a concurrent edit."""

    def __init__(
        self, servers: Sequence[Client], concurrency: int, shared: anyio.Semaphore, timeout: float = TIMEOUT
    ) -> None:
        self._timeout = timeout
        self._servers = itertools.cycle(servers)
        self._window = Window(concurrency)
        self._own = anyio.CapacityLimiter(self._window.size)
        self._shared = shared

    async def rewrite(self, resource: Resource, key: ObjectKey) -> str | None:
        """Returns why the object could not be rewritten. Raises if the guest cannot be reached."""
        request = Request("PATCH", resource.path(*key), _QUERY, b"[]", JSON_PATCH, METADATA, self._timeout)
        failures = throttles = 0
        while True:
            async with self._turn() as server:
                started = anyio.current_time()
                error = await _attempt(server, request)
                seconds = anyio.current_time() - started
            if error is None:
                self._window.answered(seconds)
                return None
            if isinstance(error, Throttled):
                self._window.back_off()
                if (throttles := throttles + 1) == _THROTTLED_ATTEMPTS:
                    return error.cause
                await anyio.sleep(error.retry_after)
                continue
            if isinstance(error, TransportError) or error.code > 500:
                self._window.back_off()
            passing = isinstance(error, TransportError | Conflict) or error.code >= 500
            if not passing or seconds > _RETRY_SECONDS or (failures := failures + 1) == _ATTEMPTS:
                return await self._explain(request, key, error)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[Client]:
        if self._own.total_tokens != self._window.size:
            self._own.total_tokens = self._window.size
        # Its own limit first: a guest that hangs then holds few of the slots that all guests share.
        try:
            self._own.acquire_nowait()  # `acquire` takes a turn of the event loop even when there is room
        except anyio.WouldBlock:
            await self._own.acquire()
        try:
            async with self._shared:
                yield next(self._servers)
        finally:
            self._own.release()

    async def _explain(self, write: Request, key: ObjectKey, error: ApiError | TransportError) -> str | None:
        """A read tells a deleted object from one whose Namespace is gone, which also answers 404 to a
        write, and a guest that is down from a write that hangs in a webhook."""
        if isinstance(error, ApiError) and not isinstance(error, NotFound):
            return error.cause
        answer = await _attempt(
            next(self._servers), Request("GET", write.path, accept=METADATA, timeout=self._timeout)
        )
        if isinstance(answer, TransportError):
            raise answer
        if isinstance(answer, NotFound):
            return None if answer.details.name == key.name else NOT_SERVED
        if answer:
            return answer.cause
        if isinstance(error, TransportError):
            return str(error).removeprefix(f"{write}: ")
        if error.details.kind == "namespaces":
            return f"its Namespace is gone; create Namespace {key.namespace} again"
        return error.cause


async def _attempt(server: Client, request: Request) -> ApiError | TransportError | None:
    """Only the start of a reply is kept: many are under way at once, and the guest decides their size."""
    head, size = b"", 0
    try:
        async with server.transport.open(server.server, request) as response:
            async for chunk in response.content.iter_any():
                head += chunk[: _HEAD_BYTES - len(head)]
                if (size := size + len(chunk)) > server.transport.options.max_reply_bytes:
                    return ReplyTooLarge(f"{request}: the reply is larger than the limit")
    except (ApiError, TransportError) as error:
        return error.with_traceback(None)  # its frames hold the reply
    # A 200 from something in between, such as a login page, is no proof of a write.
    if b'"PartialObjectMetadata"' not in head:
        return UnexpectedReply(f"{request}: the reply is not an object's metadata")
    return None
