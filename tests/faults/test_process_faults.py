"""The half of the fault matrix in which something dies or fills up. Each rotation is to a new KMS key."""

import secrets

import pytest

from tests.faults.faults import QUOTA
from tests.faults.matrix import rotate_through, row
from tests.faults.rig import Rig

pytestmark = pytest.mark.long

REPLICAS = {
    "kill_controller": 1,
    "kill_kms_plugins": 1,
    "scale_to_zero_and_up": 1,
    "fill_etcd": 1,
    "compact_between_pages": 1,
    "kill_apiserver": 2,
}


@pytest.fixture(scope="module")
async def rig(sandbox, policy_crd):
    key, flags = {"kms": sandbox.kms_key("first")}, [f"--quota-backend-bytes={QUOTA}"]
    async with Rig.start(sandbox, f"processes-{secrets.token_hex(3)}", key, grace=1, etcd_flags=flags) as rig:
        yield rig


@pytest.mark.parametrize("fault", REPLICAS)
async def test_nothing_is_lost_to_this_fault_in_any_phase(rig, fault, report):
    await rig.guest.scale(REPLICAS[fault])
    await rig.guest.settled()
    await rotate_through(rig, row(fault), report, key=rig.plane.kms(fault.replace("_", "-")))
