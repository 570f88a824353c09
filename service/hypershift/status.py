"""`status.secretEncryption`, projected from the keyring onto whatever HyperShift left there."""

from datetime import datetime

from msgspec.structs import replace

from service.api.hypershift import (
    AESCBC,
    AWS,
    AZURE,
    IBM,
    EncryptionStatus,
    KeyReference,
    KeyStatus,
    Migration,
)
from service.api.meta import timestamp
from service.hypershift import names
from service.hypershift.sources import source_of
from service.keys.key import KeyRef
from service.keys.keyring import COMPLETED, HISTORY_LIMIT, INTERRUPTED, Keyring, Phase, Rotation

_CLOUDS = {"awskmskey": AWS, "azure": AZURE, names.IBM_NAME: IBM}


def project(old: EncryptionStatus, ring: Keyring, now: datetime) -> EncryptionStatus:
    # `activeKey` claims that everything is stored under it, which only a sweep can show.
    unproven = ring.swept_at is None or (ring.sweep_owed and ring.target in (None, ring.active))
    active = old.active_key if unproven else _key(ring, ring.active)
    target = _key(ring, ring.target or ring.active)
    if target == active or not (ring.target or ring.sweep_owed):
        target = None
    return EncryptionStatus(active, target, _history(old, ring, now))


def _key(ring: Keyring, id_: str) -> KeyStatus | None:
    source = source_of(ring.keys[id_])
    return source.key if source else None


def _history(old: EncryptionStatus, ring: Keyring, now: datetime) -> tuple[Migration, ...]:
    ours = [entry for rotation in ring.history if (entry := _migration(rotation, old, ring))]
    started = {(entry.started_time, entry.to) for entry in ours}
    earlier = [entry for entry in old.history if (entry.started_time, entry.to) not in started]
    history = list(ours)
    for entry in earlier:
        if entry.state in (COMPLETED, INTERRUPTED):
            history.append(entry)
        elif not any((entry.from_, entry.to) == (own.from_, own.to) for own in ours):
            history.append(_carried_on(entry, ring, now))
    return tuple(history[:HISTORY_LIMIT])


def _carried_on(entry: Migration, ring: Keyring, now: datetime) -> Migration:
    """A rotation that was open at the takeover. If its key writes already, our sweep finishes it."""
    if entry.to != _reference(ring.keys[ring.active].ref) or ring.target not in (None, ring.active):
        return replace(entry, state=INTERRUPTED, completion_time=timestamp(now))
    if ring.sweep_owed:
        return replace(entry, state=Phase.MIGRATING.value)
    return replace(entry, state=COMPLETED, completion_time=timestamp(ring.swept_at or now))


def _migration(rotation: Rotation, old: EncryptionStatus, ring: Keyring) -> Migration | None:
    """None for what the API has no words for: plaintext, and a sweep with no change of key."""
    from_, to = _reference(rotation.from_), _reference(rotation.to)
    if to and from_ == to and to.provider == IBM:
        from_ = _list_before(rotation, old, ring)
    if not (from_ and to) or from_ == to:
        return None
    ended = timestamp(rotation.completion_time) if rotation.completion_time else None
    return Migration(from_, to, rotation.state, timestamp(rotation.started_time), ended)


def _list_before(rotation: Rotation, old: EncryptionStatus, ring: Keyring) -> KeyReference | None:
    """To the keyring all of IBM's lists are one key, so an entry does not say which list it began from."""
    place = next(place for place, each in enumerate(ring.history) if each is rotation)
    if before := [each.to for each in ring.history[place + 1 :] if each.state == COMPLETED]:
        return _reference(before[0])
    for entry in reversed(old.history):
        if (entry.started_time, entry.to) == (timestamp(rotation.started_time), _reference(rotation.to)):
            return entry.from_
    if place == 0 and old.active_key and old.active_key.ibm_cloud:
        return KeyReference(IBM, names.fingerprint(old.active_key))
    return None


def _reference(key: KeyRef) -> KeyReference | None:
    provider = AESCBC if key.provider == "aescbc" else _CLOUDS.get(key.name.partition("-")[0])
    is_upstreams = len(key.fingerprint) == 64  # otherwise it is the keyring's own short id
    return KeyReference(provider, key.fingerprint) if provider and is_upstreams else None
