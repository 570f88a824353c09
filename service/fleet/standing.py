"""Where a policy stands, as far as its status shows."""

from datetime import UTC, datetime

from service.api.blockers import Reason
from service.api.meta import Condition
from service.api.policy import BlockerStatus, EncryptionPolicy, approvals
from service.api.policyset import RawPolicy
from service.keys import sealing
from service.rotation.status import NOT_CHECKED

Policy = EncryptionPolicy | RawPolicy

_CHOSEN = ("AttestationDisabled", Reason.SCALED_TO_ZERO, Reason.PAUSED)


def is_pending(policy: Policy) -> bool:
    """Whether its status is of an earlier spec."""
    return policy.status.observed_generation != policy.metadata.generation


def holds(policy: Policy, kind: str) -> Condition | None:
    """The condition, if it is true of the present spec rather than of an earlier one."""
    condition = policy.status.condition(kind)
    return condition if condition and condition.status == "True" and not is_pending(policy) else None


def at_rest(policy: Policy) -> Condition | None:
    """Ready, unless there is work to do. It is Unknown while the guest's check does not pass."""
    ready = policy.status.condition("Ready")
    return ready if ready and ready.status != "False" and not is_pending(policy) else None


def hold(policy: Policy) -> BlockerStatus | None:
    """What it waits for that may take days: an approval that has not been given, or its window."""
    given = {"", *approvals(policy)}
    waits = (b for b in policy.status.blockers if b.approval not in given or b.reason == "OutsideWindow")
    return next(waits, None)


def failed_check(policy: Policy) -> Condition | None:
    verified = policy.status.condition("Verified")
    return verified if verified and verified.status == "False" else None


def is_unverifiable(verified: Condition) -> bool:
    """Whether a check was tried and could not tell, for a reason that the owner has not chosen."""
    return verified.status == "Unknown" and verified.reason not in (NOT_CHECKED, *_CHOSEN)


def lacks_escrow(escrowed: Condition) -> bool:
    """Whether a backup may lack a key, unless the owner has turned escrow off or a check is still to come."""
    return escrowed.status != "True" and escrowed.reason not in (sealing.DISABLED, sealing.NOT_CHECKED.reason)


def is_paused(policy: Policy) -> bool:
    return bool(policy.spec.get("paused")) if isinstance(policy, RawPolicy) else policy.spec.paused


def state(policy: Policy) -> str:
    if is_pending(policy):
        return "Pending"
    for name, applies in (
        ("Stalled", holds(policy, "Stalled")),
        ("Paused", is_paused(policy)),
        ("Held", hold(policy)),
        ("Ready", holds(policy, "Ready")),
    ):
        if applies:
            return name
    return "Working"


def rotated(policy: Policy) -> str | None:
    """When a new key last became active. A status from an earlier release has only its history to say so."""
    history = policy.status.history
    rotations = (e for e in history if e.get("state") == "Completed" and e.get("from") != e.get("to"))
    return policy.status.last_rotation_time or next((e.get("completionTime") for e in rotations), None)


def key_created(policy: Policy) -> str | None:
    """Plaintext has no age."""
    if (policy.status.active_key or {}).get("provider", "identity") == "identity":
        return None
    return policy.status.key_creation_time or rotated(policy)


def moment(text: str | None) -> datetime | None:
    try:
        parsed = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
