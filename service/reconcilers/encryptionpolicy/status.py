"""An EncryptionPolicy's status, projected from the keyring and the last reconcile."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from service.api.meta import Condition, Json, timestamp
from service.api.policy import BlockerStatus, DatastoreStatus, EncryptionPolicy, PolicyStatus
from service.fleet import standing
from service.hypershift.condition import condition_of
from service.keys import revocation
from service.keys.keyring import EtcdRecord, Phase
from service.rotation.status import NOT_CHECKED, Status, Verification, unconfirmed

_MAX_BLOCKERS = 25
_NOT_CHECKED = Condition("Verified", "Unknown", NOT_CHECKED, "The guest is checked once it is idle")


def project(policy: EncryptionPolicy, outcome: Status, now: datetime) -> PolicyStatus:
    old, generation = policy.status, policy.metadata.generation
    since = {(blocker.reason, blocker.message): blocker.since for blocker in old.blockers}
    check = outcome.verification
    verified = check.condition if check else old.condition("Verified") or _NOT_CHECKED
    status = replace(
        old,  # what the keyring last said stands while it cannot be read
        observed_generation=generation,
        progress=outcome.progress,
        last_verified_time=timestamp(check.time) if check and check.passed else old.last_verified_time,
        checked_state=(check.state or None) if check else old.checked_state,
        vanished_pods=outcome.vanished,
        blockers=tuple(
            BlockerStatus(
                b.reason.value, b.message, since.get((b.reason, b.message), timestamp(now)), b.approval
            )
            for b in outcome.blockers[:_MAX_BLOCKERS]
        ),
        conditions=tuple(
            replace(condition, observed_generation=generation).following(old.conditions, now)
            for condition in (*_conditions(outcome), verified, outcome.escrowed)
        ),
    )
    if not (ring := outcome.ring):
        unswept = tuple(each | {"swept": False} for each in old.resources)
        return replace(status, resources=unswept, revoked_keys=(), earlier_versions_needed_until=None)
    swept = bool(ring.swept_at) and not ring.sweep_owed and ring.phase is not Phase.WRITE_PROMOTE
    swept = swept and outcome.ready is not None and not unconfirmed(check)
    active = ring.keys[ring.active]
    created = active.created  # one that was adopted has never been rotated to
    rotated = ring.history and ring.swept_at and (created is None or created < ring.key_since)
    one_version = swept and outcome.ready and ring.key_ids and not (ring.etcd and ring.etcd.unswept)
    revoked = () if unconfirmed(check) else ring.revoked  # a config or a restore may have brought one back
    etcd, held = ring.etcd, {key.material for key in (*revocation.held(ring), *outcome.returned)}
    forgotten = dict.fromkeys(each.ref for each in revoked if each.material not in held)
    return replace(
        status,
        revoked_keys=tuple(map(_json, forgotten)),
        datastore=_datastore(etcd) if etcd else None,
        resources=tuple(
            {
                "resource": pattern,
                "key": _json(ring.keys[entry.write].base.ref),
                "swept": swept and not (etcd and pattern in etcd.unswept),
            }
            for pattern, entry in ring.resources.items()
        ),
        last_rotation_time=timestamp(ring.key_since) if rotated else None,
        key_creation_time=timestamp(active.since) if active.since else None,
        earlier_versions_needed_until=timestamp(ring.swept_at) if ring.swept_at and one_version else None,
        next_rotation_time=timestamp(outcome.next_start) if outcome.next_start else None,
        phase=ring.phase.value,
        active_key=_json(ring.keys[ring.active].ref),
        target_key=_json(ring.keys[ring.target].ref) if ring.target else None,
        previous_keys=tuple(_json(key.ref) for key in ring.previous_keys()),
        history=tuple(map(_json, ring.history)),
    )


def last_check(status: PolicyStatus) -> Verification | None:
    """So that a verdict outlives a restart, though not what it was about."""
    if (verified := status.condition("Verified")) is None:
        return None
    passed = {"True": True, "False": False}.get(verified.status)
    time = standing.moment(status.last_verified_time) or datetime.fromtimestamp(0, UTC)
    if passed is not None and not status.checked_state:  # nothing says what it was about
        return Verification(None, NOT_CHECKED, _NOT_CHECKED.message, time)
    return Verification(passed, verified.reason, verified.message, time, status.checked_state or "")


def _datastore(record: EtcdRecord) -> DatastoreStatus:
    checked, erased = (timestamp(time) if time else None for time in (record.checked_at, record.erased_at))
    return DatastoreStatus(checked, record.revision or None, erased, record.notes)


def merge_patch(old: PolicyStatus, new: PolicyStatus) -> Json:
    """A merge patch keeps what it does not name, so whatever has gone is named as null."""

    def nulled(before: Any, after: Any) -> Any:
        if not (isinstance(before, dict) and isinstance(after, dict)):
            return after
        return dict.fromkeys(before) | {
            name: nulled(before.get(name), value) for name, value in after.items()
        }

    return {"status": nulled(_json(old), _json(new))}


def _conditions(outcome: Status) -> list[Condition]:
    message, stall, ring = outcome.message, outcome.stall, outcome.ring
    if outcome.settled:
        reason = outcome.unconfirmed.reason if outcome.unconfirmed else "UpToDate"
    elif stall:
        reason = stall.reason.value
    else:
        reason = (
            outcome.blockers[0].reason.value if outcome.blockers else ring.phase.value if ring else "Starting"
        )

    def condition(kind: str, true: bool) -> Condition:
        return Condition(kind, str(true), reason, message if true else "")

    return [
        Condition("Ready", "Unknown" if outcome.ready is None else str(outcome.ready), reason, message),
        condition("Reconciling", not outcome.settled and not stall),
        condition("Stalled", stall is not None),
        condition_of(outcome),
    ]


def _json(value: Any) -> Json:
    document: Json = msgspec.to_builtins(value)
    return document
