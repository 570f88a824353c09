"""What an export or a sealed copy holds, with no key's bytes."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from service.api.meta import Model
from service.keys import age, escrow
from service.keys.escrow import Copy
from service.keys.exports import ExportError, Member
from service.keys.keyring import Keyring
from service.operations.backups import Export, keys_of


class KeyListing(Model, frozen=True):
    provider: str
    name: str
    state: str  # writes, target, reads, retired or revoked
    created: datetime | None = None
    opens: bool | None = None  # of a sealed key, if an identity was given


class Listing(Model, frozen=True, omit_defaults=False):
    name: str  # NAMESPACE/NAME, or in a snapshot the guest's prefix
    guest: str = ""
    resources: tuple[str, ...] = ()
    keys: tuple[KeyListing, ...] = ()
    problems: tuple[str, ...] = ()


def of_export(export: Export) -> list[Listing]:
    if isinstance(export.content, Keyring) or export.source:
        ring = export.pick()
        return [_of_keyring(f"{ring.home.namespace}/" if ring.home else "", ring)]
    return list(map(_of_member, export.content))


def _of_member(member: Member) -> Listing:
    try:
        return _of_keyring(f"{member.namespace}/", member.decode())
    except ExportError as error:
        return Listing(f"{member.namespace}/{member.owner}", problems=(str(error),))


def _of_keyring(where: str, ring: Keyring) -> Listing:
    states = _states(
        {pattern: (*entry.configured, *entry.leaving) for pattern, entry in ring.resources.items()},
        (entry.target for entry in ring.resources.values()),
    )
    keys = tuple(
        KeyListing(
            key.provider,
            key.name,
            "revoked" if ring.is_revoked(key) else states.get(key.id, "retired"),
            key.created,
        )
        for key in keys_of(ring)
    )
    return Listing(where + ring.owner.name, ring.guest, tuple(ring.resources), keys)


def of_copy(prefix: str, copy: Copy, identities: Sequence[age.Identity], unsealed: Iterable[str]) -> Listing:
    opened, states = escrow.open_keys(copy, identities), _states(copy.resources, copy.targets.values())
    keys = tuple(
        KeyListing(
            key.provider,
            key.name,
            states.get(id_, "reads"),
            key.created,
            id_ in opened.keys if identities and id_ not in opened.kms else None,
        )
        for id_, key in copy.keys.items()
    )
    problems = tuple(opened.unopened.values()) if identities else ()
    empty = () if keys else ("it is empty, damaged or itself encrypted",)
    return Listing(prefix, copy.guest, tuple(copy.resources), keys, (*problems, *empty, *unsealed))


def _states(configured: Mapping[str, Sequence[str]], targets: Iterable[str | None]) -> dict[str, str]:
    reading = {id_: "reads" for ids in configured.values() for id_ in ids}
    writing = {id_: "writes" for ids in configured.values() for id_ in ids[:1]}
    return reading | dict.fromkeys(filter(None, targets), "target") | writing
