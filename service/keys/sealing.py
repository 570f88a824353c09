"""What the sealed copy should hold, what waits for it, and what may be said of it. See `escrow`.

Each key is sealed by itself, and its copy stays until a check has shown that nothing needs it. So a keyring
that was lost, or an etcd that was restored, never costs the only copy of a key.
"""

import hashlib
import hmac
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from service.api.blockers import Blocker, Reason
from service.api.meta import Condition
from service.api.policy import EscrowSpec
from service.keys import age
from service.keys.canary import digest
from service.keys.escrow import Content, Copy, SealedKey
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Keyring
from service.keys.patterns import ESCROW

CONDITION = "Escrowed"
DISABLED, NOT_SEALED = "Disabled", "NotSealed"


@dataclass(frozen=True, slots=True)
class Found:
    """The copy as it has just been read from the guest."""

    copy: Copy | None = None  # None if it could not be read
    version: str | None = None  # None if there is no object
    failure: str = ""  # of that read, or of the write before it
    forbidden: bool = False  # because the kubeconfig lacks a right


def is_on(spec: EscrowSpec) -> bool:
    return spec.mode != DISABLED and bool(spec.recipients)


def is_stored_in_the_clear(ring: Keyring) -> bool:
    """Whether an apiserver on this keyring's config would leave the copy readable without a key."""
    return ring.spares_escrow or ring.entry(ESCROW).write == PLAINTEXT.id


def wanted(ring: Keyring, spec: EscrowSpec, found: Copy, *, prunes: bool) -> Copy:
    """`found` itself if nothing has to be written.

    `prunes` says that no stored object needs a key outside the config. One that the keyring never had stays
    even then: it may be the only copy of a key for objects that no apiserver serves.
    """
    revoked, needed = {each.id for each in ring.revoked}, _needed(ring)
    unneeded = (revoked | (ring.keys.keys() if is_on(spec) else set())) - needed.keys() if prunes else set()
    keys = {id_: each for id_, each in found.keys.items() if id_ not in unneeded}
    if not (is_on(spec) and (needed or found.keys)):
        return found if keys == found.keys else msgspec.structs.replace(found, keys=keys)
    for id_, key in (needed | {id_: ring.keys[id_] for id_ in keys if id_ in ring.keys}).items():
        if not _is_copy_of(key, keys.get(id_), ring, spec):
            keys[id_] = _sealed(key, ring, spec)
    resources = {}
    for pattern in dict.fromkeys([*ring.resources, *found.resources]):
        entry, others = ring.entry(pattern), [id_ for id_ in found.resources.get(pattern, ()) if id_ in keys]
        if pattern in ring.resources or others:
            resources[pattern] = tuple(dict.fromkeys([*entry.configured, *entry.leaving, *others]))
    targets = {pattern: entry.target for pattern, entry in ring.resources.items() if entry.target}
    namespace = ring.home.namespace if ring.home else ""
    guest = ring.guest or found.guest  # under another name, the keys of an earlier keyring would not open
    copy = Copy(keys, resources, guest, namespace, ring.trigger, targets, ring.pending_trigger)
    return found if copy == found else copy


def refusal(spec: EscrowSpec, found: Found | None) -> Blocker | None:
    """Why no new key may be begun with."""
    if spec.mode == DISABLED:
        return None
    for number, recipient in enumerate(spec.recipients, start=1):
        if why := age.why_no_recipient(recipient):
            return Blocker(Reason.ESCROW_UNAVAILABLE, f"Escrow's recipient {number} cannot be used: {why}")
    if spec.mode == "Required" and not spec.recipients:
        return Blocker(Reason.ESCROW_UNAVAILABLE, f"Escrow is Required, but {_NO_RECIPIENT}")
    if spec.mode == "Required" and found and found.forbidden:
        return Blocker(Reason.ESCROW_UNAVAILABLE, f"Escrow is Required, but {found.failure}")
    return None


def before_promotion(ring: Keyring, spec: EscrowSpec, found: Found | None) -> Blocker | None:
    """Why the target may not write yet."""
    if not is_on(spec) or (found and found.forbidden and spec.mode == "Auto"):
        return None
    missing = _missing(ring, spec, found.copy if found else None)
    return _held_up(f"{missing[0].ref} is not yet sealed in the guest's etcd", found) if missing else None


def noted(ring: Keyring, found: Found | None) -> Keyring:
    """With what the copy holds, for when the kubeconfig may no longer read it."""
    if found is None or found.copy is None:
        return ring
    ids = tuple(sorted(found.copy.keys.keys() & ring.keys.keys()))
    return msgspec.structs.replace(ring, sealed=ids if found.version else None)


