"""A revoked key is rotated away from, swept, dropped and forgotten, and never comes back unnoticed."""

import base64

import pytest

from tests.walks.scenario import GENERATED, IDLE, PHASES, READ_ONLY, RETIRING, bytes_of, kms, own
from tests.walks.steps import people
from tests.walks.world.management import as_manifest, secret

A, B, C = own("a"), own("b"), own("c")
LEAKED = bytes_of("a")


def revoke_a(it, key=None):
    return it.edit(key, revokedKeys=[it.name_of("a")])


def material_of(it, name):
    return base64.b64decode(it.key(name)["secret"])


@pytest.mark.parametrize("limit", [0, 1, 10])
def test_a_generated_key_that_writes_is_replaced_and_forgotten_whatever_the_limit(start, limit):
    it = start(GENERATED, previousKeysLimit=limit)
    name, leaked = it.active, material_of(it, it.active)
    it.edit(revokedKeys=[name]).finish()
    assert (it.phases, it.sweeps, it.holds(leaked)) == ([*PHASES[1:], IDLE], 1, False)
    assert ([each["name"] for each in it.status["revokedKeys"]], "KeyForgotten" in it.events) == (
        [name],
        True,
    )


@pytest.mark.parametrize("phase", PHASES[1:])
@pytest.mark.parametrize("which", ["from", "to"])
def test_either_key_of_a_rotation_can_be_revoked_in_any_phase(start, phase, which):
    it = start(GENERATED, previousKeysLimit=0).rotate().until(phase)
    name = it.status["history"][0][which]["name"]
    leaked = material_of(it, name)
    assert not it.edit(revokedKeys=[name]).finish().holds(leaked)


def test_forgetting_a_key_brings_no_older_one_back_under_the_limit(start):
    it = revoke_a(start(A, B)).finish()
    assert (it.configured(), len(it.deliveries)) == (["b"], 1)
    assert it.edit(C, previousKeysLimit=2).finish().configured() == ["c", "b"]


def test_a_retired_key_is_forgotten_after_a_sweep_and_with_no_restart(start):
    it = revoke_a(start(A, B, C)).finish()
    assert (it.sweeps, it.deliveries, it.holds(LEAKED)) == (1, [], False)


@pytest.mark.parametrize("doubt", ["terminating", "silent", "unreadable", "restored"])
def test_a_key_is_not_forgotten_while_etcd_may_have_gone_back(start, doubt):
    it = start(A)
    backup, value = it.back_up(), it.under("a")
    revoke_a(it.edit(B).finish()).until(RETIRING).until(IDLE)
    assert "a" in it.held
    if doubt == "terminating":
        it.plane.pods[0].delete()
    elif doubt == "silent":
        it.guest.reachable = False
    elif doubt == "unreadable":
        it.store(value)
    else:
        it.restore_etcd(backup)
    it.tick(2, frozen=doubt != "restored")
    assert ("a" in it.held, it.ready) == (True, False)
    assert ("a" in it.configured()) == (doubt in ("unreadable", "restored"))
    it.guest.reachable = True
    assert (it.finish().holds(LEAKED), it.stored()) == (False, {"b"})


@pytest.mark.parametrize("request_part", ["/widgets", "/leases/"], ids=["list", "mark"])
def test_a_key_is_not_forgotten_while_the_guest_cannot_be_listed_or_its_mark_read(start, request_part):
    it = start(A, B, resources=["secrets", "widgets.example.com"])  # no counter vouches for a custom resource
    revoke_a(it).until(RETIRING).until(IDLE)
    it.loses = lambda request: request_part in request.path
    assert ("a" in it.tick(3).held, it.ready) == (True, False)
    it.loses = lambda request: False
    assert not it.finish().holds(LEAKED)


def test_the_users_own_key_goes_on_writing_with_a_stall_until_they_give_another(start):
    it = revoke_a(start(A)).settle()
    assert it.says("KeyRevoked", "goes on writing")
    assert it.configured()[0] == "a"
    assert not it.edit(B).finish().holds(LEAKED)


