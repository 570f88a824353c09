"""What `status` prints, with no I/O."""

from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from service.api.meta import Condition
from service.api.policy import EncryptionPolicy, Progress, approvals
from service.api.workloads import Pod
from service.cli.text import Part, bar, between, duration, key_name, line, section, table
from service.rotation.template import REVISION_ANNOTATION

MEANINGS = {
    "ReadOnlyDeploy": "every apiserver learns to read the new key",
    "WritePromote": "every apiserver starts to write with the new key",
    "Migrating": "every stored object is rewritten",
    "Retiring": "keys that nothing needs any more leave the config",
}
_STYLES = {"Ready": "green", "Stalled": "bold red", "Held": "bold yellow", "Paused": "yellow"}


def holds(policy: EncryptionPolicy, kind: str) -> Condition | None:
    """The condition, if it is true of the present spec rather than of an earlier one."""
    current = policy.status.observed_generation == policy.metadata.generation
    condition = policy.status.condition(kind)
    return condition if current and condition and condition.status == "True" else None


def state(policy: EncryptionPolicy) -> str:
    if policy.status.observed_generation != policy.metadata.generation:
        return "Pending"
    for name, applies in (
        ("Stalled", holds(policy, "Stalled")),
        ("Paused", policy.spec.paused),
        ("Held", {blocker.approval for blocker in policy.status.blockers} - {"", *approvals(policy)}),
        ("Ready", holds(policy, "Ready")),
    ):
        if applies:
            return name
    return "Working"


def phase_track(phase: str) -> Text:
    """Earlier phases get no tick, since a sweep alone skips them."""
    marks = (line((f"● {p}", "bold cyan") if p == phase else (f"○ {p}", "dim")) for p in MEANINGS)
    return Text(" → ").join(marks)


class Pace:
    """Estimates the time left in a sweep from how it has moved since it was first seen."""

    def __init__(self) -> None:
        self._first: tuple[Progress, float] | None = None
        self._last: tuple[Progress, float] | None = None

    def seconds_left(self, progress: Progress | None, now: float) -> float | None:
        if progress is None:
            self._first = self._last = None
            return None
        last = self._last[0] if self._last else None
        if not (self._first and last) or last.resource != progress.resource or last.done > progress.done:
            self._first = self._last = (progress, now)
        elif last.done != progress.done:
            self._last = (progress, now)
        assert self._last
        moved, took = progress.done - self._first[0].done, self._last[1] - self._first[1]
        return (progress.total - progress.done) * took / moved if moved else None


def progress_line(progress: Progress, seconds_left: float | None) -> Text:
    left = "" if seconds_left is None else f", about {duration(seconds_left)} left"
    counts = f" {progress.done:,} of {progress.total:,} {progress.resource}{left}"
    return line(bar(progress.done, progress.total), counts)


def headline(policy: EncryptionPolicy, seconds_left: float | None = None) -> Text:
    """Where a rotation stands, in one line."""
    status, name = policy.status, state(policy)
    if name == "Pending":
        return line("Pending: the controller has not seen this spec yet")
    ready = status.condition("Ready")
    title = (status.phase or name) if name == "Working" else name
    detail: Part = ready.message if ready else ""
    if name == "Held":
        detail = next(b.message for b in status.blockers if b.approval not in {"", *approvals(policy)})
    elif status.progress and not status.blockers:
        detail = progress_line(status.progress, seconds_left)
    return line((title, _STYLES.get(name, "cyan")), ": ", detail)


def fleet(policies: Sequence[EncryptionPolicy], now: datetime, *, namespaces: bool) -> list[Text]:
    header = ("NAMESPACE", "NAME", "STATE", "PHASE", "KEY", "ROTATED", "WAITING")
    skip = 0 if namespaces else 1
    return table((_fleet_row(policy, now)[skip:] for policy in policies), header=header[skip:])


def _fleet_row(policy: EncryptionPolicy, now: datetime) -> list[Part]:
    status, progress = policy.status, policy.status.progress
    # A status from an earlier release has no lastRotationTime.
    rotations = (e for e in status.history if e.get("state") == "Completed" and e.get("from") != e.get("to"))
    rotated = status.last_rotation_time or next((entry.get("completionTime") for entry in rotations), None)
    waiting = f"{progress.resource}:{progress.done}/{progress.total}" if progress else "-"
    stalled = holds(policy, "Stalled")
    return [
        *policy.key,
        (state(policy), _STYLES.get(state(policy), "cyan")),
        status.phase or "-",
        key_name(status.active_key),
        between(rotated, now),
        stalled.reason if stalled else status.blockers[0].reason if status.blockers else waiting,
    ]


def detail(
    policy: EncryptionPolicy, pods: Sequence[Pod] | str, now: datetime, seconds_left: float | None = None
) -> list[Text]:
    """`pods` is a string if they could not be listed, and says why."""
    spec, status = policy.spec, policy.status
    facts: list[list[Part]] = [
        ["Policy", str(policy.key)],
        ["Workload", f"{spec.api_server.kind} {spec.api_server.name}, {spec.delivery.mode} delivery"],
        ["State", headline(policy, seconds_left)],
        ["Active key", key_name(status.active_key)],
    ]
    if status.target_key:
        facts.append(["Target key", key_name(status.target_key)])
    if status.previous_keys:
        facts.append(["Still readable", ", ".join(map(key_name, status.previous_keys))])
    if status.phase in MEANINGS:
        facts.append(["Phase", phase_track(status.phase)])
    if status.progress and status.blockers:
        facts.append(["Sweep", progress_line(status.progress, seconds_left)])
    blockers: list[list[Part]] = [
        [(each.reason, "yellow"), between(each.since, now), each.message] for each in status.blockers
    ]
    history = [
        [
            entry.get("startedTime", "-"),
            entry.get("state", "-"),
            between(entry.get("startedTime"), entry.get("completionTime") or now),
            f"{key_name(entry.get('from'))} → {key_name(entry.get('to'))}",
        ]
        for entry in status.history
    ]
    listed = [line("  ", pods)] if isinstance(pods, str) else table(map(_pod_row, pods), indent=2)
    return [
        *table(facts),
        *section("Waiting for", table(blockers, indent=2)),
        *section("Pods", listed or [line("  none")]),
        *section("History", table(history, indent=2)),
    ]


def _pod_row(pod: Pod) -> list[Part]:
    if pod.terminating:
        condition = ("Terminating", "yellow")
    elif pod.ready:
        condition = ("Ready", "green")
    else:
        condition = ("NotReady" if pod.status.phase == "Running" else pod.status.phase, "cyan")
    revision = pod.metadata.annotations.get(REVISION_ANNOTATION)
    return [pod.name, condition, f"revision {revision}" if revision else ""]
