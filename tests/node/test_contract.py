"""What the gate takes for granted about a kubelet. Each test runs against the real one and the stand-in."""

import hashlib
import json
import secrets

import anyio
import pytest

from service.kube.errors import ApiError, KubeError
from service.kube.resources import LEASES, NODES, SECRETS
from service.kube.transport import Request
from service.sandbox import MountedConfig
from tests.node.kubelets import Real, StandIn, answers
from tests.node.scenario import PATIENCE, first_config
from tests.support import eventually
from tests.support.rotation import config_text, local_provider

APISERVER, PLUGIN = "kube-apiserver", "kms-vault"
CONFIG_METRIC = "apiserver_encryption_config_controller_last_config_info"
OUT_OF_SERVICE = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.node), "stand-in"])
def kubelet(request, namespace):
    if request.param == "real":
        return Real(request.getfixturevalue("cluster"), namespace)
    return StandIn(request.getfixturevalue("sandbox"), request.getfixturevalue("make_guest"))


def with_plugin(key, *, native):
    """The options for a guest that encrypts through this key's sidecar."""

    def edit(workload):
        pod, (sidecar,) = workload["spec"]["template"]["spec"], key["sidecars"]
        pod["volumes"] += key["volumes"]
        pod["containers"][0]["volumeMounts"] += key["volumeMounts"]
        if native:
            pod["initContainers"] = [sidecar | {"restartPolicy": "Always"}]
        else:
            pod["containers"].append(sidecar)

    provider = {"apiVersion": "v2", "name": key["name"], "endpoint": key["endpoint"], "timeout": "10s"}
    return {"edit": edit, "config": MountedConfig(config_text({"kms": provider}))}


async def attested(server):
    metrics = (await server.client.send(Request("GET", "/metrics", accept="text/plain"))).decode()
    return [line for line in metrics.splitlines() if line.startswith(CONFIG_METRIC)]


@pytest.mark.long
@pytest.mark.parametrize("remedy", ["deleted", "tainted"])
async def test_a_lost_nodes_pod_is_failed_and_removed_while_it_serves(kubelet, remedy):
    async with kubelet.run(own_node=True) as subject:
        (server,) = subject.guest.servers()
        await subject.node.kill_kubelet()
        if remedy == "deleted":
            await kubelet.client.delete(NODES, None, subject.node.name)
        else:
            await subject.delete_pod()
            await kubelet.client.patch(NODES, None, subject.node.name, {"spec": {"taints": [OUT_OF_SERVICE]}})
        last = await subject.until_removed()
        assert last.status["phase"] == "Failed"
        assert list(last.container(APISERVER)["state"]) == ["running"]
        if remedy == "deleted":
            assert last.condition("DisruptionTarget")["reason"] == "DeletionByPodGC"
        assert await answers(server)


@pytest.mark.long
async def test_a_changed_secret_is_loaded_without_a_restart(kubelet):
    config = first_config(reload=True)
    changed = json.loads(config.content)
    changed["resources"][0]["providers"].append(local_provider("aescbc", "second", secrets.token_bytes(32)))
    content = json.dumps(changed).encode()
    async with kubelet.run(config=config) as subject:
        (server,) = subject.guest.servers()
        await kubelet.client.patch(
            SECRETS, subject.namespace, config.secret_name, {"data": {config.data_key: content}}
        )

        async def loaded():
            return any(hashlib.sha256(content).hexdigest() in line for line in await attested(server))

        await eventually(loaded, timeout=PATIENCE, interval=5)
        assert (await subject.current()).container(APISERVER)["restartCount"] == 0


async def test_a_deleted_pod_serves_on_and_is_reported_terminated_only_after_its_exit(kubelet):
    async with kubelet.run(grace=15) as subject:
        (server,) = subject.guest.servers()
        await subject.delete_pod()
        await subject.until(lambda pod: pod.metadata.deletion_timestamp)
        await server.client.create(SECRETS, "default", {"metadata": {"name": "late"}})

        await subject.until(lambda pod: "terminated" in pod.container(APISERVER)["state"])
        assert not await answers(server)
        last = await subject.until_removed()
        assert last.status["phase"] in ("Succeeded", "Failed")
        assert "terminated" in last.container(APISERVER)["state"]


