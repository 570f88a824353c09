"""The phases of a rotation, and what starts, interrupts and repairs one."""

from datetime import datetime, timedelta
from random import Random

import pytest

from service.keys.patterns import ESCROW
from tests.oracle import configs
from tests.walks.scenario import (
    GENERATED,
    IDLE,
    MIGRATING,
    PHASES,
    PLAINTEXT,
    PROMOTE,
    READ_ONLY,
    RETIRING,
    by_hand,
    keys_in,
    kms,
    own,
    provider,
)
from tests.walks.world.world import Setup

A, B, C = kms("a"), kms("b"), kms("c")
WHOLE = [READ_ONLY, PROMOTE, MIGRATING, RETIRING, IDLE]


def is_a_delivery(request):
    return request.method == "PATCH" and "/deployments/" in request.path and "dryRun" not in request.query


@pytest.mark.parametrize(
    ("first", "second", "limit", "phases", "left"),
    [
        (A, B, 1, WHOLE, ["b", "a"]),
        (A, B, 0, WHOLE, ["b"]),
        (A, B, 2, [READ_ONLY, PROMOTE, MIGRATING, IDLE], ["b", "a", "plaintext"]),
        (A, PLAINTEXT, 0, WHOLE, ["plaintext"]),
        (GENERATED, {"generated": {"cipher": "aesgcm"}}, 0, WHOLE, ["generated"]),
        (A, kms("a", timeout="9s"), 1, [], ["a", "plaintext"]),
    ],
)
def test_a_change_of_key_goes_through_the_phases_that_it_needs(start, first, second, limit, phases, left):
    it = start(first, previousKeysLimit=limit).edit(second).finish()
    assert (it.phases, it.configured(), it.stored()) == (phases, left, {left[0]})
    assert [event for event in it.events if event in PHASES] == phases


@pytest.mark.parametrize("phase", PHASES[1:])
def test_nothing_moves_while_the_gate_is_shut(start, phase):
    it = start(A).edit(B).until(phase)
    it.world.stir(it.random, 30)
    it.plane.pods[0].delete()
    it.count_afresh().tick(6, frozen=True)
    assert (it.phases, it.deliveries, it.sweeps) == ([], [], 0)
    assert it.says("PodTerminating")


def test_a_target_is_replaced_or_dropped_at_once_during_read_only_deploy(start):
    it = start(A)
    original = it.config
    it.edit(kms("dead")).tick()
    assert it.edit(B).tick(frozen=True).configured() == ["a", "b", "plaintext"]
    assert it.edit(A).tick(frozen=True).config == original
    assert (it.finish().history, it.sweeps) == (["Interrupted", "Interrupted", "Completed"], 0)


def test_an_interrupted_target_that_once_wrote_leaves_only_after_a_sweep(start):
    it = start(A, B, previousKeysLimit=0).edit(A).until(READ_ONLY)
    it.edit(B).finish()
    assert (it.configured(), it.sweeps) == (["b"], 1)


@pytest.mark.parametrize("phase", [PROMOTE, MIGRATING, RETIRING])
def test_a_later_key_waits_its_turn_and_ready_is_not_reported_in_between(start, phase):
    it = start(A).edit(B).until(phase).edit(C).finish()
    assert [rotation["to"]["name"] for rotation in it.status["history"]] == ["c", "b", "a"]
    assert it.history == ["Completed"] * 3


@pytest.mark.parametrize("phase", PHASES[1:])
def test_a_repair_applies_in_any_phase(start, phase):
    it = start(A).edit(B).until(phase).edit(kms("b", timeout="9s")).tick(frozen=True)
    assert (it.phase, b"9s" in it.config) == (phase, True)


def test_a_trigger_replaces_a_generated_key(start):
    it = start(GENERATED)
    before = it.active
    assert it.rotate().finish().active != before
    assert it.history == ["Completed", "Completed"]


def test_a_trigger_only_sweeps_under_a_key_that_is_not_ours_to_replace(start):
    it = start(A)
    before = dict(it.status)
    it.rotate().finish()
    assert (it.deliveries, it.sweeps, "RotationCompleted" in it.events) == ([], 1, False)
    for field in ("history", "keyCreationTime", "lastRotationTime"):
        assert it.status[field] == before[field]


def test_a_schedule_sweeps_under_such_a_key_once_in_each_interval(start):
    it = start(A, every="2d")
    for sweeps in (1, 2):
        assert it.skip(timedelta(days=2)).tick().finish().await_a_check().sweeps == sweeps
    assert it.history == ["Completed"]


