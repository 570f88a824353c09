from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.api.blockers import Blocked, Blocker, Reason
from service.keys import config
from service.keys.key import PLAINTEXT, Generated, Key, Kms, Plugin
from service.keys.keyring import Phase
from service.keys.recovery import restore
from service.rotation.adoption import Server
from service.rotation.gate import Verdict
from service.rotation.intent import Schedule
from tests.rotation.simulation import GENERATED, RESOURCES, Simulation, kms, local

IDLE, READ_ONLY, PROMOTE, MIGRATING, RETIRING = Phase


def on(key, **intent):
    simulation = Simulation().want(key, **intent)
    assert simulation.settle().settled
    return simulation


def refusal(simulation):
    step = simulation.decide()
    assert (step.ring, step.deliver, step.settled) == (simulation.ring, False, False)
    return step.blockers[0]


def states(simulation):
    return [rotation.state for rotation in simulation.ring.history]


@pytest.mark.parametrize(
    ("first", "second", "limit", "phases", "left"),
    [
        (kms("a"), kms("b"), 1, [READ_ONLY, PROMOTE, MIGRATING, RETIRING, IDLE], ["b", "a"]),
        (kms("a"), kms("b"), 0, [READ_ONLY, PROMOTE, MIGRATING, RETIRING, IDLE], ["b"]),
        (kms("a"), kms("b"), 2, [READ_ONLY, PROMOTE, MIGRATING, IDLE], ["b", "a", "plaintext"]),
        (kms("a"), PLAINTEXT, 0, [READ_ONLY, PROMOTE, MIGRATING, RETIRING, IDLE], ["plaintext"]),
        (GENERATED, Generated("aesgcm"), 0, [READ_ONLY, PROMOTE, MIGRATING, RETIRING, IDLE], ["generated"]),
        (kms("a"), kms("a", timeout="9s"), 1, [IDLE], ["a", "plaintext"]),
    ],
)
def test_a_change_of_key_goes_through_the_phases_that_it_needs(first, second, limit, phases, left):
    simulation = on(first, previous_keys_limit=limit)
    assert simulation.want(second).settle().settled
    assert (simulation.phases, simulation.names()) == (phases, left)


@pytest.mark.parametrize("phase", [READ_ONLY, PROMOTE, MIGRATING, RETIRING])
def test_nothing_moves_while_the_gate_is_shut(phase):
    simulation = on(kms("a")).want(kms("b")).until(phase)
    shut = Verdict(blockers=(Blocker(Reason.POD_TERMINATING, "old is terminating"),))
    step = simulation.decide(verdict=shut, swept=True)
    assert (step.ring, step.deliver, step.sweep, step.blockers) == (
        simulation.ring,
        False,
        False,
        shut.blockers,
    )


def test_a_target_is_replaced_or_dropped_at_once_during_read_only_deploy():
    simulation = on(kms("a"))
    original = simulation.revision
    simulation.want(kms("dead")).step()
    simulation.want(kms("b")).step(gate_open=False)
    assert simulation.names() == ["a", "b", "plaintext"]
    simulation.want(kms("a")).step(gate_open=False)
    assert simulation.revision == original
    assert simulation.settle().settled
    assert (states(simulation), simulation.sweeps) == (["Interrupted", "Interrupted", "Completed"], 0)


def test_an_interrupted_target_that_once_wrote_leaves_only_after_a_sweep():
    simulation = on(kms("a"), previous_keys_limit=0)
    simulation.want(kms("b")).settle()
    simulation.want(kms("a")).step()
    simulation.want(kms("b")).settle()
    assert (simulation.names(), simulation.sweeps) == (["b"], 1)


@pytest.mark.parametrize("phase", [PROMOTE, MIGRATING, RETIRING])
def test_a_later_key_waits_its_turn_and_ready_is_not_reported_in_between(phase):
    simulation = on(kms("a")).want(kms("b")).until(phase).want(kms("c"))
    simulation.settle()
    assert [rotation.to.name for rotation in simulation.ring.history] == ["c", "b", "a"]
    assert simulation.phases.count(IDLE) == 1


