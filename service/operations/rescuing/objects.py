"""Finds the objects that a person names in a snapshot, and decrypts them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from service.census.stored import locate
from service.etcd.messages import key_id_of
from service.operations.errors import Impossible
from service.operations.rescuing.keys import GivenKeys
from service.operations.snapshots import Snapshot, StoredGuest, guest_in
from service.operations.wording import first_few

_SHOWN = 5


class Reference(NamedTuple):
    resource: str
    name: str  # NAMESPACE/NAME, or NAME if it is cluster-scoped

    def __str__(self) -> str:
        return f"{self.resource}/{self.name}"

    @property
    def ending(self) -> str:
        return "/" + self.name.rpartition("/")[2]


@dataclass(frozen=True, slots=True)
class Rescued:
    objects: dict[Reference, bytes] = field(repr=False)
    failures: list[str]
    locked: bool  # one of them is for want of a key
    unanswered: bool  # a plugin could not be asked, so a failure may pass


def rescue(snapshot: Snapshot, prefix: str | None, wanted: Sequence[Reference], keys: GivenKeys) -> Rescued:
    """One object that cannot be read keeps no other back."""
    guest = guest_in(snapshot, prefix, [each.ending for each in wanted])
    keys.add_sealed(guest.copy)
    objects, failures, locked = {}, [], False
    with keys.decrypter() as (decrypter, plugins):
        for reference in dict.fromkeys(wanted):
            try:
                path = _path_of(reference, guest)
            except Impossible as error:
                failures.append(str(error))
                continue
            decrypted = decrypter.decrypt(guest.prefix + path, guest.values[path])
            if decrypted.plain is None:
                version = f" (key_id {key_id})" if (key_id := key_id_of(guest.values[path])) else ""
                failures.append(f"{reference} needs the key {decrypted.key}{version}: {decrypted.why_not}")
                locked = True
            else:
                objects[reference] = decrypted.plain
    return Rescued(objects, failures, locked, locked and bool(plugins.silent))


def _path_of(wanted: Reference, guest: StoredGuest) -> str:
    """As with kubectl, a resource's group may be left out. Then the core group comes first."""
    namesakes = {
        Reference(*found): path
        for path in sorted(guest.values)
        if path.endswith(wanted.ending) and (found := locate(path, [wanted.resource]))
    }
    if wanted in namesakes:
        return namesakes[wanted]
    short = [each for each in namesakes if (each.resource.partition(".")[0], each.name) == wanted]
    if len(short) == 1:
        return namesakes[short[0]]
    nearest = sorted(
        short or namesakes, key=lambda each: (not each.resource.startswith(wanted.resource), each)
    )
    others = first_few([str(each) for each in nearest], _SHOWN)
    if short:
        raise Impossible(f"{wanted} could be any of {others}")
    hint = f"; it has {others}" if others else ""
    raise Impossible(f"the snapshot has no {wanted} under {guest.prefix}{hint}")
