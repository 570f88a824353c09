"""The keyring: everything that is true of one workload's encryption. Status is a projection of it."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from service.api.meta import Model
from service.api.policy import Vanished
from service.keys import patterns
from service.keys.key import PLAINTEXT, Key, KeyRef, Kms

FORMAT_VERSION = 4
HISTORY_LIMIT = 5
ARCHIVE_LIMIT = 10

# For each resource, the keys in its config. The first one writes.
Providers = dict[str, tuple[Key, ...]]


class Phase(StrEnum):
    IDLE = "Idle"
    READ_ONLY_DEPLOY = "ReadOnlyDeploy"
    WRITE_PROMOTE = "WritePromote"
    MIGRATING = "Migrating"
    RETIRING = "Retiring"


COMPLETED, INTERRUPTED = "Completed", "Interrupted"


class Owner(Model, frozen=True):
    kind: str
    name: str


class Home(Model, frozen=True):
    """The namespace that a keyring lives in."""

    namespace: str
    uid: str = ""  # empty if we may not read it, or have not since an import


class Rotation(Model, frozen=True):
    from_: KeyRef = msgspec.field(name="from")
    to: KeyRef
    state: str  # the phase that it has reached, then Completed or Interrupted
    started_time: datetime
    completion_time: datetime | None = None
    new_version: bool = False  # the KMS has rotated the key in place


class Entry(Model, frozen=True):
    """The keys of one resource, by id."""

    write: str = PLAINTEXT.id
    target: str | None = None  # in the config, to be promoted
    read: tuple[str, ...] = ()  # in the config, and may have written
    leaving: tuple[str, ...] = ()  # just dropped; pods that have them may still be serving
    earlier: tuple[str, ...] = ()  # every key that may have written before, newest first
    promoting: bool = False  # `write` was promoted, and the gate has yet to open on that

    @property
    def configured(self) -> tuple[str, ...]:
        """In an order that depends only on which keys there are, so equal entries give equal configs."""
        others = [key for key in self.earlier if key in self.read] + ([self.target] if self.target else [])
        return tuple(dict.fromkeys([self.write, *sorted(others, key=lambda key: key == PLAINTEXT.id)]))

    @property
    def retired(self) -> list[str]:
        return [key for key in dict.fromkeys(self.earlier) if key not in self.configured]

    def reading(self, *keys: str) -> "Entry":
        """With these among the keys that may have written."""
        new = [key for key in dict.fromkeys(keys) if key != self.write]
        return replace(
            self,
            read=(*self.read, *(key for key in new if key not in self.read)),
            leaving=tuple(key for key in self.leaving if key not in new),
            earlier=(*self.earlier, *(key for key in new if key not in self.earlier)),
        )

    def archiving(self, *keys: str) -> "Entry":
        """With these retired, and ranked past any limit, which would bring them back. The oldest fills in."""
        earlier = [key for key in self.earlier if key not in keys]
        earlier += [(self.write, *earlier)[-1]] * (ARCHIVE_LIMIT - len(earlier)) * bool(keys)
        return replace(self, read=tuple(k for k in self.read if k not in keys), earlier=(*earlier, *keys))

    def joining(self, other: "Entry") -> "Entry":
        """Reading with all that may have written for `other`, and with its retired keys too."""
        entry = self.reading(other.write, *other.read)
        earlier = (*entry.earlier, *(k for k in other.earlier if k not in (self.write, *entry.earlier)))
        leaving = (k for k in dict.fromkeys((*self.leaving, *other.leaving)) if k not in entry.configured)
        return replace(entry, earlier=earlier, leaving=tuple(leaving))

    def writing(self, key: str) -> "Entry":
        """With `key` as the write key, one rotation later.

        A resource that stays in plaintext counts the rotation too, so that its old keys age out.
        """
        earlier = (other for other in self.earlier if other != key or key == PLAINTEXT.id)
        read = tuple(other for other in (self.write, *self.read) if other != key)
        leaving = tuple(other for other in self.leaving if other != key)
        return replace(
            self, write=key, target=None, read=read, leaving=leaving, earlier=(self.write, *earlier)
        )


class Imported(Model, frozen=True):
    """Where an export stood, by which the configs that pods may still run can be recognised."""

    serial: int
    resources: dict[str, Entry]
    whole: bool = False  # the keyring was lost, so its write keys are the export's and may be out of date


class Trial(Model, frozen=True):
    """The test of a KMS key: see `canary`."""

    resource: str
    samples: int = 0  # how many a lone replica has left for its successor
    sampled_with: str = ""  # a digest of the plugin's settings at the last one
    key_id: str = ""  # that the last one was written with
    # In a comparison, the key that writes each sample. The next config has the target read it, or else
    # this same key with other settings.
    against: str = ""
    settings: Kms | None = None

    @property
    def reading(self) -> bool:
        return bool(self.samples % 2 if self.against else self.samples)


class TakenBack(Model, frozen=True):
    """KMS plugins that a pod would not load, and that are therefore out of the config again."""

    keys: tuple[str, ...]
    message: str
    asked_for: str  # a digest of the spec and the pod template, a change of which is worth another try
    serial: int  # of the config that was refused


class Revoked(Model, frozen=True):
    """Enough to know a key again once its bytes are gone."""

    id: str
    ref: KeyRef
    material: str
    at: datetime
    key_id: str = ""  # of a KMS key, hashed


class EtcdRecord(Model, frozen=True):
    """What etcd's own bytes showed after the last sweep: see `datastore`."""

    source: str  # a digest of the endpoints and the prefix
    checked_at: datetime | None = None  # None: it could not be read
    revision: int = 0
    notes: tuple[str, ...] = ()
    unswept: tuple[str, ...] = ()  # the patterns with objects that no sweep reaches
    erased_at: datetime | None = None
    remains: str = ""  # what an erasure could not remove
    erases_at_once: bool = False  # the sweep was for a new key or a revocation, so no window holds it up


