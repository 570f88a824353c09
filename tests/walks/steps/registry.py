from collections.abc import Callable
from typing import NamedTuple

KINDS = {}


class Kind(NamedTuple):
    take: Callable
    weight: float
    draw: Callable
    sequel: str  # the kind of step that often comes soon after, as a mistake's undoing does
    suits: Callable  # whether it is likely to do anything in a setup


class Step(NamedTuple):
    name: str
    arguments: dict

    def __str__(self):
        return " ".join([self.name, *(f"{name}={value!r}" for name, value in self.arguments.items())])

    def take(self, world):
        """The steps that let time pass return something to await."""
        return KINDS[self.name].take(world, world.tenants[0], **self.arguments)


def step(weight=1, drawn=None, sequel="", suits=lambda setup: True, **choices):
    """Each argument is one of its `choices`, unless `drawn` makes them all."""

    def from_choices(random):
        return {name: random.choice(options) for name, options in choices.items()}

    def register(function):
        KINDS[function.__name__] = Kind(function, weight, drawn or from_choices, sequel, suits)
        return function

    return register


def has_a_kms(setup):
    return setup.key == "kms"


def is_static(setup):
    return setup.kind == "StaticPod"


def is_hosted(setup):
    return setup.kind == "HostedControlPlane"


def has_a_workload(setup):
    return not is_static(setup)


def has_a_policy_and_a_workload(setup):
    return not (is_static(setup) or is_hosted(setup))


def has_escrow(setup):
    return setup.escrow


def has_escrow_and_a_workload(setup):
    return has_escrow(setup) and has_a_workload(setup)


def has_a_neighbour(setup):
    return setup.neighbour


def encrypts_cron_jobs(setup):
    return has_a_policy_and_a_workload(setup) and bool({"cronjobs.batch", "*.*"} & set(setup.resources))


def draw(random, names):
    (name,) = random.choices(names, [KINDS[each].weight for each in names])
    return draw_a(random, name)


def draw_a(random, name):
    return Step(name, KINDS[name].draw(random))
