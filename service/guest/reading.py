"""Has a guest's apiservers read every encrypted object. One that cannot be decrypted fails the whole list."""

from collections.abc import Sequence
from contextlib import suppress

import anyio

from service.census.witness import Reading
from service.guest.access import Guest
from service.guest.coverage import covered
from service.keys.patterns import coverers
from service.kube.client import METADATA_LIST, Client, connect
from service.kube.discovery import Discovered
from service.kube.errors import ApiError, KubeError
from service.kube.resources import CONFIG_MAPS, NAMESPACES, SECRETS, Resource
from service.kube.transport import Request
from service.rotation.actions import ReadAll

# An unreadable object can hold a list up for 30 s. A reconcile is cancelled after 60, with no verdict.
SECONDS = 40.0
_READ_AT_START = (SECRETS, CONFIG_MAPS, NAMESPACES)  # a pod that cannot read these may refuse discovery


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
    """What an apiserver needs to start is listed whatever the patterns, if the kubeconfig may.

    A config that is gone without a trace may have encrypted it.
    """
    first = [each for each in _READ_AT_START if set(patterns) & set(coverers(str(each)))]
    result = await _list(server, first)
    if result.unreadable:
        return result
    if (others := await _list(server, [each for each in _READ_AT_START if each not in first])).unreadable:
        return others
    if set(patterns) <= set(map(str, first)):
        return result
    try:
        resources = (await covered(server, patterns)).resources
    except KubeError as error:
        return _failed(error)
    rest = await _list(server, [each for each in resources if str(each) not in map(str, first)])
    return rest if rest.unreadable or not result.unknown else result


async def wake(server: Client, found: Discovered) -> None:
    """An apiserver reads a custom resource's objects, and so counts them, only from the first request."""
    for resource in (each for each in found.resources if str(each) in found.custom):
        with suppress(ApiError):
            request = Request("GET", resource.path(), {"limit": "1"}, accept=METADATA_LIST)
            await server.transport.send(server.server, request)


async def _list(server: Client, resources: Sequence[Resource]) -> Reading:
    result = Reading()
    for resource in resources:
        try:
            async for _ in server.pages(resource, metadata_only=True):
                pass
        except KubeError as error:
            if (result := _failed(error)).unreadable:
                break
    return result


def _failed(error: KubeError) -> Reading:
    if isinstance(error, ApiError) and error.undecryptable:
        return Reading(error.cause, lacks_key=error.lacks_key)
    return Reading(unknown=str(error)[:500])
