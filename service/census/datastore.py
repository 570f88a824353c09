"""What etcd's own bytes are held against, and what comes of that.

A sweep goes through an apiserver, so it cannot see an API group that is switched off, or the objects of an
aggregated server. With a datastore, it ends with a census of etcd, which can.
"""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from service.api.blockers import Blocker, Reason
from service.census import stored
from service.etcd.values import Access
from service.keys import patterns, retention, revocation
from service.keys.key import PLAINTEXT, KeyRef
from service.keys.keyring import EtcdRecord, Keyring
from service.keys.wish import Wish

UNTOLD = "what --etcd-servers-overrides names"  # where only the running container knows
_SHOWN, _COUNTED, _PATH_LENGTH = 10, 1000, 300
_BEYOND_ERASURE = (
    "Earlier values remain in each member's WAL, until some 320 MB more have been written or the member is "
    "replaced, and in earlier backups, until you delete them"
)


@dataclass(frozen=True, slots=True)
class Datastore:
    """The guest's etcd."""

    access: Access | Blocker
    prefix: str  # with a slash at each end
    source: str  # a digest of the endpoints and the prefix
    erase: bool = False
    elsewhere: tuple[str, ...] = ()  # resources that the apiserver keeps in another etcd

    def holds(self, resource: str) -> bool:
        return {resource, UNTOLD}.isdisjoint(self.elsewhere)

    @property
    def digest(self) -> bytes:
        """Of the credentials too."""
        return hashlib.sha256(repr(dataclasses.astuple(self)).encode()).digest()

    @property
    def attempt(self) -> str:
        """Stands for `source` in the record of a failure, so that other credentials are tried again."""
        if isinstance(self.access, Blocker):
            return self.source
        login = repr(dataclasses.astuple(self.access)).encode()
        return f"{self.source}/{hashlib.sha256(login).hexdigest()[:6]}"


class Stray(NamedTuple):
    """Values of one resource under a key that does not write it."""

    resource: str
    key: KeyRef
    other_key_id: bool = False  # the key has the right name, but its KMS has rotated it in place


@dataclass(frozen=True, slots=True)
class Check:
    """What a sweep's census must find, for one keyring."""

    datastore: Datastore
    writers: Mapping[str, KeyRef]  # by pattern
    classifier: stored.Classifier
    absent: Mapping[str, frozenset[KeyRef]]  # by pattern, the keys of ours that its config is not to have
    gone: frozenset[KeyRef]  # from the whole config, or from the keyring
    required: bool  # something rests on it. If not, an etcd that cannot be read holds nothing up
    key_ids: Mapping[str, str] = field(default_factory=dict)  # as in the keyring

    @classmethod
    def of(cls, ring: Keyring, wish: Wish, datastore: Datastore | None) -> "Check | None":
        if datastore is None:
            return None
        after = retention.without_excess(ring, wish)
        refs = {id_: _named(key.ref) for id_, key in ring.keys.items()}
        staying = {id_ for entry in after.resources.values() for id_ in entry.configured} | {PLAINTEXT.id}
        leaving = {id_ for entry in after.resources.values() for id_ in entry.leaving}
        leaving |= {key.id for key in revocation.held(ring)}
        revoked = {_named(each.ref) for each in ring.revoked}
        # A restore may have brought back values under a key that left long ago.
        ours = frozenset({*refs.values(), *revoked})
        absent = {
            pattern: (ours - {refs[id_] for id_ in entry.configured}) | {refs[id_] for id_ in entry.leaving}
            for pattern, entry in after.resources.items()
        }
        return cls(
            datastore,
            {pattern: refs[entry.write] for pattern, entry in ring.resources.items()},
            stored.Classifier(datastore.prefix, stored.known_keys(ring), tuple(ring.resources)),
            absent,
            frozenset(refs[id_] for id_ in leaving - staying) | revoked.difference(refs.values()),
            datastore.erase or bool(leaving - staying) or any(e.leaving for e in after.resources.values()),
        )

    def under(self, key_ids: Mapping[str, str]) -> "Check":
        """With the key_ids that the sweep writes with. They are no part of the digest."""
        return dataclasses.replace(self, key_ids=dict(key_ids))

    @property
    def digest(self) -> bytes:
        absent = sorted((pattern, sorted(map(str, keys))) for pattern, keys in self.absent.items())
        parts = (self.datastore.digest, self.writers, absent, sorted(map(str, self.gone)), self.required)
        return hashlib.sha256(repr(parts).encode()).digest()

    def stray(self, path: bytes, value: bytes) -> Stray | None:
        found = self.classifier.classify(path.decode(errors="replace"), value)
        if found is None:
            return None
        resource, key = found.resource, KeyRef(found.key.provider, "", found.key.name)
        writer = patterns.lookup(self.writers, resource, None)
        if stored.is_other_key_id(self.key_ids, key.name, found.key_id) and (key == writer or not writer):
            return Stray(resource, key, other_key_id=True)
        if writer:
            return None if key == writer else Stray(resource, key)
        # An aggregated server may have a copy of our config, or keys of its own.
        ours = found.key in self.classifier.keys and found.key != stored.PLAIN
        return Stray(resource, key) if ours and key not in self.writers.values() else None

    def would_strand(self, stray: Stray) -> bool:
        """The end of a sweep tells the KMS's owner that earlier versions of the key may go."""
        absent: frozenset[KeyRef] = patterns.lookup(self.absent, stray.resource, frozenset())
        return stray.other_key_id or stray.key in self.gone or stray.key in absent