def test_a_trigger_outlives_an_interrupted_rotation(start):
    it = start(GENERATED)
    before = it.active
    it.edit(kms("dead"), trigger="q4").until(READ_ONLY)
    assert it.edit(GENERATED).finish().active != before


def test_a_schedule_counts_from_the_last_completion_and_waits_while_scaled_to_zero(start):
    def moment(field):
        return datetime.fromisoformat(it.status[field])

    def scale(replicas):
        it.plane.apply_workload(
            it.plane.workload | {"spec": it.plane.workload["spec"] | {"replicas": replicas}}
        )

    it = start(GENERATED, every="90d")
    before = it.active
    it.skip(moment("nextRotationTime") - it.now - timedelta(minutes=1)).tick()
    assert (it.ready, it.phases) == (True, [])
    scale(0)
    assert it.await_a_check().skip(timedelta(days=5)).tick(2).phases == []
    scale(1)
    assert it.until(READ_ONLY).finish().active != before
    assert it.now - moment("lastRotationTime") < timedelta(minutes=5)
    assert (moment("nextRotationTime") - moment("lastRotationTime")) // timedelta(hours=1) == 90 * 24 - 2


def test_with_a_weekly_window_no_key_gets_older_than_the_schedule(start):
    it = start(GENERATED).edit(every="90d", window={"schedule": "0 2 * * 6", "duration": "4h"}).finish()
    for _ in range(2):
        made = datetime.fromisoformat(it.status["keyCreationTime"])
        it.skip(datetime.fromisoformat(it.status["nextRotationTime"]) - it.now).until(
            READ_ONLY, ticks=2
        ).finish()
        assert timedelta(days=83) < it.now - made < timedelta(days=90)


def test_each_hold_needs_its_own_approval_and_retiring_sweeps_again(start):
    it = start(A).edit(B, holdBefore=[PROMOTE, RETIRING]).settle()
    assert (it.phase, it.reasons) == (READ_ONLY, ["AwaitingApproval"])
    it.approve().settle()
    assert (it.phase, it.reasons, it.history[0], it.sweeps) == (
        MIGRATING,
        ["AwaitingApproval"],
        "Completed",
        1,
    )
    assert it.approve().finish().sweeps == 2
    assert it.edit(A).settle().reasons == ["AwaitingApproval"]


def test_raising_the_limit_brings_keys_back_and_lowering_it_sweeps_first(start):
    it = start(own("a"), own("b"), own("c"), previousKeysLimit=0)
    it.edit(previousKeysLimit=2).finish()
    assert (it.configured(), it.sweeps) == (["c", "b", "a"], 0)
    it.edit(previousKeysLimit=0).finish()
    assert (it.configured(), it.phases, it.sweeps) == (["c"], [MIGRATING, RETIRING, IDLE], 1)


def test_the_last_ten_retired_keys_stay_archived(start):
    it = start(*(own(f"k{number}") for number in range(15)), previousKeysLimit=0)
    assert it.held == {"plaintext", *(f"k{number}" for number in range(4, 15))}


def test_a_key_id_that_changes_in_place_is_swept_once_and_with_no_restart(start):
    it = start(A, setup=Setup(replicas=2))
    it.kms.rotate("a")
    it.await_a_check().finish().await_a_check()
    assert (it.sweeps, it.deliveries, it.key_ids) == (1, [], {"a/2"})


@pytest.mark.parametrize("amid_a_sweep", [False, True])
def test_a_new_version_starts_the_age_again_and_says_when_the_last_stopped_being_needed(start, amid_a_sweep):
    it = start(A, setup=Setup(replicas=2)).skip(timedelta(days=100)).await_a_check()
    rotated = it.world.clock.timestamp()
    if amid_a_sweep:
        it.rotate().amid_the_next_sweep(lambda: it.kms.rotate("a"))
    else:
        it.kms.rotate("a")
        it.until(MIGRATING)
    assert "earlierVersionsNeededUntil" not in it.status
    it.finish().await_a_check().finish()
    latest, first = it.status["history"]
    assert (latest["newVersion"], latest["state"], "newVersion" in first) == (True, "Completed", False)
    times = [
        it.status[each] for each in ("keyCreationTime", "lastRotationTime", "earlierVersionsNeededUntil")
    ]
    assert times == [latest["completionTime"]] * 3
    assert (times[0] > rotated, it.key_ids) == (True, {"a/2"})


