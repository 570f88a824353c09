"""What a snapshot's sealed copy gives to somebody who has its bytes, an identity, and nothing else."""

import base64
import functools
import json
from contextlib import suppress
from typing import NamedTuple

import pyrage

from tests.oracle.configs import Provider

RESOURCE, NAME = "escrows.canary.planekeeper.io", "keys"
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError)


class Sealed(NamedTuple):
    key: Provider  # of a KMS key there is only the name
    readers: (
        frozenset  # the recipients whose identities open it; none if it is for another guest than the copy
    )

    def is_for(self, recipients):
        return self.key.kind == "kms" or self.readers >= recipients


def stored_copy(etcd):
    return next((value.data for value in etcd if value.resource == RESOURCE and value.name == NAME), b"")


@functools.lru_cache(maxsize=64)
def keys_in(copy, identities):
    """A copy that is itself encrypted has none. What is damaged, or sealed to a stranger, is left out."""
    found = []
    for record in _records(copy):
        with suppress(*_MALFORMED):
            kind, name = record["provider"], record["name"]
            if kind == "kms":
                found.append(Sealed(Provider(kind, name), frozenset()))
            elif opened := dict(it for each in identities for it in _open(record["sealed"], each)):
                secret, guest = next(iter(opened.values()))
                is_usable = guest in ("", json.loads(copy)["spec"].get("guest"))
                found.append(Sealed(Provider(kind, name, secret), frozenset(opened if is_usable else ())))
    return tuple(found)


def gives_away(copy, secret):
    """Whether these bytes can be read off with no identity."""
    forms = (secret, base64.b64encode(secret), secret.hex().encode())
    return any(form in text for text in _texts(copy) for form in forms)


@functools.lru_cache(maxsize=64)
def _texts(copy):
    texts = [copy]
    for record in _records(copy):
        with suppress(*_MALFORMED):
            texts.append(base64.b64decode(record["sealed"]))
    return texts


def _records(copy):
    with suppress(*_MALFORMED):
        return list(json.loads(copy)["spec"]["keys"].values())
    return []


@functools.lru_cache(maxsize=256)
def _open(sealed, identity):
    """The recipient, with the key's bytes and the guest that they are for. Or nothing."""
    with suppress(pyrage.DecryptError, OSError):
        content = json.loads(pyrage.decrypt(base64.b64decode(sealed), [identity]))
        return [(str(identity.to_public()), (base64.b64decode(content["secret"]), content.get("guest", "")))]
    return []
