"""Imports, kept keys, restores, and keys that share a name."""

import json
from datetime import timedelta

import pytest
from msgspec.structs import replace

from service.keys import keyring_format, recovery
from service.keys.keyring import Entry
from tests.oracle import configs
from tests.walks.scenario import GENERATED, PLAINTEXT, PROMOTE, READ_ONLY, by_hand, kms, own, provider
from tests.walks.steps import people
from tests.walks.world.plane import CONFIG_PREFIX
from tests.walks.world.world import Setup


def through(start, *labels, **options):
    return start(*map(own, labels), previousKeysLimit=0, **options)


def held_before_promotion(start, *earlier):
    return through(start, *earlier).edit(own("new"), holdBefore=[PROMOTE]).settle()


def lose_the_configs(it):
    for name in it.plane.secrets:
        if name.startswith(CONFIG_PREFIX):
            it.plane.delete("secrets", name)
    return it


def rebuild(it):
    """Only etcd is left. The new apiserver has no config, and so cannot start."""
    with it.meddling():
        it.plane.damaged = True
        it.plane.wipe()
        it.world.furnish(it.plane)
        it.plane.apply_workload(it.plane.manifest)
    return it.edit(it.plane.spec["key"])


def sockets(config, resource="secrets"):
    return [
        key.endpoint.removeprefix("unix:///") for key in configs.providers(config, resource) if key.endpoint
    ]


@pytest.mark.parametrize("earlier", [(), ("old",)])
def test_an_export_from_the_hold_writes_with_its_target_once_the_control_plane_is_rebuilt(start, earlier):
    it = held_before_promotion(start, *earlier)
    export = it.keyring
    rebuild(it.approve().finish()).import_keyring(export).until(lambda: it.deliveries)
    assert it.configured() == ["new", *earlier, "plaintext"]
    assert it.finish().stored() == {"new"}


def test_an_import_does_not_pass_a_hold_while_the_apiservers_work(start):
    it = held_before_promotion(start, "old")
    export = it.keyring
    it.restore_keyring(None).import_keyring(export).settle()
    assert (it.reasons, it.configured()[0]) == (["AwaitingApproval"], "old")


@pytest.mark.parametrize("since", ["fresh start", "rollback"])
def test_an_import_after_a_fresh_start_or_a_rollback_says_which_key_writes(start, since):
    it = through(start, "a")
    older = it.keyring
    export = it.edit(own("b")).finish().keyring
    rebuild(it).edit(GENERATED)
    if since == "rollback":
        it.restore_keyring(older)
    else:
        it.restore_keyring(start().until(READ_ONLY).keyring)
    before = it.held
    it.import_keyring(export).until(lambda: it.deliveries)
    assert it.configured()[0] == "b"
    assert it.held >= before


def test_a_second_import_brings_back_a_key_that_was_retired_meanwhile(start):
    it = through(start, "a")
    export = it.keyring
    assert it.edit(own("b")).finish().import_keyring(export).tick().configured()[:2] == ["b", "a"]


def test_a_kept_key_outlasts_any_number_of_rotations_and_costs_the_archive_nothing(start):
    def rotate_through(labels):
        for label in labels:
            it.edit(own(label)).finish()

    it, labels = through(start, "kept"), [f"k{number}" for number in range(24)]
    name, export = it.active, it.keyring
    rotate_through(labels[:12])
    assert it.edit(keepKeys=[name]).settle().reasons == ["KeyNotFound"]
    assert it.import_keyring(export).finish().configured() == ["k11", "kept"]
    assert it.held >= set(labels[1:12])
    rotate_through(labels[12:])
    assert it.configured() == ["k23", "kept"]


@pytest.mark.parametrize("has_its_keys", [True, False])
def test_a_pod_on_a_lost_config_is_recognised_only_if_its_keys_are_held(start, has_its_keys):
    it = through(start, "old")
    export = it.keyring
    it.edit(own("new"), holdBefore=[PROMOTE]).settle()
    export = it.keyring if has_its_keys else export
    lose_the_configs(it.approve().finish()).restore_keyring(None).import_keyring(export).count_afresh().tick(
        2
    )
    if has_its_keys:
        assert it.configured()[0] == "new"
    else:
        assert (it.says("ConfigUnreadable", "import an export"), it.deliveries) == (True, [])


