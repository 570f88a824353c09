"""Takes steps on a sandbox of its own, and then lets it settle."""

import anyio

from service.sandbox import Sandbox
from service.sandbox.waiting import task_group
from tests.chaos import settling
from tests.chaos.steps import KINDS
from tests.chaos.world.world import NAMESPACE, World
from tests.support.controller import Launcher

_WAIT_FOR_SECONDS = {"Rollout": 45, "Reload": 90}


class Run:
    def __init__(self, setup, steps, *, seconds=None):
        """It takes all of `steps`, or as many as begin within `seconds`."""
        self._setup, self._steps, self._seconds = setup, steps, seconds
        self.taken = 0

    async def take(self, directory):
        """Returns what was seen. Raises the oracle's Violation."""
        async with (
            Sandbox.start(directory) as sandbox,
            Launcher(sandbox, NAMESPACE) as launcher,
            task_group() as tasks,
        ):
            return await anyio.to_thread.run_sync(
                lambda: self._walk(World(self._setup, sandbox, launcher, tasks))
            )

    def _walk(self, world):
        start, last = world.time, None
        for step in self._steps:
            if self._seconds is not None and world.time - start > self._seconds:
                break
            self.taken, last = self.taken + 1, step.name
            world.trace.say(f"{self.taken}. {step}")
            if step.name in _TIME:
                _TIME[step.name](world, **step.arguments)
            else:
                world.act(KINDS[step.name].take, **step.arguments)
                world.look()
        if last != "settle":
            world.trace.say("The faults stop.")
            settling.settle(world)
        clients, judge = world.plane.guest.clients, world.judge
        return (
            f"{self.taken} steps in {world.time / 60:.1f} minutes, {clients.reads:,} reads, "
            f"{clients.writes:,} writes, and {judge.looks:,} looks that saw {judge.servers_seen:,} apiservers"
        )


def _wait_for(world, phase):
    plane = world.plane
    seconds = _WAIT_FOR_SECONDS[plane.spec["delivery"]["mode"]]
    world.wait(seconds, until=lambda: plane.status.get("phase") == phase or plane.is_ready)


def _lag(world, seconds):
    """The pods and their clients go on, and the controller does not get a turn."""
    with world.controller.frozen():
        world.wait(seconds)


_TIME = {"wait": World.wait, "wait_for": _wait_for, "lag": _lag, "settle": settling.settle}
