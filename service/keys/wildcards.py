"""A KMS name may stand only once in a config, and a wildcard cannot share its place with what it covers.

Each wildcard is given a name of its own. But a resource that has left one, or a keyring that was joined with
another, may need that name in two places when a retired key comes back.
"""

from contextlib import suppress

from msgspec.structs import replace

from service.api.blockers import Blocked
from service.keys import patterns
from service.keys.keyring import Keyring
from service.keys.revision import Renderer


def fitted(before: Keyring, after: Keyring, render: Renderer) -> Keyring:
    """As much of what `after` reads as a config can hold. It is `after` if that would be nothing new.

    No resource loses a key that it has in `before`, and none gets another write key.
    """
    for each in (after, pooled := after.with_resources(after.resources), _narrowed(before, pooled)):
        with suppress(Blocked):
            if each.resources != before.resources:
                render(each)
                return each
    return after


def _narrowed(before: Keyring, after: Keyring) -> Keyring:
    """The wildcards go without each new KMS key that stands elsewhere too."""
    resources = dict(after.resources)
    for pattern in sorted(filter(patterns.is_wildcard, resources), key=patterns.breadth, reverse=True):
        held = {
            id_ for p in before.resources if _goes_by(after, p) == pattern for id_ in before.entry(p).read
        }
        others = {id_ for p, entry in resources.items() if p != pattern for id_ in entry.configured}
        clashing = {id_ for id_ in others - held if after.keys[id_].kms}
        entry = resources[pattern]
        resources[pattern] = replace(entry, read=tuple(id_ for id_ in entry.read if id_ not in clashing))
    return replace(after, resources=resources)


def _goes_by(ring: Keyring, pattern: str) -> str:
    return next((each for each in patterns.coverers(pattern) if each in ring.resources), pattern)
