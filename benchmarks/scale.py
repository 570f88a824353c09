"""The sweep on many Secrets and on large ones. Each runs once, straight after a sweep of the usual size."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import machine, rig
from benchmarks.figures import Figures, Row, ratio, spread
from benchmarks.sizes import Sizes
from benchmarks.stale import StaleGuest

_BUSY = ("our", "the apiserver's", "etcd's")


async def measure(size: Sizes, directory: Path) -> Figures:
    figures: Figures = defaultdict(list)
    usual = ("usual", size.secrets, 1 << 10)
    many, large = ("many", size.many_secrets, 1 << 10), ("large", size.large_secrets, 900 << 10)
    # A cluster for each: an apiserver that has held either is not the same afterwards.
    for name, runs in (("many", (usual, many)), ("large", (usual, large))):
        async with rig.cluster(directory / name) as launcher:
            guest = await StaleGuest.start(launcher)
            for kind, count, length in runs:
                await guest.fill(count, length)
                controller = await rig.start_controller(launcher)  # a new one, for a peak of its own
                await machine.quiet(controller.process)
                processes = controller.process, guest.server.process, guest.guest.etcd.process
                busy = dict(zip(_BUSY, processes, strict=True))
                before = {whose: process.cpu_seconds() for whose, process in busy.items()}
                seconds = await guest.sweep()
                for whose, process in busy.items():
                    figures[f"{kind} {whose} cpu"].append((process.cpu_seconds() - before[whose]) / count)
                figures[f"{kind} seconds"].append(seconds)
                figures[f"{kind} each"].append(seconds / count)
                figures[f"{kind} memory"].append(machine.peak_mib(controller.process))
                await controller.stop()
                await guest.assert_swept()
    return figures


def rows(size: Sizes, figures: Figures) -> list[Row]:
    def memory(kind: str) -> Row:
        ours, usual = figures[f"{kind} memory"], figures["usual memory"]
        more = median(ours) - median(usual)
        beside = f"{size.secrets:,} small: {spread(usual, 'MiB')}"
        return Row("… peak memory", spread(ours, "MiB"), beside, f"within +20 MiB: {more:+.1f}", more <= 20)

    def cpu(whose: str) -> Row:
        many, usual = (spread(figures[f"{kind} {whose} cpu"], "ms") for kind in ("many", "usual"))
        return Row(f"… {whose} CPU for each", many, f"{size.secrets:,} small: {usual}")

    slower = ratio(figures["many each"], figures["usual each"])
    return [
        Row(
            f"Sweep, {size.many_secrets:,} Secrets of 1 KiB: time for each",
            spread(figures["many each"], "ms"),
            f"{size.secrets:,} small: {spread(figures['usual each'], 'ms')}",
            f"within 1.3 times: {slower:.2f}",
            slower <= 1.3,
        ),
        *map(cpu, _BUSY),
        memory("many"),
        Row(f"Sweep, {size.large_secrets} Secrets of 900 KiB", spread(figures["large seconds"], "s")),
        memory("large"),
    ]
