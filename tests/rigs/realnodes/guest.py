"""A guest control plane on real nodes: the sandbox's workload, behind a Service."""

import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, Literal

import anyio

from service.api.meta import Json
from service.kube import resources
from service.kube.client import Client, connect
from service.kube.credentials import load_credentials
from service.sandbox import manifests
from service.sandbox.errors import SandboxError
from service.sandbox.etcd import Etcd
from service.sandbox.pki import Authority, write_private
from service.sandbox.runtime import GO_SETTINGS
from service.sandbox.waiting import task_group
from service.watchers.informer import Change
from tests.rigs.realnodes import images
from tests.rigs.realnodes.cluster import CONFINED, Cluster
from tests.rigs.realnodes.controlplane import PORT
from tests.rigs.realnodes.pods import Pod, listens, watching

SERVICES = resources.Resource("", "v1", "services", "Service")
TIMEOUT = 420.0


class RunningEtcd(Etcd):
    """One that another process started."""

    def __init__(self, cluster: Cluster) -> None:
        self.url, self._http = cluster.etcd_url, cluster.http


class Server:
    """One pod's apiserver, from when it is first Ready until its port closes, listed or not."""

    def __init__(self, pod: Pod, client: Client) -> None:
        self.pod_name = pod.name
        self.node_name: str = pod.spec["nodeName"]
        self.address: str = pod.status["podIP"]
        self.client = client.at(f"https://{self.address}:{PORT}")
        self.stranded = False  # set it where no kubelet is left to stop the process
        self.serves_until = math.inf

    @property
    def exiting(self) -> bool:
        """Turns true before the process stops answering: while false, a failure is a real one."""
        return not self.stranded and time.time() >= self.serves_until


class Guest:
    """Has what `service.sandbox.traffic.Traffic` needs of a guest."""

    def __init__(self, cluster: Cluster, namespace: str, kind: str, grace: float, direct: Client) -> None:
        self.namespace = namespace
        self.kind = kind
        self.resource = resources.WORKLOADS[kind]
        self.etcd, self.etcd_prefix = RunningEtcd(cluster), _prefix(namespace)
        self._cluster = cluster
        self._grace = grace
        self._direct = direct
        self._servers: dict[str, Server] = {}
        self._closed: set[str] = set()

    @property
    def client(self) -> Client:
        return next(server for server in self.servers() if not server.exiting).client

    def servers(self) -> list[Server]:
        return [server for uid, server in self._servers.items() if uid not in self._closed]

    async def stored(self, resource: str = "") -> dict[str, bytes]:
        """What etcd holds, by full key: everything, or for example "secrets"."""
        return await self.etcd.read(f"{self.etcd_prefix}/{resource}".rstrip("/") + "/")

    async def settled(self) -> None:
        """Wait until the rollout is done and the old pods are gone."""
        client, pods = self._cluster.client, list[Json]()
        with anyio.move_on_after(TIMEOUT):
            while True:
                workload = await client.get(self.resource, self.namespace, manifests.NAME)
                pods = list(await client.list(resources.PODS, self.namespace))
                status, wanted = workload["status"], workload["spec"]["replicas"]
                if (
                    status.get("observedGeneration") == workload["metadata"]["generation"]
                    and status.get("updatedReplicas") == status.get("readyReplicas") == len(pods) == wanted
                    and sum(server.serves_until == math.inf for server in self.servers()) == wanted
                ):
                    return
                await anyio.sleep(1)
        states = "".join(f"\n  {pod['metadata']['name']}: {pod['status']}" for pod in pods)
        raise SandboxError(f"{self.namespace} did not settle in {TIMEOUT:g} s.{states}")

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        async with watching(self._cluster.client, self.namespace, self._pod_changed), task_group() as tasks:
            tasks.start_soon(self._notice_closed_ports)
            yield

    def _pod_changed(self, change: Change[Pod]) -> None:
        pod, metadata = change.latest, change.latest.metadata
        if metadata.uid not in self._servers and pod.ready:
            self._servers[metadata.uid] = Server(pod, self._direct)
        if (server := self._servers.get(metadata.uid)) and metadata.deletion_timestamp:
            # SIGTERM comes no sooner than the request to delete, and the shutdown delay runs from it.
            allowed = metadata.deletion_grace_period_seconds
            requested = datetime.fromisoformat(metadata.deletion_timestamp).timestamp() - allowed
            server.serves_until = min(server.serves_until, requested + min(self._grace, allowed))

    async def _notice_closed_ports(self) -> None:
        while True:
            for uid, server in list(self._servers.items()):
                if server.exiting and uid not in self._closed and not await listens(server.address, PORT):
                    self._closed.add(uid)
            await anyio.sleep(0.5)