def before_forgetting(
    ring: Keyring, ids: set[str], found: Found | None, approvals: Collection[str]
) -> Blocker | None:
    """Why these revoked keys may not be called gone yet."""
    if found is None:
        return None
    unknown = found.copy is None and not found.forbidden
    left = [id_ for id_ in sorted(ids) if unknown or id_ in (ring.sealed or ())]
    token = f"Unsealed-{digest(left)[:8]}"
    if not left or (found.forbidden and token in approvals):
        return None
    blocker = _held_up(f"The revoked {ring.keys[left[0]].ref} may be sealed in the guest", found)
    remedy = "Grant the right, or delete the copy and approve"
    return Blocker(blocker.reason, f"{blocker.message}. {remedy}", token) if found.forbidden else blocker


def _held_up(what: str, found: Found | None) -> Blocker:
    return Blocker(Reason.AWAITING_ESCROW, f"{what}: {found.failure}" if found and found.failure else what)


_NO_RECIPIENT = "there is no recipient; set spec.escrow.recipients, or the controller's --escrow-recipient"
NOT_CHECKED = Condition(CONDITION, "Unknown", "NotChecked", "The sealed copy is read at the next check")


def verdict(ring: Keyring, spec: EscrowSpec, found: Found) -> Condition:
    if found.copy is None and not found.forbidden:
        message = f"The sealed copy cannot be read: {found.failure}"
        return Condition(CONDITION, "Unknown", Reason.GUEST_UNREACHABLE, message)
    if not (missing := _missing(ring, spec, found.copy)):
        return _confirmed(ring, spec)
    reason = "Forbidden" if found.forbidden else "SealFailed" if found.failure else NOT_SEALED
    why = found.failure or "it is written once a pod is on the config, and the guest is known to be ours"
    return Condition(CONDITION, "False", reason, f"The guest's etcd lacks {missing[0].ref}: {why}")


def condition(ring: Keyring | None, spec: EscrowSpec, last: Condition | None) -> Condition:
    """The last verdict, unless it was about other keys or recipients."""
    if spec.mode == DISABLED:
        return Condition(CONDITION, "False", DISABLED, "Escrow is turned off")
    if not spec.recipients:
        return Condition(CONDITION, "False", "NoRecipient", f"No backup holds the keys, as {_NO_RECIPIENT}")
    if why := refusal(spec, None):
        return Condition(CONDITION, "False", why.reason, why.message)
    if ring and not is_stored_in_the_clear(ring):
        message = (
            "This config would encrypt the sealed copy too. The next one will not; rotate to get one now"
        )
        return Condition(CONDITION, "False", "AwaitingConfig", message)
    if last is None or last.reason in (DISABLED, "NoRecipient", Reason.ESCROW_UNAVAILABLE, "AwaitingConfig"):
        return NOT_CHECKED
    holds = last.status != "True" or (ring and last.message == _confirmed(ring, spec).message)
    return last if holds else NOT_CHECKED


def _confirmed(ring: Keyring, spec: EscrowSpec) -> Condition:
    """The message names all that the verdict is about."""
    keys = ", ".join(sorted(str(key.ref) for key in _needed(ring).values()))
    # An SSH key is followed by a comment.
    recipients = ", ".join(sorted(f"...{max(each.split(), key=len)[-12:]}" for each in spec.recipients))
    message = f"The guest's etcd holds {keys}, sealed to {recipients}" if keys else "The config has no key"
    return Condition(CONDITION, "True", "Sealed", message)


def _needed(ring: Keyring) -> dict[str, Key]:
    ids = (id_ for entry in ring.resources.values() for id_ in (*entry.configured, *entry.leaving))
    return {id_: ring.keys[id_] for id_ in ids if id_ != PLAINTEXT.id}


def _missing(ring: Keyring, spec: EscrowSpec, copy: Copy | None) -> list[Key]:
    held = copy.keys if copy and ring.guest in ("", copy.guest) else {}
    return [key for id_, key in _needed(ring).items() if not _is_copy_of(key, held.get(id_), ring, spec)]


def _is_copy_of(key: Key, held: SealedKey | None, ring: Keyring, spec: EscrowSpec) -> bool:
    return held is not None and held == _record(key, held.sealed if key.secret else b"", ring, spec)


def _sealed(key: Key, ring: Keyring, spec: EscrowSpec) -> SealedKey:
    content, recipients = (
        msgspec.json.encode(Content(ring.guest, key.secret)),
        map(age.recipient, spec.recipients),
    )
    return _record(key, age.seal(content, list(recipients)) if key.secret else b"", ring, spec)


def _record(key: Key, sealed: bytes, ring: Keyring, spec: EscrowSpec) -> SealedKey:
    about = f"planekeeper escrow {digest(ring.guest, sorted(set(spec.recipients)))}".encode()
    proof = hmac.new(key.secret, about + sealed, hashlib.sha256).hexdigest() if sealed else ""
    fields = (key.kms.api_version if key.kms else "", key.generated, key.created, sealed, proof)
    return SealedKey(key.provider, key.name, *fields)  # type: ignore[arg-type]
