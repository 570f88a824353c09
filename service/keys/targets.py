"""Which key each resource should write with next."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from service.api.blockers import Blocked, Reason
from service.keys import collisions, patterns, wildcards
from service.keys.key import PLAINTEXT, Entropy, Generated, Key, random_name
from service.keys.keyring import Keyring
from service.keys.wish import Wish

_ENDPOINTS_KEPT = 5


def wanted_key(ring: Keyring, asked: Key | Generated, entropy: Entropy, *, renew: bool = False) -> Key:
    """The keyring's own copy of the wanted key, or a new key for it."""
    if isinstance(asked, Generated):
        current = ring.keys[ring.target or ring.active]
        keeps = asked.accepts(current) and not (renew or ring.is_revoked(current))
        return current if keeps else asked.make(entropy)
    if asked.secret and not asked.name:
        preferred = [ring.keys[ring.target or ring.active], *ring.keys.values()]
        same = (key for key in preferred if (key.provider, key.secret) == (asked.provider, asked.secret))
        return next(same, None) or replace(asked, name=random_name(entropy))
    return ring.keys.get(asked.id, asked)


def refuse_namesake(ring: Keyring, new: Key) -> None:
    for key in (key for keys in ring.providers().values() for key in keys):
        if key.secret and (key.provider, key.name) == (new.provider, new.name) and key.id != new.id:
            raise Blocked(
                Reason.KEY_NAME_COLLISION,
                f"The new key would be named {new.name}, as another in the config is; use a different key",
            )


def refuse_to_decrypt_by_mistake(ring: Keyring, unserved: Sequence[str] | None) -> None:
    """Whatever `resources` leaves out is decrypted, so `secret` for `secrets` would undo it all."""
    if not (leaving := ", ".join(ring.decrypting())):
        return
    if unserved is None:
        message = f"{leaving} stay encrypted until the guest says which resources it serves"
        raise Blocked(Reason.GUEST_UNREACHABLE, message)
    if unserved:
        why = (
            f"{not_served(unserved)}, and leaves out {leaving}; nothing is decrypted until each name is right"
        )
        raise Blocked(Reason.RESOURCE_NOT_SERVED, why)


def not_served(names: Sequence[str]) -> str:
    return f"spec.resources names {', '.join(names)}, which the guest does not serve"


def mended(ring: Keyring, asked: Key, *, first_contact: bool) -> Keyring:
    """With the wanted key's settings, such as its socket and sidecars, on the keyring's copies of it."""

    def mend(key: Key) -> Key:
        kms = asked.kms
        if kms and key.kms:
            if first_contact and kms.endpoint != key.kms.endpoint and not asked.fingerprint:
                raise collisions.moved_kms_key(key.name, key.kms.endpoint, kms.endpoint)
            endpoints = dict.fromkeys((key.kms.endpoint, *key.kms.former_endpoints))
            kms = replace(
                kms, former_endpoints=tuple(e for e in endpoints if e != kms.endpoint)[:_ENDPOINTS_KEPT]
            )
        return replace(key, kms=kms, fingerprint=asked.fingerprint, source=asked.source)

    return replace(
        ring, keys={id_: mend(key) if key.base.id == asked.id else key for id_, key in ring.keys.items()}
    )


def changes(ring: Keyring, wish: Wish, key: Key) -> dict[str, Key]:
    """The resources whose write key must change, and to what."""
    if wish.resources is None:
        encrypted = {pattern for pattern, entry in ring.resources.items() if entry.write != PLAINTEXT.id}
        encrypted = encrypted or {"secrets"}
        added = sorted(encrypted)
    else:
        listed = wish.resources
        encrypted = {p for p in (*ring.resources, *listed) if any(c in listed for c in patterns.coverers(p))}
        added = [p for p in listed if not any(patterns.masks(other, p) for other in listed)]
    wanted = {p: key if p in encrypted else PLAINTEXT for p in (*ring.resources, *added)}
    moving = {p: new for p, new in wanted.items() if ring.keys[ring.entry(p).write].base.id != new.id}
    # A resource that keeps its key while the wildcard over it moves needs an entry of its own.
    staying = {
        p: ring.keys[ring.entry(p).write]
        for p in added
        if p not in ring.resources and p not in moving and any(c in moving for c in patterns.coverers(p))
    }
    return moving | staying


def named(ring: Keyring, targets: dict[str, Key]) -> dict[str, Key]:
    """Gives an alias of the KMS key to each group of resources that cannot have its own name."""
    groups: dict[tuple[tuple[str, ...], str], list[str]] = {}
    for pattern, key in targets.items():
        if key.kms and key.id != ring.entry(pattern).write:
            # A wildcard gets a name to itself, so that it can later go its own way: see `config._sections`.
            alone = pattern if patterns.is_wildcard(pattern) else ""
            groups.setdefault((ring.entry(pattern).configured, alone), []).append(pattern)
    named = dict(targets)
    given: set[str] = set()
    for (configured, wildcard), members in groups.items():
        key = targets[members[0]]
        others = {id_ for p, entry in ring.resources.items() if p not in members for id_ in entry.configured}
        held = (ring.keys[id_] for id_ in configured if ring.keys[id_].base.id == key.id)
        numbers = itertools.count(wildcards.first_alias(wildcard) if wildcard else 2)
        candidates = itertools.chain(held, [key], map(key.alias, numbers))
        # A v1 key of the same name is another key, and may not stand before this one.
        v1_names = {k.name for k in ring.keys.values() if k.kms and k.kms.api_version == "v1"}
        alias = next(
            alias
            for alias in candidates
            if alias.id not in others | given and (alias.id in configured or alias.name not in v1_names)
        )
        given.add(alias.id)
        named |= dict.fromkeys(members, alias)
    return named
