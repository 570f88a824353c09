"""What becomes of a KMS key whose settings or key_id change, or whose plugin is refused, with no I/O."""

import hashlib

import pytest

from service.api.blockers import Blocker, Reason
from service.keys.canary import Proof
from service.keys.key import Key, Kms, Plugin
from service.keys.keyring import Phase
from service.keys.plugins import Plugins
from service.keys.revision import FoundConfig, for_rollout
from service.operations.preflight.forecast import Action, forecast
from service.rotation.gate import Verdict
from service.rotation.machine import Observed
from tests.rotation.simulation import GENERATED, Simulation, kms
from tests.rotation.test_recovery import names, through

DENIED = Proof(Blocker(Reason.DECRYPT_FAILED, "denied"))
MOVED = Key("kms", "a", kms=Kms("unix:///moved"))
VERSION_1 = f"sha256:{hashlib.sha256(b'1').hexdigest()}"


def with_sidecar(**fields):
    return kms("a", plugin=Plugin(({"name": "kms", "image": "1", "args": ["--key=a"]} | fields,)))


def in_force(simulation):
    return simulation.ring.keys[simulation.ring.active].kms


def tried(simulation, proof=None, **state):
    return simulation.step(canary=True, proof=proof, plugins=Plugins(simulation.key_ids, **state))


@pytest.mark.parametrize(
    ("proof", "same_key_id", "applies"),
    [(Proof(), True, True), (Proof(), False, False), (DENIED, True, False)],
)
def test_new_settings_apply_only_if_they_read_the_old_ones_sample_under_one_key_id(
    proof, same_key_id, applies
):
    simulation = through(kms("a")).want(MOVED)
    assert b"moved" not in tried(simulation).revision.config
    assert b"moved" in tried(simulation, Proof(sampled=True)).revision.config
    assert in_force(simulation) == kms("a").kms

    step = tried(simulation, proof, same_key_id=same_key_id)
    assert (in_force(simulation).endpoint == "unix:///moved") == applies
    assert (Reason.DECRYPT_FAILED in [each.reason for each in step.blockers]) != applies
    assert not simulation.want(Key("kms", "a", kms=in_force(simulation))).settle().ring.trial


def test_a_sidecar_that_cannot_stand_beside_its_old_self_needs_approval_unless_the_change_is_harmless():
    simulation = through(with_sidecar())
    assert tried(simulation.want(with_sidecar(image="2"))).deliver
    step = tried(simulation.want(wish := with_sidecar(args=["--key=b"])))
    assert (step.blockers[0].reason, step.deliver) == (Reason.SIDECAR_CONFLICT, False)
    tried(simulation.want(approvals=frozenset({step.blockers[0].approval})))
    assert in_force(simulation).plugin == wish.kms.plugin


def test_a_dead_plugin_is_repaired_with_the_gate_shut():
    simulation = through(kms("a")).want(MOVED)
    assert not simulation.step(canary=True, gate_open=False).deliver
    assert simulation.step(canary=True, gate_open=False, plugins=Plugins(dead=frozenset("a"))).deliver


def under(key_id):
    simulation = Simulation().want(kms("a"))
    simulation.key_ids = {"a": key_id}
    simulation.settle()
    return simulation


@pytest.mark.parametrize("across", [True, False])
def test_nothing_is_swept_under_a_new_key_id_until_it_has_decrypted(across):
    simulation = under("1")
    simulation.key_ids, simulation.rollouts = {"a": "2"}, 0
    assert not any(tried(simulation, DENIED, across=across).sweep for _ in range(4))
    assert simulation.rollouts == (0 if across else 1)
    assert [tried(simulation, Proof(), across=across).sweep for _ in range(2)] == [False, True]


def test_another_key_is_a_way_out_of_a_key_id_that_does_not_decrypt():
    simulation = under("1")
    simulation.key_ids = {"a": "2"}
    tried(simulation, DENIED, across=True)
    ring = tried(simulation.want(GENERATED), DENIED, across=True).ring
    assert [each.state for each in ring.history] == ["ReadOnlyDeploy", "Interrupted", "Completed"]


@pytest.mark.parametrize(("comparison", "same"), [(Proof(), True), (DENIED, False)])
def test_a_revoked_key_gives_way_to_one_with_its_key_id_only_if_they_differ(comparison, same):
    simulation = under("default").want(kms("b"), revoked_keys=frozenset("a"))
    simulation.key_ids = {"a": "default", "b": "default"}
    for proof in (None, Proof(), Proof(sampled=True), comparison):
        step = tried(simulation, proof)
    assert step.ring.same_key is same
    assert step.ring.phase is (Phase.READ_ONLY_DEPLOY if same else Phase.WRITE_PROMOTE)


@pytest.mark.parametrize(("key_id", "same"), [("arn", True), (VERSION_1, False)])
def test_without_the_canary_a_key_id_stands_for_a_key_unless_it_is_a_mere_version(key_id, same):
    simulation = under(key_id).want(kms("b"), revoked_keys=frozenset("a"))
    simulation.key_ids = {"a": key_id, "b": key_id}
    simulation.step()
    assert (Reason.KEY_REVOKED in [each.reason for each in simulation.step().blockers]) == same


@pytest.mark.parametrize("wish", [{"key": kms("new")}, {"keep_keys": frozenset({"dead"})}])
def test_a_plugin_that_a_pod_refuses_stays_out_until_it_is_approved(wish):
    simulation = through(kms("dead"), "a")
    reload = {"target_version": "1"}
    assert len(names(simulation.want(**wish).step(**reload).ring)) == 2

    step = simulation.decide(**reload, gate_open=False, plugins=Plugins(refused="The pod refuses it"))
    simulation.ring = step.ring
    simulation.revert_to(step.revision)
    for _ in range(3):
        step = simulation.step(**reload)
        assert (names(step.ring), step.blockers[0].reason) == (["a"], Reason.KMS_UNHEALTHY)
    simulation.want(approvals=frozenset({step.blockers[0].approval}))
    assert [len(names(simulation.step(**reload).ring)) for _ in range(2)][-1] == 2


@pytest.mark.parametrize(
    ("wish", "key_id", "configs"), [(MOVED, "1", 3), (kms("a"), "2", 3), (kms("a"), "1", 0)]
)
def test_a_look_ahead_counts_the_configs_of_each_trial(wish, key_id, configs):
    simulation = under("1").want(wish)
    verdict = Verdict(True, config_hash=simulation.found.hash, key_ids={"a": key_id})
    seen = Observed(simulation.now, [simulation.found], simulation.revision.__eq__, verdict, canary=True)
    ahead = forecast(simulation.intent, simulation.ring, seen, for_rollout, lone=True)
    assert ahead.count(Action.DELIVER) == configs


def test_a_lost_keyring_is_no_way_round_the_trial_of_new_settings():
    simulation = through(with_sidecar()).want(with_sidecar(args=["--key=b"]))
    found = FoundConfig.parse(simulation.revision.config, "", simulation.revision.plugins, serial=3)
    simulation.ring, simulation.found = None, found
    step = simulation.decide(canary=True)
    assert step.revision.plugins == simulation.revision.plugins
    assert Reason.SIDECAR_CONFLICT in [each.reason for each in step.blockers]
