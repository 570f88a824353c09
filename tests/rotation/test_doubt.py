"""What goes on while it is in doubt whose the guest is."""

import pytest

from tests.walks.scenario import IDLE, PHASES, PROMOTE, kms, own
from tests.walks.steps import people
from tests.walks.world.management import POLICIES


@pytest.mark.parametrize("phase", PHASES)
def test_in_doubt_nothing_moves_on_but_a_revert_is_repaired(start, phase):
    it = start(own("a")).edit(own("b"))
    if phase != IDLE:
        it.until(phase)
    it.plane.create_namespace()
    it.count_afresh().settle()
    assert (it.phases, it.deliveries, it.sweeps, it.reasons) == ([], [], 0, ["KeyringMoved"])
    assert it.revert().tick(frozen=True).deliveries
    assert it.settle().approve().finish().stored() == {"b"}


@pytest.mark.parametrize(("target", "stays"), [(own("b"), True), (kms("b"), True), (kms("dead"), False)])
def test_in_doubt_a_change_of_mind_drops_no_target_that_works(start, target, stays):
    it = start(own("a")).edit(target, holdBefore=[PROMOTE]).settle()
    configured = it.configured()
    it.plane.create_namespace()
    it.edit(own("a"), holdBefore=None).settle()
    if stays:
        assert it.configured() == configured
        it.approve()
    assert (it.finish().configured(), it.sweeps) == (["a", "plaintext"], int(stays))


def test_a_doubt_is_still_named_while_a_pod_keeps_the_gate_shut(start):
    it = start(own("a")).edit(own("b")).until(PHASES[1])
    it.plane.create_namespace()
    it.until(lambda: it.says("KeyringMoved"))
    people.restart_workload(it.world, it.plane)
    for _ in range(4):
        assert (it.tick(frozen=True).says("KeyringMoved"), it.says("GuestUnreachable")) == (True, False)


def test_a_keyring_that_has_moved_is_ready_while_there_is_nothing_to_do(start):
    it = start(own("a"))
    it.plane.create_namespace()
    assert it.await_a_check().ready


def test_a_keyring_whose_guest_another_has_taken_over_is_not_ready(start):
    it = start(own("a"))
    people.clone(it.world, it.plane)
    twin = it.world.planes["one-copy"]
    twin.apply_policy(twin.spec | {"rotation": {"trigger": "mine"}})
    it.until(lambda: any(each["reason"] == "KeyringMoved" for each in twin.status.get("blockers", ())))
    approval = {
        "planekeeper.io/approve": ",".join(each.get("approval", "") for each in twin.status["blockers"])
    }
    it.world.management.patch(POLICIES, twin.namespace, "main", {"metadata": {"annotations": approval}})
    it.tick(2).await_a_check()
    assert (it.ready, it.says("GuestClaimed")) == (False, True)
