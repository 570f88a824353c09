"""A large sweep keeps its progress while pods and leaders come and go, but not across a restore."""

import secrets

import pytest

from service.kube.resources import DEPLOYMENTS
from tests.faults.rig import Rig
from tests.support import canary, eventually
from tests.support.rotation import GENERATED

pytestmark = pytest.mark.long

SECRETS = 2500


@pytest.fixture(scope="module")
async def rig(sandbox, policy_crd):
    async with Rig.start(sandbox, f"churn-{secrets.token_hex(3)}", GENERATED) as rig:
        rig.pods.page_sizes.clear()
        await rig.plane.traffic.seed(SECRETS - len(rig.plane.traffic))
        yield rig


def patches(rig):
    return sum(seen.method == "PATCH" and "/secrets/" in seen.path for seen in rig.pods.requests)


async def sweep(rig, interruptions):
    """Rotates, calling each interruption while the sweep stands still at that share of the Secrets."""
    rig.reset()
    rig.pods.requests.clear()
    completions = rig.completions
    await rig.policy.set(rotation={"trigger": secrets.token_hex(4)})
    for share, interrupt in interruptions.items():
        await eventually(lambda share=share: patches(rig) >= share * SECRETS, timeout=300, interval=0.02)
        rig.pods.stall()
        assert rig.completions == completions
        await interrupt(rig)
        rig.pods.heal()
    status = await rig.policy.ready(timeout=400)
    assert (rig.completions, rig.early) == (completions + 1, [])
    assert await rig.plane.stored_under() == {f"secretbox:{status['activeKey']['name']}": SECRETS}
    return patches(rig) / SECRETS


async def replace_the_pod(rig):
    await rig.guest.delete_pod(rig.guest.pods()[0].name)
    await rig.guest.settled()


async def annotate_the_workload(rig):
    patch = {"metadata": {"annotations": {"example.com/note": "edited"}}}
    await rig.sandbox.client.patch(DEPLOYMENTS, rig.guest.namespace, "kube-apiserver", patch)


async def replace_the_controller(rig):
    await rig.controller.kill()
    await rig.start_controller()


async def test_a_pod_replaced_after_each_fifth_costs_at_most_half_a_sweep(rig, report):
    cost = await sweep(rig, dict.fromkeys((0.2, 0.4, 0.6, 0.8), replace_the_pod))
    report(f"churn: {cost:.2f} patches for each of {SECRETS} Secrets, with the pod replaced four times")
    assert cost <= 1.5


@pytest.mark.parametrize("change", [annotate_the_workload, replace_the_controller])
async def test_a_sweep_goes_on_from_where_it_was_if_we(rig, change):
    assert await sweep(rig, {0.7: change}) <= 1.5


async def test_a_restore_starts_the_sweep_again_and_says_why(rig):
    backup = await rig.guest.snapshot()

    async def restore(rig):
        await rig.guest.restore(backup)
        await rig.guest.settled()

    assert await sweep(rig, {0.4: restore}) >= 1.3
    await canary.event(rig.plane, "SweepRestarted", "restore")
