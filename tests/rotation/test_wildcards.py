"""A retired KMS key comes back that both a wildcard and a resource under it have written with."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from service.keys import wildcards
from service.keys.key import PLAINTEXT, Key, Kms
from service.keys.keyring import Entry, Owner, new_keyring
from service.keys.revision import for_rollout
from tests.walks.scenario import kms, own
from tests.walks.world.world import Setup

NOW = datetime(2026, 6, 1, tzinfo=UTC)
ONE, TWO = (Key("secretbox", name, name[0].encode() * 32) for name in ("one", "two"))
VAULT = Key("kms", "vault", kms=Kms("unix:///vault.sock"))


def ring_of(resources):
    ring = new_keyring(Owner("EncryptionPolicy", "ours"), "", NOW).with_keys([ONE, TWO, VAULT], NOW)
    entries = {
        p: Entry(write.id).reading(*(key.id for key in read)) for p, (write, *read) in resources.items()
    }
    return replace(ring, resources=entries)


def with_vault_back(resources):
    before = ring_of(resources)
    after = replace(before, resources={p: entry.reading(VAULT.id) for p, entry in before.resources.items()})
    return wildcards.fitted(before, after, for_rollout).providers()


def names(providers):
    return {pattern: [key.name for key in keys] for pattern, keys in providers.items()}


def test_what_a_config_can_hold_is_left_as_it_is():
    providers = with_vault_back({"secrets": [ONE], "*.batch": [ONE]})
    assert names(providers) == {"secrets": ["one", "vault"], "*.batch": ["one", "vault"]}


def test_with_one_write_key_the_resource_joins_the_wildcard_and_keeps_its_keys():
    assert names(with_vault_back({"secrets": [ONE, TWO], "*.*": [ONE]})) == {"*.*": ["one", "vault", "two"]}


def test_with_two_write_keys_the_resource_gets_the_name():
    providers = with_vault_back({"secrets": [ONE], "*.*": [TWO]})
    assert names(providers) == {"secrets": ["one", "vault"], "*.*": ["two"]}


def test_where_a_third_resource_keeps_them_from_joining_each_name_goes_to_whom_it_was_made_for():
    alias = VAULT.alias(wildcards.first_alias("*.batch"))
    before = ring_of({"secrets": [TWO], "jobs.batch": [ONE], "*.batch": [ONE]}).with_keys([alias], NOW)
    needed = {"secrets": [VAULT.id], "jobs.batch": [VAULT.id, alias.id], "*.batch": [alias.id]}
    after = replace(before, resources={p: entry.reading(*needed[p]) for p, entry in before.resources.items()})
    assert names(wildcards.fitted(before, after, for_rollout).providers()) == {
        "secrets": ["two", "vault"],
        "jobs.batch": ["one", "vault"],
        "*.batch": ["one", alias.name],
    }


def test_a_v1_name_that_a_config_repeats_leaves_the_resource_its_own_entry():
    old = Key("kms", "old", kms=Kms("unix:///old.sock", api_version="v1"))
    ring = ring_of({}).with_keys([old], NOW).with_resources(dict.fromkeys(["secrets", "*.*"], Entry(old.id)))
    assert names(ring.providers()) == {"secrets": ["old"], "*.*": ["old"]}


def test_a_wildcard_never_loses_a_key_that_it_has_so_the_whole_is_left_to_be_refused():
    providers = with_vault_back({"secrets": [ONE], "*.*": [TWO, VAULT]})
    assert names(providers) == {"secrets": ["one", "vault"], "*.*": ["two", "vault"]}


def test_pooled_all_write_with_the_key_of_secrets_and_none_forgets_a_key():
    ring = ring_of({"*.": [PLAINTEXT, VAULT], "secrets": [ONE, VAULT], "jobs.batch": [PLAINTEXT]})
    ring = replace(ring, resources=ring.resources | {"jobs.batch": Entry(earlier=(TWO.id,))})
    pooled = wildcards.pooled(ring, NOW)
    assert names(pooled.providers()) == {"*.": ["one", "vault", ""], "jobs.batch": ["one", "vault", ""]}
    assert (pooled.active, pooled.entry("jobs.batch").retired) == (ONE.id, [TWO.id])
    assert for_rollout(pooled).config.count(b"name: vault") == 1


def restored_from_before_narrowing(start, *keys, replicas=1):
    it = start(kms("a"), resources=["*."], previousKeysLimit=0, setup=Setup(replicas=replicas))
    backup = it.back_up()
    it.edit(own("x")).finish().edit(resources=["secrets"]).finish()
    for key in keys:
        it.edit(key).finish()
    return it.restore_etcd(backup).until(lambda: not it.ready)


def test_after_a_restore_they_are_pooled_unasked_once_every_pod_reads_the_write_key(start):
    it = restored_from_before_narrowing(start)
    assert (it.finish().stored(), it.stored("configmaps")) == ({"x"}, {"plaintext"})


def test_where_a_pod_cannot_read_it_no_write_key_changes_without_an_approval(start):
    it = restored_from_before_narrowing(start, kms("b"), replicas=2).settle()
    assert it.says("ConfigNotExpressible", "approve")
    assert (it.configured()[0], it.configured("configmaps")[0]) == ("b", "plaintext")
    it.guest.oracle.excuse(it.world.time, configs=[pod.process.config for pod in it.plane.pods])
    it.approve().until(lambda: it.stored("configmaps") == {"b"})
    assert it.stored() == {"b"}


def test_an_approval_to_pool_does_not_cover_a_doubt_of_ownership_that_came_later(start):
    it = restored_from_before_narrowing(start, kms("b"), replicas=2).settle()
    before = it.tokens
    it.plane.create_namespace()
    it.settle().approve(*before).settle()
    assert it.says("ConfigNotExpressible", "owner is in doubt")
    assert it.configured("configmaps")[0] == "plaintext"


@pytest.mark.parametrize("doubted", [False, True])
def test_configs_that_are_adopted_are_pooled_by_the_same_rule(start, doubted):
    it = start(kms("c"), own("x"), resources=["*.*"], setup=Setup(kind="StatefulSet"))
    backup = it.back_up()
    it.edit(previousKeysLimit=0).finish().edit(resources=["cronjobs.batch", "configmaps"]).finish()
    it.restore_keyring(backup.keyring).restore_workload(backup)
    if doubted:
        it.plane.create_namespace()
        assert it.settle().says("ConfigNotExpressible", "owner is in doubt")
        it.approve().until(lambda: it.says("KeyringMoved") and it.plane.pods[0].ready).settle().approve()
    assert it.finish().stored("configmaps") == {"x"}


def test_a_rotation_that_no_config_can_hold_is_refused_without_waiting_for_its_window(start):
    it = start(kms("a"), resources=["*.*"])
    it.edit(resources=["cronjobs.batch"], rotation={"window": {"schedule": "0 12 * * *", "duration": "1h"}})
    assert it.settle().reasons == ["ConfigNotExpressible"]