def test_a_config_that_is_newer_than_the_keyring_is_followed(start):
    it = through(start, "a", setup=Setup(reloads=True))
    older = it.keyring
    it.edit(PLAINTEXT).finish().edit(own("a")).restore_keyring(older).until(lambda: it.deliveries)
    assert it.configured()[0] == "plaintext"


@pytest.mark.parametrize("ago", [0, 1], ids=["the user's", "ours"])
def test_a_config_that_is_older_than_the_keyring_is_not_followed(start, ago):
    it = start(setup=Setup(reloads=True), previousKeysLimit=0).edit(own("a"))
    older = (it.until(READ_ONLY) if ago else it).config
    it.finish().count_afresh().revert(older).until(lambda: it.deliveries)
    assert it.configured()[0] == "a"


def test_a_reinstalled_workload_gets_the_write_key_first_and_no_rotation(start):
    it = through(start, "a")
    history = it.status["history"]
    people.reinstall(it.world, it.plane)
    assert it.tick().configured()[0] == "a"
    assert it.finish().status["history"] == history


def v1(socket):
    return {"kms": {"name": "vault", "endpoint": f"unix:///{socket}.sock"}}


def test_one_v1_name_on_two_sockets_is_two_keys_also_for_the_next_controller(start):
    it = start(config=by_hand(sections={"secrets": ["x", v1("a"), v1("b")], "configmaps": ["x", v1("b")]}))
    it.edit(own("x"), previousKeysLimit=5).finish().restart_controller().edit(own("y")).finish()
    assert (sockets(it.config), sockets(it.config, "configmaps")) == (["a.sock", "b.sock"], ["b.sock"])


def test_one_v1_name_on_two_sockets_is_refused_in_reload(start):
    it = start(config=by_hand("x", v1("a"), v1("b")), setup=Setup(reloads=True)).settle()
    assert "reloads its config" in it.blockers[0]["message"]
    assert it.deliveries == []


def test_a_v2_key_with_the_name_of_a_v1_key_gets_an_alias(start):
    it = start(kms("vault", "b"), config=by_hand("x", v1("a")), previousKeysLimit=0)
    assert it.configured() == ["vault~2"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kms("a"), {"kms": {"apiVersion": "v2", "name": "a", "endpoint": "unix:///b.sock"}}),
        (own("a"), provider("x", "a")),
    ],
)
def test_a_config_with_another_key_under_a_name_in_use_is_refused(start, ours, theirs):
    it = start(ours, config=by_hand("a") if "secretRef" in ours else None)
    it.revert(by_hand(theirs)).tick(2, frozen=True)
    assert (it.reasons, it.deliveries) == (["KeyNameCollision"], [])


def test_a_revert_to_the_socket_from_before_a_repair_is_no_collision(start):
    it = start(kms("a"))
    backup = it.back_up()
    it.edit(kms("a", "a2")).finish().restore_workload(backup).tick(frozen=True)
    assert sockets(it.config) == ["a2.sock"]
    assert it.finish().stored() == {"a"}


def test_after_a_restore_a_kms_key_comes_back_only_if_the_restored_mark_points_to_it(start):
    it = start(kms("c"), kms("a"), previousKeysLimit=0)
    backup = it.back_up()
    for key in (kms("b"), own("x"), own("y")):
        it.edit(key).finish()
    it.restore_etcd(backup).count_afresh().until(lambda: it.deliveries)
    assert it.configured() == ["y", "x", "a", "plaintext"]
    assert (it.finish().configured(), it.stored()) == (["y"], {"y"})


