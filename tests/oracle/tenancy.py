"""No guest is ever given another guest's key."""

import itertools

from tests.oracle.violation import Violation

_NO_SECRET = bytes(32)  # of a key that only tells a config's serial by its name


def judge(oracles, shared=()):
    """One oracle for each guest. `shared` has the bytes of the keys that a user gave to several."""
    for one, other in itertools.combinations((oracle.keys_seen for oracle in oracles), 2):
        for secret in (one.keys() & other.keys()).difference(shared, [_NO_SECRET]):
            raise Violation("own keys", f"two guests have had the key {one[secret]} in a config")
