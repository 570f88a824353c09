"""A tenant's birth: its first Secret is under a key, unless an apiserver may be unable to read that."""

import pytest

from tests.walks.scenario import GENERATED, PROMOTE, READ_ONLY, kms, own
from tests.walks.steps import backups, people
from tests.walks.world.manifests import RELOADED
from tests.walks.world.world import Setup

SHUT = {"schedule": "0 0 1 7 *", "duration": "1h"}
WORKLOADS = {
    "Deployment": Setup(newborn=True, replicas=2),
    "StatefulSet": Setup(newborn=True, replicas=2, kind="StatefulSet"),
    "Reload": Setup(newborn=True, replicas=2, reloads=True, escrow=True),
}
each_workload = pytest.mark.parametrize("setup", WORKLOADS.values(), ids=WORKLOADS)


def written(it):
    """From now on, the label of each Secret that reaches etcd."""
    labels, put = set(), it.guest.etcd.put

    def noting(resource, name, data, body):
        labels.update([it._label_of(data)] * (resource == "secrets"))
        return put(resource, name, data, body)

    it.guest.etcd.put = noting
    return labels


@each_workload
@pytest.mark.parametrize(("key", "keys"), [(own("a"), {"a"}), (kms("a"), {"generated", "a"})])
def test_no_secret_of_a_new_tenant_is_ever_in_plaintext_though_its_window_is_shut(start, setup, key, keys):
    it = start(setup=setup).edit(key, window=SHUT, hooks=[{"before": READ_ONLY, "cronJob": "backup"}])
    labels = written(it)
    it.tick(frozen=True).finish().tick(10)
    assert "a" in labels
    assert labels <= keys
    assert (it.stored(), it.history, it.jobs) == ({"a"}, ["Completed"], {})
    assert it.plane.replicas == len(it.plane.pods) == 2
    assert "planekeeper.io/replicas" not in it.plane.workload["metadata"].get("annotations", {})
    assert it.condition("Escrowed")["status"] == str(setup.escrow)


@each_workload
def test_a_birth_needs_no_kubeconfig_which_may_be_made_only_once_the_apiserver_runs(start, setup):
    it = start(setup=setup)
    labels = written(it)
    it.plane.delete("secrets", "admin")
    it.tick(frozen=True).until(lambda: labels)
    assert it.says("SecretNotFound")
    it.world.furnish(it.plane)
    it.finish()
    assert labels == {"generated"}


@each_workload
@pytest.mark.parametrize("spec", [{"holdBefore": [PROMOTE]}, {"escrow": {"mode": "Required"}}])
def test_a_key_that_has_to_wait_for_something_does_not_write_at_birth(start, setup, spec):
    it = start(setup=Setup(**vars(setup) | {"escrow": True}), window=SHUT, **spec).tick(frozen=True)
    assert (it.phase, it.configured()) == (READ_ONLY, ["plaintext", "generated"])


def test_a_pod_that_waits_for_its_config_goes_on_waiting_through_a_hold_before_the_start(start):
    it = start(setup=WORKLOADS["Reload"], holdBefore=[READ_ONLY]).tick(3)
    assert it.plane.secret(RELOADED) is None
    assert it.approve().tick().configured() == ["generated", "plaintext"]


@pytest.mark.parametrize("key", [GENERATED, kms("a")])
def test_a_birth_that_a_pod_outruns_becomes_an_ordinary_first_encryption(start, key):
    it = start(setup=WORKLOADS["Deployment"]).edit(key)
    it.loses = lambda request: (
        request.method == "PATCH" and "deployments" in request.path and not request.query.get("dryRun")
    )
    it.tick(frozen=True)
    assert it.keyring
    it.loses = lambda request: False
    it.tick()
    assert it.configured()[0] == "plaintext"
    assert it.finish().stored() <= {"generated", "a"}


def test_a_workload_whose_only_pod_went_with_its_node_is_no_new_tenant(start):
    it = start(setup=Setup()).edit(paused=True).tick()
    it.plane.pods[0].force_delete(node_deleted=True)
    it.guest.reachable = False
    it.tick(3, frozen=True).edit(paused=None).tick(2, frozen=True)
    assert it.configured()[0] == "plaintext"


def test_a_workload_with_no_pods_is_no_new_tenant_while_another_serves_its_guest(start):
    it = start(setup=Setup())
    it.plane.manifest["spec"]["selector"]["matchLabels"] = {"app": "green"}
    it.plane.roll = lambda: False
    it.plane.apply_workload(it.plane.manifest)
    assert it.tick(frozen=True).configured() == ["plaintext", "generated"]


def rebuilt(it):
    """The namespace is lost, and the manifests are applied again. The guest's etcd is as it was."""
    backups.lose_namespace(it.world, it.plane, 0, restored=False)
    with it.meddling():
        it.plane.apply_workload(it.plane.manifest)
        people.create_policy(it.world, it.plane)
    return it.restart_controller().tick(frozen=True)


@pytest.mark.parametrize("reloads", [False, True])
def test_a_rebuild_is_told_from_a_birth_by_its_first_pod_and_an_import_loses_nothing(start, reloads):
    it = start(GENERATED, setup=Setup(reloads=reloads))
    export = it.keyring
    rebuilt(it).until(lambda: it.says("KeyringLost", "import an export"))
    assert not it.ready
    it.import_keyring(export).until(lambda: it.tokens).approve().finish()
    assert len(it.stored()) == 1


def test_a_rebuild_that_is_no_birth_is_told_by_its_first_pod_too(start):
    it = rebuilt(start(GENERATED).edit(holdBefore=["WritePromote"]))
    assert it.configured()[0] == "plaintext"
    it.until(lambda: it.says("KeyringLost", "import an export"))


def test_a_rebuild_under_the_same_kms_key_needs_no_import(start):
    it = rebuilt(start(kms("a")))
    assert it.until(lambda: it.tokens).approve().finish().stored() == {"a"}
