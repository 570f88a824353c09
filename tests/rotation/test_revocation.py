"""A revoked key is rotated away from, swept, dropped and forgotten, and never comes back unnoticed."""

import base64
import json
from dataclasses import replace

import msgspec
import pytest

from service.api.blockers import Reason
from service.keys import keyring
from service.keys.canary import Mark
from service.keys.key import Key
from service.keys.keyring import Phase
from service.keys.recovery import restore
from service.rotation.gate import Verdict
from service.rotation.status import Announced
from tests.rotation.simulation import GENERATED, START, Simulation, kms, local

A, B, C = local("a"), local("b"), local("c")


def through(*keys, **intent):
    simulation = Simulation().want(**intent)
    for key in keys:
        assert simulation.want(key).settle().settled
    return simulation


def revoking(simulation, *names):
    return simulation.want(revoked_keys=frozenset(names)).settle()


def holds(simulation, key):
    return base64.b64encode(key.secret) in keyring.encode(simulation.ring) + simulation.revision.config


def reasons(step):
    return [blocker.reason for blocker in step.blockers]


@pytest.mark.parametrize("limit", [0, 1, 10])
def test_a_generated_key_that_writes_is_replaced_and_forgotten_whatever_the_limit(limit):
    simulation = through(GENERATED, previous_keys_limit=limit)
    leaked = simulation.ring.keys[simulation.ring.active]
    assert revoking(simulation, leaked.name).settled
    assert simulation.phases == [*list(Phase)[1:], Phase.IDLE]
    assert (simulation.sweeps, holds(simulation, leaked)) == (1, False)
    assert json.loads(keyring.encode(simulation.ring))["version"] == keyring.FORMAT_VERSION


@pytest.mark.parametrize("phase", list(Phase)[1:])
@pytest.mark.parametrize("which", ["old", "new"])
def test_either_key_of_a_rotation_can_be_revoked_in_any_phase(phase, which):
    simulation = through(GENERATED, previous_keys_limit=0)
    before = simulation.ring.active
    ring = simulation.want(trigger="again").until(phase).ring
    leaked = ring.keys[before if which == "old" else ring.target or ring.active]
    assert revoking(simulation, leaked.name).settled
    assert not holds(simulation, leaked)


def test_forgetting_a_key_brings_no_older_one_back_under_the_limit():
    simulation = through(A, B)
    assert revoking(simulation, "a").settled
    assert (simulation.names(), simulation.rollouts) == (["b"], 1)
    simulation.want(C, previous_keys_limit=2).settle()
    assert simulation.names() == ["c", "b"]


def test_a_retired_key_is_forgotten_after_a_sweep_and_with_no_restart():
    simulation = through(A, B, C)
    assert revoking(simulation, "a").settled
    assert (simulation.sweeps, simulation.rollouts, holds(simulation, A)) == (1, 0, False)


@pytest.mark.parametrize(
    "doubt",
    [
        {"gate_open": False},
        {"reads_all": False},
        {"lacks_key": True},
        {"canary": True, "mark": None},
        {"canary": True, "mark": Mark("older", keys=(A.id,))},
    ],
    ids=str,
)
def test_a_key_is_not_forgotten_while_etcd_may_have_gone_back(doubt):
    simulation = through(A, B, previous_keys_limit=1).want(revoked_keys=frozenset("a"))
    simulation.until(Phase.RETIRING).until(Phase.IDLE)
    simulation.ring = msgspec.structs.replace(simulation.ring, mark="last/2")
    step = simulation.decide(**doubt)
    assert A.id in step.ring.keys
    assert not step.settled
    assert (A.id in step.ring.entry("secrets").configured) == ("lacks_key" in doubt)
    assert A.id not in simulation.decide(canary=True, mark=Mark("last", 2)).ring.keys


