import hashlib
import json
from pathlib import Path

import anyio

from service.kube import resources
from service.kube.transport import Request
from service.sandbox import UNPULLABLE_IMAGE, MountedConfig, Sandbox, manifests
from tests.support import eventually


def kms_guest(key):
    """Options for a guest that encrypts Secrets with this `spec.key.kms` value."""
    provider = {"kms": {"apiVersion": "v2", "name": key["name"], "endpoint": key["endpoint"]}}
    config = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [provider]}],
    }

    def edit(workload):
        pod = workload["spec"]["template"]["spec"]
        pod["containers"][0]["volumeMounts"] += key["volumeMounts"]
        pod["containers"] += key["sidecars"]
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


async def test_a_sidecar_that_cannot_be_pulled_keeps_the_pod_pending(sandbox, make_guest):
    guest = await make_guest(
        replicas=1, wait=False, **kms_guest(sandbox.kms_key("x", image=UNPULLABLE_IMAGE))
    )
    (pod,) = await eventually(guest.pods)

    async def reported():
        return "ImagePullBackOff" in json.dumps(await pod_status(sandbox, pod))

    await eventually(reported)
    assert (await pod_status(sandbox, pod))["phase"] == "Pending"
    assert not guest.servers()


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
