"""One process for a very large fleet, with its checks on: it starts, is scraped, and answers changes.

A process's first check of a guest asks every pod, so the steady cost shows only a whole interval after the
start-up. A smaller fleet is checked more often, to make the same work.
"""

import itertools
import re
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import anyio

from benchmarks import machine, observing, planes, rig, stand_ins
from benchmarks.figures import Figures, Row, spread
from benchmarks.sizes import Sizes
from service.kube.resources import ENCRYPTION_POLICIES
from service.sandbox.waiting import task_group
from tests.support.controller import RunningController
from tests.support.rotation import Policy

_SAMPLED = 10  # policies that are changed
_CHANGE_SECONDS, _SCRAPE_SECONDS = 2, 30
_BATCH = 1000  # so that the apiserver's watches keep up with etcd, and never start again
_CHECKS_PER_SECOND = 10_000 / 600
_PROBE_TIMEOUT = 1.0  # a kubelet's default


async def measure(size: Sizes, directory: Path) -> Figures:
    count = size.large_fleet
    interval = count / _CHECKS_PER_SECOND
    async with rig.cluster(directory) as launcher, stand_ins.serving(launcher.sandbox) as guests:
        sandbox = launcher.sandbox
        made = await planes.Planes.create(sandbox, guests.port)
        planes.end_rollouts()
        names = [planes.name_of(number) for number in range(count)]
        for start in range(0, count, _BATCH):
            await planes.store(
                sandbox, (pair for name in names[start : start + _BATCH] for pair in made.plane(name))
            )
        guests.stand_in_for(made.rings)
        sampled, days = names[:: count // _SAMPLED], itertools.count(100)

        async def change(answers: observing.Answers) -> float:
            day = next(days)
            policy = Policy(sandbox.client, sampled[day % len(sampled)])
            await policy.set(rotation={"trigger": "second", "every": f"{day}d"})
            (seconds,) = await answers.take(1)
            return seconds

        controller = await rig.start_controller(
            launcher, f"--verify-interval={interval:.0f}s", wait=False, escrow=True
        )
        process = controller.process
        async with (
            observing.answers(sandbox.client, ENCRYPTION_POLICIES, *sampled) as answers,
            observing.probing(lambda: _is_healthy(controller), 0.25) as probes,
        ):
            with anyio.fail_after(observing.TIMEOUT):
                while not await controller.ready():
                    await anyio.sleep(0.2)
            ready, scrapes, changes = time.monotonic() - process.started, [], []

            async def keep_changing() -> None:
                while True:
                    changes.append(await change(answers))
                    await anyio.sleep(_CHANGE_SECONDS)

            async def scrape() -> str:
                """As Prometheus would, and then it waits for the next time."""
                started, text = time.monotonic(), (await controller.get("/metrics"))[1]
                scrapes.append(time.monotonic() - started)
                await anyio.sleep(max(0, min(_SCRAPE_SECONDS, interval / 4) - scrapes[-1]))
                return text

            async def period(seconds: float) -> _Period:
                started, before = time.monotonic(), (process.cpu_seconds(), guests.checks, guests.pods_asked)
                del changes[:]
                while time.monotonic() < started + seconds:
                    text = await scrape()
                assert _count(text, "planekeeper_ready") == count, "not all are ready"
                cpu, checks, pods = (
                    process.cpu_seconds() - before[0],
                    guests.checks - before[1],
                    guests.pods_asked - before[2],
                )
                return _Period(100 * cpu / (time.monotonic() - started), checks, pods / checks, [*changes])

            async with task_group() as tasks:
                tasks.start_soon(keep_changing)
                with anyio.fail_after(observing.TIMEOUT):
                    while _count(await scrape(), "planekeeper_ready") < count:
                        pass
                start_up = time.monotonic() - process.started - min(_SCRAPE_SECONDS, interval / 4)
                starting = [*changes]
                first, steady = await period(interval - 1), await period(size.steady_seconds)
            verified = _count((await controller.get("/metrics"))[1], "planekeeper_verified")
        return {
            "memory": [machine.peak_mib(process)],
            "verified": [verified],
            "ready": [ready],
            "start-up": [start_up],
            "first share": [first.share],
            "share": [steady.share],
            "checks": [steady.checks],
            "pods": [steady.pods],
            "change": steady.changes,
            "change at first": starting + first.changes,
            "scrape": scrapes,
            "slowest probe": [max(probes)],
        }


class _Period(NamedTuple):
    share: float  # of a core, in percent
    checks: int
    pods: float  # asked in each check
    changes: list[float]


async def _is_healthy(controller: RunningController) -> None:
    assert await controller.get("/healthz") == (200, "ok")


def _count(metrics: str, name: str) -> int:
    """Of the series that are 1. To parse them all would hold up our own probing."""
    return len(re.findall(rf"\n{name}\{{[^}}]*\}} 1\.0", metrics))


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
            "… share of a core, with checks and scrapes",
            shown("share", "%"),
            f"{shown('checks', '')} checks of {shown('pods', '')} pods; "
            f"in the first interval: {shown('first share', '%')}",
            "50% or less",
            max(figures["share"]) <= 50,
        ),
        Row(
            "… guests that are verified at the end",
            f"{figures['verified'][0]:,}",
            "",
            "all",
            figures["verified"][0] >= size.large_fleet - 1,  # one may have just changed
        ),
        Row(
            "… start-up, until a scrape shows all reconciled",
            shown("start-up", "s"),
            f"ready after {shown('ready', 's')}",
        ),
        Row(
            "… a change reaching status",
            shown("change", "ms"),
            f"before that: {shown('change at first', 'ms')}",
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
