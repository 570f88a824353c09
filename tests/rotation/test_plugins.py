"""A KMS key's trial, and what becomes of one whose settings or key_id change, or whose plugin is refused."""

import pytest

from tests.oracle import configs
from tests.support.commands import planned
from tests.walks.scenario import GENERATED, IDLE, PROMOTE, READ_ONLY, kms, own
from tests.walks.world.world import Setup

A = kms("a")


def with_sidecar(**fields):
    return kms("a", sidecars=[{"name": "kms", "image": "1", "args": ["--key=a"]} | fields])


def socket_in_force(it):
    return configs.providers(it.config, "secrets")[0].endpoint


def with_a_key_id_that_does_not_decrypt(start, replicas):
    """No client writes meanwhile, so all that is stored can still be read."""
    it = start(A, setup=Setup(replicas=replicas))
    it.world.use = lambda pod, random: None
    it.kms.cannot_decrypt.add(it.kms.rotate("a"))
    return it.until(lambda: it.says("DecryptFailed"))


@pytest.mark.parametrize("resources", [["secrets"], ["*.*"], ["secrets", "*.example.com"]])
def test_the_canarys_sections_are_valid_beside_any_resources_and_are_never_adopted(start, resources):
    it = start(setup=Setup(reloads=True, minor=33), resources=resources).edit(A).until(READ_ONLY)
    assert (b"a~canary" in it.config, b"serial-1-" in it.config) == (True, True)
    it.restore_keyring(None).finish()
    assert {each["resource"] for each in it.status["resources"]} == {"secrets", *resources}
    assert {label.partition("~")[0] for label in it.held} == {"plaintext", "a"}
    assert "a~canary" not in it.held


def test_a_rotation_between_local_keys_has_the_same_configs_with_the_canary(start):
    with_it, without = (
        start(GENERATED, setup=Setup(disabled=off)).rotate().finish() for off in ("", "canary")
    )
    assert with_it.deliveries == without.deliveries != []


def test_a_rotation_that_began_without_the_canary_gets_its_trial_before_the_promotion(start):
    it = start(setup=Setup(disabled="canary")).edit(A).until(READ_ONLY)
    assert b"~canary" not in it.config
    *trial, promotion = it.edit_api_server(canary=None).until(PROMOTE).deliveries
    assert {b"~canary" in config for config in trial} == {True}
    assert b"~canary" not in promotion


@pytest.mark.parametrize(
    ("socket", "decrypts", "like_vault", "applies"),
    [("a2", True, False, True), ("b", True, False, False), ("b", False, True, False)],
    ids=["the same key", "another key_id", "the same key_id and another key"],
)
def test_new_settings_apply_only_if_they_read_the_old_ones_sample_under_one_key_id(
    start, socket, decrypts, like_vault, applies
):
    it, endpoint = start(A, setup=Setup(like_vault=like_vault)), f"unix:///{socket}.sock"
    it.kms.plugins[endpoint].also_decrypts = {"a"} if decrypts else set()
    sample, reading, *_ = it.edit(kms("a", socket)).settle().deliveries
    assert (endpoint.encode() in sample, endpoint.encode() in reading) == (False, True)
    assert configs.providers(reading, "secrets")[0].endpoint == "unix:///a.sock"
    assert (socket_in_force(it) == endpoint, it.says("DecryptFailed")) == (applies, not applies)
    assert b"~canary" not in it.edit(kms("a", socket) if applies else A).finish().config


def test_a_target_that_once_wrote_is_not_promoted_with_settings_that_the_spec_has_given_up(start):
    it = start(kms("a"), own("b"), previousKeysLimit=0).edit(kms("a"), holdBefore=[PROMOTE]).settle()
    assert it.edit(kms("a", "c"), holdBefore=None).finish().stored() == {"a"}
    assert (it.history[:2], it.key("a")["kms"]["endpoint"]) == (
        ["Completed", "Interrupted"],
        "unix:///c.sock",
    )


def test_a_sidecar_that_cannot_stand_beside_its_old_self_needs_approval_unless_the_change_is_harmless(start):
    it = start(with_sidecar()).edit(with_sidecar(image="2")).finish()
    assert (len(it.deliveries), it.sidecars[0]["image"]) == (1, "2")
    it.edit(with_sidecar(args=["--key=b"])).settle()
    assert (it.reasons, it.deliveries) == (["SidecarConflict"], [])
    assert it.approve().finish().sidecars[0]["args"] == ["--key=b"]


