"""Imports, kept keys, and keys that share a name, with no I/O."""

from datetime import timedelta

import pytest

from service.api.blockers import Blocked, Reason
from service.keys import config, keyring
from service.keys.canary import Mark
from service.keys.key import PLAINTEXT, Key, Kms
from service.keys.keyring import Phase
from service.keys.plugins import Plugins
from service.keys.recovery import rescue_config, restore
from service.keys.revision import NO_CONFIG, FoundConfig, Revision, for_reload, short
from service.rotation.adoption import Server
from service.rotation.intent import Schedule
from tests.rotation.simulation import GENERATED, Simulation, kms, local


def through(*keys, limit=0):
    simulation = Simulation().want(previous_keys_limit=limit)
    for key in keys:
        simulation.now += timedelta(days=1)
        assert simulation.want(local(key) if isinstance(key, str) else key).settle().settled
    return simulation


def names(ring):
    return [key.name or "plaintext" for key in ring.providers()["secrets"]]


def held_before_promotion(*earlier):
    simulation = through(*earlier).want(local("new"), hold_before=frozenset({Phase.WRITE_PROMOTE}))
    simulation.settle()
    return simulation


@pytest.mark.parametrize("earlier", [(), ("old",)])
def test_an_export_from_the_hold_writes_with_its_target_once_the_control_plane_is_rebuilt(earlier):
    simulation = held_before_promotion(*earlier)
    simulation.ring = restore(None, simulation.ring, simulation.now)
    simulation.revert_to(None)
    step = simulation.decide(gate_open=False, servers=[Server("pod", "", working=False)])
    assert (names(step.ring), step.deliver) == (["new", *earlier, "plaintext"], True)


def test_an_import_does_not_pass_a_hold_while_the_apiservers_work():
    simulation = held_before_promotion("old")
    simulation.ring = restore(None, simulation.ring, simulation.now)
    (blocker,) = simulation.settle().blockers
    assert (blocker.reason, simulation.names()[0]) == (Reason.AWAITING_APPROVAL, "old")


def test_an_import_after_a_fresh_start_or_a_rollback_says_which_key_writes():
    export = through("a", "b")
    for ring in (Simulation().step(gate_open=False).ring, through("a").ring):
        merged = restore(ring, export.ring, export.now)
        assert names(merged)[0] == "b"
        assert merged.keys.keys() >= ring.keys.keys()


def test_a_second_import_brings_back_a_key_that_was_retired_meanwhile():
    export, simulation = through("a").ring, through("a", "b")
    assert names(restore(simulation.ring, export, simulation.now))[:2] == ["b", "a"]


def test_a_kept_key_outlasts_any_number_of_rotations_and_costs_the_archive_nothing():
    keys = [f"k{number}" for number in range(26)]
    export, simulation = through(*keys[:12]).ring, through(*keys)
    (blocker,) = simulation.want(keep_keys=frozenset({"k11"})).settle().blockers
    assert blocker.reason is Reason.KEY_NOT_FOUND
    simulation.ring = restore(simulation.ring, export, simulation.now)
    assert simulation.settle().settled
    assert simulation.names() == ["k25", "k11"]
    assert {key.name for key in simulation.ring.keys.values()} >= set(keys[15:])
    for number in range(12):
        simulation.want(local(f"later{number}")).settle()
    assert simulation.names() == ["later11", "k11"]


def test_a_rendered_export_reads_all_that_it_holds_but_a_retired_kms_key():
    ring = through(kms("dead"), "a", "b").ring
    assert [key.name for key in config.parse(rescue_config(ring))["secrets"]] == ["b", "a", ""]


def test_a_pod_on_a_lost_config_is_recognised_only_if_its_keys_are_held():
    simulation = held_before_promotion("old")
    export = simulation.ring
    simulation.want(hold_before=frozenset()).settle()
    pod = Server("pod", short(simulation.found.hash))
    simulation.ring = restore(None, export, simulation.now)
    step = simulation.decide(gate_open=False, configs=[], servers=[pod], carries=lambda revision: False)
    assert names(step.ring)[0] == "new"
    simulation.ring = restore(None, through("old").ring, simulation.now)
    with pytest.raises(Blocked, match="cannot be found"):
        simulation.decide(gate_open=False, configs=[], servers=[pod], carries=lambda revision: False)


def test_a_config_newer_than_the_keyring_is_followed_and_an_older_one_is_not():
    simulation = through("a")
    plaintext = config.digest(config.write({}))
    for serial, writes in ((simulation.ring.serial + 3, "plaintext"), (1, "a"), (0, "a")):
        found = FoundConfig(plaintext, {"secrets": (PLAINTEXT,)}, serial=serial)
        seen = {"configs": [found], "servers": [Server("pod", short(plaintext))], "carries": lambda it: False}
        ring = simulation.decide(gate_open=False, **seen).ring
        assert (names(ring)[0], ring.serial > serial) == (writes, True)


