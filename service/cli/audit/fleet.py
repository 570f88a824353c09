"""`audit -A` and `audit -l`: each policy that has spec.datastore, through its own credentials."""

from dataclasses import replace
from datetime import UTC, datetime

import anyio
from rich.text import Text

from service.api.meta import ObjectKey
from service.api.policy import EncryptionPolicy
from service.cli.audit import report, sources
from service.cli.audit.sources import Evidence
from service.cli.cluster import Target
from service.cli.exits import Exit, Failure
from service.cli.selection import Selection
from service.cli.terminal import Terminal
from service.cli.text import Part, line, table
from service.etcd.values import Access
from service.kube.errors import KubeError
from service.kube.resources import ENCRYPTION_POLICIES
from service.reconcilers.encryption.reader import Reader
from service.rotation.blockers import Blocked

_AT_ONCE = 4


async def audit_fleet(reader: Reader, selection: Selection, max_offenders: int, output: str | None) -> Exit:
    policies = await selection.policies(reader)
    if not policies:
        raise Failure(Exit.NO, f"there is {selection.nothing(reader)}")
    audited: dict[ObjectKey, Evidence] = {}
    unread: dict[ObjectKey, str] = {}
    skipped: list[ObjectKey] = []
    slots = anyio.Semaphore(_AT_ONCE)

    async def audit(policy: EncryptionPolicy) -> None:
        key, local = policy.key, replace(reader, namespace=policy.key.namespace)
        if not policy.spec.datastore:
            skipped.append(key)
            return
        try:
            async with slots:
                subject = await sources.subject_of(local, Target(ENCRYPTION_POLICIES, key.name), None, policy)
                access = await sources.access_of(local, policy.spec.datastore, Access(()))
                audited[key] = await sources.read_etcd(access, subject, max_offenders)
        except (Failure, Blocked, KubeError) as error:
            unread[key] = " ".join(str(error).split())

    async with anyio.create_task_group() as tasks:
        for policy in policies:
            tasks.start_soon(audit, policy)

    failed = sum(bool(report.problem(each.findings)) for each in audited.values())
    code = Exit.UNKNOWN if unread else Exit.NO if failed or not audited else Exit.OK
    if output:
        document = {
            "passed": code is Exit.OK,
            "time": report.timestamp(datetime.now(UTC)),
            "audits": [report.document(audited[key]) for key in sorted(audited)],
            "unread": [key._asdict() | {"problem": why} for key, why in sorted(unread.items())],
            "skipped": [key._asdict() for key in sorted(skipped)],
        }
        Terminal().dump(document, output)
    else:
        summary = (
            f"{len(audited) - failed:,} passed, {failed:,} failed, {len(unread):,} could not be read, "
            f"{len(skipped):,} skipped for want of spec.datastore."
        )
        Terminal().show([*_table(audited, unread, skipped), line(summary)])
    return code


def _table(
    audited: dict[ObjectKey, Evidence], unread: dict[ObjectKey, str], skipped: list[ObjectKey]
) -> list[Text]:
    results: dict[ObjectKey, Part] = dict.fromkeys(skipped, "Skipped.")
    results |= {key: line(("Not read", "bold yellow"), f": {why}") for key, why in unread.items()}
    for key, evidence in audited.items():
        unseen = ", ".join(report.not_seen(evidence))
        results[key] = line(report.conclusion(evidence.findings), f" Not seen: {unseen}." if unseen else "")
    rows = [[*key, results[key]] for key in sorted(results)]
    return [*table(rows, header=("NAMESPACE", "NAME", "RESULT")), line()] if rows else []
