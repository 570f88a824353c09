"""HyperShift's condition, with its reasons. A policy has it too."""

from service.api.blockers import Reason
from service.api.meta import Condition
from service.keys.keyring import Phase
from service.rotation.status import Status

_UNDER_WAY = {
    Phase.READ_ONLY_DEPLOY: "ReadOnlyRolloutInProgress",
    Phase.WRITE_PROMOTE: "WritePromotionInProgress",
    Phase.MIGRATING: "ReEncryptionInProgress",
}
_WAITING = "ReEncryptionWaitingForKASConvergence"


def condition_of(status: Status) -> Condition:
    ring, true = status.ring, "False"
    # Retiring only drops keys that nothing is stored under any more.
    retiring = ring and not ring.sweep_owed and ring.phase in (Phase.MIGRATING, Phase.RETIRING)
    # Nor does erasing etcd, or forgetting a revoked key, move an object.
    idle = ring and ring.phase is Phase.IDLE and ring.swept_at and not ring.sweep_owed
    tidying = idle and all(blocker.reason is Reason.ERASING for blocker in status.blockers)
    refuted = status.verification and status.verification.passed is False
    if status.failing:
        reason = "ReEncryptionFailed"
    elif status.ready is None:
        true, reason = "Unknown", _WAITING
    elif status.settled or ((retiring or tidying) and status.writes_as_asked and not refuted):
        true, reason = "True", "ReEncryptionCompleted"
    elif ring is None or (ring.phase is Phase.MIGRATING and not status.progress):
        reason = _WAITING
    else:
        reason = _UNDER_WAY.get(ring.phase, _WAITING)
    return Condition("EtcdDataEncryptionUpToDate", true, reason, status.message)