def test_the_users_own_key_goes_on_writing_with_a_stall_until_they_give_another():
    simulation = through(A)
    (blocker,) = revoking(simulation, "a").blockers
    assert (blocker.reason, "goes on writing" in blocker.message) == (Reason.KEY_REVOKED, True)
    assert simulation.names()[0] == "a"
    assert simulation.want(B).settle().settled
    assert not holds(simulation, A)


@pytest.mark.parametrize("again", [A, Key("aescbc", secret=A.secret), Key("secretbox", secret=A.secret)])
def test_its_bytes_are_refused_under_any_name_or_cipher_after_the_spec_has_been_reverted(again):
    simulation = through(A, B)
    revoking(simulation, "a")
    assert reasons(simulation.want(again, revoked_keys=frozenset()).settle()) == [Reason.KEY_REVOKED]
    assert not holds(simulation, A)


def test_the_same_bytes_under_another_cipher_are_revoked_with_it():
    twin = Key("secretbox", "twin", A.secret)
    simulation = through(A, twin, B, previous_keys_limit=5)
    assert revoking(simulation, "a").settled
    assert not holds(simulation, A)


def test_taking_the_name_out_again_calls_nothing_off():
    simulation = through(A, B).want(revoked_keys=frozenset("a"))
    simulation.step()
    assert revoking(simulation).settled
    assert not holds(simulation, A)


def test_no_limit_and_no_keep_brings_it_back():
    simulation = through(A, B)
    revoking(simulation, "a")
    step = simulation.want(revoked_keys=frozenset(), previous_keys_limit=9, keep_keys=frozenset("a")).settle()
    assert ("revoked" in step.blockers[0].message, holds(simulation, A)) == (True, False)


def test_an_import_leaves_it_out_unless_told_and_then_it_only_reads_until_a_sweep():
    simulation = through(A)
    export = simulation.ring
    revoking(simulation.want(B), "a")
    assert A.id not in restore(simulation.ring, export, START).keys

    before, simulation.ring = simulation.ring, restore(simulation.ring, export, START, with_revoked=True)
    assert "RevokedKeyReturned" in [each.reason for each in Announced.of(before).news(simulation.ring)]
    simulation.step()
    assert simulation.names()[:2] == ["b", "a"]
    assert simulation.settle().settled
    assert not holds(simulation, A)


def test_a_keyring_that_is_rebuilt_from_a_later_export_keeps_the_revocation():
    simulation = through(A, B)
    earlier = simulation.ring
    revoking(simulation, "a")
    simulation.ring = restore(earlier, simulation.ring, START)
    assert revoking(simulation).settled
    assert not holds(simulation, A)


def test_a_reverted_config_that_writes_with_it_is_read_swept_and_never_followed():
    simulation = through(A).want(B).until(Phase.READ_ONLY_DEPLOY)
    old = simulation.revision
    revoking(simulation, "a")
    simulation.revert_to(old)
    simulation.stored["secrets"].add(A.id)
    simulation.step()
    assert simulation.names()[:2] == ["b", "a"]
    assert simulation.settle().settled
    assert not holds(simulation, A)


def test_a_kms_key_goes_with_its_aliases_and_its_key_id_is_refused_under_a_new_name():
    simulation = through(kms("a"))
    simulation.want(resources=("secrets", "configmaps")).settle()
    assert "a~2" in [key.name for key in simulation.ring.keys.values()]
    simulation.want(kms("b"), revoked_keys=frozenset("a")).until(Phase.READ_ONLY_DEPLOY)
    same = Verdict(True, config_hash=simulation.found.hash, key_ids={"a": "one", "b": "one"})
    step = simulation.decide(verdict=same)
    assert (step.ring.phase, reasons(step)) == (Phase.READ_ONLY_DEPLOY, [Reason.KEY_REVOKED])
    assert simulation.decide(verdict=replace(same, key_ids={"a": "one", "b": "two"})).deliver
    assert simulation.settle().settled
    assert {key.base.name for key in simulation.ring.keys.values()} == {"", "b"}
