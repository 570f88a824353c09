"""The canary is used only where the guest's kubeconfig may, and where the policy does not turn it off."""

import pytest

from service.kube.resources import LEASES, Resource
from service.sandbox import MountedConfig
from tests.cli.running import Cli, manifest
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG
from tests.support import canary
from tests.support.rotation import condition, policy_body

pytestmark = pytest.mark.long

RBAC = "rbac.authorization.k8s.io"
ROLES = Resource(RBAC, "v1", "clusterroles", "ClusterRole", namespaced=False)
BINDINGS = Resource(RBAC, "v1", "clusterrolebindings", "ClusterRoleBinding", namespaced=False)
SWEEP_ONLY = [
    {"nonResourceURLs": ["/metrics", "/version"], "verbs": ["get"]},
    {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "list", "patch"]},
]


async def limit_to(plane, rules):
    guest, metadata = plane.guest, {"name": "planekeeper"}
    await guest.client.create(ROLES, None, {"metadata": metadata, "rules": rules})
    binding = {"roleRef": {"kind": "ClusterRole", **metadata}, "subjects": [{"kind": "User", **metadata}]}
    await guest.client.create(BINDINGS, None, {"metadata": metadata, **binding})
    kubeconfig = guest.authority.kubeconfig(guest.url, user="planekeeper", groups=())
    await plane.put_secret("admin-kubeconfig", kubeconfig=kubeconfig)


async def assert_nothing_was_written(guest):
    assert await canary.is_removed(guest)
    assert await guest.client.find(LEASES, "kube-system", "planekeeper-mark") is None


async def test_without_the_rights_required_stalls_and_auto_says_what_is_unproven(
    sandbox, make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    await limit_to(plane, SWEEP_ONLY)
    key = plane.kms("vault")
    text = manifest(policy_body(key=key), plane.namespace)
    planned = await Cli(sandbox.kubeconfig)("plan", "-f", "-", stdin=text)
    assert planned.code == 0, planned.out
    assert "customresourcedefinitions" in planned.out

    await start_controller()
    await plane.apply({"canary": "Required"}, key=key)
    await steps.stalled(plane.policy, "CanaryUnavailable", "customresourcedefinitions")
    await plane.assert_all_under("aescbc:key1")

    await plane.policy.set(apiServer=policy_body()["spec"]["apiServer"])
    await plane.policy.ready(completed=1)
    await plane.assert_all_under("kms:vault")
    assert (await canary.event(plane, "Unproven", "customresourcedefinitions"))["type"] == "Warning"
    status = await canary.verified(plane.policy, "True")
    assert "not checked" in condition(status, "Verified")["message"].lower()
    await assert_nothing_was_written(plane.guest)


async def test_disabled_writes_nothing_and_auto_adds_no_restart_between_local_keys(
    make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    await start_controller()

    async def rollouts():
        return (await plane.guest.workload())["metadata"]["generation"] - 1

    await plane.apply({"canary": "Disabled"}, previousKeysLimit=0)
    await plane.policy.ready(completed=1)
    await assert_nothing_was_written(plane.guest)
    without = await rollouts()

    await plane.policy.set(apiServer=policy_body()["spec"]["apiServer"], rotation={"trigger": "again"})
    await plane.assert_all_under((await plane.policy.ready(completed=2))["activeKey"])
    assert await plane.guest.client.find(LEASES, "kube-system", "planekeeper-mark")
    assert await rollouts() == 2 * without
