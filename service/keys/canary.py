"""The canary: small objects of our own in the guest, with which we test what would otherwise be inferred.

- The *trial* is written with a new KMS key, and read by every other pod. A health check never calls
  Decrypt, and a pod reads its own writes from its cache, so nothing else shows that it works. In a
  *comparison*, one plugin writes it and another has to read it, which shows whether they hold one key.
- The *serial* is written with a throwaway key that is named after the config. A pod before 1.34 does not
  report its config, but counts its writes by key.
- The *mark* is written by each sweep. It is stored with the objects, so after any restore it says how far
  the sweep had come in the etcd that is now in use.
"""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime

import msgspec
from msgspec.structs import replace

from service.api.blockers import Blocker
from service.api.meta import Model
from service.keys.key import Key, Kms
from service.keys.keyring import Keyring, Providers, Trial
from service.keys.patterns import CANARY_GROUP

TRIAL_SUFFIX = "~canary"  # a KMS name may stand only once, so the trial has an alias
SERIALS = "serials"
RESUME_SECONDS = 600  # how old a mark may be for a new leader to go on from it


@dataclass(frozen=True, slots=True)
class Proof:
    """How a trial ended."""

    failure: Blocker | None = None
    sampled: bool = False  # the object can be read only with the next config

    @property
    def passed(self) -> bool:
        return not (self.failure or self.sampled)


class Mark(Model, frozen=True):
    sweep: str = ""  # a token for what that sweep rests on
    count: int = 0  # goes up with each write
    time: datetime | None = None
    keys: tuple[str, ...] = ()  # the ids of those that objects may be under
    served: tuple[str, ...] = ()  # as in the keyring, which may be lost
    encrypted: tuple[str, ...] = ()  # the patterns that may have objects under a key
    # Everything up to here has been rewritten.
    resource: str = ""
    after: str = ""
    passed: int = 0  # how many objects of that resource
    done: bool = False
    refusal: tuple[int, int] = (0, 0)  # see `guest.room.Refusal`

    @property
    def id(self) -> str:
        return f"{self.sweep}/{self.count}"


@dataclass(frozen=True, slots=True)
class Marking:
    """What a sweep needs to leave marks, and to go on from one."""

    token: str
    resumes: frozenset[str]  # the tokens of earlier runs whose work still counts
    keys_before: tuple[str, ...]
    keys_after: tuple[str, ...]
    # Why work has been lost, if there is no mark to go on from.
    if_gone: str = ""
    if_unfinished: str = ""  # and another's is there, which is not `last`
    last: str = ""
    served: tuple[str, ...] = ()
    encrypted_before: tuple[str, ...] = ()
    encrypted_after: tuple[str, ...] = ()

    def may_resume(self, mark: Mark, now: datetime) -> bool:
        """Our own token on a mark may be from a leader before us, whose pods we have not watched since."""
        recent = bool(mark.time and mark.time.tzinfo and (now - mark.time).total_seconds() < RESUME_SECONDS)
        return mark.sweep in self.resumes or (mark.sweep == self.token and recent)

    def why_again(self, unusable: Mark) -> str:
        unfinished = unusable.passed and not unusable.done and unusable.id != self.last
        return self.if_gone or (self.if_unfinished if unfinished else "")


def is_restored(ring: Keyring, mark: Mark | None) -> bool:
    """Whether etcd is not as our last sweep left it. It may be older, or the keyring may be."""
    return bool(ring.mark and mark and mark.id != ring.mark)


def needs_trial(ring: Keyring) -> bool:
    kms = ring.keys[ring.target].kms if ring.target and ring.target != ring.active else None
    return kms is not None and kms.api_version == "v2"


def is_ours(key_name: str) -> bool:
    return key_name.endswith(TRIAL_SUFFIX) or bool(re.fullmatch(r"serial-[0-9]+-[0-9a-f]{8}", key_name))


def with_trial(ring: Keyring) -> Keyring:
    """A resource with an object that cannot be decrypted can never be listed again, so each has a new one."""
    started = ring.rotation.started_time if ring.rotation else ring.phase_since
    return replace(ring, trial=Trial(f"trial-{digest(ring.target, started)[:10]}"))


def with_another_trial(ring: Keyring, against: str = "", settings: Kms | None = None) -> Keyring:
    name = f"trial-{digest(ring.target, ring.phase_since, ring.serial, against, settings)[:10]}"
    return replace(ring, trial=Trial(name, against=against, settings=settings))


def with_sample(ring: Keyring, key_id: str = "") -> Keyring:
    assert ring.trial
    trial = replace(ring.trial, samples=ring.trial.samples + 1, sampled_with=settings(ring), key_id=key_id)
    return replace(ring, trial=trial)


def with_samples(ring: Keyring, count: int) -> Keyring:
    return replace(ring, trial=replace(ring.trial, samples=count) if ring.trial else None)


def samples_near(ring: Keyring) -> list[int]:
    return (
        [count for count in (ring.trial.samples - 1, ring.trial.samples + 1) if count >= 0]
        if ring.trial
        else []
    )


def settings(ring: Keyring) -> str:
    return digest(ring.keys[ring.target or ring.active].kms)


def trial_section(ring: Keyring, providers: Providers) -> Providers:
    """With no other provider, so that an object in it can only have been written with the key."""
    if (trial := ring.trial) is None:
        return {}
    keys = {key.base.id: key for keys in reversed(providers.values()) for key in reversed(keys)}
    reader = keys.get(trial.against if trial.settings else ring.target or ring.active)
    writer = keys.get(trial.against) if trial.against else reader
    if not (reader and writer):
        return {}
    kms = (trial.settings or reader.kms) if trial.reading else writer.kms
    return {
        f"{trial.resource}.{CANARY_GROUP}": (replace(reader, name=reader.base.name + TRIAL_SUFFIX, kms=kms),)
    }


def serial_name(ring: Keyring) -> str:
    """A keyring that was rolled back uses a serial twice, so the name covers the keys too."""
    keys = {pattern: [key.id for key in keys] for pattern, keys in ring.providers().items()}
    return f"serial-{ring.serial}-{digest(keys)[:8]}"


def serial_section(ring: Keyring) -> Providers:
    return (
        {f"{SERIALS}.{CANARY_GROUP}": (Key("secretbox", serial_name(ring), bytes(32)),)}
        if ring.names_serial
        else {}
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]
