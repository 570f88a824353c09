import hashlib
import json
from pathlib import Path

import anyio
import pytest

from service.kube import resources
from service.kube.errors import ApiError
from service.kube.transport import Request
from service.sandbox import UNPULLABLE_IMAGE, MountedConfig, Sandbox, manifests
from tests.support import eventually


def kms_guest(key, api_version="v2"):
    """Options for a guest that encrypts Secrets with this `spec.key.kms` value."""
    provider = {"kms": {"apiVersion": api_version, "name": key["name"], "endpoint": key["endpoint"]}}
    config = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [provider]}],
    }

    def edit(workload):
        pod = workload["spec"]["template"]["spec"]
        pod["containers"][0]["volumeMounts"] += key["volumeMounts"]
        for sidecar in key["sidecars"]:
            pod.setdefault("initContainers" if "restartPolicy" in sidecar else "containers", []).append(
                sidecar
            )
        pod["volumes"] += key["volumes"]

    return {"config": MountedConfig(json.dumps(config)), "edit": edit}


async def write_secret(client, name="probe"):
    await client.create(resources.SECRETS, "kube-system", manifests.secret("kube-system", name, {"a": b"b"}))


async def read_secret(client, name="probe"):
    return await client.get(resources.SECRETS, "kube-system", name)


async def pod_status(sandbox, pod):
    return (await sandbox.client.get(resources.PODS, pod.namespace, pod.name))["status"]


async def test_held_pods_serve_after_deletion_and_after_force_deletion(sandbox, make_guest):
    guest = await make_guest(replicas=1)
    await write_secret(guest.client)
    (old,) = guest.servers()
    old.pod.hold()
    await guest.rollout_restart()
    await guest.settled(terminating=True)
    assert [server.terminating for server in guest.servers()] == [True, False]

    await guest.delete_pod(old.pod_name, force=True)
    assert await sandbox.client.find(resources.PODS, guest.namespace, old.pod_name) is None
    assert await read_secret(old.client)
    assert not old.exiting

    old.pod.release()
    await guest.settled()
    assert old.exiting
    assert not old.process.running
    assert await read_secret(guest.client)


async def test_a_stateful_set_follows_its_secret_and_survives_a_restore(sandbox, make_guest):
    guest = await make_guest(
        replicas=1, kind="StatefulSet", etcd_flags=[], config=MountedConfig(), wait=False
    )
    (pod,) = await eventually(guest.pods)

    async def names_the_secret():
        return "encryption-config" in json.dumps(await pod_status(sandbox, pod))

    await eventually(names_the_secret)
    assert (await pod_status(sandbox, pod))["phase"] == "Pending"
    config = b"""{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"identity": {}}]}]}"""
    secret = manifests.secret(guest.namespace, "encryption-config", {"config.yaml": config})
    await sandbox.client.create(resources.SECRETS, guest.namespace, secret)
    await guest.settled()

    mounted = Path(f"/proc/{pod.run.process.pid}/cwd/etc/kubernetes/encryption/config.yaml")
    pod.freeze_volumes()
    edit = {"stringData": {"config.yaml": f"{config.decode()}\n"}}
    await sandbox.client.patch(resources.SECRETS, guest.namespace, "encryption-config", edit)
    await anyio.sleep(0.2)
    assert mounted.read_bytes() == config
    pod.thaw_volumes()
    await eventually(lambda: mounted.read_bytes() == config + b"\n")

    await write_secret(guest.client, "before")
    snapshot = await guest.snapshot()
    await write_secret(guest.client, "after")
    await guest.restore(snapshot)
    await guest.settled()
    assert await read_secret(guest.client, "before")
    assert await guest.client.find(resources.SECRETS, "kube-system", "after") is None
    assert (await pod_status(sandbox, pod))["containerStatuses"][0]["restartCount"] == 1


async def test_a_kms_sidecar_encrypts_with_the_config_left_as_it_is(sandbox, make_guest):
    options = kms_guest(sandbox.kms_key("in-place"))
    guest = await make_guest(replicas=1, **options)
    await write_secret(guest.client)
    (value,) = (await guest.stored("secrets")).values()
    assert value.startswith(b"k8s:enc:kms:v2:in-place:")
    digest = hashlib.sha256(options["config"].content.encode()).hexdigest()
    assert digest.encode() in await guest.client.send(Request("GET", "/metrics", accept="text/plain"))

    assert sandbox.rotate_kms_key("in-place") == "in-place#2"
    (pod,) = guest.pods()
    pod.kill_kms()
    pod.kill()
    await guest.settled()
    assert await read_secret(guest.client)
    await write_secret(guest.client, "later")
    assert b"in-place#2" in (await guest.stored("secrets"))[f"{guest.etcd_prefix}/secrets/kube-system/later"]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.long
async def test_only_a_native_sidecar_outlives_sigterm(sandbox, make_guest, native):
    guest = await make_guest(replicas=1, grace=600, **kms_guest(sandbox.kms_key("x", native=native)))
    (server,) = guest.servers()
    (plugin,) = (each for each in server.pod.containers if each is not server.pod.apiserver)
    await guest.scale(0)
    await eventually(lambda: server.terminating and not server.pod.apiserver.ready)
    assert not server.exiting
    await eventually(lambda: plugin.process.running == native)
    server.pod.kill()
    await server.pod.exited.wait()
    assert not plugin.process.running


async def test_a_kms_v1_plugin_refuses_a_call_while_told_to(sandbox, make_guest, namespace):
    options = kms_guest(sandbox.kms_key(namespace), "v1")
    guest = await make_guest(replicas=1, extra_args=["--feature-gates=KMSv1=true"], **options)
    (server,) = guest.servers()
    sandbox.refuse_kms(namespace, "Encrypt", "the role may not encrypt")
    with pytest.raises(ApiError, match="HTTP 500"):
        await write_secret(server.client)
    sandbox.refuse_kms(namespace, "Encrypt", None)
    await write_secret(server.client)
    (value,) = (await guest.stored("secrets")).values()
    assert value.startswith(f"k8s:enc:kms:v1:{namespace}:".encode())


@pytest.mark.parametrize("native", [False, True])
async def test_a_sidecar_that_cannot_be_pulled_keeps_the_pod_pending(sandbox, make_guest, native):
    key = sandbox.kms_key("x", image=UNPULLABLE_IMAGE, native=native)
    guest = await make_guest(replicas=1, wait=False, **kms_guest(key))
    (pod,) = await eventually(guest.pods)

    async def reported():
        return "ImagePullBackOff" in json.dumps(await pod_status(sandbox, pod))

    await eventually(reported)
    status = await pod_status(sandbox, pod)
    assert status["phase"] == "Pending"
    assert not guest.servers()
    if native:
        statuses = status["initContainerStatuses"] + status["containerStatuses"]
        assert [each["state"]["waiting"]["reason"] for each in statuses] == [
            "ImagePullBackOff",
            "PodInitializing",
        ]


async def test_kms_and_a_management_restart_work_without_user_namespaces(tmp_path):
    async with Sandbox.start(tmp_path, isolate=False) as sandbox:
        guest = await sandbox.create_guest("fallback", 1, grace=0.5, **kms_guest(sandbox.kms_key("vault-1")))
        assert (await guest.workload())["spec"]["template"]["spec"]["hostNetwork"]
        await write_secret(guest.client)
        await sandbox.compact_etcd()
        await sandbox.restart_apiserver()
        await guest.rollout_restart()
        await guest.settled()
        assert await read_secret(guest.client)
        (value,) = (await guest.stored("secrets")).values()
        assert value.startswith(b"k8s:enc:kms:v2:vault-1:")
