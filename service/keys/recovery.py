"""What can be done with an exported keyring: import it, or make a config of it with no cluster."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from service.api.blockers import Blocked
from service.keys import canary, collisions, config, patterns, wildcards
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Entry, Home, Imported, Keyring, Owner, Phase, Providers
from service.keys.revision import SOME_SERIAL, FoundConfig, Renderer, for_rollout, with_escrow

_SERIALS_TRIED = 6  # on either side of the keyring's; a rotation takes three


def why_foreign(backup: Keyring, guest: str, namespace: str, owner: Owner | None) -> str | None:
    """Why an export may not belong where it is to go. Names count only if the guests cannot be compared."""
    if guest and backup.guest:
        uids = f"its kube-system has the uid {backup.guest}, and this guest's {guest}"
        return None if guest == backup.guest else f"is the keyring of another guest: {uids}"
    if backup.home and backup.home.namespace != namespace:
        return f"is from namespace {backup.home.namespace}, and nothing shows that it is this guest's"
    if owner not in (None, backup.owner):
        return f"is the keyring of {backup.owner.kind} {backup.owner.name}"
    return None


def restore(
    ring: Keyring | None,
    backup: Keyring,
    now: datetime,
    *,
    home: Home | None = None,
    with_revoked: bool = False,
    foreign: bool = False,
) -> Keyring:
    """Makes the backup's keys readable until the next sweep. Any of them may have written, its target too.

    No key is removed or altered. One that the keyring has revoked is left out, unless `with_revoked`: then it
    reads until that sweep, and is forgotten again. Raises `Blocked` if no config could hold the keys of both.

    A `foreign` backup gives a keyring only keys to read with, and never its guest. None gives it a `home`.
    """
    ring, backup = ring and replace(ring, home=home), replace(backup, home=home)
    with suppress(Blocked):
        return _joined(ring, backup, now, with_revoked, foreign)
    # A KMS name may stand only once. The target's gives way, as this keyring has not promoted it.
    if ring and ring.phase is Phase.READ_ONLY_DEPLOY:
        unread = {
            p: replace(e, read=tuple(k for k in e.read if k != e.target)) for p, e in ring.resources.items()
        }
        ring = replace(ring, resources=unread).interrupted(now)
        with suppress(Blocked):
            return _joined(ring, backup, now, with_revoked, foreign)
    # So do the backup's write keys: to read with them is all that the data needs. If even that does not fit,
    # they wait for a read to fail.
    return _joined(ring, backup, now, with_revoked, foreign, may_lead=False)


def _joined(
    ring: Keyring | None,
    backup: Keyring,
    now: datetime,
    with_revoked: bool,
    foreign: bool,
    *,
    may_lead: bool = True,
) -> Keyring:
    ring = replace(ring, newborn=False) if ring else None
    backup = replace(backup, newborn=False, guest="" if foreign else backup.guest)
    whole = ring is None or (may_lead and not foreign and _is_behind(ring, backup))
    base, other = (backup, ring or backup) if whole or ring is None else (ring, backup)
    revoked = {each.id: each for each in (*(ring.revoked if ring else ()), *backup.revoked)}
    left_out = (
        set() if whole or with_revoked else {id_ for id_, k in backup.keys.items() if base.is_revoked(k)}
    )
    merged = _reading(_reading(base, base, now) if whole else base, other, now, left_out)
    merged = replace(merged, revoked=tuple(revoked.values()))
    if not whole and merged == base:
        return base
    collisions.refuse_new_aescbc_namesakes(base, merged)
    running = [FoundConfig("", base.providers())]
    merged = _first_that_fits([merged] if may_lead else wildcards.arrangements(merged, running))
    if whole and ring:
        merged = replace(
            merged,
            owner=ring.owner,
            guest=ring.guest or backup.guest,
            serial=max(ring.serial, backup.serial),
            issued=tuple(dict.fromkeys(backup.issued + ring.issued)),
            vanished=ring.vanished,
        )
    whole = whole or bool(base.imported and base.imported.whole)
    known = all(key in merged.keys for key in backup.keys)
    imported = Imported(backup.serial, backup.resources if known else {}, whole)
    return replace(merged, sweep_owed=True, imported=imported)


def _first_that_fits(rings: Iterable[Keyring]) -> Keyring:
    for ring in rings:
        try:
            for_rollout(ring)
        except Blocked as error:
            refusal = error
        else:
            return ring
    raise refusal


def rescue_config(ring: Keyring) -> bytes:
    """A config that reads whatever an import of this export would. Raises `Blocked` if there is none."""
    ring = _reading(ring, ring, ring.phase_since)
    providers = (ring.promoted() if was_about_to_promote(ring) else ring).providers()
    providers = {p: keys if PLAINTEXT in keys else (*keys, PLAINTEXT) for p, keys in providers.items()}
    return config.write(with_escrow(ring, providers))


def was_about_to_promote(ring: Keyring) -> bool:
    """Whether every apiserver could read the target and nothing kept it from writing, but perhaps a hold.

    No keyring shows that of a KMS key, which may have failed its trial.
    """
    targets = {entry.target for entry in ring.resources.values() if entry.target} - {PLAINTEXT.id}
    gate_opened = ring.phase is Phase.READ_ONLY_DEPLOY and bool(ring.settled) and len(ring.issued) == 1
    unsealed = ring.sealed and targets.difference(ring.sealed)
    return gate_opened and not (ring.doubts or unsealed or any(ring.keys[id_].kms for id_ in targets))


def neighbours(
    ring: Keyring, found: Iterable[tuple[int, Providers]], render: Renderer
) -> Iterator[tuple[str, Keyring]]:
    """By its config's hash, each state just before or after the keyring, an export in it, or a found config.

    A pod may run a config that no Secret holds any more. A hash that matches proves which keys it has.
    """
    origins = [ring, *(each for serial, providers in found for each in _as_deployed(ring, serial, providers))]
    if ring.imported:
        origins.insert(0, replace(ring, resources=ring.imported.resources, serial=ring.imported.serial))
    if any(patterns.EVERYTHING in o.resources for o in origins):
        origins += [replace(each, spares_escrow=not each.spares_escrow) for each in origins]
    # A pod may be a step behind or ahead in the trial too.
    for origin in [*origins, *(canary.with_samples(ring, count) for count in canary.samples_near(ring))]:
        promoting = [pattern for pattern, entry in origin.resources.items() if entry.promoting]
        for state in (origin, replace(origin.promoted(), trial=None), _before_promotion(origin, promoting)):
            longest = max((len(entry.earlier) for entry in state.resources.values()), default=0)
            for each in (state, *(_keeping(state, count) for count in range(longest + 1))):
                with suppress(Blocked):
                    yield from _numbered(each, render)


def _before_promotion(ring: Keyring, promoting: list[str]) -> Keyring:
    before = ring.unpromoted(promoting, ring.phase_since)
    return canary.with_trial(before) if promoting and canary.needs_trial(before) else before


def _numbered(ring: Keyring, render: Renderer) -> Iterator[tuple[str, Keyring]]:
    # Where the serial is no part of a config, any would fit, and so none may count as a later one.
    first = replace(ring, serial=SOME_SERIAL)
    yield (config_hash := render(first).config_hash), first
    if render(replace(ring, serial=2)).config_hash != config_hash:
        for serial in range(max(2, ring.serial - _SERIALS_TRIED), ring.serial + _SERIALS_TRIED + 1):
            yield render(numbered := replace(ring, serial=serial)).config_hash, numbered


def _as_deployed(ring: Keyring, serial: int, providers: Providers) -> Iterator[Keyring]:
    """The keyrings that would have this config: with its last key as the target, and with no target."""
    held = ring.with_keys([key for keys in providers.values() for key in keys], ring.phase_since)
    for has_target in (True, False):
        resources = {}
        for pattern, (write, *others) in providers.items():
            target = next((key.id for key in reversed(others) if has_target and key != PLAINTEXT), None)
            read = tuple(key.id for key in others if key.id != target)
            resources[pattern] = Entry(write.id, target, read, earlier=read)
        yield replace(held, resources=resources, serial=serial, trial=None)


def _keeping(ring: Keyring, count: int) -> Keyring:
    resources = {p: replace(entry, read=entry.earlier[:count]) for p, entry in ring.resources.items()}
    return replace(ring, resources=resources)


def _is_behind(ring: Keyring, backup: Keyring) -> bool:
    """Whether the export knows better which key writes."""
    if backup.keys.keys() <= ring.keys.keys() and backup.serial <= ring.serial:
        return False
    # A key that a policy or a manifest names comes into each new keyring, and its age tells those apart.
    shared = (key for id_, key in ring.keys.items() if id_ in backup.keys and id_ != PLAINTEXT.id)
    related = any(
        backup.keys[key.id].generated or backup.keys[key.id].created == key.created for key in shared
    )
    rolled_back = backup.serial > ring.serial and related
    # As when the policy was applied to a rebuilt control plane before the import.
    only_begun = ring.swept_at is None and all(
        entry.write == PLAINTEXT.id for entry in ring.resources.values()
    )
    return rolled_back or only_begun


def _reading(ring: Keyring, source: Keyring, now: datetime, left_out: Collection[str] = ()) -> Keyring:
    """`ring`, able to read with the keys of `source`."""
    held = collisions.KmsKeys(ring.keys.values()).identify({"": tuple(source.keys.values())}, ours=True)[""]
    keys = {id_: key for id_, key in zip(source.keys, held, strict=True) if id_ not in left_out}
    at_rest = source.phase is Phase.IDLE and not source.sweep_owed

    def is_needed(key: Key, entry: Entry, id_: str) -> bool:
        # Every KMS plugin in a config must be healthy, so a retired one comes back only with `keepKeys`.
        if not key.kms or id_ in (entry.write, entry.target):
            return True
        return id_ in (*entry.read, *entry.leaving) and not (at_rest and key.id in ring.keys)

    resources = dict(ring.resources)
    for pattern in dict.fromkeys([*resources, *source.resources]):
        theirs = source.entry(pattern)
        ids = dict.fromkeys(id_ for id_ in (*theirs.configured, *theirs.earlier) if id_ in keys)
        entry = patterns.lookup(ring.resources, pattern, Entry())
        entry = entry.reading(*(keys[id_].id for id_ in ids if is_needed(keys[id_], theirs, id_)))
        archived = (keys[id_].id for id_ in ids if keys[id_].id not in (entry.write, *entry.earlier))
        resources[pattern] = replace(entry, earlier=(*entry.earlier, *archived))
    merged = ring.with_keys(list(keys.values()), now).with_resources(resources)
    return merged if merged.resources == ring.resources else merged.unretired(now)
