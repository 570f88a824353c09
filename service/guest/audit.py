"""Counts stored values against what is expected of them, with no I/O and in bounded memory."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from service.census.stored import KeyMatcher, StoredKey, is_other_key_id, readings, resource_of
from service.etcd.messages import key_id_of
from service.etcd.values import Place
from service.keys import patterns
from service.keys.key import Key, Kms
from service.keys.keyring import Keyring

PLAIN = StoredKey("identity")
MAX_ROWS = 20_000  # only a wrong prefix comes near it
_MAX_KEY_ID = 1024  # an apiserver's own limit
_NO_COINCIDENCE = math.log(1e-6)


class Claim(StrEnum):
    """What an audit must show to pass."""

    EXPECTED = "expected"  # each object is under the expected key
    READABLE = "readable"  # each object is under some key in today's config
    ERASED = "erased"  # nothing is under another key than the expected one, in history and free pages either


class Held(StrEnum):
    """Where a key that a value needs is today."""

    CONFIG = "config"
    KEYRING = "keyring"
    REVOKED = "revoked"
    NOWHERE = "nowhere"


@dataclass(frozen=True, slots=True)
class Expected:
    keys: Mapping[str, StoredKey] = field(default_factory=dict)  # by resource or wildcard
    # A keyring says everything: the exact alias of a KMS key, and that whatever it leaves out is plaintext.
    ring: Keyring | None = None
    key_id: str | None = None

    @classmethod
    def from_keyring(cls, ring: Keyring) -> "Expected":
        return cls({pattern: _stored(ring.keys[e.write]) for pattern, e in ring.resources.items()}, ring)

    @property
    def judges(self) -> bool:
        return bool(self.keys or self.ring)

    def names(self, resource: str) -> bool:
        return any(coverer in self.keys for coverer in patterns.coverers(resource))

    def key_for(self, resource: str) -> StoredKey | None:
        return patterns.lookup(self.keys, resource, PLAIN if self.ring else None)

    def allows(self, resource: str, found: StoredKey, key_id: str | None) -> bool | None:
        if (wanted := self.key_for(resource)) is None:
            return None
        if self.ring:
            return wanted == found and not is_other_key_id(self.ring.key_ids, found.name, key_id)
        named = wanted.provider == found.provider and wanted.name in ("", found.name, _base(found).name)
        return named and self.key_id in (None, key_id)

    def held(self, resource: str, found: StoredKey) -> Held | None:
        if not (ring := self.ring):
            return None
        if any(_stored(ring.keys[id_]) == found for id_ in ring.entry(resource).configured):
            return Held.CONFIG
        revoked = (StoredKey(each.ref.provider, each.ref.name) for each in ring.revoked)
        if _base(found) in map(_base, revoked):
            return Held.REVOKED
        return Held.KEYRING if found in map(_stored, ring.keys.values()) else Held.NOWHERE


class Row(NamedTuple):
    resource: str
    key: StoredKey
    key_id: str | None
    place: Place
    values: int
    ok: bool | None  # whether that is the expected key; None if nothing is expected
    held: Held | None


class Offender(NamedTuple):
    path: str
    row: Row


class _Kind(NamedTuple):
    resource: str
    readings: tuple[StoredKey, ...]  # the keys that such a value could be under, shortest name first
    key_id: str | None
    place: Place


@dataclass(frozen=True, slots=True)
class Findings:
    prefix: str
    expected: Expected
    claim: Claim
    rows: list[Row]
    offenders: list[Offender]
    offending: int
    not_resources: int
    overflowed: bool

    @property
    def live(self) -> list[Row]:
        return [row for row in self.rows if row.place is Place.LIVE]

    @property
    def checked(self) -> int:
        return sum(row.values for row in self.live if self.expected.names(row.resource))

    @property
    def readable(self) -> bool | None:
        """Whether today's config has a key of the right name for every object."""
        if not (self.expected.ring and self.live) or self.overflowed:
            return None
        return all(row.held is Held.CONFIG for row in self.live)


