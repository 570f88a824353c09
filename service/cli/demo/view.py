"""What the demo looks like. It fits a terminal of 80 by 24."""

from collections import Counter

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from service.api.policy import PolicyStatus
from service.census.stored import StoredKey
from service.cli.common.text import Part, bar, duration, line, section, table
from service.cli.status.view import MEANINGS, phase_track
from service.sandbox.demo import REPLICAS, SECRETS, Demo, Step, Tally
from service.sandbox.pod import Pod

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_COLOURS = {"identity": "yellow", "secretbox": "cyan", "kms": "green"}

TITLE = line(("Planekeeper demo", "bold"), ": rotating a real control plane's key under live traffic")


def step_line(step: Step, now: float) -> Text:
    mark = ("✓", "green") if step.ended else (_SPINNER[int(now * 5) % len(_SPINNER)], "cyan")
    elapsed = duration((step.ended or now) - step.started)
    return line(" ", mark, f" {step.title:<66}", (f"{elapsed:>6}", "dim"))


def picture(demo: Demo, now: float) -> RenderableType:
    heading = [step_line(demo.step, now)] if demo.step and not demo.step.ended else []
    if not (demo.guest and demo.traffic and demo.status):
        return Group(*heading)
    traffic, phase = demo.traffic, demo.status.phase or "Idle"
    failed = len(traffic.failed_reads) + len(traffic.wrong_values)
    totals = f"{traffic.writes:,} writes, {traffic.reads:,} reads, "
    rows = {
        "Phase": [phase_track(phase), line((MEANINGS.get(phase, ""), "dim"))],
        "Pods": _padded(table(map(_pod_row, demo.guest.pods())), 2 * REPLICAS),
        "Gate": _padded(_gate(demo.status), 3),
        "etcd": _padded(_stored(demo.stored), 2),
        "Client": [line(totals, (f"{failed} failed", "bold red" if failed else "bold green"))],
    }
    grid = Table.grid(padding=(0, 2), expand=True)
    grid.add_column(style="bold", width=8)
    grid.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
    for title, lines in rows.items():
        grid.add_row(title, Text("\n").join(lines))
    return Group(*heading, Panel(grid, border_style="dim", width=80))


def summary(tally: Tally) -> list[Text]:
    def number(cases: list[str]) -> tuple[str, str]:
        return f"{len(cases):,}", "bold red" if cases else "bold green"

    stored: list[list[Part]] = [[_key(key), f"{count:,}"] for key, count in sorted(tally.stored.items())]
    escrowed: list[list[Part]] = [[_key(key), "opened with the demo's identity"] for key in tally.escrowed]
    client: list[list[Part]] = [
        ["Writes", f"{tally.writes:,}"],
        ["Reads", f"{tally.reads:,} ({tally.terminating_reads:,} through terminating pods)"],
    ]
    outcome: list[list[Part]] = [
        ["Failed reads", number(tally.failed_reads)],
        ["Wrong values", number(tally.wrong_values)],
        ["Unreadable Secrets", number(tally.unreadable)],
    ]
    return [
        *section("Secrets by key, read straight from etcd", table(stored, indent=2)),
        *section("Keys that a backup of that etcd carries, sealed", table(escrowed, indent=2)),
        *section("What the client saw", table([*client, *outcome], indent=2)),
    ]


def stored_line(stored: Counter[StoredKey]) -> str:
    return "etcd holds " + ", ".join(f"{count} as {key.label}" for key, count in sorted(stored.items()))


def _key(key: StoredKey) -> tuple[str, str]:
    return key.label, _COLOURS.get(key.provider, "red")


def _stored(stored: Counter[StoredKey]) -> list[Text]:
    return table(
        [bar(count, SECRETS, style=_key(key)[1]), f"{count:>3}", _key(key)]
        for key, count in sorted(stored.items(), key=lambda item: item[0].provider == "kms")
    )


def _pod_row(pod: Pod) -> list[Part]:
    serving = bool(pod.run and pod.run.serving and not pod.run.exiting)
    if pod.terminating:
        state = ("Terminating, still serving", "bold yellow") if serving else ("Exiting", "dim")
    else:
        state = ("Ready", "green") if pod.ready else ("Starting", "cyan")
    return [pod.name, state]


def _gate(status: PolicyStatus) -> list[Text]:
    if not status.blockers:
        return [line(("open", "bold green"), "  every apiserver has attested this config")]
    return [
        line(("      " if index else "shut  ", "bold yellow"), blocker.message)
        for index, blocker in enumerate(status.blockers)
    ]


def _padded(lines: list[Text], height: int) -> list[Text]:
    """Always as high, so that nothing jumps."""
    return [*lines, *[line()] * height][:height]
