"""Re-encrypting small Secrets, beside the other ways to do it, while a client of the guest reads."""

import sys
import uuid
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import machine, migrators, observing, rig
from benchmarks.figures import Figures, Row, alternating, p99, ratio, spread
from benchmarks.sizes import Sizes
from benchmarks.stale import StaleGuest
from service.kube.resources import SECRETS

OURS, GENTLE = "Planekeeper", "bare loop of 16"
LOOPS = {f"bare loop of {n}": partial(migrators.bare_loop, concurrency=n) for n in (16, 48, 128)}
CONTENDERS = {
    OURS: StaleGuest.sweep,
    **LOOPS,
    "StorageVersionMigrator": migrators.storage_version_migrator,
    "kubectl": migrators.kubectl,
}
_READ = ("kube-public", "read")
_BUSY_CLIENTS = 32
_CPU_EACH = 0.00023


async def measure(size: Sizes, directory: Path) -> Figures:
    figures: Figures = defaultdict(list)

    async def race(name: str, label: str) -> None:
        before = controller.process.cpu_seconds()
        async with observing.probing(lambda: client.get(SECRETS, *_READ), 0.02) as reads:
            figures[label].append(await CONTENDERS[name](guest))
        figures[f"{label} client p99"].append(p99(reads))
        if label == OURS:
            figures["cpu"].append((controller.process.cpu_seconds() - before) / guest.count)

    async with rig.cluster(directory) as launcher:
        guest = await StaleGuest.start(launcher, *migrators.APISERVER_FLAGS)
        controller = await rig.start_controller(launcher)
        await machine.quiet(controller.process)
        client = guest.server.client
        await client.create(SECRETS, _READ[0], {"metadata": {"name": _READ[1]}})
        more = alternating([OURS, *LOOPS], size.close_rounds - size.rounds)
        for name in (*more, *alternating(list(CONTENDERS), size.rounds)):
            await guest.fill(size.raced)
            await race(name, name)
            await guest.assert_swept()
        for name in alternating([OURS, GENTLE], size.rounds):
            await guest.fill(size.raced // 2)
            readers = await _keep_busy(guest)
            await race(name, f"busy {name}")
            await readers.stop()
            await guest.assert_swept()
    return figures


async def _keep_busy(guest: StaleGuest):
    program = [sys.executable, Path(__file__).parent / "programs" / "readers.py"]
    process = guest.sandbox.processes.spawn(
        [*program, guest.kubeconfig, str(_BUSY_CLIENTS), *_READ],
        guest.sandbox.directory / "logs" / f"readers-{uuid.uuid4().hex[:8]}.log",
    )

    async def reading() -> bool:
        return "reading" in process.log.read_text()

    await process.until(reading)
    return process


def rows(size: Sizes, figures: Figures) -> list[Row]:
    def beside(name: str, target: str = "", least: float | None = None) -> Row:
        speed = ratio(figures[name], figures[OURS])
        met = None if least is None else speed >= least
        return Row("…", "", f"{name} {spread(figures[name], 's')}", f"{target}{speed:.2f}", met)

    def reads(what: str, load: str, target: str, most: float) -> Row:
        ours, bare = (figures[f"{load}{name} client p99"] for name in (OURS, GENTLE))
        times = ratio(ours, bare)
        beside = f"{GENTLE} {spread(bare, 'ms')}"
        return Row(what, spread(ours, "ms"), beside, f"{target}: {times:.2f}", times <= most)

    best, cpu = min(LOOPS, key=lambda name: median(figures[name])), figures["cpu"]
    return [
        Row(f"Sweep, {size.raced:,} Secrets of 1 KiB", spread(figures[OURS], "s")),
        beside(best, "0.95 times the best loop's speed or more: ", 0.95),
        *(beside(name) for name in LOOPS if name != best),
        beside("kubectl", "3 times its speed or more: ", 3),
        beside("StorageVersionMigrator", "faster: ", 1),
        Row("… our CPU for each", spread(cpu, "ms"), "", f"{_CPU_EACH * 1000} ms", median(cpu) <= _CPU_EACH),
        reads("… a guest client's p99", "", "at most twice", 2),
        reads(f"… beside {_BUSY_CLIENTS} readers that never pause", "busy ", "no worse", 1),
        Row(
            f"… time for {size.raced // 2:,} Secrets then",
            spread(figures[f"busy {OURS}"], "s"),
            f"{GENTLE} {spread(figures[f'busy {GENTLE}'], 's')}",
        ),
    ]
