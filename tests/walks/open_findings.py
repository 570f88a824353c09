"""Faults that the walks have found, and that are not mended yet.

Each is waived as narrowly as it can be, so that the walks get past it to the next. `--strict` waives nothing.
"""


def waived_claims(plane):
    """The claims that the oracle is not to judge for now."""
    return ()
