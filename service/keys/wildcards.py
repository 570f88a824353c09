"""A KMS name may stand only once in a config, and a wildcard cannot share its place with what it covers.

Each wildcard is given a name of its own. But a resource that has left one, or a keyring that was joined with
another, may need that name in two places when a retired key comes back.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from service.api.blockers import Blocked
from service.keys import collisions, patterns
from service.keys.keyring import Entry, Keyring, leading
from service.keys.revision import FoundConfig, Renderer


def fitted(before: Keyring, after: Keyring, render: Renderer) -> Keyring:
    """As much of what `after` reads as a config can hold. It is `after` if that would be nothing new.

    No resource loses a key that it has in `before`, and none gets another write key.
    """
    for each in (after, after.with_resources(after.resources), _shared_out(before, after)):
        with suppress(Blocked):
            if each.resources != before.resources:
                render(each)
                return each
    return after


def arrangements(ring: Keyring, running: Sequence[FoundConfig]) -> Iterator[Keyring]:
    """It, and then what may do if its KMS keys clash. No resource gets another write key."""
    yield ring
    yield _levelled(ring)
    if running:
        yield (ring := as_running(ring, running))
        yield _levelled(ring)


def _levelled(ring: Keyring) -> Keyring:
    """Resources with one write key and one KMS name read with the same keys, and so can share its place."""
    resources = {}
    for pattern, entry in ring.resources.items():
        names = {id_ for id_ in entry.configured if ring.keys[id_].kms}
        peers = (e for e in ring.resources.values() if e.write == entry.write and names & {*e.configured})
        first, *others = [*peers, entry]
        level = first.reading(*(id_ for each in others for id_ in each.read))
        earlier = (*level.earlier, *(id_ for id_ in entry.earlier if id_ not in level.earlier))
        resources[pattern] = replace(entry.reading(*level.read), earlier=earlier)
    after = replace(ring, resources=resources)
    collisions.refuse_new_aescbc_namesakes(ring, after)
    return after


def as_running(ring: Keyring, configs: Sequence[FoundConfig]) -> Keyring:
    """With each KMS key only where the pods have it. They work without the rest, until a read fails."""
    resources = {}
    for pattern, entry in ring.resources.items():
        held = {id_ for each in configs for id_ in each.keys_of(pattern)}
        gone = [id_ for id_ in entry.read if ring.keys[id_].kms and id_ not in held]
        read = tuple(id_ for id_ in entry.read if id_ not in gone)
        resources[pattern] = replace(entry, read=read, leaving=(*entry.leaving, *gone))
    return replace(ring, resources=resources)


def pooled(ring: Keyring, now: datetime) -> Keyring:
    """One list of keys for all, led by the active one. No KMS name then needs a second place."""
    resources = ring.resources
    entry = functools.reduce(Entry.joining, resources.values(), leading(resources))
    widest = [p for p in resources if not any(patterns.masks(other, p) for other in resources)]
    return replace(ring, resources=dict.fromkeys(widest, entry)).interrupted(now)


def first_alias(wildcard: str) -> int:
    """No other keyring gives this number to another resource, or the two could never be joined."""
    return 100 + zlib.crc32(wildcard.encode()) % 9900


def _shared_out(before: Keyring, after: Keyring) -> Keyring:
    """Each KMS name that comes back goes to the wildcard that it was made for, or else to no wildcard."""
    wildcards = [pattern for pattern in after.resources if patterns.is_wildcard(pattern)]
    kms_keys = [key for key in after.keys.values() if key.kms]
    owners = {key.base.alias(first_alias(each)).id: each for key in kms_keys for each in wildcards}

    def may_have(pattern: str, id_: str) -> bool:
        readers = [each for each, entry in after.resources.items() if id_ in entry.configured]
        if id_ in before.entry(pattern).configured or readers == [pattern] or not after.keys[id_].kms:
            return True
        return pattern == owners[id_] if owners.get(id_) in readers else pattern not in wildcards

    resources = {}
    for pattern, entry in after.resources.items():
        read = tuple(id_ for id_ in entry.read if may_have(pattern, id_))
        leaving = tuple(id_ for id_ in before.entry(pattern).leaving if id_ not in read)
        resources[pattern] = replace(entry, read=read, leaving=leaving)
    return replace(after, resources=resources)
