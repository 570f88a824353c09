"""Which earlier keys stay in the config, and which stay in the keyring."""

import itertools
from collections.abc import Collection
from datetime import datetime

from msgspec.structs import replace

from service.keys import patterns, targets
from service.keys.canary import Mark, is_restored
from service.keys.key import PLAINTEXT
from service.keys.keyring import ARCHIVE_LIMIT, Entry, Keyring
from service.keys.wish import Wish


def retained(ring: Keyring, wish: Wish, now: datetime) -> Keyring:
    """Brings archived keys back, up to the limit and by name. Adding a read key is safe in any phase."""
    backups = list(wish.backup_keys) if ring.swept_at is None else []
    resources = {}
    for pattern, entry in ring.resources.items():
        extra = (key.id for key in backups if key.provider == ring.keys[entry.write].provider)
        resources[pattern] = entry.reading(*_kept(ring, entry, wish), *extra)
    return replace(ring.with_keys(backups, now), resources=resources)


def covering(ring: Keyring, wish: Wish) -> Keyring:
    """With each wanted resource. A keyring that was rolled back may not know that its keys wrote those."""
    wanted = wish.resources or ()
    new = (p for p in wanted if {*ring.resources, *wanted}.intersection(patterns.coverers(p)) == {p})
    return replace(ring, resources=ring.resources | {p: Entry() for p in new if p not in ring.resources})


def put_back(
    ring: Keyring, mark: Mark | None, read: Collection[str], now: datetime, *, lacks_key: bool, asks: bool
) -> Keyring:
    """Brings back the retired keys that objects may need, until a sweep has moved those.

    `read` names the KMS keys that a pod has read with since the last sweep, or that the spec asks for. Unless
    one `asks` the pods, no failed read shows, and the mark's word has to do.
    """
    named = set(mark.keys) if mark and is_restored(ring, mark) else set()
    local = [id_ for id_, key in ring.keys.items() if not key.kms]
    may_guess = all({*local} <= {*entry.configured} for entry in ring.resources.values())
    resources = {}
    for pattern, entry in ring.resources.items():
        # The backup may be from the rotation after its mark. For a KMS key, that is the last thing to try.
        after = (newer for newer, older in itertools.pairwise(entry.earlier) if older in named)
        likely = named | {id_ for id_ in after if may_guess or id_ in local}
        needed = []
        for key in (ring.keys[id_] for id_ in entry.retired):
            if key.kms:  # a dead plugin would keep every pod unready, so something has to point to it
                wanted = lacks_key and bool(
                    key.id in (*likely, *entry.leaving) or {key.name, key.base.name} & {*read}
                )
            else:
                wanted = lacks_key or (key.id in likely and not ring.is_revoked(key))
            needed += [key.id] if wanted or (key.id in named and not asks) else []
        if lacks_key:  # plaintext too, and a target that was given up as never having written
            needed += [id_ for id_ in local if id_ not in entry.configured]
        resources[pattern] = entry.reading(*needed)
    return (
        ring
        if resources == ring.resources
        else replace(ring, resources=resources, sweep_owed=True).unretired(now)
    )


def with_written_target(ring: Keyring, ids: Collection[str]) -> Keyring:
    """A target that is among these is then given up only after a sweep."""
    written = {p: e.reading(e.target) for p, e in ring.resources.items() if e.target and e.target in ids}
    return replace(ring, resources=ring.resources | written, sweep_owed=True) if written else ring


def missing(ring: Keyring, wish: Wish) -> list[str]:
    """The names in `keepKeys` of which the keyring holds no key that may be kept."""
    keys = (key for key in ring.keys.values() if not ring.is_revoked(key))
    return sorted(wish.keep_keys - {each.name for key in keys for each in (key, key.base)})


def has_excess(ring: Keyring, wish: Wish) -> bool:
    return bool(wish.after_sweep) or any(_excess(ring, entry, wish) for entry in ring.resources.values())


def without_excess(ring: Keyring, wish: Wish) -> Keyring:
    """Only ever straight after a whole sweep."""
    if wish.after_sweep:
        ring = targets.mended(ring, wish.after_sweep, first_contact=False)
    resources = {}
    for pattern, entry in ring.resources.items():
        leaving = _excess(ring, entry, wish)
        resources[pattern] = replace(
            entry, read=tuple(k for k in entry.read if k not in leaving), leaving=leaving
        )
    return replace(ring, resources=resources)


def archived(ring: Keyring) -> Keyring:
    """Once no pod has the dropped keys: keeps the last ten, and forgets what nothing names any more."""
    resources = {}
    for pattern, entry in ring.resources.items():
        retired = entry.retired
        # An adopted key ranks last however lately it wrote, so what has just left stays for one more round.
        kept = [key for key in entry.earlier if key in entry.leaving or key not in retired[ARCHIVE_LIMIT:]]
        # Plaintext repeats, to count rotations; past the highest limit the count no longer matters.
        recent, older = kept[:ARCHIVE_LIMIT], dict.fromkeys(kept[ARCHIVE_LIMIT:])
        resources[pattern] = replace(
            entry, leaving=(), earlier=(*recent, *(k for k in older if k not in recent))
        )
    named = {PLAINTEXT.id, ring.active, ring.target}
    named.update(key for entry in resources.values() for key in (*entry.configured, *entry.earlier))
    in_history = {rotation.to for rotation in ring.history}
    keys = {id_: key for id_, key in ring.keys.items() if id_ in named or key.ref in in_history}
    return replace(ring, resources=resources, keys=keys)


def _kept(ring: Keyring, entry: Entry, wish: Wish) -> tuple[str, ...]:
    named = [id_ for id_, key in ring.keys.items() if {key.name, key.base.name} & wish.keep_keys]
    listed = {id_ for each in ring.resources.values() for id_ in (*each.configured, *each.earlier)}
    # A key that only the history still names may have written any resource.
    by_name = (id_ for id_ in named if id_ in entry.earlier or id_ not in listed)
    kept = (*entry.earlier[: wish.previous_keys_limit], *by_name)
    return tuple(id_ for id_ in kept if not ring.is_revoked(ring.keys[id_]))


def _excess(ring: Keyring, entry: Entry, wish: Wish) -> tuple[str, ...]:
    kept = {*_kept(ring, entry, wish), *([PLAINTEXT.id] if wish.fixed_layout else [])}
    return tuple(key for key in entry.read if key not in kept)