def test_without_a_slot_nothing_starts(start):
    it = start(A, setup=Setup(neighbour=True)).take_the_only_slot().edit(B).settle()
    assert (it.reasons, it.phases, it.deliveries) == (["AwaitingSlot"], [], [])


def test_without_a_slot_a_first_contact_writes_nothing(start):
    it = start(setup=Setup(neighbour=True), paused=True).take_the_only_slot().edit(paused=None).settle()
    assert it.says("AwaitingSlot", "limit on rotations")
    assert (it.keyring, it.deliveries) == (None, [])


def test_a_resource_added_under_kms_gets_a_lasting_alias(start):
    it = start(A, previousKeysLimit=0).edit(resources=["secrets", "configmaps"]).finish()
    assert (it.configured(), it.configured("configmaps"), it.stored("configmaps")) == (
        ["a"],
        ["a~2"],
        {"a~2"},
    )
    assert it.edit(kms("a", timeout="9s")).finish().config.count(b"9s") == 2


def test_a_resource_can_leave_a_kms_group_and_its_old_key_ages_out(start):
    it = start(A, resources=["secrets", "configmaps"]).edit(resources=["secrets"]).finish()
    assert (it.configured(), it.configured("configmaps")) == (["a", "plaintext"], ["plaintext", "a"])
    assert it.stored("configmaps") == {"plaintext"}
    assert b"configmaps" not in it.edit(B).finish().config


@pytest.mark.parametrize("limit", [0, 1])
def test_a_warning_tells_that_a_resource_will_be_decrypted(start, limit):
    it = start(A, resources=["secrets", "configmaps"], previousKeysLimit=limit)
    assert "Decrypting" in it.edit(resources=["secrets"]).finish().events


def test_one_wildcard_can_leave_a_kms_key_that_another_keeps(start):
    it = start(A, resources=["*.batch", "*.example.com"], previousKeysLimit=0)
    it.edit(resources=["*.batch"]).finish()
    assert (it.stored("cronjobs.batch"), it.stored("widgets.example.com")) == ({"a"}, {"plaintext"})
    assert b"example.com" not in it.config


def test_narrowing_a_wildcard_under_kms_is_refused_and_the_way_round_works(start):
    it = start(A, resources=["*.*"]).edit(resources=["secrets"]).settle()
    assert it.says("ConfigNotExpressible", "Rotate to a generated key")
    assert (it.phases, it.deliveries) == ([], [])
    it.edit(GENERATED, resources=["*.*"], previousKeysLimit=0).finish()
    it.edit(resources=["secrets"]).finish().edit(A).finish()
    assert [patterns for patterns, _ in configs.sections(it.config)] == [("secrets",), (ESCROW,)]


def test_omitted_resources_keep_what_is_encrypted_and_what_is_exempt(start):
    theirs = by_hand(sections={"configmaps": ["plaintext"], "*.*": ["old", "plaintext"]})
    it = start(A, config=theirs, previousKeysLimit=0)
    assert (it.configured("configmaps"), it.configured("jobs.batch")) == (["plaintext"], ["a"])


def test_adopting_the_wanted_key_needs_no_rotation(start):
    it = start(own("key1"), config=by_hand("key1", "plaintext"))
    assert (it.configured(), it.active, it.history) == (["key1", "plaintext"], "key1", [])


def test_two_groups_may_have_different_keys_of_one_name(start):
    theirs = by_hand(sections={"secrets": [provider("x", "key1")], "configmaps": [provider("y", "key1")]})
    assert {"x", "y"} <= start(GENERATED, config=theirs).held


@pytest.mark.parametrize(("sidecar", "socket"), [("a", "b"), ("b", "a")], ids=["sidecar", "socket"])
def test_two_plugins_that_cannot_share_a_pod_are_refused_before_anything_starts(start, sidecar, socket):
    it = start(kms("a", sidecars=[{"name": "a", "image": "a"}]))
    it.edit(kms("b", socket, sidecars=[{"name": sidecar, "image": "b"}])).settle()
    assert (it.reasons, it.phases, it.deliveries) == (["SidecarConflict"], [], [])


def test_a_revert_is_repaired_at_once_and_forces_a_sweep(start):
    it = start(A)
    ours = it.config
    assert it.revert().tick(frozen=True).config == ours
    assert (it.finish().sweeps, it.deliveries, it.history) == (1, [ours], ["Completed"])


def test_a_retiring_that_was_never_delivered_sweeps_again(start):
    it = start(A).edit(B).until(MIGRATING)
    it.loses = is_a_delivery
    it.until(RETIRING).restart_controller().count_afresh()
    it.loses = lambda request: False
    assert (it.finish().sweeps, it.history) == (1, ["Completed", "Completed"])


