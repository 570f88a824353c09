"""A release in the walks' world, where the oracle finds at each tick that every value can be read."""

import copy
import json
import re

import pytest

from tests.walks.scenario import GENERATED, PHASES, PLAINTEXT, by_hand, keys_in, kms, own
from tests.walks.steps import people
from tests.walks.steps import release as steps
from tests.walks.world import manifests
from tests.walks.world.etcd import CRDS, LEASES
from tests.walks.world.rest import Refusal
from tests.walks.world.world import Setup

SETUPS = {
    "rollout": Setup(escrow=True, replicas=2),
    "statefulset": Setup(escrow=True, kind="StatefulSet"),
    "reload": Setup(escrow=True, reloads=True, minor=33),
    "static": Setup(escrow=True, kind="StaticPod", replicas=2),
}
_MARK = r"planekeeper\.io/(?!sole-writer)\w+"
each_delivery = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


def ask(it, *, delete_keyring=False):
    steps.release(it.world, it.plane, delete_keyring)
    return it.count_afresh()


def released(it):
    return it.until(lambda: it.plane.policy is None)


def hands_over(it):
    return it.until(lambda: json.loads(it.keyring).get("releasing"))


def configured(it):
    """The keys of the one config that a pod would start with."""
    (config,) = it.plane.upcoming()
    return keys_in(config)


def traces(it):
    """All that bears our name or label, in either cluster, but for the keyring and the agents' Secrets."""
    named = ("planekeeper-config-", manifests.ORDER)
    secrets = [name for name in it.plane.secrets if name.startswith(named)]
    stored = [each.name for resource in (CRDS, LEASES, "secrets") for each in it.guest.etcd.of(resource)]
    marks = json.dumps([it.plane.workload, it.world.management.all("pods", it.plane.namespace)])
    return [
        *secrets,
        *(name for name in stored if "planekeeper" in name),
        *re.findall(_MARK, marks),
    ]


def pod_spec(template):
    """As an apiserver stores it, with no empty list."""
    text = json.dumps(template["spec"])
    return json.loads(text, object_hook=lambda fields: {name: it for name, it in fields.items() if it != []})


@each_delivery
def test_an_encrypted_workload_keeps_its_keys_and_a_later_policy_takes_it_up(start, setup):
    it = start(own("a"), own("b"), setup=setup)
    pods = [pod.process for pod in it.plane.pods]
    assert traces(it)
    released(ask(it))
    assert (configured(it), it.stored(), traces(it), it.sweeps) == (["b", "a"], {"b"}, [], 0)
    assert it.held == {"plaintext", "a", "b"}
    assert (pods == [pod.process for pod in it.plane.pods]) == it.plane.reloads

    it.edit(own("c")).finish()
    assert (configured(it), it.stored()) == (["c", "b"], {"c"})


@each_delivery
def test_a_decrypted_workload_is_left_as_it_was_found(start, setup):
    it = start(setup=setup)
    found = copy.deepcopy(it.template)
    it.edit(kms("a") if setup.reloads else own("a")).finish()
    released(ask(it.edit(PLAINTEXT)))
    assert (it.stored(), traces(it)) == ({"plaintext"}, [])
    assert configured(it) == ["plaintext"]
    if found:
        assert pod_spec(it.template) == pod_spec(found)


def test_a_config_that_was_found_is_put_back_only_if_it_has_no_key(start):
    it = start(config=by_hand("plaintext"))
    found = copy.deepcopy(it.template)
    released(ask(it.edit(own("a")).finish().edit(PLAINTEXT)))
    assert pod_spec(it.template) == pod_spec(found)

    it = start(own("a"), PLAINTEXT, config=by_hand("theirs"))
    released(ask(it))
    assert (configured(it), it.stored()) == (["plaintext"], {"plaintext"})


def test_the_reload_flag_is_never_left_without_a_config(start):
    it = start(own("a"), PLAINTEXT)
    people._set_template(it.plane, people._with_flag(it.template, manifests.RELOAD_FLAG, True))
    released(ask(it))
    assert manifests.config_file(it.template)[0].startswith("kube-apiserver-encryption-")


def test_a_kms_key_keeps_its_sidecar_even_from_a_later_policy_with_no_keyring(start):
    key = kms("a", sidecars=[{"name": "plugin", "image": "plugin"}])
    it = start(key)
    released(ask(it, delete_keyring=True))
    assert ([each["name"] for each in it.sidecars], it.keyring) == (["plugin"], None)
    it.edit(GENERATED).finish()
    assert [each["name"] for each in it.sidecars] == ["plugin"]


@pytest.mark.parametrize("phase", PHASES[1:])
@pytest.mark.parametrize("setup", [SETUPS["rollout"], SETUPS["reload"]], ids=["rollout", "reload"])
def test_a_rotation_under_way_is_finished_first(start, setup, phase):
    it = start(own("a"), setup=setup, previousKeysLimit=0)
    released(ask(it.edit(own("b")).until(phase)))
    assert (configured(it), it.stored(), traces(it)) == (["b"], {"b"}, [])


