"""What other people's Pods and Secrets cost: half in namespaces with no policy, half in another shard's."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import machine, planes, rig
from benchmarks.figures import Figures, Row, spread
from benchmarks.sizes import Sizes
from service.cli.run import CONTROLLERS
from service.kube.resources import ENCRYPTION_POLICIES
from tests.support.rotation import policy_body

_OURS = 10  # control planes in the shard
_TARGET_MIB = 5


async def measure(size: Sizes, directory: Path) -> Figures:
    figures: Figures = defaultdict(list)
    async with rig.cluster(directory) as launcher, planes.silent_server() as port:
        sandbox = launcher.sandbox
        made = await planes.Planes.create(sandbox, port)
        planes.end_rollouts()

        async def restart(state: str) -> None:
            for _ in range(size.rounds):
                shard = "--watch-label-selector=shard!=other"
                controller = await launcher.start(CONTROLLERS, [], args=[planes.UNVERIFIED, shard])
                await machine.quiet(controller.process)
                assert (await controller.metrics()).value("planekeeper_ready") == _OURS
                figures[state].append(machine.peak_mib(controller.process))
                await controller.stop()

        await planes.store(
            sandbox, (pair for each in range(_OURS) for pair in made.plane(planes.name_of(each)))
        )
        await restart("alone")
        foreign = planes.merged(policy_body(), {"metadata": {"labels": {"shard": "other"}}})
        namespaces = map(
            planes.unrelated_name, range(0, size.neighbours // planes.UNRELATED_PER_NAMESPACE, 2)
        )
        policies = (planes.stored(ENCRYPTION_POLICIES, each, "main", foreign) for each in namespaces)
        await planes.store(sandbox, (*made.unrelated(size.neighbours), *policies))
        await restart("among")
    return figures


def rows(size: Sizes, figures: Figures) -> list[Row]:
    more = [each - median(figures["alone"]) for each in figures["among"]]
    return [
        Row(
            f"Peak memory added by {size.neighbours:,} Pods and as many Secrets that are not ours",
            spread(more, "MiB"),
            f"without them: {spread(figures['alone'], 'MiB')}",
            f"{_TARGET_MIB} MiB or less",
            median(more) <= _TARGET_MIB,
        )
    ]
