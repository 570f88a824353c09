"""Has a guest's apiservers read every encrypted object. One that cannot be decrypted fails the whole list."""

import re
from collections.abc import Sequence
from contextlib import suppress

import anyio

from service.api.meta import NO_KEY
from service.guest.access import Guest
from service.guest.coverage import covered
from service.kube.client import METADATA_LIST, Client, connect
from service.kube.discovery import Discovered
from service.kube.errors import ApiError, KubeError
from service.kube.resources import SECRETS, Resource
from service.kube.transport import Request
from service.rotation.actions import ReadAll
from service.rotation.patterns import coverers
from service.rotation.witness import Reading

SECONDS = 60.0  # an unreadable object can hold a list up for 30


async def read_all(guest: Guest, asked: ReadAll) -> dict[str, Reading]:
    readings = {pod.name: Reading(unknown=f"the list took over {SECONDS:g} s") for pod in asked.pods}

    async def read(name: str, server: Client) -> None:
        readings[name] = await through(server, asked.patterns)

    with anyio.move_on_after(SECONDS):
        async with connect(guest.credentials, guest.options) as client, anyio.create_task_group() as tasks:
            for pod in asked.pods:
                tasks.start_soon(read, pod.name, client.at(guest.url_of(pod)))
    return readings


async def through(server: Client, patterns: Sequence[str]) -> Reading:
    # Secrets need no discovery, which a pod that is not ready may refuse.
    result = await _list(server, SECRETS) if set(patterns) & set(coverers(str(SECRETS))) else Reading()
    if result.unreadable or set(patterns) <= {str(SECRETS)}:
        return result
    try:
        resources = (await covered(server, patterns)).resources
    except KubeError as error:
        return Reading(unknown=str(error)[:500])
    for resource in (each for each in resources if str(each) != str(SECRETS)):
        reading = await _list(server, resource)
        if reading.unreadable:
            return reading
        result = result if result.unknown else reading
    return result


async def wake(server: Client, found: Discovered) -> None:
    """An apiserver reads a custom resource's objects, and so counts them, only from the first request."""
    for resource in (each for each in found.resources if str(each) in found.custom):
        with suppress(ApiError):
            request = Request("GET", resource.path(), {"limit": "1"}, accept=METADATA_LIST)
            await server.transport.send(server.server, request)


async def _list(server: Client, resource: Resource) -> Reading:
    try:
        async for _ in server.pages(resource, metadata_only=True):
            pass
    except KubeError as error:
        if isinstance(error, ApiError) and error.undecryptable:
            return Reading(error.cause, lacks_key=bool(re.search(NO_KEY, error.cause)))
        return Reading(unknown=str(error)[:500])
    return Reading()
