"""One watch request, from its start to its end, and the version from which to start one."""

from collections.abc import Callable
from typing import Literal

import msgspec

from service.api.meta import Model
from service.kube.client import METADATA, METADATA_LIST, Client, Page, decode
from service.kube.errors import ApiStatus, api_error
from service.kube.lines import LineSplitter
from service.kube.resources import Resource
from service.kube.transport import JSON, Request

# The server ends a healthy watch on time. One that outlives this margin has a dead connection.
DEADLINE_MARGIN = 10


class WatchEvent(Model, frozen=True):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


async def present_version(client: Client, resource: Resource, namespace: str | None) -> str:
    """A watch from this one sees all that happens from now on."""
    request = Request("GET", resource.path(namespace), {"limit": "1"}, accept=METADATA_LIST)
    return decode(await client.send(request), Page, request.path).metadata.resource_version


async def watch(
    client: Client,
    resource: Resource,
    namespace: str | None,
    handle: Callable[[WatchEvent], None],
    *,
    since: str,
    seconds: int,
    labels: str = "",
    metadata_only: bool = False,
) -> None:
    """Returns when the server ends the watch. Raises `Expired` if `since` is too old."""
    query = {
        "watch": "true",
        "resourceVersion": since,
        "allowWatchBookmarks": "true",
        "timeoutSeconds": str(seconds),
        "labelSelector": labels,
    }
    accept = METADATA if metadata_only else JSON
    request = Request(
        "GET", resource.path(namespace), query, accept=accept, timeout=seconds + DEADLINE_MARGIN
    )
    splitter, what = LineSplitter(), f"the watch of {resource}"
    async with client.transport.open(client.server, request) as response:
        async for chunk in response.content.iter_any():
            for line in splitter.feed(chunk):
                event = decode(line, WatchEvent, what)
                if event.type == "ERROR":
                    code = decode(event.object, ApiStatus, what).code
                    raise api_error(what, code, bytes(event.object), discreet=True)
                handle(event)
