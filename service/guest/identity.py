"""Which guest a server belongs to."""

from contextlib import suppress

from service.api.meta import Model, Object
from service.guest.access import TIMEOUT
from service.kube.client import Client, decode
from service.kube.errors import ApiError, KubeError
from service.kube.resources import NAMESPACES
from service.kube.transport import Request

_KEYS_PATH = "/openid/v1/jwks"


class _Key(Model, frozen=True):
    kid: str = ""  # a hash of the public key


class _KeySet(Model, frozen=True):
    keys: list[_Key]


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


async def signs_with(server: Client, pem: bytes) -> bool | None:
    """Whether it accepts service account tokens of any key in this file. None if that cannot be told."""
    from service.guest.signing import key_ids_in  # cryptography costs memory, and few policies need it

    ours = key_ids_in(pem)
    with suppress(KubeError):
        reply = await server.send(Request("GET", _KEYS_PATH, accept="*/*", timeout=TIMEOUT))
        if ours and (theirs := {key.kid for key in decode(reply, _KeySet, _KEYS_PATH).keys}):
            return bool(ours & theirs)
    return None