@pytest.mark.parametrize(("name", "cipher"), [("own-a", "aescbc"), ("copy", "aescbc"), ("copy", "secretbox")])
def test_its_bytes_are_refused_under_any_name_or_cipher_after_the_spec_has_been_reverted(start, name, cipher):
    it = revoke_a(start(A, B)).finish()
    it.edit({"secretRef": {"name": name, "cipher": cipher}}, revokedKeys=None)
    it.plane.put("secrets", secret(name, {"key": LEAKED}))
    assert (it.settle().reasons, it.holds(LEAKED)) == (["KeyRevoked"], False)


def test_the_same_bytes_under_another_cipher_are_revoked_with_it(start):
    it = start(A, previousKeysLimit=5)
    name = it.active
    it.edit(own("a", "secretbox")).finish().edit(B).finish()
    assert it.configured().count("a") == 2
    assert not it.edit(revokedKeys=[name]).finish().holds(LEAKED)


def test_taking_the_name_out_again_calls_nothing_off(start):
    it = revoke_a(start(A, B)).tick().edit(revokedKeys=None).finish()
    assert not it.holds(LEAKED)


def test_no_limit_and_no_keep_brings_it_back(start):
    it = start(A, B)
    name = it.name_of("a")
    revoke_a(it).finish().edit(revokedKeys=None, previousKeysLimit=9, keepKeys=[name]).settle()
    assert (it.says("KeyNotFound", "revoked"), it.holds(LEAKED)) == (True, False)


def test_an_import_leaves_it_out_unless_told_and_then_it_only_reads_until_a_sweep(start):
    it = start(A)
    export = it.keyring
    revoke_a(it, B).finish()
    assert not it.import_keyring(export).holds(LEAKED)
    it.finish().import_keyring(export, with_revoked=True).tick()
    assert (it.configured()[:2], "RevokedKeyReturned" in it.events) == (["b", "a"], True)
    assert not it.finish().holds(LEAKED)


def test_a_keyring_that_is_rebuilt_from_a_later_export_keeps_the_revocation(start):
    it = start(A, B)
    earlier = it.keyring
    export = revoke_a(it).finish().keyring
    it.edit(revokedKeys=None).restore_keyring(earlier).import_keyring(export)
    assert not it.finish().holds(LEAKED)


def test_a_reverted_config_that_writes_with_it_is_read_swept_and_never_followed(start):
    it = start(A).edit(B).until(READ_ONLY)
    backup, value = it.back_up(), it.under("a")
    revoke_a(it).finish().count_afresh().restore_workload(backup)
    it.world.stir(it.random, 30)
    assert it.store(value).tick().configured()[:2] == ["b", "a"]
    assert (it.finish().holds(LEAKED), it.stored()) == (False, {"b"})


def test_a_kms_key_goes_with_its_aliases_and_its_key_id_is_refused_under_a_new_name(start):
    it = start(kms("a")).edit(resources=["secrets", "configmaps"]).finish()
    assert "a~2" in it.held
    it.edit(kms("b", "a2"), revokedKeys=["a"]).settle()
    assert (it.phase, it.reasons) == (READ_ONLY, ["KeyRevoked"])
    assert {label.partition("~")[0] for label in it.edit(kms("b")).finish().held} == {"plaintext", "b"}


def test_in_reload_a_restored_secret_of_rollouts_does_not_keep_a_revoked_key(start):
    it = start(own("old"))
    backup = it.back_up()
    people.switch_delivery(it.world, it.plane)
    it.tick().finish().edit(own("new"), revokedKeys=[it.name_of("old")]).finish()
    name = next(name for name in backup.secrets if name.startswith("planekeeper-config-"))
    it.plane.put("secrets", as_manifest(backup.secrets[name]))
    assert "RevokedKeyReturned" in it.tick(2).finish().events
    assert (it.plane.secret(name), it.holds(bytes_of("old"))) == (None, False)
