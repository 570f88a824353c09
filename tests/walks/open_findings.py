"""Faults that the walks have found, and that are not mended yet.

Each is waived as narrowly as it can be, so that the walks get past it to the next. `--strict` waives nothing.
"""


def waived_claims(plane):
    """The claims that the oracle is not to judge for now."""
    # With no keyring, status keeps `resources` as they last were.
    return () if plane.keyring else ("swept",)


def needs_an_unasked_import(plane):
    """Status says only PodNotReady of a static pod that has no keyring, and cannot read."""
    return plane.kind == "StaticPod" and not plane.keyring and not all(pod.ready for pod in plane.pods)
