"""An audit's evidence as data and as text, with no I/O."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from service.api.meta import Json
from service.cli.audit.sources import Evidence
from service.cli.text import Part, counted, line, section, table
from service.etcd.values import Place
from service.guest.audit import MAX_ROWS, PLAIN, Claim, Findings, Held, Offender, Row
from service.rotation.stored import StoredKey

_RED = "bold red"
_FAULTS = {
    Claim.EXPECTED: ("object", "not under the expected key"),
    Claim.READABLE: ("object", "that today's config cannot read"),
    Claim.ERASED: ("value", "not under the expected key, history and free pages included"),
}
_HELD: dict[Held | None, Part] = {
    Held.CONFIG: ("in the config", "green"),
    Held.KEYRING: ("only in the keyring", _RED),
    Held.REVOKED: ("revoked", _RED),
    Held.NOWHERE: ("not in the keyring", _RED),
}
_PLACES = {Place.LIVE: "live", Place.HISTORY: "history", Place.FREE_PAGES: "free pages"}


def problem(found: Findings) -> str | None:
    """An audit that saw nothing proves nothing, so it fails too."""
    if not found.live:
        return f"etcd holds no object under {found.prefix}; check --prefix and --endpoints"
    if found.overflowed:
        return f"there are over {MAX_ROWS:,} pairs of resource and key under {found.prefix}; check --prefix"
    if found.offending:
        noun, fault = _FAULTS[found.claim]
        return f"{counted(found.offending, noun)} {fault}"
    if found.expected.keys and not found.checked:
        return f"etcd holds no {' or '.join(found.expected.keys)} under {found.prefix}; check --prefix"
    return None


def timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def document(evidence: Evidence) -> Json:
    found, why = evidence.findings, problem(evidence.findings)
    common = {
        "passed": None if not (why or found.expected.judges) else not why,
        "problem": why,
        "claim": found.claim if found.expected.judges else None,
        "time": timestamp(evidence.time),
        "policy": evidence.subject.identity,
        "endpoint": evidence.endpoint,
        # In hex, as etcdctl's tables have it. As a number it would not survive jq.
        "clusterId": f"{evidence.cluster_id:x}" if evidence.cluster_id else None,
        "revision": evidence.revision,
        "prefix": found.prefix,
        "checked": found.checked,
        "offending": found.offending,
        "notResources": found.not_resources,
        "notSeen": not_seen(evidence),
        "counts": [_count(row) for row in found.live],
        "offenders": [_offender(each, found) for each in found.offenders],
    }
    if not evidence.snapshot:
        return common
    return common | {
        "snapshot": evidence.snapshot,
        "readable": found.readable,
        "keysNeeded": [
            {"key": key.label, **_key_id(key_id), "count": count, "held": held}
            for (key, key_id, held), count in _needed(found).items()
        ],
        "lingering": [
            _count(row) | {"place": row.place} for row in found.rows if row.place is not Place.LIVE
        ],
    }


def lines(evidence: Evidence, *, everything: bool) -> list[Text]:
    """Without `everything`, resources that are in plaintext and may be so are summed up in one line."""
    found = evidence.findings
    offenders = table(
        (
            [path, _label(row.key, row.key_id), *[_PLACES[row.place]] * (found.claim is Claim.ERASED)]
            for path, row in found.offenders
        ),
        indent=2,
    )
    if offenders and found.offending > len(offenders):
        offenders.append(line(f"  and {found.offending - len(offenders):,} more"))
    title = (
        "Not readable with today's config" if found.claim is Claim.READABLE else "Not under the expected key"
    )
    return [
        *_objects(found, everything),
        *(_snapshot_sections(found, everything) if evidence.snapshot else ()),
        *section(title, offenders),
        *([line()] if found.rows else ()),
        *(
            line(f"Not seen: {name}, which the apiserver keeps in another etcd.")
            for name in not_seen(evidence)
        ),
        conclusion(found),
    ]


def conclusion(found: Findings) -> Text:
    if why := problem(found):
        return line(("Failed", _RED), f": {why}.")
    if not found.expected.judges:
        return line("Counted only. To check the keys too, name a policy or pass --expect.")
    shown = f"{counted(found.checked, 'object')} under the expected key"
    if found.claim is Claim.READABLE:
        shown = "today's config names every key that this snapshot needs"
    elif found.claim is Claim.ERASED:
        shown += ", and none under another in history or free pages"
    return line(("Passed", "bold green"), f": {shown}.")


def _objects(found: Findings, everything: bool) -> list[Text]:
    rows: list[Sequence[Part]] = []
    folded = []
    for row in found.live:
        if not everything and _is_dull(row, found):
            folded.append(row)
            continue
        verdict = _HELD[row.held] if found.claim is Claim.READABLE else _verdict(row, found)
        rows.append([row.resource, _label(row.key, row.key_id), f"{row.values:,}", verdict])
    if folded:
        total = sum(row.values for row in folded)
        rows.append([f"({counted(len(folded), 'other resource')})", PLAIN.label, f"{total:,}", "-"])
    return table(rows, header=("RESOURCE", "KEY", "OBJECTS", "VERDICT")) if rows else []


def _snapshot_sections(found: Findings, everything: bool) -> list[Text]:
    needed = [
        [_label(key, key_id), counted(count, "object"), _remedy(key, held)]
        for (key, key_id, held), count in _needed(found).items()
    ]
    lingering: dict[Row, Counter[Place]] = {}
    for row in found.rows:
        if row.place is not Place.LIVE and (everything or not _is_dull(row, found)):
            lingering.setdefault(row._replace(place=Place.HISTORY, values=0), Counter())[row.place] = (
                row.values
            )
    rows = [
        [
            row.resource,
            _label(row.key, row.key_id),
            f"{n[Place.HISTORY]:,}",
            f"{n[Place.FREE_PAGES]:,}",
            _verdict(row, found),
        ]
        for row, n in lingering.items()
    ]
    header = ("RESOURCE", "KEY", "HISTORY", "FREE PAGES", "VERDICT")
    return [
        *section("Keys that a restore needs", table(needed, indent=2)),
        *section(
            "Older values that are still in the file", table(rows, header=header, indent=2) if rows else []
        ),
    ]


def _needed(found: Findings) -> Counter[tuple[StoredKey, str | None, Held | None]]:
    needed: Counter[tuple[StoredKey, str | None, Held | None]] = Counter()
    for row in found.live:
        if row.key != PLAIN:
            needed[row.key, row.key_id, row.held] += row.values
    return needed


def _remedy(key: StoredKey, held: Held | None) -> str:
    if held is Held.KEYRING:
        return "name it in spec.keepKeys first"
    if held is Held.REVOKED:
        return "import an export from before its revocation, with --allow-revoked"
    if held is Held.NOWHERE:
        return "import a keyring that has it first"
    return "its plugin must still decrypt with it" if key.provider == "kms" else ""


def _verdict(row: Row, found: Findings) -> Part:
    wanted = found.expected.key_for(row.resource)
    if row.ok or not wanted:
        return ("ok", "green") if row.ok else "-"
    if wanted == row.key and found.expected.ring:
        return "expected the last sweep's key_id", _RED
    return f"expected {_label(wanted, found.expected.key_id)}", _RED


def _is_dull(row: Row, found: Findings) -> bool:
    return row.key == PLAIN and row.resource != "secrets" and not found.expected.names(row.resource)


def not_seen(evidence: Evidence) -> list[str]:
    return sorted(set(evidence.subject.elsewhere) - {row.resource for row in evidence.findings.live})


def _label(key: StoredKey, key_id: str | None) -> str:
    return f"{key.label} (key_id {key_id})" if key_id else key.label


def _key_id(key_id: str | None) -> Json:
    return {"keyId": key_id} if key_id else {}


def _count(row: Row) -> Json:
    return {
        "resource": row.resource,
        "key": row.key.label,
        **_key_id(row.key_id),
        "count": row.values,
        "ok": row.ok,
    }


def _offender(offender: Offender, found: Findings) -> Json:
    path, row = offender
    wanted = found.expected.key_for(row.resource) or PLAIN
    place = {"place": row.place} if found.claim is Claim.ERASED else {}
    return {"path": path, "key": row.key.label, **_key_id(row.key_id), "expected": wanted.label, **place}
