"""Which guest a server belongs to."""

from service.api.meta import Object
from service.kube.client import Client
from service.kube.errors import ApiError
from service.kube.resources import NAMESPACES


async def guest_uid(server: Client) -> str | None:
    """None if the kubeconfig may not read it."""
    return await namespace_uid(server, "kube-system")


async def namespace_uid(server: Client, name: str) -> str | None:
    try:
        return (await server.get(NAMESPACES, None, name, Object)).metadata.uid[:64]
    except ApiError as error:
        if error.code != 403:
            raise
    return None
