"""Has a guest's apiserver store one object again, under its present write key."""

import itertools
from collections.abc import Sequence

import anyio

from service.api.meta import ObjectKey
from service.kube.client import FIELD_MANAGER, JSON_PATCH, METADATA, Client
from service.kube.errors import ApiError, Conflict, NotFound, Throttled, TransportError
from service.kube.resources import Resource
from service.kube.transport import Request
from service.reconcilers.encryption.window import Window

_ATTEMPTS = 3
_THROTTLED_ATTEMPTS = 30
_QUERY = {"fieldManager": FIELD_MANAGER}


class Rewriter:
    """An empty patch rewrites an object only if it is stale, and cannot overwrite a concurrent edit."""

    def __init__(self, servers: Sequence[Client], concurrency: int, shared: anyio.Semaphore) -> None:
        self._servers = itertools.cycle(servers)
        self._window = Window(concurrency)
        self._own = anyio.CapacityLimiter(self._window.size)
        self._shared = shared

    async def rewrite(self, resource: Resource, key: ObjectKey) -> str | None:
        """Returns why the object could not be rewritten. Raises if the guest cannot be reached."""
        request = Request("PATCH", resource.path(*key), _QUERY, b"[]", JSON_PATCH, METADATA)
        failures = throttles = 0
        while True:
            try:
                await self._send(request)
                return None
            except NotFound as error:
                return await self._unless_deleted(request, key, error)
            except Throttled as error:
                self._window.back_off()
                if (throttles := throttles + 1) == _THROTTLED_ATTEMPTS:
                    return error.cause
                await anyio.sleep(error.retry_after)
            except ApiError as error:
                passing = isinstance(error, Conflict) or error.code >= 500
                if not passing or (failures := failures + 1) == _ATTEMPTS:
                    return error.cause
            except TransportError:
                self._window.back_off()
                if (failures := failures + 1) == _ATTEMPTS:
                    raise

    async def _send(self, request: Request) -> None:
        if self._own.total_tokens != self._window.size:
            self._own.total_tokens = self._window.size
        # Its own limit first: a guest that hangs then holds few of the slots that all guests share.
        async with self._own, self._shared:
            server, started = next(self._servers), anyio.current_time()
            await server.transport.send(server.server, request)
            self._window.answered(anyio.current_time() - started)

    async def _unless_deleted(self, request: Request, key: ObjectKey, refusal: NotFound) -> str | None:
        """A 404 on write proves nothing: an object whose Namespace is gone gives one, and is still stored."""
        try:
            await next(self._servers).send(Request("GET", request.path, accept=METADATA))
        except NotFound as error:
            return None if error.details.name == key.name else "its resource is no longer served"
        except ApiError as error:
            return error.cause
        if refusal.details.kind == "namespaces":
            return f"its Namespace is gone; create Namespace {key.namespace} again"
        return refusal.cause
