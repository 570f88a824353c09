"""A walk: taken in a world, and shrunk if it ends in a violation."""

import dataclasses
import inspect
import json
import pickle
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio
import pytest

from tests.oracle.violation import Violation
from tests.support.clock import run_virtually
from tests.walks.steps import Step
from tests.walks.world import wire
from tests.walks.world.world import KEYS, Setup, World

_FORMER_KEYS = {
    "generated": {"generated": {"cipher": "aesgcm"}},
    "kms": {"kms": {"name": "kms-c", "endpoint": "unix:///c.sock"}},
}
_at_rest = {}


class Walk(NamedTuple):
    setup: Setup
    steps: list

    def __str__(self):
        return "\n".join([f"{self.setup}", *(f"  {step}" for step in self.steps)])

    def encode(self):
        usual = dataclasses.asdict(Setup())
        setup = {
            name: value for name, value in dataclasses.asdict(self.setup).items() if value != usual[name]
        }
        return json.dumps({"setup": setup, "steps": self.steps})

    @classmethod
    def decode(cls, text):
        body = json.loads(text)
        setup = Setup(**body["setup"] | {"resources": tuple(body["setup"].get("resources", ()))})
        return cls(setup, [Step(*each) for each in body["steps"]])


def take(walk, log=None):
    """Returns the violation that it ends in, if any, and how many steps it took."""
    taken = 0

    async def main(saved):
        nonlocal taken
        async with _running(pickle.loads(saved)) as world:
            world.log = log
            for step in walk.steps:
                taken += 1
                if log:
                    log.stepped(world, step)
                if inspect.isawaitable(going := step.take(world)):
                    await going

    violation = None
    try:
        run_virtually(main, _start(walk.setup))
    except* Exception as errors:
        violation = _as_violation(errors)
    return violation, taken


def _as_violation(error):
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Violation):
        return error
    crash = Violation(f"no {type(error).__name__}", str(error))
    crash.__cause__ = error
    return crash


def _start(setup):
    async def prepare():
        async with _running(World(setup)) as world:
            if setup.managed and setup.former_key:
                await _move_to(world, _FORMER_KEYS[setup.former_key])
            if setup.managed:
                await _move_to(world, KEYS[setup.key])
        return pickle.dumps(world)

    if setup not in _at_rest:
        _at_rest[setup] = run_virtually(prepare)
    return _at_rest[setup]


async def _move_to(world, key):
    plane = world.tenants[0]
    plane.apply_policy(plane.spec | {"key": key})
    await Step("settle", {"seed": 0}).take(world)
    Step("retire_unused_plugins", {}).take(world)


class _Log:
    """The sweeper logs an exception and goes on. Here none may pass."""

    def info(self, *_, **__):
        pass

    def exception(self, *_):
        raise


@asynccontextmanager
async def _running(world):
    with pytest.MonkeyPatch.context() as patch:
        wire.install(patch, world)
        for module in (
            "agent.agent",
            "guest.sweeper",
            "guest.sweep",
            "guest.etcd",
            "reconcilers.encryption.cluster",
        ):
            patch.setattr(f"service.{module}.log", _Log())
        async with anyio.create_task_group() as world.tasks:
            world.start_controller()
            yield world
            world.controller.kill()


def shrink(walk, rule):
    """A walk that breaks the same rule, and from which no step and no oddity of its setup can be left out."""

    def attempt(candidate):
        violation, taken = take(candidate)
        return (
            candidate._replace(steps=candidate.steps[:taken])
            if violation and violation.rule == rule
            else None
        )

    walk, before = attempt(walk) or walk, None
    rests = [number for number, step in enumerate(walk.steps[:-1], 1) if step.name == "settle"]
    tails = (walk._replace(steps=walk.steps[number:]) for number in reversed(rests))
    walk = next(filter(None, map(attempt, tails)), walk)
    while walk != before:
        before = walk
        walk = _with_fewer_steps(walk, attempt)
        while simpler := next(filter(None, map(attempt, _simpler(walk))), None):
            walk = simpler
    return walk


def _with_fewer_steps(walk, attempt):
    size = len(walk.steps) // 2
    while size:
        start = 0
        while start < len(walk.steps):
            if fewer := attempt(walk._replace(steps=walk.steps[:start] + walk.steps[start + size :])):
                walk = fewer
            else:
                start += size
        size //= 2
    return walk


def _simpler(walk):
    all_steps = walk.steps
    for number, step in enumerate(all_steps):
        if step.name == "interrupt":
            yield walk._replace(
                steps=[*all_steps[:number], Step(*step.arguments["by"]), *all_steps[number + 1 :]]
            )
    for field in dataclasses.fields(Setup):
        if getattr(walk.setup, field.name) != field.default:
            yield walk._replace(setup=dataclasses.replace(walk.setup, **{field.name: field.default}))
