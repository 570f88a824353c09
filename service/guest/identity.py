"""Which guest a server belongs to."""

import base64
import hashlib
import re
from contextlib import suppress

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_pem_private_key,
    load_pem_public_key,
)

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
    ours = set[str]()
    for block in re.findall(rb"-----BEGIN [A-Z ]+-----.+?-----END [A-Z ]+-----", pem, re.DOTALL):
        with suppress(ValueError, TypeError, UnsupportedAlgorithm):
            der = _public_key(block).public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
            ours.add(base64.urlsafe_b64encode(hashlib.sha256(der).digest()).decode().rstrip("="))
    with suppress(KubeError):
        reply = await server.send(Request("GET", _KEYS_PATH, accept="*/*", timeout=TIMEOUT))
        if ours and (theirs := {key.kid for key in decode(reply, _KeySet, _KEYS_PATH).keys}):
            return bool(ours & theirs)
    return None


def _public_key(pem: bytes) -> PublicKeyTypes:
    if b"PRIVATE KEY-----" in pem:
        return load_pem_private_key(pem, None).public_key()
    if b"CERTIFICATE-----" in pem:
        return x509.load_pem_x509_certificate(pem).public_key()
    return load_pem_public_key(pem)
