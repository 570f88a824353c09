"""The steps in which time passes. They have no weight, as a walk puts them in by itself."""

from random import Random

from tests.walks import person, settling
from tests.walks.steps.registry import step

_SEEDS = range(1000)
_PHASES = ("ReadOnlyDeploy", "WritePromote", "Migrating", "Retiring", "Idle")


@step(0, ticks=(1, 1, 1, 2, 2, 3, 5, 16), haste=(1, 2, 3, 8, 8), seed=_SEEDS)
async def wait(world, plane, ticks, haste, seed):
    random = Random(seed)
    for _ in range(ticks):
        await world.tick(random, haste=haste)


@step(0, haste=(2, 4, 8), seed=_SEEDS)
def lag(world, plane, haste, seed):
    """The pods and their clients go on, and the controller does not get a turn."""
    random = Random(seed)
    world.stir(random, haste)
    for pod in plane.pods:
        world.use(pod, random)


@step(0, phase=_PHASES, seed=_SEEDS)
async def wait_for(world, plane, phase, seed):
    random = Random(seed)
    for _ in range(12):
        await world.tick(random, haste=12)
        if plane.status.get("phase") == phase or plane.is_ready:
            return


@step(0, seed=_SEEDS)
async def run_on(world, plane, seed):
    """Until nothing has moved for a while, with every fault left as it is."""
    random, versions = Random(seed), []
    while len(versions) < 24 and versions[-5:] != [world.management.version] * 5:
        versions.append(world.management.version)
        await world.tick(random, haste=12)


@step(0, seed=_SEEDS)
async def settle(world, plane, seed):
    await settling.settle(world, Random(seed))


@step(3)
def do_what_status_asks(world, plane):
    person.attend(world, plane)