class Keyring(Model, frozen=True, kw_only=True):
    version: int
    owner: Owner
    keys: dict[str, Key]
    resources: dict[str, Entry]
    active: str = PLAINTEXT.id
    target: str | None = None
    phase: Phase = Phase.IDLE
    phase_since: datetime
    history: tuple[Rotation, ...] = ()
    rotated_at: datetime  # when the last rotation completed, or the last sweep began that stood in for one
    swept_at: datetime | None = None
    sweep_owed: bool = False
    trigger: str = ""  # the last one that was acted on
    pending_trigger: str = ""  # the one that the rotation in ReadOnlyDeploy answers
    key_ids: dict[str, str] = {}  # by KMS name, the hash of the key_id that the last sweep wrote with
    serial: int = 0  # goes up with every change of config
    replaces: str = ""  # in Reload, the resourceVersion of the Secret that this serial's config is to replace
    settled: str = ""  # the revision that the gate last opened on
    issued: tuple[str, ...] = ()  # hashes of the configs accounted for since then
    vanished: tuple[Vanished, ...] = ()
    renewed_at: datetime | None = None  # when the key was last new, if that was before `rotated_at`
    mark: str = ""  # the id of the mark that the last sweep left in the guest
    trial: Trial | None = None
    names_serial: bool = False  # in Reload, each config names itself for pods that cannot report its hash
    spares_escrow: bool = False  # its config leaves the sealed copy out of `*.*`, as every new one does
    imported: Imported | None = None  # until the controller has held it against what is running
    revoked: tuple[Revoked, ...] = ()
    hooks_done: tuple[str, ...] = ()  # in this rotation
    releasing: str = ""  # the token of a release for which the guest has passed its last check
    etcd: EtcdRecord | None = None
    guest: str = ""  # the uid of its kube-system namespace, which a restore of etcd keeps
    home: Home | None = None  # None until an import or the controller has placed it
    doubts: dict[str, str] = {}  # of its ownership, by approval token, for an owner whose status has no room
    witnessed: dict[str, dict[str, int]] | None = None  # at the end of the last sweep: see `witness`
    served: tuple[str, ...] = ()  # the built-in or named resources that the guest has been seen to serve
    tried: dict[str, str] = {}  # by KMS name, the hash of a key_id that has decrypted since the last sweep
    same_key: bool | None = None  # the target and the active key, if they have one key_id
    adding: tuple[str, ...] = ()  # in Reload, the KMS keys that no config had when the gate last opened
    taken_back: TakenBack | None = None
    sealed: tuple[str, ...] | None = None  # the ids of those in the sealed copy as last read, if there is one
    newborn: bool = False  # its first config wrote with a key at once, and no gate has opened since

    def is_revoked(self, key: Key) -> bool:
        return any(each.material == key.material for each in self.revoked)

    def providers(self) -> Providers:
        return {
            pattern: tuple(self.keys[key] for key in entry.configured)
            for pattern, entry in self.resources.items()
        }

    def entry(self, pattern: str) -> Entry:
        return patterns.lookup(self.resources, pattern, Entry())

    def bases(self) -> dict[str, Key]:
        """By id. A keyring that came from a config or a sealed copy may hold only an alias of one."""
        return {key.base.id: key.base for key in self.keys.values()}

    def previous_keys(self) -> list[Key]:
        """The keys other than the active and the target that some pod may still need."""
        ids = (key for entry in self.resources.values() for key in (*entry.read, *entry.leaving))
        bases = {base.id: base for base in (self.keys[key].base for key in ids)}
        return [key for id_, key in bases.items() if id_ not in (self.active, self.target)]

    def kms_names(self) -> frozenset[str]:
        """The KMS v2 providers that write, or are about to."""
        keys = (self.keys[key] for e in self.resources.values() for key in (e.write, e.target) if key)
        return frozenset(key.name for key in keys if key.kms and key.kms.api_version == "v2")

    @property
    def key_since(self) -> datetime:
        """A sweep under an unchanged key does not move this."""
        return self.renewed_at or self.rotated_at

    def decrypting(self) -> list[str]:
        """The resources that are about to be written in plaintext again."""
        return [p for p, entry in self.resources.items() if entry.target == PLAINTEXT.id != entry.write]

    def swept_patterns(self) -> list[str]:
        return [pattern for pattern, e in self.resources.items() if e.configured != (PLAINTEXT.id,)]

    @property
    def rotation(self) -> Rotation | None:
        """The history entry that is still open."""
        return self.history[0] if self.history and not self.history[0].completion_time else None

    def with_keys(self, keys: list[Key], now: datetime) -> "Keyring":
        """A key that is here already is never overwritten, and a new alias of it gets its settings."""
        bases = self.bases()
        new = {
            key.id: replace(key, created=key.created or now, kms=bases.get(key.base.id, key).kms)
            for key in reversed(keys)
        }
        return replace(self, keys=self.keys | {id_: key for id_, key in new.items() if id_ not in self.keys})

    def with_resources(self, resources: dict[str, Entry]) -> "Keyring":
        """A KMS name may stand only once, so a resource joins a wildcard with which it shares one."""
        resources = dict(resources)
        for pattern in sorted(resources, key=patterns.breadth):
            wider = next((each for each in patterns.coverers(pattern)[1:] if each in resources), pattern)
            new, old = resources[pattern], resources[wider]
            shared = [kms for id_ in old.configured if id_ in new.configured and (kms := self.keys[id_].kms)]
            if pattern in self.resources or wider not in self.resources:  # a config may repeat a v1 name
                shared = [kms for kms in shared if kms.api_version != "v1"]
            if shared and wider != pattern and (new.write, new.target) == (old.write, old.target):
                resources[wider] = old.joining(resources.pop(pattern))
        return replace(self, resources=resources)

    def entering(self, phase: Phase, now: datetime) -> "Keyring":
        if phase is self.phase:
            return self
        history = self.history
        if self.rotation:
            history = (replace(self.rotation, state=phase.value), *history[1:])
        resources = self.resources
        if phase is not Phase.WRITE_PROMOTE:
            resources = {pattern: replace(entry, promoting=False) for pattern, entry in resources.items()}
        ring = replace(self, phase=phase, phase_since=now, history=history, resources=resources, trial=None)
        return replace(ring, hooks_done=()) if phase is Phase.IDLE else ring

    def closing(self, state: str, now: datetime) -> "Keyring":
        """With the open history entry, if there is one, ended."""
        if not self.rotation:
            return self
        closed = replace(self.rotation, state=state, completion_time=now)
        return replace(self, target=None, same_key=None, history=(closed, *self.history[1:]))

    def completed(self, key_ids: dict[str, str], now: datetime) -> "Keyring":
        """After a sweep under these key_ids. Only another key or version makes the key any younger."""
        old, new = self.keys[self.active], self.keys[self.target or self.active]
        in_place, renewed = bool(self.rotation and self.rotation.new_version), self._is_renewed(key_ids)
        if not renewed and (in_place or self.target is None):  # it was no rotation
            return replace(self, target=None, history=self.history[1:] if in_place else self.history)
        opened = self.rotation or Rotation(old.ref, new.ref, self.phase, self.phase_since)
        closed = self.history[1:] if self.rotation else self.history
        history = (replace(opened, new_version=renewed and new is old), *closed)[:HISTORY_LIMIT]
        ring = replace(self, history=history).closing(COMPLETED, now)
        since = None
        if new is old or self.same_key:  # so it keeps its age
            new = replace(new, created=old.created, renewed=now if renewed else old.renewed)
            since = None if renewed else self.key_since
        return replace(ring, active=new.id, keys=self.keys | {new.id: new}, rotated_at=now, renewed_at=since)

    def _is_renewed(self, key_ids: dict[str, str]) -> bool:
        """Whether these key_ids are of another version than the last sweep's."""
        if not key_ids:  # as with IBM's plugin, whose settings tell of its versions
            return bool(self.rotation and self.rotation.new_version)
        if self.target in (None, self.active):
            return any(self.key_ids.get(name, id_) != id_ for name, id_ in key_ids.items())
        return bool(self.key_ids) and not set(key_ids.values()) <= set(self.key_ids.values())

    def interrupted(self, now: datetime) -> "Keyring":
        """With no rotation under way. However far one had come, the key that writes now is the active one."""
        resources = {pattern: replace(entry, target=None) for pattern, entry in self.resources.items()}
        active = self.keys[leading(resources).write].base
        ring = self.closing(INTERRUPTED, now).with_keys([active], now)
        return replace(ring, resources=resources, active=active.id).entering(Phase.IDLE, now)

    def promoted(self) -> "Keyring":
        resources = {}
        for pattern, entry in self.resources.items():
            key = entry.target or entry.write
            counts = key != entry.write or (key == PLAINTEXT.id and self.target != self.active)
            promoted = entry.writing(key) if counts else replace(entry, target=None)
            resources[pattern] = replace(promoted, promoting=key != entry.write)
        return replace(self, resources=resources, trigger=self.pending_trigger, pending_trigger="")

    def unpromoted(self, resources: list[str], now: datetime) -> "Keyring":
        """Takes back a WritePromote that no apiserver has loaded.

        The key stays among those that may have written: a deposed leader may yet deliver it.
        """
        entries = dict(self.resources)
        for pattern in resources:
            entry = entries[pattern]
            write, *earlier = entry.earlier
            read = tuple(key for key in entry.read if key != write)
            entries[pattern] = Entry(write, entry.write, read, earlier=tuple(earlier)).reading(entry.write)
        ring = replace(self, resources=entries, pending_trigger=self.trigger)
        return ring.entering(Phase.READ_ONLY_DEPLOY, now)

    def standing_in(self, key: Key, now: datetime) -> "Keyring":
        """With `key` writing in the place of plaintext, until the target does."""
        resources = {p: replace(e.writing(key.id), target=e.target) for p, e in self.resources.items()}
        history = tuple(replace(each, from_=key.ref) for each in self.history)
        ring = replace(self.with_keys([key], now), resources=resources, history=history)
        return replace(ring, active=key.id, sweep_owed=True)

    def unborn(self, now: datetime) -> "Keyring":
        """Takes back a birth. Its key stays among those that may have written."""
        resources = {pattern: entry.writing(PLAINTEXT.id) for pattern, entry in self.resources.items()}
        return replace(self, resources=resources, sweep_owed=True, newborn=False).interrupted(now)

    def unretired(self, now: datetime) -> "Keyring":
        """Takes back a Retiring whose sweep can no longer be called fresh."""
        if self.phase is not Phase.RETIRING:
            return self
        resources = {pattern: entry.reading(*entry.leaving) for pattern, entry in self.resources.items()}
        return replace(self, resources=resources).entering(Phase.MIGRATING, now)


def leading(resources: Mapping[str, Entry]) -> Entry:
    """The entry whose write key is the active one: that of Secrets, or else of any that is encrypted."""
    entries = (patterns.lookup(resources, "secrets", Entry()), *resources.values())
    return next((entry for entry in entries if entry.write != PLAINTEXT.id), Entry())


def workload_slug(kind: str, name: str) -> str:
    """Names a workload within the 63 characters of a label's value."""
    slug = f"{kind.lower()}-{name}"
    return (
        slug
        if len(slug) <= 63
        else f"{slug[:52].rstrip('.-')}-{hashlib.sha256(slug.encode()).hexdigest()[:10]}"
    )


def new_keyring(owner: Owner, trigger: str, now: datetime) -> Keyring:
    return Keyring(
        version=FORMAT_VERSION,
        owner=owner,
        keys={PLAINTEXT.id: PLAINTEXT},
        resources={},
        phase_since=now,
        rotated_at=now,
        trigger=trigger,
    )
