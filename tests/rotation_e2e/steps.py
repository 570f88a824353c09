"""What the people and tools around a control plane do to it, and how a test sees that nothing moved."""

import base64
import json
import secrets
from functools import partial

from service.keys import config
from service.kube.client import MERGE_PATCH
from service.kube.resources import CONFIG_MAPS, ENCRYPTION_POLICIES, EVENTS, PODS, SECRETS
from service.kube.transport import Request
from service.workloads import template
from tests.support import eventually
from tests.support.rotation import condition, config_text, local_provider

RELOAD = {"mode": "Reload", "reload": {"secretName": "encryption-config"}}
THEIR_KEY = b"1" * 32
THEIR_CONFIG = config_text(local_provider("aescbc", "key1", THEIR_KEY))


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def apiserver(workload):
    return pod_spec(workload)["containers"][0]


def containers(workload):
    spec = pod_spec(workload)
    return {container["name"] for container in (*spec.get("initContainers", ()), *spec["containers"])}


def behind_a_shell(workload):
    container = apiserver(workload)
    container["command"] = ["sh", "-c", " ".join(["exec kube-apiserver", *container.pop("args")])]


def reasons(status):
    return [blocker["reason"] for blocker in status.get("blockers", [])]


def states(status):
    return [entry["state"] for entry in status.get("history", [])]


async def write_as(manager, plane, resource, name, body, *, method="PATCH"):
    path, kind = (
        resource.path(plane.namespace, name),
        MERGE_PATCH if method == "PATCH" else "application/json",
    )
    await plane.client.send(Request(method, path, {"fieldManager": manager}, json.dumps(body).encode(), kind))


async def edit_workload(plane, edit, manager="kubectl-edit"):
    """`edit` changes the workload's spec in place. Returns the generation that it led to."""
    workload = await plane.guest.workload()
    edit(workload)
    await write_as(manager, plane, plane.guest.resource, "kube-apiserver", {"spec": workload["spec"]})
    return workload["metadata"]["generation"] + 1


async def revert_template(plane, earlier, manager="kubectl-rollout"):
    """Puts back the template of `earlier`, a copy of the workload."""
    workload = await plane.guest.workload()
    del workload["metadata"]["resourceVersion"]
    workload["spec"]["template"] = earlier["spec"]["template"]
    await write_as(manager, plane, plane.guest.resource, "kube-apiserver", workload, method="PUT")


def manifest_of(saved):
    """An object as Git or a backup holds it: with nothing that the apiserver added."""
    kept = {field: value for field, value in saved["metadata"].items() if field in _WRITTEN_METADATA}
    return {field: value for field, value in saved.items() if field != "status"} | {"metadata": kept}


_WRITTEN_METADATA = ("name", "labels", "annotations")


def without_config(workload):
    spec, container = pod_spec(workload), apiserver(workload)
    spec["volumes"] = [each for each in spec["volumes"] if "encryption" not in each["name"]]
    container["volumeMounts"] = [m for m in container["volumeMounts"] if "encryption" not in m["name"]]
    container["args"] = [each for each in container["args"] if not each.startswith("--encryption-")]


async def delete_workload(plane):
    await plane.client.delete(plane.guest.resource, plane.namespace, "kube-apiserver")

    async def its_pods_are_gone():
        return not await plane.client.list(PODS, plane.namespace)

    await eventually(its_pods_are_gone)


async def create_workload(plane, saved):
    await plane.client.create(plane.guest.resource, plane.namespace, manifest_of(saved))


async def until_a_pod_answers(plane, besides=None):
    """An apiserver that cannot read its Secrets answers, but never becomes Ready."""

    async def answers():
        runs = [
            pod.run for pod in plane.guest.pods() if pod.run and not pod.terminating and pod is not besides
        ]
        return runs and await plane.sandbox.node.probe(f"https://{runs[-1].address}:{runs[-1].port}/livez")

    await eventually(answers)


async def restart_apiserver(plane):
    """In Reload, this spares a test the minute until the apiserver next looks at its config."""
    (old,) = plane.guest.servers()
    old.pod.kill()
    await eventually(lambda: [server for server in plane.guest.servers() if server is not old])


async def force_delete(plane):
    (ghost,) = plane.guest.servers()
    ghost.pod.hold()
    await plane.guest.delete_pod(ghost.pod_name, force=True)
    await plane.guest.settled(terminating=True)
    return ghost