def test_a_reinstalled_workload_gets_the_write_key_first_and_no_rotation():
    simulation = through(GENERATED)
    before = simulation.ring
    simulation.revert_to(None)
    ring = simulation.decide(gate_open=False, configs=[NO_CONFIG]).ring
    assert (ring.entry("secrets").write, ring.history) == (before.active, before.history)


def v1(socket):
    return Key("kms", "vault", kms=Kms(f"unix:///{socket}", api_version="v1", shares_name=socket == "old"))


def sockets(ring, resource="secrets"):
    return [key.kms.endpoint[8:] for key in ring.providers()[resource] if key.kms]


def test_one_v1_name_on_two_sockets_is_two_keys_also_after_a_round_trip():
    simulation = Simulation({"secrets": (v1("new"), v1("old")), "configmaps": (v1("old"),)})
    ring = keyring.decode(keyring.encode(simulation.decide(gate_open=False).ring))
    assert (sockets(ring), sockets(ring, "configmaps")) == (["new", "old"], ["old"])
    with pytest.raises(Blocked, match="reloads its config"):
        for_reload(ring)


def test_a_v2_key_with_the_name_of_a_v1_key_gets_an_alias():
    simulation = Simulation({"secrets": (v1("old"),)}).want(kms("vault"), previous_keys_limit=0)
    assert simulation.settle().settled
    assert simulation.names() == ["vault~2"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(kms("a"), Key("kms", "a", kms=Kms("unix:///other"))), (local("a"), Key("aescbc", "a", b"x" * 32))],
)
def test_a_config_with_another_key_under_a_name_in_use_is_refused(ours, theirs):
    simulation = through(ours)
    simulation.revert_to(Revision(config.write({"secrets": (theirs,)})))
    with pytest.raises(Blocked) as refusal:
        simulation.decide()
    assert refusal.value.blocker.reason is Reason.KEY_NAME_COLLISION


def test_a_revert_to_the_socket_from_before_a_repair_is_no_collision():
    simulation = through(kms("a"))
    earlier = simulation.revision
    simulation.want(Key("kms", "a", kms=Kms("unix:///moved")))
    simulation.step(plugins=Plugins(dead=frozenset("a")))
    simulation.settle()
    simulation.revert_to(earlier)
    assert sockets(simulation.decide(gate_open=False).ring) == ["moved"]


def test_a_kms_key_comes_back_only_if_a_read_fails_and_the_restored_mark_points_to_it():
    simulation = through(kms("dead"), kms("a"), kms("b"), "c", "d")
    simulation.ring = keyring.replace(simulation.ring, mark="last/1")
    step = simulation.decide(gate_open=False, mark=Mark("older", keys=(kms("a").id,)))
    assert (names(step.ring), step.ring.sweep_owed) == (["d"], True)
    step = simulation.decide(gate_open=False, mark=Mark("older", keys=(kms("a").id,)), lacks_key=True)
    assert names(step.ring) == ["d", "c", "b", "a", "plaintext"]
    assert names(simulation.decide(gate_open=False, lacks_key=True).ring) == ["d", "c", "plaintext"]
    assert simulation.decide(mark=Mark("last", 1)).settled


def test_a_sweep_under_an_unchanged_key_or_key_id_is_no_new_key():
    simulation = Simulation().want(kms("a"), schedule=Schedule(timedelta(days=9)))
    simulation.key_ids = {"a": "1"}
    simulation.settle()
    due, born = simulation.intent.schedule.due(simulation.ring), simulation.now
    for key, key_id in (("a", "1"), ("b", "1")):
        simulation.now += timedelta(days=10)
        simulation.key_ids = {"a": "1", key: key_id}
        simulation.want(kms(key)).step()
        simulation.step()
        simulation.key_ids = {key: key_id}
        assert simulation.want(kms(key)).settle().settled
        ring = simulation.ring
        assert (simulation.intent.schedule.due(ring), ring.keys[ring.active].created) == (due, born)
    simulation.key_ids = {"b": "2"}
    simulation.settle()
    assert simulation.ring.key_since == simulation.now


@pytest.mark.parametrize(
    ("unserved", "reason"), [(["secret"], "ResourceNotServed"), (None, "GuestUnreachable")]
)
def test_nothing_is_decrypted_while_a_wanted_resource_may_be_misspelt(unserved, reason):
    simulation = through("a").want(resources=("secret",))
    step = simulation.decide(unserved=unserved)
    assert (step.ring, step.blockers[0].reason) == (simulation.ring, reason)
    assert simulation.decide(unserved=[]).ring.decrypting() == ["secrets"]