class Audit:
    def __init__(
        self, prefix: str, expected: Expected, max_offenders: int, claim: Claim = Claim.EXPECTED
    ) -> None:
        self._prefix = prefix
        self._expected = expected
        self._max_offenders = max_offenders
        self._claim = claim
        named = [Key(*key) for key in expected.keys.values() if key.name]
        if ring := expected.ring:
            named = [*ring.keys.values(), *(Key(each.ref.provider, each.ref.name) for each in ring.revoked)]
        self._known = KeyMatcher(named)
        self._counts: Counter[_Kind] = Counter()
        self._examples: dict[_Kind, list[tuple[int, str]]] = {}  # only of kinds that may offend
        self._added = 0
        self._not_resources = 0
        self._overflowed = False

    def add(self, path: str, value: bytes, place: Place = Place.LIVE) -> None:
        resource = resource_of(path.removeprefix(self._prefix), self._expected.keys)
        if resource is None:
            self._not_resources += place is Place.LIVE
            return
        key_id = key_id_of(value)
        kind = _Kind(resource, self._readings(value), key_id and key_id[:_MAX_KEY_ID], place)
        if kind not in self._counts:
            if len(self._counts) == MAX_ROWS:
                self._overflowed = True
                return
            if any(offends(self._row(kind, key, 0), self._claim) for key in kind.readings):
                self._examples[kind] = []
        self._counts[kind] += 1
        self._added += 1
        if kind in self._examples and len(self._examples[kind]) < self._max_offenders:
            self._examples[kind].append((self._added, path))

    def findings(self) -> Findings:
        keys, counts = _likeliest(self._counts), Counter[Row]()
        rows = {kind: self._row(kind, keys[kind], 0) for kind in self._counts}
        for kind, count in self._counts.items():
            counts[rows[kind]] += count
        examples = sorted(
            (kind.place is not Place.LIVE, order, Offender(path, rows[kind]))
            for kind, paths in self._examples.items()
            if offends(rows[kind], self._claim)
            for order, path in paths
        )
        return Findings(
            self._prefix,
            self._expected,
            self._claim,
            sorted((row._replace(values=count) for row, count in counts.items()), key=_order),
            [offender for _, _, offender in examples[: self._max_offenders]],
            sum(count for row, count in counts.items() if offends(row, self._claim)),
            self._not_resources,
            self._overflowed,
        )

    def _readings(self, value: bytes) -> tuple[StoredKey, ...]:
        known = next(map(_stored, self._known.match(value)), PLAIN)
        return tuple(key for key in readings(value) if len(key.name) >= len(known.name)) or (known,)

    def _row(self, kind: _Kind, key: StoredKey, count: int) -> Row:
        ok = self._expected.allows(kind.resource, key, kind.key_id)
        return Row(
            kind.resource, key, kind.key_id, kind.place, count, ok, self._expected.held(kind.resource, key)
        )


def offends(row: Row, claim: Claim) -> bool:
    if row.place is not Place.LIVE and claim is not Claim.ERASED:
        return False
    return row.held is not Held.CONFIG if claim is Claim.READABLE else row.ok is False


def _likeliest(counts: Mapping[_Kind, int]) -> dict[_Kind, StoredKey]:
    """One nonce in 160 begins with text and a colon, and so looks like more of the key's name.

    A longer name is believed only if it is too long, or too many values have it, for that to be chance.
    """
    everywhere, distinct = Counter[StoredKey](), Counter[StoredKey]()
    for kind, count in counts.items():
        for key in kind.readings:
            everywhere[key] += count
            distinct[key] += count * (kind.place is not Place.FREE_PAGES)  # copies share their nonce

    def log_chance(short: StoredKey, long: StoredKey) -> float:
        sharing, extra = max(1, distinct[long]), len(long.name.encode()) - len(short.name.encode())
        some_text = (extra - 1) * math.log(0.4) - math.log(256)
        return (
            sharing * math.log(everywhere[short])
            - math.lgamma(sharing + 1)
            + some_text
            - (sharing - 1) * extra * math.log(256)
        )

    def choose(keys: Iterable[StoredKey]) -> StoredKey:
        chosen, *longer = keys
        for key in longer:
            chosen = key if log_chance(chosen, key) < _NO_COINCIDENCE else chosen
        return chosen

    return {kind: choose(kind.readings) for kind in counts}


def _stored(key: Key) -> StoredKey:
    return StoredKey(key.provider, key.name)


def _base(key: StoredKey) -> StoredKey:
    """Without a KMS key's alias."""
    return _stored(Key(*key, kms=Kms("") if key.provider == "kms" else None).base)


def _order(row: Row) -> tuple[str, StoredKey, str]:
    return row.resource, row.key, row.key_id or ""