async def outlast_a_quiet_lease(plane, hostname):
    """Five renewals span 40 s, which is longer than a quiet Lease holds the gate."""
    renewals = set()

    async def renewed_five_times():
        leases = (await plane.guest.stored("leases/kube-system")).values()
        renewals.update(lease for lease in leases if hostname.encode() in lease)
        return len(renewals) > 5

    await eventually(renewed_five_times, timeout=300, interval=1)


async def event(plane, reason, naming=""):
    async def sent():
        events = await plane.client.list(EVENTS, plane.namespace)
        return next((e for e in events if e["reason"] == reason and naming in e["message"]), None)

    return await eventually(sent)


async def revision(plane):
    metadata = (await plane.guest.workload())["spec"]["template"]["metadata"]
    return metadata.get("annotations", {}).get(template.REVISION_ANNOTATION)


async def config_secret(plane):
    """The name of the Secret that new pods read their config from."""
    volumes = {each["name"]: each for each in pod_spec(await plane.guest.workload())["volumes"]}
    return (volumes.get("planekeeper-encryption") or volumes["encryption-config"])["secret"]["secretName"]


async def config_bytes(plane, name=None):
    secret = await plane.client.get(SECRETS, plane.namespace, name or await config_secret(plane))
    return base64.b64decode(secret["data"]["config.yaml"])


async def configured(plane, resource="secrets"):
    """The names of the keys in the delivered config. The first one writes."""
    return [key.name or "identity" for key in config.parse(await config_bytes(plane))[resource]]


async def restarts(plane):
    return {
        pod["metadata"]["uid"]: sum(
            each["restartCount"]
            for kind in ("initContainerStatuses", "containerStatuses")
            for each in pod["status"].get(kind, ())
        )
        for pod in await plane.client.list(PODS, plane.namespace)
    }


async def footprint(plane):
    """Changes with any write to the workload's spec, the keyring or a config."""
    listed = await plane.client.list(SECRETS, plane.namespace)
    ours = [each["metadata"] for each in listed if "data" in each and each["metadata"]["name"] not in _INPUTS]
    generation = (await plane.guest.workload())["metadata"]["generation"]
    return generation, {each["name"]: each["resourceVersion"] for each in ours}


_INPUTS = ("admin-kubeconfig", "other-kubeconfig", "my-key")


async def after_another_look(plane, controller):
    """The status once a reconcile that began after this call has ended: what waits then is really held."""

    async def reconciles():  # those that got as far as writing status
        metrics = await controller.metrics()
        return metrics.value("controller_runtime_reconcile_total", result="requeue_after") or 0

    async def more_than(count):
        return await reconciles() > count

    for _ in range(2):  # the first may be under way already
        count = await reconciles()
        poke = {"metadata": {"annotations": {"example.com/poke": secrets.token_hex(4)}}}
        await plane.client.patch(ENCRYPTION_POLICIES, plane.namespace, plane.policy.name, poke)
        await eventually(partial(more_than, count))
    return await plane.policy.until(bool)


async def stalled(policy, reason, *words):
    """Waits for the conditions to give this reason, with all these words."""

    def says_so(status):
        stall = condition(status, "Stalled")
        named = stall["reason"] == reason and all(word in stall["message"] for word in words)
        return named and (stall["status"], condition(status, "Ready")["status"]) == ("True", "False")

    return await policy.until(says_so)


async def approve(plane, phase):
    blocker = await plane.policy.blocked("AwaitingApproval", phase)
    await plane.policy.approve(blocker["approval"])
    return blocker["approval"]


class Objects:
    """Some objects of one resource in the guest, with the values that they must keep."""

    def __init__(self, plane, resource=CONFIG_MAPS):
        self.plane, self.resource, self.values = plane, resource, {}

    async def seed(self, count=5):
        for number in range(count):
            name, data = f"object-{number}", {"value": secrets.token_hex(16)}
            body = {"metadata": {"name": name}, "data": data}
            await self.plane.guest.client.create(self.resource, "default", body)
            self.values[name] = data
        return self

    async def assert_all_under(self, key):
        folder = "/".join(filter(None, (self.resource.group, self.resource.plural)))
        await self.plane.assert_all_under(key, folder)
        for server in self.plane.guest.servers():
            for name, data in self.values.items():
                assert (await server.client.get(self.resource, "default", name))["data"] == data