def test_the_kms_key_after_the_marks_comes_back_if_reads_still_fail(start):
    it = start(kms("a"), previousKeysLimit=0).edit(kms("b")).until("Migrating")
    it.store(it.plane.pods[0].process.encrypt("secrets"))
    backup = it.back_up()
    it.finish().edit(own("x")).finish()
    it.restore_etcd(backup).count_afresh().until(lambda: it.deliveries)
    assert (it.configured(), it.stored()) == (["x", "a", "plaintext"], {"a", "b"})
    assert it.until(lambda: "b" in it.configured()).finish().stored() == {"x"}


def test_a_restored_mark_brings_a_sweep_and_no_kms_key_while_no_read_fails(start):
    it = start(kms("a"), previousKeysLimit=0)
    marks = {
        key: (value.data, it.guest.etcd.bodies[key])
        for key, value in it.guest.etcd.values.items()
        if "leases" in key[0]
    }
    it.edit(kms("b")).finish().edit(own("y")).finish().count_afresh()
    for key, mark in marks.items():
        it.guest.etcd.put(*key, *mark)
    it.await_a_check().finish()
    assert (it.sweeps, it.deliveries) == (1, [])


def test_a_failed_read_that_nothing_explains_brings_back_local_keys_only(start):
    it = start(kms("a"), own("x"), own("y"), previousKeysLimit=0)
    it.store(it.under("x")).until(lambda: it.deliveries)
    assert it.configured() == ["y", "x", "plaintext"]


def test_a_sweep_under_an_unchanged_key_or_key_id_is_no_new_key(start):
    def age():
        return it.status["lastRotationTime"], it.status["keyCreationTime"]

    it = start(kms("a"), every="9d")
    born = age()
    assert it.skip(timedelta(days=10)).tick().finish().sweeps == 1
    assert age() == born
    assert it.edit(kms("b", "a2")).finish().active == "b"
    assert age() == born
    it.kms.rotate("a")
    it.await_a_check().finish()
    assert it.status["lastRotationTime"] > "2026-01-11"


@pytest.mark.parametrize("resources", [["secret"], ["secrets", "deployments"]])
def test_a_name_that_no_guest_can_serve_is_refused_before_the_first_encryption(start, resources):
    it = start(resources=resources).settle()
    assert (it.says("ResourceNotServed", resources[-1]), it.keyring, it.deliveries) == (True, None, [])
    assert it.edit(resources=["secrets", "services", "nodes", "endpoints"]).finish().stored() == {"generated"}


def test_such_a_name_is_still_refused_after_a_restore_has_brought_keys_back(start):
    it = through(start, "a")
    backup = it.back_up()
    it.edit(own("b")).finish().edit(resources=["secrets", "configmap"]).restore_etcd(backup)
    it.until(lambda: it.stored() == {"b"}).settle()
    assert (it.ready, it.says("ResourceNotServed", "configmap,")) == (False, True)


def test_nothing_is_decrypted_while_a_wanted_resource_may_be_misspelt(start):
    it = through(start, "a").edit(resources=["secrets.v1"]).settle()
    assert (it.reasons, it.deliveries) == (["ResourceNotServed"], [])
    it.guest.reachable = False
    assert ("GuestUnreachable" in it.edit(resources=["configmaps"]).settle().reasons, it.deliveries) == (
        True,
        [],
    )
    it.guest.reachable = True
    assert it.finish().stored() == {"plaintext"}


def test_an_old_config_that_takes_pooling_waits_for_approval_and_unsays_that_its_key_is_gone(start):
    it = start(kms("c"), resources=["*.*"], previousKeysLimit=0)
    backup = it.back_up()
    it.edit(own("a")).finish().edit(resources=["configmaps"], revokedKeys=["c"]).finish()
    assert [each["name"] for each in it.status["revokedKeys"]] == ["c"]
    it.restore_workload(backup).start_pods_again()
    assert it.settle().says("ConfigNotExpressible", "approve")
    assert not it.status.get("revokedKeys")
    it.guest.oracle.excuse(it.world.time, configs=[it.config])
    assert (it.approve().finish().stored(), it.stored("configmaps")) == ({"plaintext"}, {"a"})


