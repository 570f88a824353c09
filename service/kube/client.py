"""The Kubernetes verbs. Replies decode to the model given as `into`, else to plain JSON."""

import functools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar, overload

import anyio
import msgspec

from service import documents
from service.api.meta import FIELD_MANAGER, Json, Model, Named
from service.kube.credentials import Credentials
from service.kube.errors import ApiError, NotFound, ReplyTooLarge, Throttled, TimedOut, TransportError
from service.kube.packed import Packed
from service.kube.paging import LARGEST, PageSize
from service.kube.resources import Resource
from service.kube.transport import JSON, TIMEOUT, Options, Request, Transport

T = TypeVar("T")

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

# With no plain JSON to fall back on, a server that cannot strip the data must refuse.
METADATA = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

MAX_PAGES = 20_000
MAX_LIST_BYTES = 64 << 20
MAX_PACKED_BYTES = 512 << 20  # some 300,000 policies
_THROTTLED_RETRIES = 5
_LARGE_PAGE_BYTES = 1 << 20


class ListMetadata(Model, frozen=True, rename={"continue_": "continue"}):
    resource_version: str = msgspec.field(default="", name="resourceVersion")
    remaining_item_count: int = msgspec.field(default=0, name="remainingItemCount")
    continue_: str = ""


class Page(Model, frozen=True):
    # Both are required: some other JSON document must not pass for an empty list.
    metadata: ListMetadata
    items: list[msgspec.Raw] | None


class _NamedItems(Model, frozen=True):
    items: list[Named] | None


@asynccontextmanager
async def connect(credentials: Credentials, options: Options | None = None) -> AsyncIterator["Client"]:
    transport = Transport(credentials, options or Options())
    try:
        transport.pool()  # a bad certificate fails here rather than at the first call
        yield Client(transport, credentials.server)
    finally:
        with anyio.move_on_after(5, shield=True):
            await transport.aclose()