async def test_a_force_deleted_pod_leaves_with_no_word_of_an_exit(kubelet):
    async with kubelet.run(grace=5) as subject:
        (server,) = subject.guest.servers()
        await subject.delete_pod(grace_seconds=0)
        last = await subject.until_removed()
        assert (last.status["phase"], list(last.container(APISERVER)["state"])) == ("Running", ["running"])

        async def ended():
            return not await answers(server)

        await eventually(ended, interval=0.5)


async def test_a_pod_outlives_its_kubelet_and_is_stopped_by_the_next(kubelet):
    async with kubelet.run(own_node=True, grace=0) as subject:
        (server,) = subject.guest.servers()
        before = (await subject.current()).container(APISERVER)["containerID"]
        await subject.node.kill_kubelet()
        await subject.delete_pod()
        await anyio.sleep(5)
        assert await answers(server)
        assert (await subject.current()).status["phase"] == "Running"

        await kubelet.start_kubelet(subject.node)
        last = (await subject.until_removed()).container(APISERVER)
        assert (list(last["state"]), last["containerID"]) == (["terminated"], before)
        assert not await answers(server)


@pytest.mark.long
@pytest.mark.parametrize("native", [False, True], ids=["ordinary", "native"])
async def test_only_a_native_sidecar_outlives_the_apiserver(kubelet, native):
    async with kubelet.run(grace=45, **with_plugin(kubelet.kms_key("vault"), native=native)) as subject:
        (server,) = subject.guest.servers()
        where = "initContainerStatuses" if native else "containerStatuses"
        assert PLUGIN in [each["name"] for each in (await subject.current()).status[where]]
        await subject.delete_pod()

        # The apiserver keeps the plugin's last healthy answer for 20 s, and then waits out the time-out.
        failures = set()
        while not server.exiting and not failures:
            try:
                await server.client.send(Request("GET", "/healthz/kms-providers", accept="*/*"))
            except ApiError as error:
                failures.add(error.code)
            except KubeError:
                assert server.exiting
            await anyio.sleep(0.5)
        assert failures == (set() if native else {500})


async def test_a_crash_shows_as_a_restart_of_that_container_alone(kubelet):
    async with kubelet.run(own_node=True, **with_plugin(kubelet.kms_key("vault"), native=True)) as subject:
        for name, counts in ((PLUGIN, (1, 0)), (APISERVER, (1, 1))):
            before = (await subject.until(lambda pod: pod.ready)).container(name)
            await kubelet.crash(subject, name)

            def restarted(pod, name=name):
                return pod.ready and pod.container(name)["restartCount"]

            pod = await subject.until(restarted)
            assert tuple(pod.container(each)["restartCount"] for each in (PLUGIN, APISERVER)) == counts
            assert pod.container(name)["containerID"] != before["containerID"]
            assert pod.container(name)["lastState"]["terminated"]["exitCode"] == 137


async def test_an_unpullable_native_sidecar_holds_up_the_apiserver(kubelet):
    key = kubelet.kms_key("vault", image=kubelet.unpullable)
    async with kubelet.run(wait=False, **with_plugin(key, native=True)) as subject:

        def reason(pod, name):
            return pod.container(name).get("state", {}).get("waiting", {}).get("reason")

        pod = await subject.until(lambda pod: reason(pod, PLUGIN) in ("ErrImagePull", "ImagePullBackOff"))
        assert (pod.status["phase"], pod.ready, reason(pod, APISERVER)) == (
            "Pending",
            False,
            "PodInitializing",
        )


async def test_a_pod_waits_for_its_secret_and_its_lease_bears_its_name(kubelet):
    async with kubelet.run(config=MountedConfig(), wait=False) as subject:
        await subject.until(lambda pod: pod.container(APISERVER))
        await anyio.sleep(3)
        pod = await subject.current()
        assert pod.status["phase"] == "Pending"
        assert pod.container(APISERVER)["state"]["waiting"]["reason"] == "ContainerCreating"

        data = {"config.yaml": first_config().content.encode()}
        body = {"metadata": {"name": "encryption-config"}, "data": data}
        await kubelet.client.create(SECRETS, subject.namespace, body)
        await subject.guest.settled()
        (server,) = subject.guest.servers()
        leases = await eventually(lambda: server.client.list(LEASES, "kube-system"))
        assert [lease["metadata"]["labels"]["kubernetes.io/hostname"] for lease in leases] == [pod.name]