def test_settings_that_a_ready_pod_still_runs_come_back_with_no_approval(start):
    it = start(with_sidecar()).edit(with_sidecar(args=["--key=b"])).settle().approve().tick(frozen=True)
    assert it.sidecars[0]["args"] == ["--key=b"]
    it.edit(with_sidecar()).tick(frozen=True)
    assert (it.sidecars[0]["args"], it.tokens) == (["--key=a"], [])


def after_a_sidecars_name_was_used_again(start):
    it = start(with_sidecar(), previousKeysLimit=0)
    backup = it.back_up()
    it.edit(GENERATED).finish().edit(kms("b", sidecars=[{"name": "kms", "image": "1"}])).finish()
    return it, backup


def test_a_restored_keyring_gives_up_a_plugin_whose_name_a_newer_one_has_taken(start):
    it, backup = after_a_sidecars_name_was_used_again(start)
    it.restore_keyring(backup.keyring)
    assert (it.finish().stored(), [each.get("args") for each in it.sidecars]) == ({"b"}, [None])


def test_two_plugins_that_are_both_at_work_and_cannot_share_a_pod_stop_everything(start):
    it, backup = after_a_sidecars_name_was_used_again(start)
    it.restore_workload(backup).start_pods_again()
    it.count_afresh()
    assert it.settle().says("ConfigNotExpressible", "take that config out")
    assert it.deliveries == []


def test_a_lost_keyring_is_no_way_round_the_trial_of_new_settings(start):
    it = start(with_sidecar()).edit(with_sidecar(args=["--key=b"])).restore_keyring(None).settle()
    assert (it.says("SidecarConflict"), it.sidecars[0]["args"]) == (True, ["--key=a"])


@pytest.mark.parametrize("replicas", [1, 2])
def test_nothing_is_swept_under_a_new_key_id_until_it_has_decrypted(start, replicas):
    it = with_a_key_id_that_does_not_decrypt(start, replicas).tick(4)
    assert (it.sweeps, it.guest.etcd.values["secrets", "default/idle"].data.count(b"a/1")) == (0, 1)
    assert bool(it.deliveries) == (replicas == 1), "one pod can read what another wrote, with no restart"
    it.kms.mend()
    assert (it.finish().sweeps, it.key_ids) == (1, {"a/2"})


def test_another_key_is_a_way_out_of_a_key_id_that_does_not_decrypt(start):
    it = with_a_key_id_that_does_not_decrypt(start, 2).edit(GENERATED).finish()
    assert (it.history, it.stored()) == (["Completed", "Interrupted", "Completed"], {"generated"})


@pytest.mark.parametrize(("socket", "same"), [("a2", True), ("b", False)])
def test_a_revoked_key_gives_way_to_one_with_its_key_id_only_if_they_differ(start, socket, same):
    it = start(A, setup=Setup(like_vault=True)).edit(kms("b", socket), revokedKeys=["a"]).settle()
    assert (it.phase, it.reasons) == ((READ_ONLY, ["KeyRevoked"]) if same else (IDLE, []))


@pytest.mark.parametrize("like_vault", [False, True])
def test_without_the_canary_a_key_id_stands_for_a_key_unless_it_is_a_mere_version(start, like_vault):
    it = start(A, setup=Setup(like_vault=like_vault, disabled="canary"))
    assert it.edit(kms("b", "a2"), revokedKeys=["a"]).settle().says("KeyRevoked") != like_vault


@pytest.mark.parametrize("wish", [{"key": kms("new", "c")}, {"keepKeys": ["c"]}], ids=["new", "kept"])
def test_a_plugin_that_a_pod_refuses_stays_out_until_it_is_approved(start, wish):
    it = start(kms("c"), own("a"), setup=Setup(reloads=True), previousKeysLimit=0)
    it.kms.plugins["unix:///c.sock"].alive = False
    assert len(it.edit(**wish).tick().configured()) == 2
    assert (it.settle().configured(), it.reasons, len(it.deliveries)) == (["a"], ["KMSUnhealthy"], 2)
    it.kms.mend()
    assert it.await_a_check().configured() == ["a"]
    assert b"c.sock" in it.approve().finish().config


@pytest.mark.parametrize(
    ("key", "rotates", "restarts"), [(kms("a", "a2"), False, 3), (A, True, 3), (A, False, 0)]
)
def test_a_look_ahead_counts_the_configs_of_each_trial(start, key, rotates, restarts):
    it = start(A).edit(key)
    if rotates:
        it.kms.rotate("a")
        it.plane.pods[0].process.ask_plugins()
    assert planned(it)["restarts"] == restarts
    assert len(it.await_a_check().finish().deliveries) == restarts
