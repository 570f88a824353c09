"""Values that turn up under a key that does not write."""

import pytest

from tests.walks.scenario import IDLE, MIGRATING, PROMOTE, by_hand, kms, own
from tests.walks.world.world import Setup


@pytest.mark.parametrize("seen_by", ["the same process", "the next"])
def test_only_what_is_read_after_the_last_sweep_brings_another(start, seen_by):
    it = start(own("a"), own("b"), previousKeysLimit=2)
    history = it.status["history"]
    assert it.await_a_check().sweeps == 0
    it.plane.pods[0].stop()
    assert it.await_a_check().sweeps == 0
    if seen_by == "the next":
        it.plane.pods[0].stop()
    it.store(it.under("a")).await_a_check().finish()
    assert (it.phases, it.stored(), it.status["history"]) == ([MIGRATING, IDLE], {"b"}, history)


def test_a_retired_kms_key_comes_back_only_if_it_was_read_since_and_a_read_has_failed(start):
    it = start(kms("c"), kms("a"), previousKeysLimit=0, setup=Setup(reloads=True))
    value = it.guest.etcd.values["secrets", "default/idle"]
    it.edit(kms("b")).finish().count_afresh()
    it.plane.pods[0].process.reads["kms", "a", "secrets", "a/1"] += 1  # as if on an old config for a moment
    it.store(value.data).until(lambda: it.deliveries)
    assert it.configured() == ["b", "a", "plaintext"]


def test_a_retired_kms_key_stays_out_if_it_was_read_since_and_no_read_has_failed(start):
    it = start(kms("a"), kms("b"), previousKeysLimit=0, setup=Setup(reloads=True))
    it.plane.pods[0].process.reads["kms", "a", "secrets", "a/1"] += 1
    it.await_a_check().finish()
    assert (it.sweeps, it.deliveries) == (1, [])


def test_plaintext_can_be_put_back_by_a_keyring_that_has_never_known_it(start):
    it = start(own("a"), config=by_hand("a"))
    it.store(it.under("plaintext")).until(lambda: it.deliveries)
    assert it.configured() == ["a", "plaintext"]
    assert it.finish().stored() == {"a"}


@pytest.mark.parametrize("evidence", ["mark", "counts", "a failed read"])
def test_a_restored_keyring_does_not_give_up_a_target_that_has_written_since(start, evidence):
    it = start(own("a")).edit(own("new"), holdBefore=[PROMOTE]).settle()
    backup, value = it.back_up(), it.under("new")
    if evidence == "mark":
        it.approve().finish().restore_workload(backup).restore_keyring(backup.keyring)
        it.world.stir(it.random, 30)
        for process in it.guest.processes:
            process.reads.clear()
    elif evidence == "counts":
        it.store(value)
    it.edit(own("another")).until(lambda: it.deliveries)
    if evidence == "a failed read":
        assert "new" not in it.configured()
        it.store(value).count_afresh().until(lambda: it.deliveries)
    assert "new" in it.configured()
    assert it.edit(holdBefore=None).finish().stored() == {"another"}
