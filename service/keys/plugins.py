"""What a KMS name reaches can change under it: by other settings, or by a new key_id.

Two plugins hold one key if they report one key_id, and one decrypts what the other has written. The key_id
alone does not tell: Vault's is only the key's version.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from service.api.meta import Json
from service.keys.canary import TRIAL_SUFFIX
from service.keys.key import Key, Kms
from service.keys.keyring import Keyring

# The fields of a sidecar that cannot lead it to another key.
_HARMLESS = frozenset(
    [
        "image",
        "imagePullPolicy",
        "lifecycle",
        "livenessProbe",
        "ports",
        "readinessProbe",
        "resources",
        "restartPolicy",
        "securityContext",
        "startupProbe",
        "terminationMessagePath",
        "terminationMessagePolicy",
    ]
)
_VERSIONS = frozenset(f"sha256:{hashlib.sha256(b'%d' % n).hexdigest()}" for n in range(1000))


@dataclass(frozen=True, slots=True)
class Plugins:
    """What the pods say of their KMS plugins."""

    key_ids: Mapping[str, str] = field(default_factory=dict)  # by name, while the gate is open
    dead: frozenset[str] = frozenset()  # the names that work in no pod
    stuck: str = ""  # a pod that has been unready for long
    refused: str = ""  # in Reload, how a pod has failed with the delivered config
    across: bool = False  # one pod can write a Secret with the KMS key, for another to read
    same_key_id: bool = False  # the settings on trial have the key_id of those in force
    template: int = 0  # the workload's generation


def redirected(ring: Keyring, wish: Key) -> Key | None:
    """The keyring's copy of the wanted key, if objects may be under it and `wish` may reach another."""
    if wish.kms is None or wish.fingerprint:  # an API that has fingerprints derives the name from the key
        return None
    held = (ring.keys[id_].base for id_ in _written(ring) if ring.keys[id_].base.id == wish.id)
    return next((key for key in held if key.kms and _reach(key.kms) != _reach(wish.kms)), None)


def moved_targets(before: Keyring, ring: Keyring) -> set[str]:
    """Those with other settings than `before`. No object is under them, so they took those with no trial."""
    held = configured(ring).difference(_written(ring)) & before.keys.keys()
    return {id_ for id_ in held if ring.keys[id_].kms != before.keys[id_].kms}


def _written(ring: Keyring) -> list[str]:
    """The keys that objects may be under. One that has left the config is among them until a sweep."""
    return [id_ for entry in ring.resources.values() for id_ in (entry.write, *entry.read, *entry.leaving)]


def _reach(kms: Kms) -> object:
    def relevant(sidecar: Json) -> Json:
        return {field: value for field, value in sidecar.items() if field not in _HARMLESS}

    return kms.endpoint, replace(kms.plugin, sidecars=tuple(map(relevant, kms.plugin.sidecars)))


def untried(ring: Keyring, key_ids: Mapping[str, str], *, has_stale: bool) -> bool:
    """Whether a sweep would move objects to a key_id that has not been seen to decrypt.

    A key that was adopted has had no trial, and needs none while all that is stored is under it already.
    """
    known, adopted = ring.key_ids | ring.tried, has_stale and ring.target in (None, ring.active)
    return any(known[name] != key_id if name in known else adopted for name, key_id in key_ids.items())


def as_tried(ring: Keyring, key_ids: Mapping[str, str]) -> Keyring:
    """After a trial of the key that writes, or is about to, under any of its names."""
    tried = {key.name for key in ring.keys.values() if key.base.id == (ring.target or ring.active)}
    return replace(ring, tried=ring.tried | {name: key_ids[name] for name in key_ids if name in tried})


def shared_key_id(ring: Keyring, key_ids: Mapping[str, str]) -> str:
    """The target's, if the active key has it too."""
    old, new = (_key_id(ring, id_, key_ids) for id_ in (ring.active, ring.target))
    return new if ring.target != ring.active and old == new else ""


def target_key_id(ring: Keyring, key_ids: Mapping[str, str]) -> str:
    return _key_id(ring, ring.target or ring.active, key_ids)


def trial_has_the_key_id(ring: Keyring, key_ids: Mapping[str, str]) -> bool:
    """That of the key which it is compared with, under whichever name that is in the config."""
    held = ring.bases()[ring.trial.against] if ring.trial and ring.trial.against else None
    return not held or key_ids.get(held.name + TRIAL_SUFFIX, "") == _key_id(ring, held.id, key_ids)


def _key_id(ring: Keyring, id_: str | None, key_ids: Mapping[str, str]) -> str:
    names = (key.name for key in ring.keys.values() if key.kms and key.base.id == id_)
    return next((key_ids[name] for name in names if name in key_ids), "")


def is_telling(key_id: str) -> bool:
    """Whether it can stand for a key where no comparison is possible. A mere version cannot."""
    return bool(key_id) and key_id not in _VERSIONS


def configured(ring: Keyring) -> set[str]:
    return {key.id for keys in ring.providers().values() for key in keys if key.kms}
