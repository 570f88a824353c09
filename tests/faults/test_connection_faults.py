"""The half of the fault matrix in which the controller's connections fail, and a slice of the whole."""

import random
import secrets

import pytest

from tests.faults.matrix import PHASES, SEED, rotate_through, row
from tests.faults.rig import Rig
from tests.support.rotation import GENERATED

QUICK = [
    "cut_management",
    "cut_guest",
    "answer_409",
    "answer_410",
    "answer_429",
    "answer_5xx",
    "lose_replies",
]


@pytest.fixture(scope="module")
async def rig(sandbox, policy_crd):
    async with Rig.start(sandbox, f"connections-{secrets.token_hex(3)}", GENERATED, grace=1) as rig:
        yield rig


async def test_nothing_is_lost_to_a_seeded_choice_of_faults(rig, report):
    choices = [*QUICK, "kill_controller", "kill_apiserver", "scale_to_zero_and_up"]
    await rotate_through(rig, random.Random(SEED).sample(choices, len(PHASES)), report)


@pytest.mark.long
@pytest.mark.parametrize("fault", [*QUICK, "stall_management", "stall_guest"])
async def test_nothing_is_lost_to_this_fault_in_any_phase(rig, fault, report):
    await rotate_through(rig, row(fault), report)