@pytest.mark.parametrize("phase", [READ_ONLY, PROMOTE, MIGRATING, RETIRING])
def test_a_repair_applies_in_any_phase(phase):
    simulation = on(kms("a")).want(kms("b")).until(phase)
    step = simulation.want(kms("b", timeout="9s")).step(gate_open=False)
    assert step.deliver
    assert (step.ring.phase, b"9s" in step.revision.config) == (phase, True)


def test_a_trigger_replaces_a_generated_key_and_sweeps_any_other():
    generated, fixed = on(GENERATED), on(kms("a"))
    before = generated.ring.active
    for simulation in (generated, fixed):
        simulation.want(trigger="q4").settle()
        assert states(simulation) == ["Completed", "Completed"]
    assert generated.ring.active != before
    assert (fixed.rollouts, fixed.sweeps) == (0, 1)


def test_a_trigger_outlives_an_interrupted_rotation():
    simulation = on(GENERATED)
    before = simulation.ring.active
    simulation.want(kms("dead"), trigger="q4").step()
    simulation.want(GENERATED).settle()
    assert simulation.ring.active != before


def test_a_schedule_counts_from_the_last_completion_and_waits_while_scaled_to_zero():
    simulation = on(GENERATED, schedule=Schedule(timedelta(days=90)))
    simulation.now += timedelta(days=90, seconds=-1)
    assert simulation.decide().settled
    simulation.now += timedelta(seconds=1)
    assert simulation.decide(scaled_to_zero=True).ring.phase is IDLE
    simulation.settle()
    assert simulation.intent.schedule.due(simulation.ring) == simulation.now + timedelta(days=90)


