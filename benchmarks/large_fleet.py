"""One process for a very large fleet: it starts, is scraped, and answers changes, while it is probed."""

import itertools
import re
import time
from pathlib import Path
from statistics import median

import anyio

from benchmarks import machine, observing, planes, rig
from benchmarks.figures import Figures, Row, spread
from benchmarks.sizes import Sizes
from service.kube.resources import ENCRYPTION_POLICIES
from tests.support.controller import RunningController
from tests.support.rotation import Policy

_SAMPLED = 10  # policies that are changed
_SAMPLES = 50
_SCRAPES = 3
_BATCH = 1000  # so that the apiserver's watches keep up with etcd, and never start again
_PROBE_TIMEOUT = 1.0  # a kubelet's default


async def measure(size: Sizes, directory: Path) -> Figures:
    count = size.large_fleet
    async with rig.cluster(directory) as launcher, planes.silent_server() as port:
        sandbox = launcher.sandbox
        made = await planes.Planes.create(sandbox, port)
        planes.end_rollouts()
        names = [planes.name_of(number) for number in range(count)]
        for start in range(0, count, _BATCH):
            await planes.store(
                sandbox, (pair for name in names[start : start + _BATCH] for pair in made.plane(name))
            )
        sampled, days = names[:: count // _SAMPLED], itertools.count(100)

        async def change(answers: observing.Answers) -> float:
            day = next(days)
            policy = Policy(sandbox.client, sampled[day % len(sampled)])
            await policy.set(rotation={"trigger": "second", "every": f"{day}d"})
            (seconds,) = await answers.take(1)
            return seconds

        controller = await rig.start_controller(launcher, planes.UNVERIFIED, wait=False)
        process = controller.process
        async with (
            observing.answers(sandbox.client, ENCRYPTION_POLICIES, *sampled) as answers,
            observing.probing(lambda: _is_healthy(controller), 0.05) as probes,
        ):
            with anyio.fail_after(observing.TIMEOUT):
                while not await controller.ready():
                    await anyio.sleep(0.2)
            ready, starting = time.monotonic() - process.started, []

            async def keep_changing() -> None:
                while True:
                    starting.append(await change(answers))
                    if reconciled.is_set():
                        return
                    await anyio.sleep(2)

            reconciled = anyio.Event()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_changing)
                start_up = await machine.quiet(process, seconds=1) - process.started
                cpu = process.cpu_seconds()
                reconciled.set()
            scrapes = [await observing.timed(_assert_ready(controller, count)) for _ in range(_SCRAPES)]
            at_rest = [await change(answers) for _ in range(_SAMPLES)]
        return {
            "memory": [machine.peak_mib(process)],
            "ready": [ready],
            "start-up": [start_up],
            "cpu": [cpu],
            "change": at_rest,
            "change while starting": starting,
            "scrape": scrapes,
            "slowest probe": [max(probes)],
        }


async def _is_healthy(controller: RunningController) -> None:
    assert await controller.get("/healthz") == (200, "ok")


async def _assert_ready(controller: RunningController, count: int) -> None:
    """To parse all the series would hold up our own probing."""
    ready = len(re.findall(r"\nplanekeeper_ready\{[^}]*\} 1\.0", (await controller.get("/metrics"))[1]))
    assert ready == count, f"{ready} of {count} policies are ready"


def rows(size: Sizes, figures: Figures) -> list[Row]:
    def shown(what: str, unit: str) -> str:
        return spread(figures[what], unit)

    return [
        Row(
            f"Fleet of {size.large_fleet:,} in one process: peak memory",
            shown("memory", "MiB"),
            "",
            "256 MiB or less",
            max(figures["memory"]) <= 256,
        ),
        Row(
            "… start-up, until all are reconciled",
            shown("start-up", "s"),
            f"ready after {shown('ready', 's')}; CPU {shown('cpu', 's')}",
        ),
        Row(
            "… a change reaching status",
            shown("change", "ms"),
            f"during start-up: {shown('change while starting', 'ms')}",
            "100 ms or less",
            median(figures["change"]) <= 0.1,
        ),
        Row("… a scrape", shown("scrape", "ms")),
        Row(
            "… slowest probe, throughout",
            shown("slowest probe", "ms"),
            "",
            f"under a kubelet's {_PROBE_TIMEOUT:g} s",
            max(figures["slowest probe"]) < _PROBE_TIMEOUT,
        ),
    ]