@pytest.mark.parametrize("keys", [["plaintext"], ["x", "plaintext"]])
def test_a_config_for_secrets_alone_is_repaired_under_a_wildcard_with_a_kms_key(start, keys):
    it = start(kms("a"), resources=["*.*"], previousKeysLimit=0)
    it.revert(by_hand(*keys)).finish()
    assert (it.configured(), it.configured("configmaps"), it.stored()) == (["a"], ["a"], {"a"})


def test_an_export_from_before_a_wildcard_with_a_kms_key_can_be_imported(start):
    it = start(kms("a"), resources=["*.*"], previousKeysLimit=0)
    other = start(own("x"))
    export = json.loads(other.keyring) | {"guest": json.loads(it.keyring)["guest"], "serial": 1}
    it.import_keyring(json.dumps(export).encode()).tick()
    assert "x" in it.configured()
    assert it.finish().configured() == ["a"]


def test_a_name_that_is_not_served_is_warned_of_and_can_be_taken_out_again(start):
    it = start(GENERATED).edit(resources=["secrets", "gadgets.exmaple.com"]).finish()
    assert "ResourceNotServed" in it.events
    it.edit(resources=["secrets"]).tick()
    assert "ResourceNotServed" not in it.reasons
    assert it.phase != "Idle"


@pytest.mark.parametrize("reloads", [False, True])
def test_a_config_that_is_put_back_during_a_pause_stalls_it_and_withdraws_each_claim(start, reloads):
    it = start(GENERATED, setup=Setup(reloads=reloads, escrow=True))
    old = it.config
    it.rotate().finish().edit(paused=True).tick().revert(old).tick(2)
    assert (it.condition("Stalled")["reason"], it.deliveries) == ("RevertedWhilePaused", [])
    assert {it.condition(kind)["status"] for kind in ("Verified", "Escrowed")} == {"Unknown"}
    assert not any(each["swept"] for each in it.status["resources"])
    assert len(it.edit(paused=False).finish().stored()) == 1


def test_an_export_whose_write_keys_no_config_could_hold_still_gives_its_keys(start):
    export = keyring_format.decode(start(GENERATED, resources=["*."], previousKeysLimit=0).keyring)
    begun = keyring_format.decode(start().edit(kms("a"), resources=["*.*"]).tick().keyring)
    entry = Entry().reading(begun.target)  # as when it is rebuilt from that config
    ring = replace(begun.interrupted(begun.phase_since), resources={"*.*": entry})
    merged = recovery.restore(ring, export, ring.phase_since)
    assert merged.entry("secrets").write == ring.entry("secrets").write
    assert {export.active, begun.target} <= set(merged.entry("secrets").read)


def test_a_resource_that_only_the_mark_knows_holds_the_sweep_until_its_key_is_imported(start):
    it = through(start, "a", "b")
    older = it.back_up()
    export = it.edit(own("c"), resources=["cronjobs.batch"]).finish().keyring
    lose_the_configs(it.edit(own("b"), resources=["secrets"])).restore_workload(older)
    it.start_pods_again()
    it.restore_keyring(older.keyring).until(lambda: it.says("UnreadableData", "cronjobs")).tick(10)
    it.count_afresh().tick(20)
    assert (it.ready, it.deliveries) == (False, [])
    assert it.import_keyring(export).finish().stored("cronjobs.batch") == {"plaintext"}


def test_an_export_does_not_promote_a_kms_key_that_has_failed_its_trial(start):
    it = through(start, "a")
    it.world.kms.cannot_decrypt.add(("b", 1))
    export = it.edit(kms("b")).until(lambda: it.says("DecryptFailed")).back_up().keyring
    rescue = recovery.rescue_config(keyring_format.decode(export))
    assert [key.kind for key in configs.providers(rescue, "secrets")] == ["aescbc", "kms", "identity"]
    rebuild(it).import_keyring(export).until(lambda: it.says("DecryptFailed"))
    assert (it.configured()[0], it.stored()) == ("a", {"a"})
