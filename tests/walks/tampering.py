"""How a tenant may damage or forge the spec of the sealed copy. It knows the recipients, and no key."""

import base64
import hashlib
import json

import pyrage

from tests.support.escrow import IDENTITY
from tests.walks.world.rest import merged

_OWN_KEY = b"a key that the tenant has chosen"


def _sealed_by_the_tenant(spec):
    content = {"guest": spec.get("guest", ""), "secret": base64.b64encode(_OWN_KEY).decode()}
    return base64.b64encode(pyrage.encrypt(json.dumps(content).encode(), [IDENTITY.to_public()])).decode()


def _add_a_key(spec, _):
    """It is well made, and stands first."""
    id_ = hashlib.sha256(b"secretbox::forged:" + _OWN_KEY).hexdigest()[:16]
    record = {"provider": "secretbox", "name": "forged", "sealed": _sealed_by_the_tenant(spec)}
    resources = {pattern: [id_, *ids] for pattern, ids in spec.get("resources", {}).items()}
    return {"keys": {id_: record}, "resources": resources}


# Each makes a merge patch from the spec and the id of one of its keys.
WAYS = {
    "drop a key": lambda spec, id_: {"keys": {id_: None}},
    "garble a key": lambda spec, id_: {"keys": {id_: {"sealed": "AAAA"}}},
    "rename a key": lambda spec, id_: {"keys": {id_: {"name": "renamed"}}},
    "swap a key": lambda spec, id_: {"keys": {id_: {"sealed": _sealed_by_the_tenant(spec)}}},
    "add a key": _add_a_key,
    "name another guest": lambda spec, id_: {"guest": "another"},
    "nonsense": lambda spec, id_: {"keys": {id_: [1], "x": 2}, "resources": None, "trigger": {"a": 1}},
}


def altered(spec, how, number):
    ids = sorted(spec.get("keys", ())) or ["0" * 16]
    return merged(spec, WAYS[how](spec, ids[number % len(ids)]))
