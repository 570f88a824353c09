"""Restores a backup into a keyring: one, or a fleet's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from service.api.blockers import Blocked
from service.api.meta import ObjectKey
from service.keys import keyring_format, recovery
from service.keys.exports import Member
from service.keys.keyring import Home, Keyring
from service.kube.errors import Conflict, KubeError
from service.operations import destinations, unready
from service.operations.backups import Backup, Export
from service.operations.concurrency import for_each
from service.operations.destinations import Destination
from service.operations.errors import BadInput, Impossible, OperationError, Unanswered
from service.operations.escrowed import Escrowed
from service.operations.targets import Selection
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import keyring_name

_ATTEMPTS = 5
_AT_ONCE = 16  # each may wait out a guest that does not answer


@dataclass(frozen=True, slots=True)
class Restored:
    backup: Backup
    before: Keyring | None
    after: Keyring


Failure = OperationError | Blocked | KubeError


async def restore(
    destination: Destination,
    backup: Backup,
    *,
    with_revoked: bool = False,
    force: bool = False,
    by_name: bool = True,
) -> Restored:
    """If the controller writes in between, it starts again from that.

    Only an import `by_name` says that a keyring which has moved is at home: a fleet may hold a clone.
    """
    namespace = destination.reader.namespace
    for _ in range(_ATTEMPTS):
        store = await destination.store()
        before, now = store.ring, datetime.now(UTC).replace(microsecond=0)
        guest = (before.guest if before else "") or backup.witness
        if backup.ring.guest and not guest:
            guest = await unready.uid_of(destination)
        why = recovery.why_foreign(backup.ring, guest, namespace, destination.owner)
        if why and not force:
            how = "pass --force" if by_name else "import it by name with --force"
            raise BadInput(f"{backup.noun} {why}; {how} if that is meant")
        home = Home(namespace)
        if not by_name:
            home = (before.home if before else _elsewhere(backup, namespace)) or home
        after = recovery.restore(
            before, backup.ring, now, home=home, with_revoked=with_revoked, foreign=bool(why)
        )
        try:
            if after != before:
                await store.write(after)
        except keyring_format.UnreadableKeyring as error:
            raise Impossible(f"the two keyrings cannot be joined, as {error}") from None
        except Conflict:
            continue
        return Restored(backup, before, after)
    raise Unanswered("the keyring keeps changing, so nothing was imported; try again")


def _elsewhere(backup: Backup, namespace: str) -> Home | None:
    """The home of a keyring that was exported while it waited with KeyringMoved."""
    home = backup.ring.home
    return home if home and home.namespace != namespace and not backup.sealed else None


async def restore_many(
    reader: Reader,
    selection: Selection,
    source: Export | Escrowed,
    tell: Callable[[str, Restored | Failure], None],
    *,
    with_revoked: bool,
) -> None:
    """Tells how each went, as it ends. One that fails stops no other."""

    async def one(destination: Destination) -> None:
        outcome: Restored | Failure
        try:
            backup = await source.backup_for(destination)
            outcome = await restore(destination, backup, with_revoked=with_revoked, by_name=False)
        except (OperationError, Blocked, KubeError) as error:
            outcome = error
        tell(str(destination), outcome)

    found = await _found(reader, selection, needed=bool(selection.labels) or isinstance(source, Escrowed))
    if isinstance(source, Export) and not selection.labels:
        found = _of_members(reader, source.members(), found, tell)
    await for_each(found, one, at_once=_AT_ONCE)


async def _found(reader: Reader, selection: Selection, *, needed: bool) -> list[Destination]:
    try:
        found = await destinations.of_selection(reader, selection)
    except Unanswered:  # there is no CRD, and an export's keyrings can come before it
        if needed:
            raise
        return []
    if needed and not found:
        raise Impossible(f"there is {selection.nothing(reader)}")
    return found


def _of_members(
    reader: Reader,
    members: Sequence[Member],
    owned: Sequence[Destination],
    tell: Callable[[str, Failure], None],
) -> list[Destination]:
    """Each goes back into the Secret that it came from, whether or not its owner is back."""
    by_secret, found = {each.secret: each for each in owned}, {}
    for member in members:
        secret = ObjectKey(member.namespace, member.secret)
        kind, _, workload = member.secret.removeprefix(keyring_name("", "")[:-1]).partition("-")
        if not member.namespace or keyring_name(kind, workload) != member.secret:
            tell(str(secret), BadInput("that is not the name of a keyring"))
        else:
            here = replace(reader, namespace=member.namespace)
            found[secret] = by_secret.get(secret) or Destination(here, kind, workload)
    if not found:
        raise Impossible("the export holds no keyring")
    return list(found.values())
