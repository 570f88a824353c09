"""The check of a guest: its pods run our config and can read, and etcd is as the last sweep left it."""

from service.api.blockers import Reason
from service.keys import canary
from service.keys.keyring import Keyring
from service.rotation.status import NOT_CHECKED
from service.rotation.view import View

RESTORED = "EtcdRestored"
RESTORED_MESSAGE = "The guest's etcd is not as the last sweep left it, as after a restore; it is swept again"
STALE = "StaleObjects"
STALE_MESSAGE = "A pod has read objects under a key that does not write; they are swept again"
_FAILURES = (Reason.KMS_UNHEALTHY, Reason.KEY_ID_MISMATCH, Reason.CONFIG_NOT_LOADED)
UNSWEPT = (RESTORED, STALE, Reason.UNREADABLE_DATA)
SILENT = (Reason.ATTESTATION_FAILED, Reason.GUEST_UNREACHABLE)


def verify(ring: Keyring, view: View) -> tuple[bool | None, str, str]:
    """Whether it passed, with a reason and a message. None if that could not be told."""
    evidence, verdict, mark = view.evidence, view.verdict, view.answers.mark
    if view.unreadable:
        return False, view.unreadable.reason, view.unreadable.message
    if not view.at_rest:
        return None, NOT_CHECKED, "The guest is checked once it is idle"
    for doubt in view.standing.doubts:
        if doubt.reason is not Reason.KEYRING_MOVED:
            return None, doubt.reason, doubt.message
    if canary.is_restored(ring, mark):
        return False, RESTORED, RESTORED_MESSAGE
    if verdict.open and verdict.key_ids == ring.key_ids and view.witnessed.since(ring):
        return False, STALE, STALE_MESSAGE
    if view.snapshot.request.paused and view.needs_serial:
        return None, Reason.PAUSED, "Before Kubernetes 1.34, a pod's config cannot be told without a write"
    for blocker in verdict.blockers:
        if blocker.reason in _FAILURES:
            return False, blocker.reason, blocker.message
    if evidence.workload.spec.replicas and not any(pod.ready for pod in evidence.active):
        return False, "NoAPIServer", f"{evidence.workload} has no Ready pod"
    for blocker in (*verdict.blockers, *view.unread):
        return None, blocker.reason, blocker.message
    if not evidence.expected.attest:
        return None, "AttestationDisabled", "The pods are not asked, as attestation is Disabled"
    if verdict.key_ids != ring.key_ids:
        return None, NOT_CHECKED, "The KMS has a new key_id, which the objects are not under yet"

    said = "Every pod is on the config" if not verdict.too_old else "Every pod's spec names the config"
    said += ", and none has met an object that it cannot read, or that is under another key"
    if view.no_canary or not ring.mark:
        why = view.no_canary or "no sweep has left a mark yet"
        return True, "Verified", f"{said}. A restore of etcd was not checked for, as {why}"
    return True, "Verified", f"{said}. etcd has not gone back"
