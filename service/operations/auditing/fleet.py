"""`audit -A` and `audit -l`: each policy that has spec.datastore, through its own credentials."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import anyio

from service.api.blockers import Blocked
from service.api.meta import Json, ObjectKey, timestamp
from service.api.policy import EncryptionPolicy
from service.etcd.values import Access
from service.kube.errors import KubeError
from service.kube.resources import ENCRYPTION_POLICIES
from service.operations.auditing import sources, verdict
from service.operations.auditing.sources import AuditEvidence
from service.operations.errors import Impossible, OperationError
from service.operations.targets import Selection, Target
from service.reconcilers.encryption.reader import Reader

_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class FleetAudit:
    audited: dict[ObjectKey, AuditEvidence] = field(default_factory=dict)
    unread: dict[ObjectKey, str] = field(default_factory=dict)  # and why
    skipped: list[ObjectKey] = field(default_factory=list)

    @property
    def failed(self) -> int:
        return sum(bool(verdict.problem(each.findings)) for each in self.audited.values())

    @property
    def passed(self) -> bool:
        return bool(self.audited) and not (self.failed or self.unread)

    def document(self) -> Json:
        return {
            "passed": self.passed,
            "time": timestamp(datetime.now(UTC)),
            "audits": [verdict.document(self.audited[key]) for key in sorted(self.audited)],
            "unread": [key._asdict() | {"problem": why} for key, why in sorted(self.unread.items())],
            "skipped": [key._asdict() for key in sorted(self.skipped)],
        }


async def audit_fleet(reader: Reader, selection: Selection, max_offenders: int) -> FleetAudit:
    policies = await selection.policies(reader)
    if not policies:
        raise Impossible(f"there is {selection.nothing(reader)}")
    fleet, slots = FleetAudit(), anyio.Semaphore(_AT_ONCE)

    async def audit(policy: EncryptionPolicy) -> None:
        key, local = policy.key, replace(reader, namespace=policy.key.namespace)
        if not policy.spec.datastore:
            fleet.skipped.append(key)
            return
        try:
            async with slots:
                subject = await sources.subject_of(local, Target(ENCRYPTION_POLICIES, key.name), None, policy)
                access = await sources.access_of(local, policy.spec.datastore, Access(()))
                fleet.audited[key] = await sources.read_etcd(access, subject, max_offenders)
        except (OperationError, Blocked, KubeError) as error:
            fleet.unread[key] = " ".join(str(error).split())

    async with anyio.create_task_group() as tasks:
        for policy in policies:
            tasks.start_soon(audit, policy)
    return fleet
