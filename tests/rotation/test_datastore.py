"""What etcd's own bytes are held against."""

from datetime import UTC, datetime

import pytest

from service.etcd.values import Refused
from tests.oracle.configs import Provider
from tests.walks.scenario import DATASTORE, GENERATED, IDLE, MIGRATING, RETIRING, by_hand, kms, own, provider
from tests.walks.steps import people
from tests.walks.world import wire
from tests.walks.world.etcd import sealed
from tests.walks.world.management import as_manifest, secret

ERASING = DATASTORE | {"erase": True}
RESOURCES = ["secrets", "*.example.com"]
# No apiserver serves these. The routes are an aggregated server's, which may have a copy of the config.
GADGETS, ROUTES = "gadgets.example.com", "routes.x.io"


def plant(it, resource, data, name="a"):
    it.guest.out_of_sight.add(resource)
    it.guest.etcd.put(resource, name, data, {})
    return it


def under_a_stranger(name):
    return sealed(Provider("aescbc", name, b"x" * 32), None, 1)


def sweeping(start, **spec):
    it = start(own("old"), resources=RESOURCES, previousKeysLimit=0)
    return it.edit(own("new"), **{"datastore": DATASTORE} | spec).until(MIGRATING)


def notes(it):
    return it.status.get("datastore", {}).get("notes", [])


@pytest.mark.parametrize(
    ("resource", "key", "limit", "blocks", "noted"),
    [
        (GADGETS, "new", 0, False, False),
        (GADGETS, "old", 0, True, False),
        (GADGETS, "old", 1, False, True),  # the key stays anyway
        (ROUTES, "old", 0, True, False),
        (ROUTES, "new", 0, False, False),
        (ROUTES, "theirs", 0, False, False),
        (ROUTES, "plaintext", 0, False, False),
        (GADGETS, "lost", 0, False, True),  # unreadable already
        ("serials.canary.planekeeper.io", "old", 0, False, False),
    ],
)
def test_only_what_would_be_stranded_keeps_a_key(start, resource, key, limit, blocks, noted):
    it = sweeping(start, previousKeysLimit=limit)
    plant(it, resource, it.under(key) if key in it.held else under_a_stranger(key)).settle()
    path = "/registry/{2}/{0}/a".format(*resource.partition("."))
    assert (it.says("KeyStillInUse", path), it.ready) == (blocks, not blocks)
    assert ("old" in it.configured(), any(path in note for note in notes(it))) == (
        blocks or bool(limit),
        noted,
    )


@pytest.mark.parametrize("resource", [GADGETS, ROUTES])
@pytest.mark.parametrize("stray", [True, False])
def test_a_value_under_another_key_id_keeps_a_sweep_from_counting(start, resource, stray):
    it = start(kms("a"), resources=RESOURCES, datastore=DATASTORE)
    (server,) = it.guest.processes
    before = server.encrypt(GADGETS)
    it.kms.rotate("a")
    server.ask_plugins()
    plant(it, resource, before if stray else server.encrypt(GADGETS)).until(MIGRATING).settle()
    assert (it.says("KeyStillInUse", "key_id"), it.ready) == (stray, not stray)


def test_a_key_whose_name_begins_with_the_new_ones_is_not_taken_for_it(start):
    keys = [provider("old", "new:1"), "new"]
    it = start(config=by_hand(sections=dict.fromkeys(RESOURCES, keys)), previousKeysLimit=0)
    it.edit(own("new"), datastore=DATASTORE).until(MIGRATING)
    assert plant(it, GADGETS, it.under("old")).settle().says("KeyStillInUse", "new:1")


def test_a_retired_key_that_is_revoked_is_kept_for_an_object_too(start):
    it = sweeping(start).finish()
    plant(it, GADGETS, it.under("old")).edit(revokedKeys=[it.name_of("old")]).settle()
    assert (it.reasons, "old" in it.held) == (["KeyStillInUse"], True)


def test_a_stranded_object_is_named_however_many_other_kinds_there_are(start):
    it = sweeping(start)
    for number in range(1500):
        plant(it, f"kind{number}.example.com", under_a_stranger("lost"))
    plant(it, GADGETS, it.under("old")).until(lambda: it.says("KeyStillInUse", "gadgets"), ticks=5)
    assert len(it.blockers) == 1


@pytest.mark.parametrize(("limit", "blocks"), [(0, True), (5, False)])
def test_an_etcd_that_cannot_be_read_blocks_only_if_something_rests_on_it(start, limit, blocks):
    it = sweeping(start, datastore={"endpoints": ["http://nowhere:2379"]}, previousKeysLimit=limit).settle()
    assert (it.says("DatastoreUnreadable"), it.ready) == (blocks, not blocks)
    assert ("old" in it.configured(), "checkedTime" in it.status.get("datastore", {})) == (True, False)


def test_no_key_leaves_on_a_sweep_without_a_census_of_those_very_keys(start):
    for earlier in ({"previousKeysLimit": 5}, {"datastore": None}):
        it = sweeping(start, **earlier)
        plant(it, GADGETS, it.under("old"))
        it.amid_the_next_sweep(lambda it=it: it.edit(previousKeysLimit=0, datastore=DATASTORE)).settle()
        assert (it.phase, it.reasons) == (MIGRATING, ["KeyStillInUse"])
        it.guest.etcd.delete(GADGETS, "a")
        assert it.until(RETIRING).configured() == ["new"]


