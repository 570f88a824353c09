"""A guest control plane: apiserver pods in one namespace of the management cluster."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Protocol

import anyio
from anyio.abc import TaskStatus

from service.kube import resources
from service.kube.client import JSON_PATCH, Client, connect
from service.kube.credentials import load_credentials
from service.kube.errors import KubeError, NotFound
from service.sandbox import binaries, manifests
from service.sandbox.errors import SandboxError
from service.sandbox.etcd import Etcd
from service.sandbox.network import balance
from service.sandbox.node import Node
from service.sandbox.pki import Authority, write_private
from service.sandbox.pod import Pod, Run
from service.sandbox.processes import START_TIMEOUT, Process, ProcessGroup
from service.sandbox.scheduler import Scheduler
from service.sandbox.waiting import task_group


class Management(Protocol):
    """What a guest needs of the sandbox that it runs in."""

    directory: Path
    client: Client
    processes: ProcessGroup
    scheduler: Scheduler
    guests: dict[str, "Guest"]


class Server:
    """One kube-apiserver process, reached directly."""

    def __init__(self, pod: Pod, run: Run, client: Client) -> None:
        self.pod = pod
        self.pod_name = pod.name
        self.url = f"https://{run.address}:{run.port}"
        self.client = client.at(self.url)
        self.process = run.process
        self._run = run

    @property
    def terminating(self) -> bool:
        return self.pod.terminating

    @property
    def serving(self) -> bool:
        return self._run.serving

    @property
    def exiting(self) -> bool:
        """Turns true before the process stops answering: while false, a failure is a real one."""
        return self._run.exiting


class Guest:
    url: str
    client: Client
    _direct: Client

    def __init__(
        self, sandbox: Management, namespace: str, kind: str, etcd: Etcd, *, owns_etcd: bool
    ) -> None:
        self.namespace = namespace
        self.kind = kind
        self.resource = resources.WORKLOADS[kind]
        self.etcd = etcd
        self.etcd_url = etcd.url
        self.etcd_prefix = f"/{namespace}/registry"
        self.authority = Authority(f"{namespace}-ca"[-64:])
        self.kubeconfig = sandbox.directory / "guests" / namespace / "kubeconfig"
        self.nodes: list[Node] = []  # its own, if it asked for any
        self._sandbox = sandbox
        self._owns_etcd = owns_etcd
        self._servers: dict[Run, Server] = {}
        self._controller_managers: list[Process] = []
        self._deleted = anyio.Event()

    def pods(self) -> list[Pod]:
        """The pods that have or may get processes, oldest first, force-deleted ones included."""
        return self._sandbox.scheduler.pods(self.namespace)

    def pod(self, name: str) -> Pod:
        for pod in reversed(self.pods()):
            if pod.name == name:
                return pod
        raise SandboxError(f"No pod {name} runs in {self.namespace}.")

    def servers(self) -> list[Server]:
        """Every process that is serving now, terminating and force-deleted ones included."""
        return [server for server in self.processes() if server.serving]

    def processes(self) -> list[Server]:
        """The servers, and those that have yet to be Ready for the first time."""
        self._servers = {
            pod.run: self._servers.get(pod.run) or Server(pod, pod.run, self._direct)
            for pod in self.pods()
            if pod.run and not pod.run.exiting
        }
        return list(self._servers.values())

    async def workload(self) -> dict[str, Any]:
        return await self._sandbox.client.get(self.resource, self.namespace, manifests.NAME)

    async def scale(self, replicas: int) -> None:
        await self._patch({"spec": {"replicas": replicas}})

    async def rollout_restart(self) -> None:
        annotations = {"kubectl.kubernetes.io/restartedAt": str(anyio.current_time())}
        await self._patch({"spec": {"template": {"metadata": {"annotations": annotations}}}})

    async def upgrade(self, version: str) -> None:
        """Change the apiserver's image to this minor version's. Does not wait for the rollout."""
        await binaries.ensure("kube-apiserver", kubernetes=version)
        patch = [
            {"op": "add", "path": "/spec/template/spec/containers/0/image", "value": manifests.image(version)}
        ]
        await self._sandbox.client.patch(
            self.resource, self.namespace, manifests.NAME, patch, kind=JSON_PATCH
        )

    async def start_controller_manager(self, version: str = binaries.LATEST) -> Process:
        """Collect garbage and delete namespaces in the guest, until it is deleted."""
        programs = await binaries.ensure("kube-controller-manager", kubernetes=version)
        process = self._sandbox.processes.spawn(
            [
                programs["kube-controller-manager"],
                f"--kubeconfig={self.kubeconfig}",
                "--controllers=garbagecollector,namespace",
                "--secure-port=0",
                "--leader-elect=false",
            ],
            self._sandbox.directory / "logs" / self.namespace / "kube-controller-manager.log",
        )
        self._controller_managers.append(process)
        return process

    async def delete_pod(self, name: str, *, force: bool = False) -> None:
        pod = self.pod(name)
        await self._sandbox.client.delete(
            resources.PODS, self.namespace, name, grace_seconds=0 if force else None
        )
        await self._wait(lambda: pod.removed if force else pod.terminating)

    async def settled(self, *, terminating: bool = False, timeout: float = START_TIMEOUT) -> None:
        """Wait until the rollout is done and old pods are gone. With `terminating`, they may linger."""
        with anyio.move_on_after(timeout):
            while not await self._is_settled(terminating):  # noqa: ASYNC110
                await anyio.sleep(0.1)
            return
        states = [
            f"\n  {pod.name}{' (terminating)' * pod.terminating}, {each.name}: {each.status()['state']}"
            for pod in self.pods()
            for each in pod.containers
        ]
        logs = self._sandbox.directory / "logs" / self.namespace
        raise SandboxError(
            f"{self.namespace} did not settle in {timeout:g} s. Logs are in {logs}.{''.join(states)}"
        )

    async def stored(self, resource: str = "") -> dict[str, bytes]:
        """What etcd holds, by full key: everything, or for example "secrets" or "secrets/default"."""
        return await self.etcd.read(f"{self.etcd_prefix}/{resource}".rstrip("/") + "/")

    async def snapshot(self) -> dict[str, bytes]:
        return await self.stored()

    async def restore(self, snapshot: Mapping[str, bytes]) -> None:
        """Stop the apiservers, put the stored bytes back and let them start again. Does not wait for them."""
        async with self.stopped():
            await self.etcd.replace(f"{self.etcd_prefix}/", snapshot)

    @asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """Kill the apiservers, and let them start again after the block. Does not wait for them."""
        pods = self.pods()
        for pod in pods:
            pod.kill(stay_down=True)
        await self._wait(lambda: not any(pod.ready for pod in pods))
        yield
        for pod in pods:
            pod.revive()

    async def delete(self) -> None:
        """End its processes and drop its data. The namespace goes in the background."""
        if self._sandbox.guests.pop(self.namespace, None) is None:
            return
        for process in self._controller_managers:
            await process.stop()
        client = self._sandbox.client
        await client.delete(self.resource, self.namespace, manifests.NAME)
        await client.delete(resources.NAMESPACES, None, self.namespace)
        for node in self.nodes:
            await node.start_kubelet()
        while pods := self.pods():
            for pod in pods:
                pod.release()
                pod.terminate(0)
            await pods[0].exited.wait()
        for node in self.nodes:
            self._sandbox.scheduler.nodes.remove(node)
            await node.delete()
        self._deleted.set()
        if self._owns_etcd:
            await self.etcd.process.stop()
        elif self.etcd.running:
            await self.etcd.replace(f"{self.etcd_prefix}/", {})

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        """Own the balancer and the client until the guest is deleted."""
        async with task_group() as tasks:
            self.url = f"https://127.0.0.1:{await tasks.start(balance, self._endpoints)}"
            write_private(self.kubeconfig, self.authority.kubeconfig(self.url))
            # The certificate is not valid for pod addresses, so they are dialled under the Service's name.
            direct = self.kubeconfig.with_name("kubeconfig-direct")
            write_private(direct, self.authority.kubeconfig(self.url, tls_server_name=manifests.NAME))
            async with (
                connect(await load_credentials(self.kubeconfig)) as self.client,
                connect(await load_credentials(direct)) as self._direct,
            ):
                task_status.started()
                await self._deleted.wait()

    def _endpoints(self) -> list[tuple[str, int]]:
        return [
            (pod.run.address, pod.run.port)
            for pod in self.pods()
            if pod.run and pod.ready and not pod.terminating
        ]

    async def _is_settled(self, terminating: bool) -> bool:
        pods = [pod for pod in self.pods() if not (terminating and pod.terminating)]
        if not all(pod.ready and not pod.terminating and pod.run and not pod.run.exiting for pod in pods):
            return False
        try:
            workload = await self.workload()
            listed = await self._sandbox.client.list(resources.PODS, self.namespace)
        except NotFound:
            raise
        except KubeError:
            return False
        status, wanted = workload.get("status", {}), workload["spec"]["replicas"]
        counters = ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas")
        return (
            status.get("observedGeneration") == workload["metadata"]["generation"]
            and all(status.get(counter, 0) == wanted for counter in counters)
            and len(pods) == wanted
            and (terminating or not any("deletionTimestamp" in pod["metadata"] for pod in listed))
        )

    async def _patch(self, patch: dict[str, Any]) -> None:
        await self._sandbox.client.patch(self.resource, self.namespace, manifests.NAME, patch)

    async def _wait(self, condition: Callable[[], bool]) -> None:
        with anyio.fail_after(START_TIMEOUT):
            while not condition():  # noqa: ASYNC110
                await anyio.sleep(0.02)
