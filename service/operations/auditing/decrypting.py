"""Audits a snapshot by decrypting each object in it. No plaintext is kept."""

from dataclasses import replace

from service.census.audit import AuditClaim, Expected
from service.census.stored import StoredKey
from service.operations.auditing.sources import AuditEvidence, AuditSubject, read_snapshot
from service.operations.rescuing.keys import GivenKeys
from service.operations.snapshots import Snapshot, guest_in


def decrypt_snapshot(
    snapshot: Snapshot, prefix: str | None, keys: GivenKeys, max_offenders: int
) -> AuditEvidence:
    guest = guest_in(snapshot, prefix)
    keys.add_sealed(guest.copy)
    with keys.decrypter() as (decrypter, plugins):

        def trial(path: str, value: bytes) -> tuple[StoredKey, str]:
            decrypted = decrypter.decrypt(path, value)
            return decrypted.key, decrypted.why_not

        subject = AuditSubject(Expected(), (guest.prefix,))
        evidence = read_snapshot(snapshot, subject, max_offenders, AuditClaim.DECRYPTED, trial)
    if not evidence.findings.offending:
        return evidence
    return replace(evidence, warnings=(*evidence.warnings, *keys.gaps), unanswered=bool(plugins.silent))
