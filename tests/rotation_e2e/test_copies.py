"""A revoked key leaves every Secret that we made or edited, whichever delivery put it there."""

import base64
import json
from contextlib import asynccontextmanager

import anyio
import pytest

from service.keys.revision import serial_in
from service.kube.resources import PODS, SECRETS
from service.sandbox import MountedConfig
from service.sandbox.scheduler import POOL_LABEL
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import RELOAD, THEIR_CONFIG, THEIR_KEY, apiserver, pod_spec
from tests.support import eventually

pytestmark = pytest.mark.long
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
RELOADS = "--encryption-provider-config-automatic-reload=true"


async def kubectl_apply(plane, name, data):
    """What a client-side apply leaves, to a Secret that need not exist."""
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
    body["metadata"]["annotations"] = {LAST_APPLIED: json.dumps(body)}
    exists = await plane.client.find(SECRETS, plane.namespace, name)
    target, method = (name, "PATCH") if exists else (None, "POST")
    await steps.write_as("kubectl-client-side-apply", plane, SECRETS, target, body, method=method)


async def data_of(plane, name):
    return (await plane.client.get(SECRETS, plane.namespace, name))["data"]


async def places_of(plane, secret):
    found = set()
    for each in await plane.client.list(SECRETS, plane.namespace):
        applied = json.loads(each["metadata"].get("annotations", {}).get(LAST_APPLIED, "{}"))
        for part, body in (("data", each), ("annotation", applied)):
            if any(base64.b64encode(secret) in base64.b64decode(v) for v in body.get("data", {}).values()):
                found.add((each["metadata"]["name"], part))
    return found


@asynccontextmanager
async def loading_at_once(plane):
    async def restart_at_each_config():
        loaded = None
        while True:
            if (content := await steps.config_bytes(plane)) != loaded and serial_in(content):
                loaded = content
                await anyio.sleep(1)
                await steps.restart_apiserver(plane)
            await anyio.sleep(0.3)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(restart_at_each_config)
        yield
        tasks.cancel_scope.cancel()


async def test_after_the_switch_to_reload_a_revoked_key_is_in_no_secret_or_annotation(
    make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG, "theirs"), secrets=5)
    await start_controller()
    await plane.apply()
    await plane.policy.ready(completed=1)
    await plane.policy.delete()
    await kubectl_apply(plane, "encryption-config", await data_of(plane, await steps.config_secret(plane)))
    await kubectl_apply(plane, plane.keyring_name, await data_of(plane, plane.keyring_name))

    def switch(workload):
        (volume,) = (v for v in pod_spec(workload)["volumes"] if v["name"] == "planekeeper-encryption")
        volume["secret"]["secretName"] = "encryption-config"
        apiserver(workload)["args"].append(RELOADS)

    await steps.edit_workload(plane, switch)
    await plane.guest.settled()
    assert len(await places_of(plane, THEIR_KEY)) == 6
    async with loading_at_once(plane):
        await plane.apply(delivery=RELOAD, revokedKeys=["key1"])
        status = await plane.policy.ready(timeout=400)
    await steps.event(plane, "KeyForgotten", "key1")
    assert await places_of(plane, THEIR_KEY) == {("theirs", "data")}
    await plane.assert_all_under(status["activeKey"])


async def test_after_the_switch_to_rollout_a_revoked_key_leaves_the_secret_that_was_edited(
    make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG, reload=True), secrets=5)
    await kubectl_apply(plane, "encryption-config", await data_of(plane, "encryption-config"))
    await start_controller()
    await plane.apply(delivery=RELOAD)

    async def edited():
        return serial_in(await steps.config_bytes(plane))

    await eventually(edited)
    await plane.policy.delete()
    await kubectl_apply(plane, "their-backup", await data_of(plane, "encryption-config"))
    volumes = [{"name": "config", "secret": {"secretName": "encryption-config"}}]
    spec = {
        "nodeSelector": {POOL_LABEL: "none"},
        "containers": [{"name": "other", "image": "other"}],
        "volumes": volumes,
    }
    await plane.client.create(PODS, plane.namespace, {"metadata": {"name": "other"}, "spec": spec})
    await plane.apply(revokedKeys=["key1"])
    await steps.stalled(plane.policy, "KeyStillInUse", "encryption-config")
    assert {("encryption-config", "data"), (plane.keyring_name, "data")} <= await places_of(plane, THEIR_KEY)

    await plane.client.delete(PODS, plane.namespace, "other", grace_seconds=0)
    status = await plane.policy.ready(timeout=400)
    await steps.event(plane, "KeyForgotten", "key1")
    assert await places_of(plane, THEIR_KEY) == {("their-backup", "data"), ("their-backup", "annotation")}
    assert status["activeKey"]["name"].encode() in await steps.config_bytes(plane, "encryption-config")
    await plane.assert_all_under(status["activeKey"])
