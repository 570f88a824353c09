"""Faults that the walks have found, and that are not mended yet.

Each is waived as narrowly as it can be, so that the walks get past it to the next. `--strict` waives nothing.
"""

import json

from tests.oracle import values


def waived_claims(plane):
    """The claims that the oracle is not to judge for now."""
    status = plane.status
    verified = next((each for each in status.get("conditions", ()) if each["type"] == "Verified"), {})
    # While a guest cannot be checked, Verified says so, but these two stay as they last were.
    unchecked = verified.get("status") == "Unknown" or verified.get("reason") == "NoAPIServer"
    if unchecked and plane.guest.oracle.meddled:
        return ("Ready", "swept")
    # These two stay True beside objects that a census has found under a previous key. `swept` does not.
    if any("no sweep reaches" in note for note in status.get("datastore", {}).get("notes", ())):
        return ("Ready", "Verified")
    return ()


def excuse_known_harm(world, plane):
    # With no pod to say that it has written, a restored keyring gives up its KMS target.
    if plane.damaged and not any(pod.process for pod in plane.pods):
        ring = json.loads(plane.keyring or "{}")
        target = ring.get("keys", {}).get(ring.get("target"), {})
        if target.get("provider") == "kms":
            under = [each.data for each in plane.guest.data() if values.key_name(each.data) == target["name"]]
            plane.guest.oracle.excuse(world.time, values=under, disturbs=False)
