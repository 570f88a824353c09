"""Who a plane's keys are sealed to, as a person would work it out from the manual."""

import base64
import functools
import json

from tests.oracle import sealed
from tests.oracle.configs import Provider
from tests.oracle.observation import Escrow
from tests.support.escrow import IDENTITY, OTHER_IDENTITY, OTHER_RECIPIENT, RECIPIENT
from tests.walks.world.management import data_of

IDENTITIES = {RECIPIENT: IDENTITY, OTHER_RECIPIENT: OTHER_IDENTITY}
DEFAULT = (RECIPIENT,)
# The identities are new in each process, so a step names them by these words.
NAMED = {"age1$default": RECIPIENT, "age1$other": OTHER_RECIPIENT}


def recipients(plane, default):
    """None where escrow is not in force. With one that is unusable, nothing can be sealed."""
    spec = plane.spec.get("escrow", {})
    mode, given = spec.get("mode", "Auto"), frozenset(spec.get("recipients") or default)
    is_off = mode == "Disabled" or (mode == "Auto" and plane.guest.refuses_the_copy == "rights")
    return frozenset() if is_off or _is_released(plane) or not given <= IDENTITIES.keys() else given


def _is_released(plane):
    """A release takes the copy with it, and the promise."""
    is_asked = not plane.policy or "planekeeper.io/release" in plane.policy["metadata"].get("annotations", {})
    had_a_copy = not (plane.policy and plane.keyring) or _promoted(plane.keyring)
    return is_asked and had_a_copy and (sealed.RESOURCE, sealed.NAME) not in plane.guest.etcd.values


def observed(plane, default):
    present, refusal = recipients(plane, default), plane.guest.refuses_the_copy
    promoted = _promoted(plane.keyring) if present else ()
    files = (data_of(each).get("config.yaml") for each in plane.secrets.values()) if plane.damaged else ()
    return Escrow(
        present,
        (*IDENTITIES.values(),),
        plane.guest.opens,
        promoted,
        forbidden=refusal == "rights" or (not present and _is_hidden(plane)),
        hindered=bool(refusal),
        newborn=b'"newborn":true' in (plane.keyring or b""),
        adoptable=list(files) if present else (),
    )


def _is_hidden(plane):
    """It is a stated risk that with escrow off, nothing finds a copy that the tenant no longer serves."""
    return plane.guest.etcd.is_unserved(sealed.RESOURCE)


@functools.lru_cache(maxsize=64)
def _promoted(keyring):
    """The keys that it has chosen to write, delivered or not."""
    ring = json.loads(keyring or "{}")
    ids = {entry.get("write") for entry in ring.get("resources", {}).values()}
    keys = (ring["keys"][id_] for id_ in sorted(ids - {None, "identity"}))
    return [Provider(key["provider"], key["name"], base64.b64decode(key.get("secret", ""))) for key in keys]
