"""When a KMS plugin counts as dead, so that new settings apply untried."""

import pytest

from tests.oracle import configs
from tests.walks.scenario import kms
from tests.walks.world import manifests
from tests.walks.world.world import Setup

SIDECAR = {"name": "kms", "image": "1", "args": ["--key=a"]}
OTHER = SIDECAR | {"args": ["--key=b"]}


def test_a_plugin_that_its_apiserver_finds_unhealthy_is_repaired_with_the_gate_shut(start):
    it = start(kms("a"))
    it.kms.plugins["unix:///a.sock"].alive = False
    it.tick().edit(kms("a", "a2")).tick(frozen=True)
    assert (b"a2.sock" in it.config, b"/a.sock" in it.config) == (True, False)


def test_a_shut_gate_alone_lets_no_new_settings_in(start):
    it = start(kms("a"))
    it.plane.pods[0].delete()
    assert it.edit(kms("a", "a2")).tick(4, frozen=True).deliveries == []


@pytest.mark.parametrize(
    ("sidecar", "is_dead"),
    [
        ({"state": {"waiting": {"reason": "Error"}}}, True),
        ({"ready": True, "state": {"running": {}}}, False),  # the apiserver is down for a reason of its own
        ({"state": {"waiting": {"reason": "PodInitializing"}}}, False),
    ],
)
def test_with_the_apiserver_down_a_plugin_is_dead_only_if_its_own_sidecar_fails(start, sidecar, is_dead):
    it = start(kms("a", sidecars=[SIDECAR]))
    (pod,) = it.plane.pods
    pod.stop()
    status = {"initContainerStatuses": [{"name": "kms"} | sidecar]}
    it.world.management.patch("pods", it.plane.namespace, pod.name, {"status": status})
    it.edit(kms("a", sidecars=[OTHER])).tick(5, frozen=True)
    assert (it.sidecars[0]["args"] == OTHER["args"]) == is_dead


@pytest.mark.parametrize("reloads", [False, True], ids=["unhealthy", "refused"])
def test_a_failure_of_the_settings_on_trial_is_none_of_the_plugin_in_force(start, reloads):
    it = start(kms("a"), setup=Setup(reloads=reloads)).edit(kms("a", "nothing")).tick(15)
    assert {configs.providers(config, "secrets")[0].endpoint for config in it.deliveries} == {
        "unix:///a.sock"
    }
    assert any(b"nothing.sock" in config for config in it.deliveries)


def test_an_unready_pod_with_no_config_is_not_said_to_have_an_unhealthy_plugin(start):
    it = start(kms("a"), setup=Setup(reloads=True, kind="StatefulSet"))
    with it.meddling():
        it.plane.apply_workload(manifests.workload("StatefulSet", 1, None, reloads=False))
    it.tick(2).revert().edit(kms("b")).settle()
    assert ("ConfigNotLoaded" in it.reasons, "KMSUnhealthy" in it.reasons) == (True, False)
    it.plane.pods[0].delete()
    assert it.finish().stored() == {"b"}