def test_a_promotion_that_was_never_delivered_needs_the_gate_again(start):
    it = start(own("a")).edit(own("b")).until(READ_ONLY)
    it.loses = is_a_delivery
    it.until(PROMOTE).restart_controller().count_afresh()
    it.loses = lambda request: False
    it.plane.pods[0].delete()
    assert (it.tick(frozen=True).phase, it.deliveries) == (READ_ONLY, [])
    assert (it.finish().configured(), it.history) == (["b", "a"], ["Completed", "Completed"])


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("lost", [True, False])
def test_a_lost_or_older_keyring_loses_no_key(start, phase, lost):
    it = start(GENERATED, previousKeysLimit=0)
    older = it.keyring
    it.rotate().finish().rotate().until(phase)
    it.restore_keyring(None if lost else older).finish()
    assert all(it.active.encode() in value.data for value in it.guest.etcd.of("secrets"))


def test_a_pod_that_attests_an_unknown_config_stops_everything(start):
    it = start(GENERATED)
    (pod,) = it.plane.pods
    pod.process.config += b"# from elsewhere\n"
    it.rotate().tick(3, frozen=True)
    assert it.says("UnknownConfig", f"{pod.name} has loaded a config")
    assert (it.phases, it.deliveries) == ([], [])


@pytest.mark.parametrize("old", [A, own("a")])
def test_backing_out_of_a_kms_key_is_not_taken_for_a_new_key_id(start, old):
    it = start(old).edit(B).until(READ_ONLY).edit(old).finish()
    assert (it.phases, it.history, it.sweeps) == ([IDLE], ["Interrupted", "Completed"], 0)


KEYS = {"plaintext": PLAINTEXT, "generated": GENERATED, "x": own("x"), "a": A, "b": B}
RESOURCES = ["secrets", "configmaps", "cronjobs.batch", "widgets.example.com"]


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.long) for n in range(12, 120))]
)
def test_any_sequence_of_wishes_at_any_pace_keeps_the_invariants_and_ends_on_the_last(start, seed):
    it, random, asked = start(seed=seed), Random(seed), []
    for _ in range(random.randint(1, 5)):
        label = random.choice(list(KEYS))
        resources = random.sample([*RESOURCES, "*.", "*.batch", "*.*"], random.randint(0, 3))
        it.edit(KEYS[label], resources=resources or None, previousKeysLimit=random.randint(0, 2))
        it.tick(random.randint(1, 6))
        asked += resources
    if not it.settle().ready:
        assert it.reasons == ["ConfigNotExpressible"]
        assert any("*" in pattern for pattern in asked)
        return
    for resource in RESOURCES if resources else ():
        covered = any(configs.covers(pattern, resource) for pattern in resources)
        assert {key.partition("~")[0] for key in it.stored(resource)} == {label if covered else "plaintext"}


def test_a_sweeps_own_mark_is_not_taken_for_a_restore(start):
    it = start(kms("a"), previousKeysLimit=0, resources=["secrets"])
    it.edit(resources=["configmaps"]).until(READ_ONLY, frozen=True).edit(resources=["secrets"]).finish()
    it.edit(own("b")).finish()
    assert (it.sweeps, [keys_in(config) for config in it.deliveries]) == (1, [["a", "b"], ["b", "a"], ["b"]])


def test_ready_and_swept_are_withdrawn_while_the_guest_cannot_be_checked(start):
    it = start(own("a"))
    it.plane.pods[0].stop()
    it.tick(20, frozen=True)
    ready = it.condition("Ready")
    assert (ready["status"], ready["reason"]) == ("Unknown", "NoAPIServer")
    assert [each["swept"] for each in it.status["resources"]] == [False]
    assert it.finish().deliveries == []


@pytest.mark.parametrize(
    "wish",
    [{}, {"key": own("c")}, {"trigger": "again"}, {"resources": ["secrets", "configmaps"]}],
    ids=["none", "a key", "a trigger", "a resource"],
)
def test_while_a_key_is_retired_the_data_is_up_to_date_only_if_no_more_is_asked_for(start, wish):
    it = start(own("a"), previousKeysLimit=0).edit(own("b")).until(RETIRING)
    it.edit(**wish).tick(frozen=True)
    assert (it.phase, it.condition("EtcdDataEncryptionUpToDate")["status"]) == (RETIRING, str(not wish))
