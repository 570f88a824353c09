"""KMS plugins whose name, socket and key can differ, and what a test of them needs in Reload."""

import hashlib
import re
from contextlib import asynccontextmanager

import anyio

from service.kube.transport import Request
from service.sandbox.waiting import task_group
from tests.rotation_e2e import steps


def serving(sandbox, key, *, at, name):
    """A `spec.key` whose sidecar serves `key`. Its container, volume and socket are named after `at`."""
    kms = sandbox.kms_key(at)
    kms["sidecars"][0]["args"] = [f"--listen={kms['endpoint']}", f"--key={key}"]
    return {"kms": kms | {"name": name}}


def vault(sandbox, key, *, name):
    """Its key_id is the key's version alone."""
    kms = sandbox.kms_key(name)
    kms["sidecars"][0]["args"] = [f"--socket={kms['endpoint']}", f"--transit-key={key}"]
    return {"kms": kms}


def without_sidecar(key):
    """For Reload, where the plugin is the workload's own."""
    return {"kms": {field: key["kms"][field] for field in ("name", "endpoint")}}


def adding(*keys):
    """An edit that puts the plugins of these keys into a workload."""

    def edit(workload):
        for key in keys:
            steps.pod_spec(workload)["containers"] += key["kms"]["sidecars"]
            steps.pod_spec(workload)["volumes"] += key["kms"]["volumes"]
            steps.apiserver(workload)["volumeMounts"] += key["kms"]["volumeMounts"]

    return edit


async def is_delivered(plane, key):
    return key["kms"]["endpoint"].encode() in await steps.config_bytes(plane)


async def _metrics(plane):
    (server,) = plane.guest.servers()
    return (await server.client.send(Request("GET", "/metrics", accept="text/plain"))).decode()


async def has_loaded(plane, content):
    return hashlib.sha256(content).hexdigest() in await _metrics(plane)


async def has_refused_a_config(plane):
    """Since the lone apiserver last started."""
    return bool(re.search(r'automatic_reloads_total\{.*status="failure"', await _metrics(plane)))


@asynccontextmanager
async def loading_at_once(plane):
    """Restarts a lone apiserver for each new config, which spares the minute until it would look."""

    async def keep_up():
        loaded = None
        while True:
            content = await steps.config_bytes(plane)
            await anyio.sleep(0.5)  # for the volume to follow
            if content == loaded or await has_loaded(plane, content):
                loaded = content
            else:
                await steps.restart_apiserver(plane)

    async with task_group() as tasks:
        tasks.start_soon(keep_up)
        yield
