"""One controller for a fleet: what it costs to start and to idle, and whether one rotation slows others."""

from collections import defaultdict
from pathlib import Path
from statistics import median

import anyio

from benchmarks import machine, observing, rig, stand_ins
from benchmarks.figures import Figures, Row, alternating, ratio, spread
from benchmarks.planes import (
    UNVERIFIED,
    Planes,
    Stored,
    end_rollouts,
    name_of,
    store,
)
from benchmarks.sizes import Sizes
from benchmarks.stale import StaleGuest
from service.kube.resources import ENCRYPTION_POLICIES
from service.kube.transport import Request
from service.sandbox import Sandbox
from service.sandbox.waiting import task_group
from tests.support import eventually
from tests.support.controller import Launcher, Metrics, RunningController
from tests.support.rotation import Policy

_SAMPLED = 10  # policies whose reconciles are timed
_SAMPLES = 40


def fleets(size: Sizes) -> tuple[int, int, int]:
    return 0, size.fleet // 10, size.fleet


async def measure(size: Sizes, directory: Path) -> Figures:
    figures: Figures = defaultdict(list)
    async with rig.cluster(directory) as launcher, stand_ins.serving(launcher.sandbox) as guests:
        sandbox = launcher.sandbox
        guest = await StaleGuest.start(launcher)
        await guest.policy.delete()
        planes = await Planes.create(sandbox, guests.port)
        end_rollouts()
        await store(sandbox, planes.unrelated(size.unrelated))
        fleet = _Fleet(sandbox, [list(planes.plane(name_of(number))) for number in range(size.fleet)])
        guests.stand_in_for(planes.rings)

        for count in alternating(fleets(size), size.rounds):
            await fleet.resize(count)
            for what, value in (await _restart(launcher, count, size.idle_seconds)).items():
                figures[f"{count} {what}"].append(value)

        await fleet.resize(size.fleet)
        await guest.manage()
        return figures | await _disturb(launcher, guest, list(planes.plane("stuck", rotating=True)), size)


class _Fleet:
    def __init__(self, sandbox: Sandbox, planes: list[list[Stored]]) -> None:
        self._sandbox, self._planes, self._count = sandbox, planes, 0

    async def resize(self, count: int) -> None:
        etcd, before, self._count = self._sandbox.etcd, self._count, count
        await etcd.delete_all((key for plane in self._planes[count:before] for key, _ in plane))
        await store(self._sandbox, (pair for plane in self._planes[before:count] for pair in plane))


async def _assert_ready(controller: RunningController, count: int) -> Metrics:
    metrics = await controller.metrics()
    ready = metrics.value("planekeeper_ready") or 0
    assert ready == count, f"{ready:g} of {count} policies are ready"
    return metrics


async def _restart(launcher: Launcher, count: int, idle_seconds: float) -> dict[str, float]:
    apiserver, watches = launcher.sandbox.apiserver, await _watches(launcher.sandbox)
    controller = await rig.start_controller(launcher, UNVERIFIED, wait=False, escrow=True)
    process = controller.process
    async with observing.probing(lambda: controller.get("/healthz"), 0.05) as probes:
        await process.until(controller.ready)
        start_up = await machine.quiet(process, seconds=1) - process.started
        cpu = process.cpu_seconds()
        for _ in range(3):
            await controller.get("/metrics")
    await machine.quiet(apiserver, process)
    before = process.cpu_seconds()
    await anyio.sleep(idle_seconds)
    idle = (process.cpu_seconds() - before) / idle_seconds
    metrics = await _assert_ready(controller, count)
    requests = metrics.select("rest_client_requests_total")
    figures = {
        "start-up": start_up,
        "cpu": cpu,
        "idle": 100 * idle,
        "memory": machine.peak_mib(process),
        "slowest probe": max(probes),
        "requests": sum(each.value for each in requests),
        "writes": sum(each.value for each in requests if each.labels["method"] != "GET"),
        "watches": await _watches(launcher.sandbox) - watches,
    }
    await controller.stop()
    return figures


async def _watches(sandbox: Sandbox) -> float:
    """As the apiserver counts them."""
    lines = (await sandbox.client.send(Request("GET", "/metrics", accept="text/plain"))).decode().splitlines()
    name = "apiserver_longrunning_requests"
    return Metrics("\n".join(line for line in lines if line.startswith(name))).value(name, verb="WATCH")


