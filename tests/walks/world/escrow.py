"""Who a plane's keys are sealed to, as a person would work it out from the manual."""

import base64
import functools
import json

from tests.oracle.configs import Provider
from tests.support.escrow import IDENTITY, OTHER_IDENTITY, OTHER_RECIPIENT, RECIPIENT

IDENTITIES = {RECIPIENT: IDENTITY, OTHER_RECIPIENT: OTHER_IDENTITY}
DEFAULT = (RECIPIENT,)
# The identities are new in each process, so a step names them by these words.
NAMED = {"age1$default": RECIPIENT, "age1$other": OTHER_RECIPIENT}


def recipients(spec, default):
    """None if escrow is off."""
    escrow = spec.get("escrow", {})
    return frozenset(() if escrow.get("mode") == "Disabled" else escrow.get("recipients") or default)


@functools.lru_cache(maxsize=64)
def promoted(keyring):
    """The keys that it has chosen to write, delivered or not."""
    ring = json.loads(keyring or "{}")
    ids = {entry.get("write") for entry in ring.get("resources", {}).values()}
    keys = (ring["keys"][id_] for id_ in sorted(ids - {None, "identity"}))
    return [Provider(key["provider"], key["name"], base64.b64decode(key.get("secret", ""))) for key in keys]
