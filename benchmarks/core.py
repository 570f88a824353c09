"""One trivial reconciler on our runtime and on kopf, with all its objects changed at once."""

import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio

from benchmarks import machine, observing
from benchmarks.figures import Figures, Row, alternating, p99, ratio, spread
from benchmarks.programs.on_our_core import WIDGETS
from benchmarks.sizes import Sizes
from service.sandbox import Sandbox
from tests.support.controller import ROOT

# Each runs throughout, in a namespace of this name.
PROGRAMS = {"planekeeper": ["on_our_core"], "kopf": ["on_kopf"], "kopf-raw": ["on_kopf", "--raw-events"]}
_WRITERS = 64


async def measure(size: Sizes, directory: Path) -> Figures:
    figures: Figures = defaultdict(list)
    async with Sandbox.start(directory) as sandbox:
        await sandbox.install_crds([ROOT / "benchmarks" / "programs" / "widgets.yaml"])
        client, processes = sandbox.client, {}

        async def write_all(namespace: str, write: Callable[[str, str], Awaitable[object]]) -> list[float]:
            names = (f"widget-{number}" for number in range(size.objects))

            async def writer() -> None:
                for name in names:
                    await write(namespace, name)

            async with observing.answers(client, WIDGETS, namespace) as answers:
                async with anyio.create_task_group() as writers:
                    for _ in range(_WRITERS):
                        writers.start_soon(writer)
                seconds = await answers.take(size.objects)
            await machine.quiet(processes[namespace], sandbox.apiserver)
            return seconds

        async def create(namespace: str, name: str) -> None:
            await client.create(WIDGETS, namespace, {"metadata": {"name": name}, "spec": {"value": 0}})

        async def change(namespace: str, name: str) -> None:
            await client.patch(WIDGETS, namespace, name, {"spec": {"value": anyio.current_time()}})

        for name, (module, *flags) in PROGRAMS.items():
            await sandbox.create_namespace(name)
            processes[name] = sandbox.processes.spawn(
                [sys.executable, "-m", f"benchmarks.programs.{module}", name, *flags],
                directory / "logs" / f"{name}.log",
                env={"KUBECONFIG": str(sandbox.kubeconfig)},
                cwd=ROOT,
            )
            await write_all(name, create)
        for name in alternating(list(PROGRAMS), size.rounds):
            before = processes[name].cpu_seconds()
            figures[f"{name} p99"].append(p99(await write_all(name, change)))
            figures[f"{name} cpu"].append(processes[name].cpu_seconds() - before)
        return figures | {f"{name} memory": [machine.peak_mib(each)] for name, each in processes.items()}


def rows(size: Sizes, figures: Figures) -> list[Row]:
    def cells(what: str, unit: str) -> tuple[str, str]:
        ours, kopf, raw = (spread(figures[f"{name} {what}"], unit) for name in PROGRAMS)
        return ours, f"kopf {kopf}; on raw events {raw}"

    cpu, latency = (ratio(figures[f"planekeeper {what}"], figures[f"kopf {what}"]) for what in ("cpu", "p99"))
    small = max(figures["planekeeper memory"]) <= 90
    return [
        Row(
            f"Trivial reconciler, {size.objects:,} changes: CPU",
            *cells("cpu", "s"),
            f"a third of kopf's or less: {cpu:.2f}",
            cpu <= 1 / 3,
        ),
        Row("… p99 from event to write", *cells("p99", "ms"), "lower than kopf's", latency < 1),
        Row("… peak memory", *cells("memory", "MiB"), "90 MiB or less", small),
    ]
