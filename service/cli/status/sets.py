"""What `status` prints of an EncryptionPolicySet, with no I/O."""

from collections.abc import Sequence

from rich.text import Text

from service.api.policyset import Counts, EncryptionPolicySet, Remark
from service.cli.common.text import Part, bar, line, section, table
from service.fleet.waves import Reason, sizes

_STATES = {
    Reason.UP_TO_DATE.value: ("Ready", "green"),
    Reason.HALTED.value: ("Halted", "bold red"),
    Reason.INCOMPLETE.value: ("Incomplete", "bold red"),
    Reason.HELD.value: ("Held", "bold yellow"),
    Reason.SOAKING.value: ("Soaking", "cyan"),
}


def state(owner: EncryptionPolicySet) -> str:
    return _styled(owner)[0]


def is_stalled(owner: EncryptionPolicySet) -> bool:
    return state(owner) in ("Halted", "Incomplete")


def _styled(owner: EncryptionPolicySet) -> tuple[str, str]:
    ready = owner.status.condition("Ready")
    if not ready or owner.status.observed_generation != owner.metadata.generation:
        return "Pending", "cyan"
    return _STATES.get(ready.reason, ("Working", "cyan"))


def headline(owner: EncryptionPolicySet) -> Text:
    ready = owner.status.condition("Ready")
    if not ready or state(owner) == "Pending":
        return line("Pending: no encryptionpolicyset controller has seen this spec yet")
    return line(_styled(owner), ": ", ready.message)


def detail(owner: EncryptionPolicySet) -> list[Text]:
    spec, status, counts = owner.spec, owner.status, owner.status.counts or Counts()
    where = f"namespaces with {spec.namespace_selector}" if str(spec.namespace_selector) else "any namespace"
    among = f", among {', '.join(status.namespaces)}" if status.namespaces else ""
    tally = f"{counts.ready} Ready, {counts.held} held, {counts.stalled} stalled"
    facts: list[list[Part]] = [
        ["Set", owner.name],
        ["Workloads", f"{spec.workload_selector} in {where}{among}"],
        ["State", headline(owner)],
        ["Updated", f"{counts.updated} of {counts.total}: {tally}"],
        ["Pace", f"soak {spec.soak}, maxStalled {spec.max_stalled}"],
    ]
    return [
        *table(facts),
        *section("Waves", table(_waves(owner, counts), indent=2)),
        *section("Waiting for", _remarks(status.holdups, counts.updated - counts.ready)),
        *section("Left alone", _remarks(status.skipped, counts.skipped)),
    ]


def _waves(owner: EncryptionPolicySet, counts: Counts) -> list[list[Part]]:
    """Status has only totals, so the Ready policies are put down to the earliest waves."""
    rows: list[list[Part]] = []
    grown = sizes(owner.spec.waves, counts.total)
    for number, (before, size) in enumerate(zip([0, *grown], grown, strict=False), start=1):
        done = min(max(counts.ready - before, 0), size - before)
        if counts.updated <= before:
            mark = ("to come", "dim")
        elif counts.updated > size or (done == size - before and state(owner) != "Soaking"):
            mark = ("passed", "green")
        else:
            mark = (state(owner).lower(), _styled(owner)[1])
        rows.append([str(number), bar(done, size - before), f"{done} of {size - before}", mark])
    return rows


def _remarks(remarks: Sequence[Remark], total: int) -> list[Text]:
    rows: list[list[Part]] = [[f"{r.namespace}/{r.name}", (r.reason, "yellow"), r.message] for r in remarks]
    more = [line(f"  and {total - len(remarks)} more")] if total > len(remarks) else []
    return [*table(rows, indent=2), *more]