@asynccontextmanager
async def create_guest(
    cluster: Cluster,
    namespace: str,
    replicas: int = 2,
    kind: Literal["Deployment", "StatefulSet"] = "Deployment",
    grace: float = 5,
    *,
    config: manifests.MountedConfig | None = None,
    extra_args: Sequence[str] = (),
    edit: Callable[[dict[str, Any]], object] | None = None,
    wait: bool = True,
) -> AsyncIterator[Guest]:
    """The options mean what they do for `Sandbox.create_guest`. The namespace is deleted at the end."""
    client, authority = cluster.client, Authority(f"{namespace}-ca"[-64:])
    await cluster.create_namespace(namespace)
    spec = {"selector": {"app": manifests.NAME}, "ports": [{"port": PORT}]}
    service = await client.create(SERVICES, namespace, {"metadata": {"name": manifests.NAME}, "spec": spec})
    dns_name = f"{manifests.NAME}.{namespace}.svc"
    cluster.publish(dns_name, service["spec"]["clusterIP"])

    kubeconfig = authority.kubeconfig(f"https://{manifests.NAME}:{PORT}")
    secrets = {
        manifests.PKI_SECRET: authority.apiserver_files(manifests.NAME, dns_name),
        "admin-kubeconfig": {"kubeconfig": kubeconfig},
    }
    if config and config.content is not None:
        content = config.content.encode() if isinstance(config.content, str) else config.content
        secrets[config.secret_name] = {config.data_key: content}
    for name, data in secrets.items():
        await client.create(resources.SECRETS, namespace, manifests.secret(namespace, name, data))

    flags = manifests.apiserver_flags(cluster.etcd_url, _prefix(namespace), manifests.PKI_PATH, PORT)
    workload = manifests.workload(
        namespace,
        kind=kind,
        replicas=replicas,
        grace=grace,
        port=PORT,
        flags=[*flags, *manifests.guest_flags(grace), *extra_args],
        config=config,
        host_network=False,
    )
    _fit_to_a_kubelet(workload["spec"]["template"]["spec"])
    if edit:
        edit(workload)

    direct = authority.kubeconfig(f"https://{dns_name}:{PORT}", tls_server_name=manifests.NAME)
    credentials = await load_credentials(write_private(cluster.directory / "guests" / namespace, direct))
    async with connect(credentials) as guest_client:
        guest = Guest(cluster, namespace, kind, grace, guest_client)
        try:
            async with guest.following():
                await client.create(guest.resource, namespace, workload)
                if wait:
                    await guest.settled()
                yield guest
        finally:
            with anyio.CancelScope(shield=True):
                await client.delete(resources.NAMESPACES, None, namespace)


def _fit_to_a_kubelet(pod: Json) -> None:
    """The settings that the stand-in ignores."""
    pod["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 1001,
        "runAsGroup": 1001,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    (container,) = pod["containers"]
    container["image"] = images.APISERVER
    container["securityContext"] = CONFINED
    container["env"] = [{"name": name, "value": value} for name, value in GO_SETTINGS.items()]
    container["readinessProbe"] |= {"periodSeconds": 2, "timeoutSeconds": 20}


def _prefix(namespace: str) -> str:
    return f"/{namespace}/registry"
