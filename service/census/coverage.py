"""A resource that was not served was not swept: the objects of a group that is switched off stay in etcd."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.census import stored
from service.keys import canary, patterns
from service.keys.canary import Mark
from service.keys.key import PLAINTEXT
from service.keys.keyring import Keyring

MAX_SERVED = 500


def switchable(ring: Keyring) -> list[str]:
    """The patterns that may cover such a group."""
    return [pattern for pattern in ring.resources if patterns.group(pattern)]


def noted(
    ring: Keyring,
    served: Collection[str],
    mark: Mark | None,
    approvals: Collection[str],
    *,
    first_contact: bool,
) -> Keyring:
    """A built-in resource that was being encrypted before we came counts as having been served."""
    adopted = (p for p in switchable(ring) if first_contact and _is_built_in(p) and _is_swept(ring, p))
    marked = (
        (name for name in mark.served[:MAX_SERVED] if name in ring.resources or _is_built_in(name))
        if mark
        else ()
    )
    kept = (name for name in (*ring.served, *marked) if _token(ring, name) not in approvals)
    now = {*kept, *filter(patterns.group, served), *adopted}
    # A group that is switched on again brings back objects that no sweep has met.
    missed = ring.served and any(_is_swept(ring, name) for name in now.difference(ring.served))
    return replace(ring, served=tuple(sorted(now)), sweep_owed=ring.sweep_owed or bool(missed))


def unknown(ring: Keyring | None, mark: Mark | None) -> list[str]:
    """The patterns that the mark knows to be encrypted, and to which the keyring gives no key."""
    marked = mark.encrypted[:MAX_SERVED] if mark else ()
    return [each for each in marked if not (ring and _is_swept(ring, each))]


def required(ring: Keyring, mark: Mark | None) -> dict[str, Blocker]:
    """What a sweep has to go through, and what to say of each if the guest no longer serves it."""
    marked = set(unknown(ring, mark))
    remedy = "Switch its API group on or install its CRD, or approve if its objects may be lost"
    return {
        name: Blocker(
            Reason.SWEEP_BLOCKED,
            f"{name} is no longer served, so its stored objects cannot be rewritten. {remedy}",
            _token(ring, name),
        )
        for name in ring.served
        if _is_swept(ring, name) or marked.intersection(patterns.coverers(name))
    }


def refuse_misspelt(new: Iterable[str]) -> None:
    """No CRD can add to the core group, so `secret` would be Ready with nothing encrypted."""
    for name in new:
        if "." not in name and name not in stored.CORE:
            message = (
                f"spec.resources names {name}, which no guest serves. Give the plural, and the group if "
                "there is one, as in secrets or deployments.apps"
            )
            raise Blocked(Reason.RESOURCE_NOT_SERVED, message)


def _is_built_in(pattern: str) -> bool:
    return stored.resource_of(f"{pattern.partition('.')[0]}/name") == pattern


def _is_swept(ring: Keyring, name: str) -> bool:
    return ring.entry(name).configured != (PLAINTEXT.id,)


def _token(ring: Keyring, name: str) -> str:
    return f"Unserved-{canary.digest(patterns.group(name), ring.swept_at)[:8]}"