class Client:
    def __init__(self, transport: Transport, server: str) -> None:
        self.transport = transport
        self.server = server

    def at(self, server: str) -> "Client":
        """The same credentials, TLS name and pools, aimed at another address."""
        return Client(self.transport, server)

    async def send(self, request: Request) -> bytes:
        for _ in range(_THROTTLED_RETRIES):
            try:
                return await self.transport.send(self.server, request)
            except Throttled as error:
                await anyio.sleep(error.retry_after)
        return await self.transport.send(self.server, request)

    async def fetch(self, path: str, into: type[T], *, timeout: float = TIMEOUT) -> T:
        return decode(await self.send(Request("GET", path, timeout=timeout)), into, path)

    @overload
    async def get(self, resource: Resource, namespace: str | None, name: str) -> Json: ...
    @overload
    async def get(self, resource: Resource, namespace: str | None, name: str, into: type[T]) -> T: ...
    async def get(self, resource: Resource, namespace: str | None, name: str, into: Any = Json) -> Any:
        return await self.fetch(resource.path(namespace, name), into)

    @overload
    async def find(self, resource: Resource, namespace: str | None, name: str) -> Json | None: ...
    @overload
    async def find(self, resource: Resource, namespace: str | None, name: str, into: type[T]) -> T | None: ...
    async def find(self, resource: Resource, namespace: str | None, name: str, into: Any = Json) -> Any:
        """Like `get`, but None if there is no such object."""
        with suppress(NotFound):
            return await self.get(resource, namespace, name, into)
        return None

    async def pages(
        self,
        resource: Resource,
        namespace: str | None = None,
        *,
        labels: str = "",
        metadata_only: bool = False,
        page_size: int | PageSize = LARGEST,
        at: str = "",
        timeout: float = TIMEOUT,
    ) -> AsyncIterator[Page]:
        """One consistent snapshot, of now or of version `at`. Raises `Expired` if etcd no longer has it."""
        accept = METADATA_LIST if metadata_only else JSON
        request = Request("GET", resource.path(namespace), accept=accept, timeout=timeout)
        token, size = "", PageSize(page_size) if isinstance(page_size, int) else page_size
        for _ in range(MAX_PAGES):
            query = {"limit": str(size.limit), "labelSelector": labels, "continue": token}
            if at and not token:  # a token holds the version
                query |= {"resourceVersion": at, "resourceVersionMatch": "Exact"}
            started = anyio.current_time()
            try:
                reply = await self.send(replace(request, query={k: v for k, v in query.items() if v}))
            except (ReplyTooLarge, TimedOut, ApiError) as error:
                slow = error.timed_out if isinstance(error, ApiError) else isinstance(error, TimedOut)
                if (isinstance(error, ReplyTooLarge) or (slow and size.patient)) and size.shrink():
                    continue
                raise
            if len(reply) > _LARGE_PAGE_BYTES:
                # This fails at the first item of `[1,1,1...]`, which as raw items takes 30 times its size.
                decode(reply, _NamedItems, request.path)
            seconds = anyio.current_time() - started
            size.answered(len(reply) / self.transport.options.max_reply_bytes, seconds / timeout)
            page = decode(reply, Page, request.path)
            if token and page.metadata.continue_ == token:
                break
            yield page
            if not (token := page.metadata.continue_):
                return
            del reply, page  # not to be held while the next one arrives
        raise TransportError(f"{request}: the list does not end")

    async def each(
        self,
        resource: Resource,
        namespace: str | None,
        into: type[T],
        *,
        labels: str = "",
        metadata_only: bool = False,
    ) -> AsyncIterator[T]:
        """A collection of any size, for a caller that is quick with each object and keeps little of it."""
        async for page in self.pages(resource, namespace, labels=labels, metadata_only=metadata_only):
            for item in page.items or ():
                yield decode(item, into, str(resource))

    async def packed(
        self, resource: Resource, namespace: str | None, into: type[T], *, labels: str = ""
    ) -> Packed[T]:
        """A large collection, for a caller that takes its time or goes through it again."""
        objects, size = Packed(lambda data: decode(data, into, str(resource))), 0
        async for item in self.each(resource, namespace, msgspec.Raw, labels=labels):
            if (size := size + objects.add(item)) > MAX_PACKED_BYTES:
                raise ReplyTooLarge(f"the list of {resource} is over {MAX_PACKED_BYTES >> 20} MiB compressed")
        return objects

    @overload
    async def list(
        self,
        resource: Resource,
        namespace: str | None = None,
        *,
        labels: str = "",
        metadata_only: bool = False,
    ) -> Sequence[Json]: ...
    @overload
    async def list(
        self,
        resource: Resource,
        namespace: str | None,
        into: type[T],
        *,
        labels: str = "",
        metadata_only: bool = False,
    ) -> Sequence[T]: ...
    async def list(
        self,
        resource: Resource,
        namespace: str | None = None,
        into: Any = Json,
        *,
        labels: str = "",
        metadata_only: bool = False,
    ) -> Sequence[Any]:
        """A collection small enough to hold whole. Use `each` or `packed` for any other."""
        objects, size, most = list[Any](), 0, self.transport.options.max_list_items
        items = self.each(resource, namespace, msgspec.Raw, labels=labels, metadata_only=metadata_only)
        async for item in items:
            if len(objects) == most:
                raise ReplyTooLarge(f"the list of {resource} has more than {most} items")
            if (size := size + len(item)) > MAX_LIST_BYTES:
                raise ReplyTooLarge(f"the list of {resource} is larger than {MAX_LIST_BYTES >> 20} MiB")
            objects.append(decode(item, into, str(resource)))
        return objects

    async def create(self, resource: Resource, namespace: str | None, body: Json) -> Json:
        return await self._write("POST", resource.path(namespace), _typed(resource, body))

    async def replace(self, resource: Resource, namespace: str | None, name: str, body: Json) -> Json:
        """`body` must be the whole object, as `get` returned it without a model."""
        return await self._write("PUT", resource.path(namespace, name), _typed(resource, body))

    async def patch(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        body: Any,
        *,
        kind: str = MERGE_PATCH,
        subresource: str = "",
        if_version: str | None = None,
        dry_run: bool = False,
        strict: bool = False,
    ) -> Json:
        """With `if_version`, raises `Conflict` unless the object still has that resourceVersion."""
        if if_version is not None:
            body = body | {"metadata": body.get("metadata", {}) | {"resourceVersion": if_version}}
        query = ({"force": "true"} if kind == APPLY_PATCH else {}) | ({"dryRun": "All"} if dry_run else {})
        query |= {"fieldValidation": "Strict"} if strict else {}
        return await self._write("PATCH", resource.path(namespace, name, subresource), body, kind, query)

    async def delete(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        *,
        if_uid: str | None = None,
        if_version: str | None = None,
        grace_seconds: int | None = None,
    ) -> None:
        """An object that is already gone is no error."""
        options = {
            "preconditions": {"uid": if_uid, "resourceVersion": if_version},
            "gracePeriodSeconds": grace_seconds,
            "propagationPolicy": "Background",  # or a Job would leave its pods behind
        }
        with suppress(NotFound):
            await self.send(
                Request("DELETE", resource.path(namespace, name), body=msgspec.json.encode(options))
            )

    async def _write(
        self, method: str, path: str, body: Any, kind: str = JSON, query: dict[str, str] | None = None
    ) -> Json:
        query = {"fieldManager": FIELD_MANAGER, **(query or {})}
        reply = await self.send(Request(method, path, query, msgspec.json.encode(body), kind))
        return decode(reply, Json, path)


class UnexpectedReply(TransportError):
    """The reply is not of the shape that was asked for."""


@functools.cache
def _decoder(into: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(into)


def decode(data: bytes | msgspec.Raw, into: type[T], what: str) -> T:
    try:
        decoded: T = _decoder(into).decode(data)  # type: ignore[arg-type]
    except msgspec.DecodeError as error:
        raise UnexpectedReply(f"cannot read {what}: {documents.explain(error)}") from None
    except (UnicodeDecodeError, RecursionError):
        raise UnexpectedReply(f"cannot read {what}: it is not valid JSON") from None
    return decoded


def _typed(resource: Resource, body: Json) -> Json:
    return {"apiVersion": resource.api_version, "kind": resource.kind, **body}
