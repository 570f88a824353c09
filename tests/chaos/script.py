"""What a seed stands for: a setup, and steps without end. Neither depends on what happens in the run."""

from random import Random

from tests.chaos.steps import KINDS
from tests.walks.steps import Step
from tests.walks.world.world import Setup

_RESOURCES = ((), ("secrets", "cronjobs.batch"), ("secrets", "configmaps", "widgets.example.com"), ("*.*",))
_STRETCH = (8, 16)  # steps from one rest to the next, not counting the waits
_PHASES = ("ReadOnlyDeploy", "WritePromote", "Migrating", "Retiring", "Idle")
_MOVERS = ("rotate", "rotate", "move_to_a_kms")


def draw_setup(seed, delivery=None):
    random = Random(f"setup {seed}")
    drawn = random.choice(("Rollout", "Reload"))
    return Setup(
        reloads=(delivery or drawn) == "Reload",
        kind=random.choice(("Deployment", "Deployment", "StatefulSet")),
        replicas=2,
        key=random.choice(("generated", "generated", "kms", "kms", "secretRef")),
        resources=random.choice(_RESOURCES),
        previous_keys=random.choice((0, 0, 1)),
        datastore=random.random() < 0.25,
        like_vault=random.random() < 0.5,
        encrypted=random.random() < 0.3,
        escrow=random.random() < 0.8,
    )


def draw_steps(seed):
    random = Random(f"steps {seed}")
    yield _a_wait(random)
    while True:
        sequels = []
        for _ in range(random.randint(*_STRETCH)):
            follows = sequels and random.random() < 0.5
            name = sequels.pop() if follows else random.choices(*_weighted())[0]
            sequels += filter(KINDS.__contains__, [KINDS[name].sequel])
            yield _a(random, name)
            if random.random() < 0.75:
                yield _a_wait(random)
        yield Step("settle", {})
        # So that the next faults meet a rotation, and once in a while the other delivery.
        yield from [_a(random, "switch_delivery"), Step("wait", {"seconds": 20})] * (random.random() < 0.25)
        yield _a(random, random.choice(_MOVERS))
        yield _a_wait(random)


def _weighted():
    names = sorted(KINDS)
    return names, [KINDS[name].weight for name in names]


def _a(random, name):
    return Step(name, KINDS[name].draw(random))


def _a_wait(random):
    return random.choice(
        [Step("wait", {"seconds": random.choice((2, 5, 10, 20, 40))})] * 4
        + [Step("wait_for", {"phase": random.choice(_PHASES)})] * 3
        + [Step("lag", {"seconds": random.choice((4, 10, 20))})]
    )
