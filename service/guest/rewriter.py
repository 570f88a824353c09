"""Has a guest's apiserver store one object again, under its present write key."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import anyio

from service.api.meta import FIELD_MANAGER, ObjectKey
from service.guest.window import Window
from service.kube.client import JSON_PATCH, METADATA, Client, UnexpectedReply
from service.kube.errors import ApiError, Conflict, NotFound, Throttled, TransportError
from service.kube.resources import Resource
from service.kube.transport import TIMEOUT, Request

_ATTEMPTS = 3
_RETRY_SECONDS = 5  # an object that is slow to fail, as behind a dead webhook, waits for the next round
_THROTTLED_ATTEMPTS = 30
_QUERY = {"fieldManager": FIELD_MANAGER}


class Unwritten(NamedTuple):
    """Why an object could not be rewritten."""

    cause: str
    lacks_key: bool = False

    @classmethod
    def of(cls, error: ApiError) -> "Unwritten":
        return cls(error.cause, error.lacks_key)


NOT_SERVED = Unwritten("its resource is no longer served")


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

    def concurrency(self) -> int:
        """How many objects the guest can take at once, for now."""
        return self._window.size

    async def rewrite(self, resource: Resource, key: ObjectKey) -> Unwritten | None:
        """Returns None if it was rewritten, or is gone. Raises if the guest cannot be reached."""
        request = Request("PATCH", resource.path(*key), _QUERY, b"[]", JSON_PATCH, METADATA, self._timeout)
        failures = throttles = 0
        while True:
            error, seconds = await self._in_turn(request)
            if error is None:
                self._window.answered(seconds)
                return None
            if isinstance(error, Throttled):
                self._window.back_off()
                if (throttles := throttles + 1) == _THROTTLED_ATTEMPTS:
                    return Unwritten.of(error)
                await anyio.sleep(error.retry_after)
                continue
            if isinstance(error, TransportError) or error.code > 500:
                self._window.back_off()
            passing = isinstance(error, TransportError | Conflict) or error.code >= 500
            if not passing or seconds > _RETRY_SECONDS or (failures := failures + 1) == _ATTEMPTS:
                return await self._explain(request, key, error)

    async def _in_turn(self, request: Request) -> tuple[ApiError | TransportError | None, float]:
        """The outcome of one attempt, and its seconds."""
        if self._own.total_tokens != self._window.size:
            self._own.total_tokens = self._window.size
        # Its own limit first: a guest that hangs then holds few of the slots that all guests share.
        try:
            self._own.acquire_nowait()  # `acquire` takes a turn of the event loop even when there is room
        except anyio.WouldBlock:
            await self._own.acquire()
        try:
            async with self._shared:
                started = time.monotonic()
                return await _attempt(next(self._servers), request), time.monotonic() - started
        finally:
            self._own.release()

    async def _explain(
        self, write: Request, key: ObjectKey, error: ApiError | TransportError
    ) -> Unwritten | None:
        """A read tells a deleted object from one whose Namespace is gone, which also answers 404 to a
        write, and a guest that is down from a write that hangs in a webhook."""
        if isinstance(error, ApiError) and not isinstance(error, NotFound):
            return Unwritten.of(error)
        answer = await _attempt(
            next(self._servers), Request("GET", write.path, accept=METADATA, timeout=self._timeout)
        )
        if isinstance(answer, TransportError):
            raise answer
        if isinstance(answer, NotFound):
            return None if answer.details.name == key.name else NOT_SERVED
        if answer:
            return Unwritten.of(answer)
        if isinstance(error, TransportError):
            return Unwritten(str(error).removeprefix(f"{write}: "))
        if error.details.kind == "namespaces":
            return Unwritten(f"its Namespace is gone; create Namespace {key.namespace} again")
        return Unwritten.of(error)


async def _attempt(server: Client, request: Request) -> ApiError | TransportError | None:
    try:
        start = await server.transport.skim(server.server, request)
    except (ApiError, TransportError) as error:
        return error.with_traceback(None)  # its frames hold the reply
    # A 200 from something in between, such as a login page, is no proof of a write.
    if b'"PartialObjectMetadata"' not in start:
        return UnexpectedReply(f"{request}: the reply is not an object's metadata")
    return None
