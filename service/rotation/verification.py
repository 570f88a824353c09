"""The check of an idle guest: its pods run our config and can read, and etcd has not gone back."""

from datetime import datetime

from service.rotation import canary
from service.rotation.blockers import Blocker, Reason
from service.rotation.canary import Mark
from service.rotation.gate import Evidence, Verdict
from service.rotation.keyring import Keyring
from service.rotation.status import Verification

RESTORED = "EtcdRestored"
RESTORED_MESSAGE = "The guest's etcd is not as the last sweep left it, as after a restore; it is swept again"
_FAILURES = (Reason.KMS_UNHEALTHY, Reason.KEY_ID_MISMATCH, Reason.CONFIG_NOT_LOADED)


def unreadable(pod: str, why: str, *, lacks_key: bool) -> Blocker:
    remedy = (
        "No retired key helps by itself: import an export from the time of the backup, or name a retired KMS "
        "key in keepKeys. A revoked key comes back only with `keyring import --allow-revoked`"
        if lacks_key
        else "Mend the KMS plugin, or its rights"
    )
    return Blocker(Reason.UNREADABLE_DATA, f"{pod} cannot read stored Secrets ({why}). {remedy}")


def verify(
    ring: Keyring,
    evidence: Evidence,
    verdict: Verdict,
    mark: Mark | None,
    stall: Blocker | None,
    no_canary: str,
    now: datetime,
) -> Verification:
    """`no_canary` says why the canary is not used, if it is not."""

    def result(passed: bool | None, reason: str, message: str) -> Verification:
        return Verification(passed, reason, message, now)

    if stall:
        return result(False, stall.reason, stall.message)
    if canary.is_restored(ring, mark):
        return result(False, RESTORED, RESTORED_MESSAGE)
    for blocker in verdict.blockers:
        if blocker.reason in _FAILURES:
            return result(False, blocker.reason, blocker.message)
    if evidence.workload.spec.replicas and not any(pod.ready for pod in evidence.active):
        return result(False, "NoAPIServer", f"{evidence.workload} has no Ready pod")
    for blocker in verdict.blockers:
        return result(None, blocker.reason, blocker.message)
    if not evidence.expected.attest:
        return result(None, "AttestationDisabled", "The pods are not asked, as attestation is Disabled")
    if ring.mark and mark is None and not no_canary:
        return result(None, Reason.CANARY_FAILED, "The mark of the last sweep cannot be read")

    said = "Every pod is on the config" if not verdict.too_old else "Every pod's spec names the config"
    said += ", and none failed to read a Secret"
    if no_canary or not ring.mark:
        why = no_canary or "no sweep has left a mark yet"
        return result(True, "Verified", f"{said}. A restore of etcd was not checked for, as {why}")
    return result(True, "Verified", f"{said}. etcd has not gone back")