def test_a_fleet_on_one_schedule_is_spread_over_an_hour():
    ring = on(GENERATED).ring
    delays = [Schedule.parse("90d", f"tenant-{n}/main").due(ring) - ring.rotated_at for n in range(200)]
    minutes = {(delay - timedelta(days=90)) // timedelta(minutes=1) for delay in delays}
    assert minutes <= set(range(60))
    assert len(minutes) > 40


def test_each_hold_needs_its_own_approval_and_retiring_sweeps_again():
    simulation = on(kms("a")).want(kms("b"), hold_before=frozenset({PROMOTE, RETIRING}))
    (first,) = simulation.settle().blockers
    assert simulation.ring.phase is READ_ONLY
    (second,) = simulation.want(approvals=frozenset({first.approval})).settle().blockers
    assert (simulation.ring.phase, states(simulation)[0], simulation.sweeps) == (MIGRATING, "Completed", 1)
    assert simulation.want(approvals=frozenset({first.approval, second.approval})).settle().settled
    assert simulation.sweeps == 1
    (again,) = simulation.want(kms("a")).settle().blockers
    assert again.reason is Reason.AWAITING_APPROVAL


def test_raising_the_limit_brings_keys_back_and_lowering_it_sweeps_first():
    simulation = on(local("a"), previous_keys_limit=0)
    for name in "bc":
        simulation.want(local(name)).settle()
    simulation.want(previous_keys_limit=2).settle()
    assert (simulation.names(), simulation.sweeps) == (["c", "b", "a"], 0)
    simulation.want(previous_keys_limit=0).settle()
    assert (simulation.names(), simulation.phases) == (["c"], [MIGRATING, RETIRING, IDLE])


def test_the_last_ten_retired_keys_stay_archived():
    simulation = Simulation().want(previous_keys_limit=0)
    for number in range(15):
        simulation.want(local(f"k{number}")).settle()
    assert {key.name for key in simulation.ring.keys.values()} == {"", *(f"k{n}" for n in range(4, 15))}


def test_a_key_id_that_changes_in_place_is_swept_once():
    simulation = Simulation().want(kms("a"))
    simulation.key_ids = {"a": "1"}
    simulation.settle()
    simulation.key_ids = {"a": "2"}
    assert simulation.decide(gate_open=False).settled
    simulation.settle()
    assert (simulation.sweeps, simulation.rollouts, simulation.ring.key_ids) == (1, 0, {"a": "2"})


def test_without_a_slot_nothing_starts_and_a_first_contact_writes_nothing():
    step = on(kms("a")).want(kms("b")).decide(may_start=False)
    assert (step.deliver, step.settled, step.blockers[0].reason) == (False, False, Reason.AWAITING_SLOT)
    with pytest.raises(Blocked, match="limit on rotations"):
        Simulation().decide(may_start=False)


def test_a_resource_added_under_kms_gets_a_lasting_alias():
    simulation = on(kms("a"), previous_keys_limit=0)
    simulation.want(resources=("secrets", "configmaps")).settle()
    assert (simulation.names(), simulation.names("configmaps")) == (["a"], ["a~2"])
    simulation.want(kms("a", timeout="9s")).settle()
    assert simulation.revision.config.count(b"9s") == 2


def test_a_resource_can_leave_a_kms_group_and_its_old_key_ages_out():
    simulation = on(kms("a"), resources=("secrets", "configmaps"))
    simulation.want(resources=("secrets",)).settle()
    assert (simulation.names(), simulation.names("configmaps")) == (["a", "plaintext"], ["plaintext", "a"])
    simulation.want(kms("b")).settle()
    assert b"configmaps" not in simulation.revision.config


def test_one_wildcard_can_leave_a_kms_key_that_another_keeps():
    simulation = on(kms("a"), resources=("*.batch", "*.example.com"), previous_keys_limit=0)
    simulation.want(resources=("*.batch",)).settle()
    assert (simulation.names("jobs.batch"), simulation.names("widgets.example.com")) == (["a"], [])


def test_narrowing_a_wildcard_under_kms_is_refused_and_the_way_round_works():
    simulation = on(kms("a"), resources=("*.*",))
    assert "Rotate to a generated key" in refusal(simulation.want(resources=("secrets",))).message
    simulation.want(GENERATED, resources=("*.*",), previous_keys_limit=0).settle()
    simulation.want(resources=("secrets",)).settle()
    simulation.want(kms("a")).settle()
    assert config.parse(simulation.revision.config).keys() == {"secrets"}


def test_omitted_resources_keep_what_is_encrypted_and_what_is_exempt():
    simulation = Simulation({"pods": (PLAINTEXT,), "*.*": (local("old"), PLAINTEXT)})
    simulation.want(kms("a"), previous_keys_limit=0).settle()
    assert (simulation.names("pods"), simulation.names("jobs.batch")) == (["plaintext"], ["a"])


def test_adopting_the_wanted_key_needs_no_rotation():
    simulation = Simulation({"secrets": (local("key1"), PLAINTEXT)})
    simulation.want(Key("aescbc", secret=local("key1").secret)).settle()
    assert (simulation.names(), simulation.ring.history) == (["key1", "plaintext"], ())


def test_two_groups_may_have_different_keys_of_one_name():
    other = Key("aescbc", "key1", b"x" * 32)
    simulation = Simulation({"secrets": (local("key1"),), "configmaps": (other,)})
    simulation.settle()
    assert {local("key1").id, other.id} <= simulation.ring.keys.keys()


def test_a_new_key_with_the_name_of_another_is_refused():
    assert "use a different key" in refusal(on(local("a")).want(Key("aescbc", "a", b"x" * 32))).message


@pytest.mark.parametrize("clash", ["sidecar", "socket"])
def test_two_plugins_that_cannot_share_a_pod_are_refused_before_anything_starts(clash):
    def key(name):
        sidecar = {"name": "plugin" if clash == "sidecar" else name, "image": name}
        return Key("kms", name, kms=Kms(f"unix:///{name * (clash != 'socket')}", plugin=Plugin((sidecar,))))

    assert refusal(on(key("a")).want(key("b"))).reason is Reason.SIDECAR_CONFLICT


def test_a_revert_is_repaired_at_once_and_forces_a_sweep():
    simulation = on(kms("a"))
    ours, running = simulation.revision, simulation.found
    simulation.revert_to(None)
    assert simulation.step(gate_open=False, old_pods=[running]).revision == ours
    simulation.settle()
    assert (simulation.sweeps, simulation.rollouts, states(simulation)) == (1, 0, ["Completed"])


def test_a_retiring_that_was_never_delivered_sweeps_again():
    simulation = on(kms("a")).want(kms("b")).until(MIGRATING)
    simulation.step()
    assert simulation.step(crash_before_delivery=True).ring.phase is RETIRING
    simulation.settle()
    assert (simulation.sweeps, states(simulation)) == (1, ["Completed", "Completed"])


def test_a_promotion_that_was_never_delivered_needs_the_gate_again():
    simulation = on(kms("a")).want(kms("b")).until(READ_ONLY)
    assert simulation.step(crash_before_delivery=True).ring.phase is PROMOTE
    step = simulation.step(gate_open=False)
    assert (step.ring.phase, step.deliver) == (READ_ONLY, False)
    simulation.settle()
    assert (simulation.names(), states(simulation)) == (["b", "a"], ["Completed", "Completed"])


@pytest.mark.parametrize("phase", list(Phase))
@pytest.mark.parametrize("lost", [True, False])
def test_a_lost_or_older_keyring_loses_no_key(phase, lost):
    simulation = on(GENERATED, previous_keys_limit=0)
    backup = simulation.ring
    simulation.want(trigger="1").settle()
    simulation.want(trigger="2").until(phase)
    simulation.ring = None if lost else backup
    assert simulation.settle().settled
    assert simulation.stored["secrets"] == {simulation.ring.active}


def test_an_unknown_attested_hash_stops_everything():
    with pytest.raises(Blocked, match="pod-1 has loaded a config"):
        on(GENERATED).decide(servers=[Server("pod-1", "other")])


def test_importing_a_backup_only_adds_keys():
    elsewhere, here = on(local("theirs")), on(local("ours"))
    merged = restore(here.ring, elsewhere.ring, here.now)
    assert merged.keys.items() >= here.ring.keys.items()
    assert [key.name for key in merged.providers()["secrets"]] == ["ours", "theirs", ""]
    assert restore(merged, elsewhere.ring, here.now) == merged


KEYS = [PLAINTEXT, GENERATED, Generated("aesgcm"), local("x"), kms("a"), kms("b")]
PATTERNS = [*RESOURCES, "*.", "*.batch", "*.*"]
wishes = st.tuples(
    st.sampled_from(KEYS),
    st.none() | st.lists(st.sampled_from(PATTERNS), min_size=1, max_size=3, unique=True).map(tuple),
    st.integers(0, 2),
    st.integers(1, 6),
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(wishes, min_size=1, max_size=5))
def test_any_sequence_of_wishes_at_any_pace_keeps_the_invariants_and_ends_on_the_last(sequence):
    simulation = Simulation()
    try:
        for key, resources, limit, steps in sequence:
            simulation.want(key, resources=resources, previous_keys_limit=limit)
            for _ in range(steps):
                simulation.step()
        blockers = simulation.settle().blockers
    except Blocked as blocked:
        blockers = [blocked.blocker]
    if blockers:
        assert [each.reason for each in blockers] == [Reason.CONFIG_NOT_EXPRESSIBLE]
        assert any("*" in pattern for _, resources, _, _ in sequence for pattern in resources or ())
        return
    ring = simulation.ring
    for resource in RESOURCES if resources else ():
        covered = {resource, f"*.{resource.partition('.')[2]}", "*.*"} & set(resources)
        (stored,) = simulation.stored[resource]
        assert ring.keys[stored].base.id == (ring.active if covered else PLAINTEXT.id)


@pytest.mark.parametrize(("old", "key_ids"), [(kms("a"), {"a": "one"}), (local("a"), {})])
def test_backing_out_of_a_kms_key_is_not_taken_for_a_new_key_id(old, key_ids):
    simulation = Simulation().want(old)
    simulation.key_ids = key_ids
    simulation.settle()
    simulation.want(kms("b")).until(READ_ONLY).want(old)
    simulation.key_ids = key_ids | {"b": "two"}
    assert simulation.step().ring.phase is IDLE
    assert states(simulation) == ["Interrupted", "Completed"]
