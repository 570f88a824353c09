"""Re-encrypting small Secrets, beside the other ways to do it, while a client of the guest reads."""

from collections import defaultdict
from pathlib import Path

from benchmarks import machine, migrators, observing, rig
from benchmarks.figures import Figures, Row, alternating, p99, ratio, spread
from benchmarks.sizes import Sizes
from benchmarks.stale import StaleGuest
from service.kube.resources import SECRETS

CONTENDERS = {
    "Planekeeper": StaleGuest.sweep,
    "bare loop": migrators.bare_loop,
    "StorageVersionMigrator": migrators.storage_version_migrator,
    "kubectl": migrators.kubectl,
}
_CLOSE = ("Planekeeper", "bare loop")


async def measure(size: Sizes, directory: Path) -> Figures:
    figures: Figures = defaultdict(list)
    async with rig.cluster(directory) as launcher:
        guest = await StaleGuest.start(launcher, *migrators.APISERVER_FLAGS)
        controller = await rig.start_controller(launcher)
        await machine.quiet(controller.process)
        client = guest.server.client
        await client.create(SECRETS, "kube-public", {"metadata": {"name": "read"}})
        more = size.close_rounds - size.rounds
        for name in (*alternating(list(CONTENDERS), size.rounds), *alternating(_CLOSE[::-1], more)):
            await guest.fill(size.secrets)
            before = controller.process.cpu_seconds()
            async with observing.probing(lambda: client.get(SECRETS, "kube-public", "read"), 0.02) as reads:
                figures[name].append(await CONTENDERS[name](guest))
            figures[f"{name} client p99"].append(p99(reads))
            if name == "Planekeeper":
                figures["cpu"].append(controller.process.cpu_seconds() - before)
            await guest.assert_swept()
    return figures


def rows(size: Sizes, figures: Figures) -> list[Row]:
    def beside(name: str, what: str, target: str, least: float, ours: str = "") -> Row:
        speed = ratio(figures[name], figures["Planekeeper"])
        return Row(
            what, ours, f"{name} {spread(figures[name], 's')}", f"{target}: {speed:.2f}", speed >= least
        )

    ours, bare = (figures[f"{name} client p99"] for name in _CLOSE)
    what = f"Sweep, {size.secrets:,} Secrets of 1 KiB"
    return [
        beside("bare loop", what, "0.9 times its speed or more", 0.9, spread(figures["Planekeeper"], "s")),
        beside("kubectl", "…", "3 times its speed or more", 3),
        beside("StorageVersionMigrator", "…", "faster", 1),
        Row("… our CPU", spread(figures["cpu"], "s")),
        Row(
            "… a guest client's p99",
            spread(ours, "ms"),
            f"bare loop {spread(bare, 'ms')}",
            "no worse",
            ratio(ours, bare) <= 1,
        ),
    ]
