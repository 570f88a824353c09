"""rbac.perTenant and the view role, on real apiservers."""

import pytest

from service.kube.resources import CRON_JOBS, SECRETS, Resource
from service.sandbox.management import SERVICE_ACCOUNTS
from service.sandbox.pki import write_private
from tests.cli.running import Cli
from tests.fleet.conftest import fleet
from tests.rotation_e2e import hooking, steps
from tests.support import eventually
from tests.support.controller import mint_token
from tests.support.rotation import Policy

__all__ = ["fleet"]
pytestmark = pytest.mark.long

RBAC = "rbac.authorization.k8s.io"
BINDINGS = Resource(RBAC, "v1", "rolebindings", "RoleBinding")
CLUSTER_BINDINGS = Resource(RBAC, "v1", "clusterrolebindings", "ClusterRoleBinding", False)
CLUSTER_ROLES = Resource(RBAC, "v1", "clusterroles", "ClusterRole", False)


async def binding(client, controller, role, account=None):
    """As the chart's notes print it."""
    home = controller.release_namespace
    names = [each["metadata"]["name"] for each in await client.list(CLUSTER_ROLES)]
    (name,) = (each for each in names if each.endswith(f":{home}:{role}"))
    return {
        "metadata": {"name": f"{home}-{role}"},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account or name.split(":")[0], "namespace": home}],
    }


async def test_a_binding_is_all_that_a_tenant_of_a_set_needs_and_its_loss_shows(
    sandbox, make_plane, start_controller, fleet, tmp_path
):
    client = sandbox.client
    controller = await start_controller(
        ["encryptionpolicy", "encryptionpolicyset"], [], values={"rbac": {"perTenant": True}}
    )
    controller.allow_forbidden = True
    grant = await binding(client, controller, "tenant")
    plane = await make_plane(edit=lambda workload: workload["metadata"].update(labels=fleet.labels))
    policy = plane.policy = Policy(client, plane.namespace, "kube-apiserver")
    found = await steps.footprint(plane)
    await client.create(CRON_JOBS, plane.namespace, hooking.EXAMPLE | {"metadata": {"name": "backup"}})
    template = {
        "apiServer": {"kubeconfig": {"secretName": "admin-kubeconfig"}},
        "rotation": {"hooks": [{"before": "WritePromote", "cronJob": "backup"}]},
    }
    await fleet.create(template, namespaceSelector={})
    await eventually(fleet.policies)

    await steps.stalled(policy, "AccessDenied", f"namespace {plane.namespace} needs a RoleBinding")
    await steps.event(plane, "AccessDenied")
    assert (await steps.footprint(plane), await controller.ready()) == (found, True)

    await client.create(BINDINGS, plane.namespace, grant)
    await hooking.finish(plane, await hooking.next_job(plane))
    await plane.assert_all_under((await policy.ready(completed=1))["activeKey"])
    await fleet.until("UpToDate", ready=1)
    assert controller.denials() == {("get", "secrets")}

    # The next check is minutes away, so only a watch can tell of these two.
    name = await steps.config_secret(plane)
    await client.delete(SECRETS, plane.namespace, name)
    await eventually(lambda: client.find(SECRETS, plane.namespace, name), timeout=60)
    await policy.ready()
    await client.delete(BINDINGS, plane.namespace, grant["metadata"]["name"])
    await steps.stalled(policy, "AccessDenied")
    assert await plane.traffic.unreadable() == []
    await client.create(BINDINGS, plane.namespace, grant)
    await policy.ready()

    home = controller.release_namespace
    await client.create(SERVICE_ACCOUNTS, home, {"metadata": {"name": "auditor"}})
    await client.create(CLUSTER_BINDINGS, None, await binding(client, controller, "view", "auditor"))
    kubeconfig = sandbox.authority.kubeconfig(sandbox.url, token=await mint_token(sandbox, home, "auditor"))
    auditor = Cli(write_private(tmp_path / "auditor", kubeconfig), plane.namespace)
    for words in (["status", "-A"], ["report"]):  # their exit codes also tell of other tests' policies
        done = await auditor(*words)
        assert (plane.namespace in done.out, done.err) == (True, ""), words
    for words in (["status", policy.name], ["status", f"set/{fleet.name}"]):
        done = await auditor(*words)
        assert (done.code, done.err) == (0, ""), words
    for words in (["keyring", "export", "-f", tmp_path / "keys"], ["rotate"], ["release", "--yes"]):
        done = await auditor(*words, policy.name)
        assert (done.code, "cannot" in done.err) == (3, True), words

    # The set would write the policy again, were it not for the label.
    done = await Cli(sandbox.kubeconfig, plane.namespace)("release", policy.name, "--yes", "--wait")
    assert (done.code, f"so that set {fleet.name} leaves it alone" in done.err) == (0, True), done
    await fleet.until("UpToDate", total=0, skipped=1)
    assert (await fleet.policies(), {resource for _, resource in controller.denials()}) == ({}, {"secrets"})
