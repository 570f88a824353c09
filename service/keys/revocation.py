"""Revocation: a key is rotated away from, swept, dropped from the config, and only then forgotten.

The keyring notes a revocation at once and for good, so a policy that is reverted does not call it off.
"""

from collections.abc import Collection
from datetime import datetime

from msgspec.structs import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.keys import plugins
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Entry, Keyring, Revoked


def noted(ring: Keyring, names: Collection[str], now: datetime) -> Keyring:
    """With a record of each key that is named, or that is a revoked key under another name."""
    if not (names or ring.revoked):
        return ring
    named = [key for key in ring.keys.values() if key != PLAINTEXT and key.base.name in names]
    materials = {*(key.material for key in named), *(each.material for each in ring.revoked)}
    known = {each.id for each in ring.revoked}
    new = [key for id_, key in ring.keys.items() if key.material in materials and id_ not in known]
    if not new:
        return ring
    records = (
        Revoked(key.id, key.base.ref, key.material, now, ring.key_ids.get(key.name, "")) for key in new
    )
    # A retired key needs a sweep too: only that shows that no restore has brought back objects under it.
    # One that is in use gets its sweep from the rotation.
    in_use = all(key.base.id in (ring.active, ring.target) for key in new)
    return replace(ring, revoked=(*ring.revoked, *records), sweep_owed=ring.sweep_owed or not in_use)


def held(ring: Keyring) -> list[Key]:
    """The revoked keys whose bytes the keyring still has."""
    return [key for key in ring.keys.values() if ring.is_revoked(key)]


def writes(ring: Keyring) -> bool:
    return any(ring.is_revoked(ring.keys[entry.write]) for entry in ring.resources.values())


def unknown(ring: Keyring, names: Collection[str]) -> list[str]:
    return sorted(set(names) - {each.ref.name for each in ring.revoked})


def refuse(ring: Keyring, key: Key, names: Collection[str]) -> None:
    if not (ring.is_revoked(key) or key.name in names):
        return
    ref = next((each.ref for each in ring.revoked if each.material == key.material), key.ref)
    remedy = "name another KMS key" if key.kms else "put new bytes in its Secret"
    still = ", and goes on writing until you do" if writes(ring) else ""
    raise Blocked(
        Reason.KEY_REVOKED, f"spec.key is the revoked {ref}; {remedy}. It is never chosen again{still}"
    )


def same_kms_key(ring: Keyring, key_id: str) -> Blocker | None:
    """A new name for a revoked key would revoke nothing. `key_id` is the target's."""
    for each in ring.revoked:
        compared = ring.same_key if each.id == ring.active else None
        if compared or (compared is None and each.key_id == key_id and plugins.is_telling(key_id)):
            name = ring.keys[ring.target or ring.active].name
            message = f"KMS plugin {name} has the key_id of the revoked {each.ref}; give it another key"
            return Blocker(Reason.KEY_REVOKED, message)
    return None


def told_apart(ring: Keyring, key_id: str) -> Keyring:
    """Two keys have turned out to share this key_id, so no revoked key can be known by it."""
    revoked = (replace(each, key_id="") if each.key_id == key_id else each for each in ring.revoked)
    return replace(ring, revoked=tuple(revoked))


def forgettable(ring: Keyring) -> set[str]:
    """The ids of the revoked keys that no config has any more."""
    needed = {id_ for entry in ring.resources.values() for id_ in (*entry.configured, *entry.leaving)}
    materials = {ring.keys[id_].material for id_ in (*needed, ring.active, ring.target or ring.active)}
    return {key.id for key in held(ring) if key.material not in materials}


def forgotten(ring: Keyring) -> Keyring:
    """Only ever on an idle guest that has been swept since, and whose etcd has not gone back."""
    gone = forgettable(ring)
    return replace(
        ring,
        keys={id_: key for id_, key in ring.keys.items() if id_ not in gone},
        resources={pattern: _without(entry, gone) for pattern, entry in ring.resources.items()},
    )


def _without(entry: Entry, gone: Collection[str]) -> Entry:
    """The next newer key takes each place. Closing the gap would bring an older key back under the limit."""
    earlier = [entry.write]
    for id_ in entry.earlier:
        earlier.append(earlier[-1] if id_ in gone else id_)
    return replace(entry, earlier=tuple(earlier[1:]))