def test_it_waits_for_an_approval_but_for_no_window(start):
    it = start(own("a")).edit(own("b"), holdBefore=["WritePromote"])
    it.edit(window={"schedule": "0 0 29 2 *", "duration": "1h"})
    ask(it).until(lambda: it.says("AwaitingApproval"))
    assert released(it.approve()).stored() == {"b"}


def test_it_waits_for_a_workload_that_is_scaled_to_zero(start):
    it = start(own("a"))
    people.scale(it.world, it.plane, 0)
    assert ask(it, delete_keyring=True).tick(20).says("Releasing", "wants no replicas")
    assert (it.deliveries, it.held) == ([], {"plaintext", "a"})
    people.scale(it.world, it.plane, 1)
    assert configured(released(it))[0] == "a"


def test_a_policy_that_has_not_begun_is_only_deleted(start):
    it = start(holdBefore=["ReadOnlyDeploy"]).until(lambda: True)
    found = it.template
    released(ask(it))
    assert (it.template, it.stored()) == (found, {"plaintext"})


@pytest.mark.long
@pytest.mark.parametrize("delete_keyring", [False, True])
@each_delivery
def test_it_ends_the_same_whichever_write_is_the_controllers_last(start, setup, delete_keyring):
    for allowed in range(100):
        it, writes = ask(start(own("a"), setup=setup), delete_keyring=delete_keyring), []

        def loses(request, writes=writes, allowed=allowed):
            if request.method != "GET" and not request.path.endswith(("reviews", "/status")):
                writes.append(request)
            return len(writes) > allowed

        it.loses = loses
        it.until(lambda it=it, writes=writes, n=allowed: len(writes) > n or not it.plane.policy)
        it.loses = lambda request: False
        released(it.restart_controller())
        assert (configured(it)[0], traces(it), it.keyring is None) == ("a", [], delete_keyring), allowed
        if len(writes) <= allowed:
            break
    assert 3 < allowed < 99


@pytest.mark.parametrize("canary", ["Auto", "Disabled"])
def test_a_restore_of_etcd_during_the_handover_is_repaired_before_the_keyring_goes(start, canary):
    it = start(previousKeysLimit=0).edit_api_server(canary=canary).edit(own("a")).finish()
    backup = it.back_up()
    hands_over(ask(it.edit(own("b")).finish(), delete_keyring=True)).tick()
    released(it.restore_etcd(backup))
    assert all(pod.ready for pod in it.plane.pods)
    assert configured(it) == ["b"]
    assert all(it.plane.next_servers()[0].reads(value) for value in it.guest.data())


def test_a_revert_during_the_handover_is_repaired(start):
    it = hands_over(ask(start(own("a")))).tick(frozen=True)
    assert released(it.revert()).configured()[0] == "a"


def test_a_release_that_is_called_off_leaves_the_workload_managed(start):
    it = hands_over(ask(start(own("a"), setup=Setup(escrow=True)))).tick(frozen=True)
    assert it.says("Releasing")
    steps.call_off_the_release(it.world, it.plane)
    it.finish().await_a_check()
    assert manifests.config_file(it.template)[0].startswith("planekeeper-config-")
    assert it.condition("Escrowed")["status"] == "True"


def test_a_copy_of_the_policy_asks_for_nothing(start):
    it = ask(start(own("a")), delete_keyring=True)
    annotations = it.plane.policy["metadata"]["annotations"]
    people.recreate_policy(it.world, it.plane)
    for name, value in annotations.items():
        it.annotate(name.removeprefix("planekeeper.io/"), value)
    assert it.finish().await_a_check().ready


def test_nothing_is_deleted_in_another_guest_or_while_paused(start):
    it = hands_over(ask(start(own("a"), setup=Setup(reloads=True, neighbour=True))))
    people.use_kubeconfig_of(it.world, it.plane, "two")
    assert it.tick(5).says("Releasing")
    people.use_kubeconfig_of(it.world, it.plane, "one")
    assert it.edit(paused=True).tick(5).plane.policy
    released(it.edit(paused=None))
    assert [each.name for each in it.world.guests["two"].etcd.of(LEASES)] == ["kube-system/planekeeper-mark"]


def test_a_guest_that_refuses_a_deletion_stalls_it_and_restarts_nothing_more(start):
    def refuses(request):
        if request.method == "DELETE" and request.path.endswith("planekeeper-mark"):
            raise Refusal(403, "forbidden")

    it = ask(start(own("a")), delete_keyring=True)
    it.loses = refuses
    it.until(lambda: it.says("AccessDenied", "planekeeper-mark")).tick(50)
    assert (len(it.deliveries), it.sweeps, it.held) == (1, 0, {"plaintext", "a"})
    it.loses = lambda request: False
    released(it)


def test_a_later_revocation_empties_the_secret_that_was_handed_over(start):
    it = released(ask(start(own("a"))))
    it.edit(own("b"), revokedKeys=[it.name_of("a")]).finish()
    assert not it.holds(b"a".ljust(32, b"."))
