"""Faults that the walks have found, and that are not mended yet.

Each is waived as narrowly as it can be, so that the walks get past it to the next. `--strict` waives nothing.
"""

from tests.oracle import claims


def waived_claims(plane):
    """The claims that the oracle is not to judge for now."""
    # In mid-rotation, `swept` outlasts a stall that keeps the guest from being checked.
    unchecked = claims.is_true(plane.policy, "Stalled") and not claims.is_true(plane.policy, "Verified")
    return ("swept",) if unchecked and plane.status.get("phase") != "Idle" else ()