async def _disturb(launcher: Launcher, guest: StaleGuest, stuck: list[Stored], size: Sizes) -> Figures:
    sandbox, figures = launcher.sandbox, defaultdict(list)
    controller = await rig.start_controller(launcher, UNVERIFIED)
    await machine.quiet(controller.process, seconds=1)
    await guest.policy.ready()
    machine.give_way(guest.server.process, guest.guest.etcd.process)
    policies = [Policy(sandbox.client, name_of(number)) for number in range(min(_SAMPLED, size.fleet))]
    days = iter(range(100, 10_000))

    async def sample(answers: observing.Answers) -> list[float]:
        day = next(days)
        await policies[day % len(policies)].set(rotation={"trigger": "second", "every": f"{day}d"})
        seconds = await answers.take(1)
        await anyio.sleep(0.05)
        return seconds

    async def calm(answers: observing.Answers) -> list[float]:
        return [each for _ in range(_SAMPLES) for each in await sample(answers)]

    async def one_stuck(answers: observing.Answers) -> list[float]:
        await sandbox.etcd.put_all(stuck)

        async def hanging() -> bool:
            return (await controller.metrics()).value("workqueue_longest_running_processor_seconds") > 0.5

        await eventually(hanging, interval=0.5)
        seconds = await calm(answers)
        await sandbox.etcd.delete_all((key for key, _ in stuck))
        return seconds

    async def one_huge(answers: observing.Answers) -> list[float]:
        await guest.fill(size.secrets)
        seconds, swept = [], anyio.Event()

        async def sweep() -> None:
            await guest.sweep()
            swept.set()

        async with task_group() as tasks:
            tasks.start_soon(sweep)
            while not swept.is_set():
                seconds += await sample(answers)
        await guest.assert_swept()
        return seconds

    async with observing.answers(
        sandbox.client, ENCRYPTION_POLICIES, *(p.namespace for p in policies)
    ) as seen:
        for state in alternating((calm, one_stuck, one_huge), size.rounds):
            figures[state.__name__].append(median(await state(seen)))
    return figures


def rows(size: Sizes, figures: Figures) -> list[Row]:
    none, few, all_ = fleets(size)

    def row(title: str, what: str, unit: str, target: str = "", met: bool | None = None) -> Row:
        base, small, large = (spread(figures[f"{count} {what}"], unit) for count in (none, few, all_))
        return Row(title, large, f"{few:,} policies: {small}; none: {base}", target, met)

    def linear(title: str, what: str) -> Row:
        growth = ratio(figures[f"{all_} {what}"], figures[f"{few} {what}"])
        return row(title, what, "s", f"10 times at most: {growth:.1f}", growth <= 10)

    def most(what: str, count: int = all_) -> float:
        return max(figures[f"{count} {what}"])

    def disturbed(title: str, state: str) -> Row:
        slower = ratio(figures[state], figures["calm"])
        beside = f"with none: {spread(figures['calm'], 'ms')}"
        return Row(title, spread(figures[state], "ms"), beside, f"within 2 times: {slower:.2f}", slower <= 2)

    # The sandbox's own watches are in the count, and one may be between two connections.
    same_watches = median(figures[f"{all_} watches"]) <= median(figures[f"{few} watches"])
    title = f"Fleet of {all_:,} among {size.unrelated:,} other Pods and as many Secrets: peak memory"
    return [
        row(title, "memory", "MiB", "150 MiB or less", most("memory") <= 150),
        linear("… start-up, until all are reconciled", "start-up"),
        linear("… CPU for that", "cpu"),
        row("… requests for that", "requests", ""),
        row("… CPU when idle", "idle", "%"),
        row("… watches", "watches", "", "no more", same_watches),
        row("… writes, at start-up or idle", "writes", "", "none", most("writes") == 0),
        row("… slowest probe", "slowest probe", "ms", "100 ms or less", most("slowest probe") <= 0.1),
        disturbed("Others' reconcile latency, with one rotation stuck", "one_stuck"),
        disturbed(f"… with one sweeping {size.secrets:,} Secrets", "one_huge"),
    ]
