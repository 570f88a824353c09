"""An upgrade from the last release: its code and chart make the keyrings, and this one takes them over."""

import subprocess

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG
from tests.support import canary, eventually
from tests.support.controller import ROOT

RELEASE = "fd7000b"

pytestmark = pytest.mark.long


async def test_an_upgrade_restarts_nothing_needs_no_approval_and_keeps_a_hold(
    make_plane, start_controller, namespace, tmp_path
):
    subprocess.run(f"git -C {ROOT} archive {RELEASE} | tar -x", shell=True, cwd=tmp_path, check=True)
    idle, held = [await make_plane(config=MountedConfig(THEIR_CONFIG)) for _ in range(2)]
    namespaces = [idle.namespace, held.namespace]
    old = await start_controller(namespaces=namespaces, checkout=tmp_path)
    await idle.apply(key=idle.kms(namespace), resources=["secrets", "*.batch"])
    await held.apply(key=held.kms(namespace), rotation={"holdBefore": ["WritePromote"]})
    before = await idle.policy.ready(completed=1)
    hold = await held.policy.blocked("AwaitingApproval")
    await old.stop()
    restarts, swept_at = (
        [await steps.restarts(each) for each in (idle, held)],
        (await idle.keyring()).swept_at,
    )

    controller = await start_controller(namespaces=namespaces, args=canary.OFTEN)

    async def both_know_their_guests():
        return all([(await each.keyring()).guest for each in (idle, held)])

    await eventually(both_know_their_guests)
    await steps.after_another_look(idle, controller)
    assert (await canary.verified(idle.policy, "True"))["history"] == before["history"]
    assert (await idle.keyring()).swept_at == swept_at
    assert (await held.policy.blocked("AwaitingApproval"))["approval"] == hold["approval"]
    assert [await steps.restarts(each) for each in (idle, held)] == restarts

    await held.policy.approve(hold["approval"])
    await held.assert_all_under((await held.policy.ready(completed=1))["activeKey"])