@pytest.fixture
def erasures(monkeypatch):
    """When each began."""
    times, erase = [], wire._erase

    async def counted(world, *arguments):
        times.append(world.time)
        return await erase(world, *arguments)

    monkeypatch.setattr(wire, "_erase", counted)
    return times


def test_a_new_datastore_is_tried_at_once_and_erased_only_when_it_has_proven_to_be_the_guests(
    start, erasures
):
    it = start(own("a")).edit(datastore=ERASING).until(MIGRATING, ticks=1)
    assert erasures == []
    it.finish()
    assert (it.phases, len(erasures), "Erased" in it.events) == ([MIGRATING, IDLE], 1, True)
    assert "WAL" in notes(it)[-1]


def test_an_erasure_that_left_something_stalls_and_is_repeated_only_when_asked(start, erasures):
    it = sweeping(start, datastore=ERASING, previousKeysLimit=5)
    plant(it, GADGETS, it.under("old")).settle().await_a_check()
    assert (it.reasons, len(erasures)) == (["ErasureFailed"], 1)
    it.edit(datastore=DATASTORE).finish().edit(datastore=ERASING).settle()
    assert len(erasures) == 2


SHUT = {"schedule": "0 2 * * 6", "duration": "4h"}


def test_the_erasure_after_a_sweep_that_nobody_asked_for_waits_for_the_window(start, erasures):
    it = start(own("a"), datastore=ERASING)
    backup = it.back_up()
    it.edit(own("b")).finish().edit(window=SHUT).finish()
    done = len(erasures)
    it.restore_etcd(backup).until(lambda: it.reasons == ["OutsideWindow"])
    assert (len(erasures), it.stored()) == (done, {"b"})
    it.skip(datetime(2026, 1, 3, 2, tzinfo=UTC) - it.now).finish()
    assert len(erasures) == done + 1


@pytest.mark.parametrize("hold", [[], ["Retiring"]])
def test_the_erasure_after_a_new_key_is_part_of_its_rotation(start, erasures, hold):
    it = start(own("a"), datastore=ERASING, previousKeysLimit=0)
    it.edit(own("b"), holdBefore=hold or None).until(MIGRATING).edit(window=SHUT)
    if hold:
        it.until(lambda: it.tokens).approve()
    it.finish()
    assert len(erasures) == 2


def test_the_erasure_after_a_revocation_waits_for_no_window(start, erasures):
    it = start(own("a"), own("b"), datastore=ERASING)
    it.edit(window=SHUT, revokedKeys=[it.name_of("a")]).finish()
    assert len(erasures) == 3


@pytest.mark.parametrize("hurried", ["by a revocation", "by hand"])
def test_a_rotation_that_passes_the_window_and_is_held_takes_no_erasure_with_it(start, erasures, hurried):
    it = start(GENERATED).edit(window=SHUT, datastore=ERASING)
    it.until(lambda: it.reasons == ["OutsideWindow"])
    wish = {"revokedKeys": [it.active]} if hurried == "by a revocation" else {"trigger": "now"}
    it.edit(holdBefore=["ReadOnlyDeploy"], **wish).annotate("now", "now").settle()
    assert ("AwaitingApproval" in it.reasons, erasures) == (True, [])


def test_credentials_that_were_refused_are_tried_again_once_they_change_and_only_then(start, monkeypatch):
    reach, tried = wire._etcd_at, []

    def with_a_password(world, access):
        tried.append(access.password)
        if access.password == "wrong":
            raise Refused("it does not accept the username and password")
        return reach(world, access)

    def log_in(password):
        it.plane.delete("secrets", "login")
        it.plane.put("secrets", secret("login", {"username": b"root", "password": password}))

    monkeypatch.setattr(wire, "_etcd_at", with_a_password)
    it = start(own("a"))
    log_in(b"wrong")
    it.edit(datastore=DATASTORE | {"secretName": "login"}).until(lambda: notes(it)).await_a_check()
    assert (tried, it.ready, "checkedTime" in it.status["datastore"]) == (["wrong"], True, False)
    log_in(b"right")
    it.until(lambda: "checkedTime" in it.status["datastore"], ticks=10)
    log_in(b"renewed")
    assert (notes(it.await_a_check()), tried) == ([], ["wrong", "right"])


@pytest.mark.parametrize(
    ("endpoints", "flags", "reason"),
    [
        (["http://nowhere:2379"], [], "DatastoreUnreadable"),
        (
            DATASTORE["endpoints"],
            ["--etcd-servers-overrides=batch/cronjobs#http://other:2379"],
            "SweepBlocked",
        ),
        (DATASTORE["endpoints"], ["--etcd-servers-overrides=$(HOST_IP)"], "SweepBlocked"),
    ],
    ids=["the census fails", "the group is in another etcd", "it may be"],
)
def test_only_a_census_that_saw_its_objects_stands_in_for_a_group_that_is_off(
    start, endpoints, flags, reason
):
    it = start(own("old"), resources=["secrets", "cronjobs.batch"])
    workload = as_manifest(it.plane.workload)
    container = workload["spec"]["template"]["spec"]["containers"][0]
    container["command"] += flags
    container["env"] = [{"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}]
    it.plane.apply_workload(workload)
    people.switch_batch_group(it.world, it.plane, on=False)
    it.edit(own("new"), datastore={"endpoints": endpoints}).settle()
    assert (it.reasons, it.ready) == ([reason], False)
    if reason == "SweepBlocked":
        it.guest.out_of_sight.add("cronjobs.batch")
        assert it.approve().settle().ready