def _named(key: KeyRef) -> KeyRef:
    """A stored value has only the name, so two keys with one name count as one."""
    return replace(key, fingerprint="")


@dataclass(slots=True)
class Census:
    """Of one revision of etcd, in bounded memory."""

    check: Check
    revision: int = 0
    failure: Blocker | None = None  # it could not be taken
    counts: Counter[Stray] = field(default_factory=Counter)
    examples: dict[Stray, str] = field(default_factory=dict)

    def add(self, path: bytes, value: bytes) -> None:
        if stray := self.check.stray(path, value):
            full = stray not in self.counts and len(self.counts) >= _COUNTED
            if full and (not self.check.would_strand(stray) or self.stranded):  # one is enough to block
                return
            self.counts[stray] += 1
            self.examples.setdefault(stray, path.decode(errors="replace")[:_PATH_LENGTH])

    @property
    def stranded(self) -> list[Stray]:
        return list(filter(self.check.would_strand, self.counts))

    def blockers(self, *, needed: bool = False) -> list[Blocker]:
        """It is `needed` where nothing else can show what a resource that is no longer served has left."""
        if self.failure:
            return [self.failure] if needed or self.check.required else []
        return [self._blocker(stray) for stray in self.stranded[:_SHOWN]]

    def record(self, now: datetime, *, erases_at_once: bool = False) -> EtcdRecord:
        datastore = self.check.datastore
        if self.failure:
            return EtcdRecord(datastore.attempt, notes=(self.failure.message,))
        notes = [f"{self._about(stray)}, and no sweep reaches them" for stray in list(self.counts)[:_SHOWN]]
        if datastore.elsewhere:
            moved = ", ".join(datastore.elsewhere)
            notes.append(f"--etcd-servers-overrides keeps {moved} in another etcd, which was not read")
        unswept = {
            next(filter(self.check.writers.__contains__, patterns.coverers(stray.resource)), "")
            for stray in self.counts
        }
        return EtcdRecord(
            datastore.source,
            now,
            self.revision,
            tuple(notes),
            tuple(sorted(unswept - {""})),
            erases_at_once=erases_at_once,
        )

    def _blocker(self, stray: Stray) -> Blocker:
        so = "keep that version of the key in the KMS" if stray.other_key_id else "the sweep cannot end"
        remedy = "Have an apiserver serve them, or delete them from etcd. "
        remedy += "If the keyring was restored, first import your latest export"
        return Blocker(Reason.KEY_STILL_IN_USE, f"{self._about(stray)}, so {so}. {remedy}")

    def _about(self, stray: Stray) -> str:
        under = "in plaintext" if stray.key.provider == "identity" else f"under {stray.key}"
        if stray.other_key_id:
            under += " with another key_id than the sweep's"
        return f"etcd holds {self.counts[stray]} of {stray.resource} {under}, such as {self.examples[stray]}"


def wants_a_sweep(ring: Keyring, datastore: Datastore | None) -> bool:
    """A datastore that is new is tried at once. Nothing is erased in one that has not proven to be ours."""
    record = ring.etcd
    if datastore is None:  # its record goes, and was all that told of objects which the last sweep missed
        return bool(record and record.unswept)
    if isinstance(datastore.access, Blocker) or not ring.swept_at:
        return False
    if record and not record.checked_at:
        return datastore.erase or record.source != datastore.attempt
    return not record or record.source != datastore.source


def owes_erasure(ring: Keyring, datastore: Datastore | None) -> bool:
    record = ring.etcd
    proven = record and record.checked_at and not (ring.sweep_owed or wants_a_sweep(ring, datastore))
    return bool(
        datastore and datastore.erase and record and proven and not (record.erased_at or record.remains)
    )


def erased(record: EtcdRecord, remains: str, now: datetime) -> EtcdRecord:
    """One that left something is not tried again by itself, as each try holds up every member in turn."""
    if remains:
        return replace(record, remains=remains)
    return replace(record, erased_at=now, notes=(*record.notes, _BEYOND_ERASURE))


def with_erasure_noted(
    ring: Keyring, datastore: Datastore | None, left: str | None, now: datetime
) -> Keyring:
    """`left` is what an erasure that has ended could not remove. Turning `erase` off forgets that."""
    if ring.etcd is None:
        return ring
    if datastore is None or not datastore.erase:
        return replace(ring, etcd=replace(ring.etcd, remains="") if datastore else None)
    if left is not None and owes_erasure(ring, datastore):
        return replace(ring, etcd=erased(ring.etcd, left, now))
    return ring
