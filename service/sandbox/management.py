"""The management cluster: etcd, kube-apiserver, kube-controller-manager and the node agent."""

import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import aiohttp
import anyio
import yaml
from anyio.abc import TaskGroup

from service.kube import resources
from service.kube.client import APPLY_PATCH, Client, connect
from service.kube.credentials import load_credentials
from service.kube.errors import Conflict
from service.sandbox import binaries, kms, manifests
from service.sandbox.errors import SandboxError
from service.sandbox.etcd import Etcd
from service.sandbox.etcd_cluster import EtcdCluster
from service.sandbox.guest import Guest
from service.sandbox.network import free_port, loopback_range
from service.sandbox.node import Node
from service.sandbox.pki import Authority, write_private
from service.sandbox.processes import START_TIMEOUT, Process, ProcessGroup
from service.sandbox.runtime import GO_SETTINGS, Runtime, can_isolate
from service.sandbox.scheduler import POOL_LABEL, Scheduler
from service.sandbox.waiting import task_group

OWN_CRDS = sorted((Path(__file__).parent / "crds").glob("*.yaml"))
SERVICE_ACCOUNTS = resources.Resource("", "v1", "serviceaccounts", "ServiceAccount")
FALLBACK_VARIABLE = "PLANEKEEPER_SANDBOX_HOST_NETWORK"
CONTROLLERS = (
    "deployment,replicaset,statefulset,garbagecollector,podgc,"
    "namespace,serviceaccount,clusterrole-aggregation"
)


class Sandbox:
    client: Client
    etcd: Etcd
    etcd_url: str
    node: Node
    scheduler: Scheduler
    apiserver: Process
    _tasks: TaskGroup

    def __init__(self, directory: Path, runtime: Runtime, addresses: Iterator[str]) -> None:
        self.directory = directory
        self.isolated = runtime.isolated
        self.processes = runtime.processes
        self.kubeconfig = directory / "kubeconfig"
        self.authority = Authority("management-ca")
        self.guests: dict[str, Guest] = {}
        self.address = next(addresses)
        self.port = free_port(self.address, 6443)
        self.url = f"https://{self.address}:{self.port}"
        self._runtime = runtime
        self._addresses = addresses

    @classmethod
    @asynccontextmanager
    async def start(cls, directory: Path, *, isolate: bool = True) -> AsyncIterator["Sandbox"]:
        """Run a sandbox in `directory`. Without `isolate`, act as if user namespaces were not allowed."""
        directory = _prepare(directory)
        programs = await binaries.ensure("etcd", "kube-apiserver", "kube-controller-manager")
        isolate = isolate and not os.environ.get(FALLBACK_VARIABLE)
        isolate = isolate and await can_isolate(programs["kube-apiserver"], directory / "pods")
        async with AsyncExitStack() as stack:
            addresses = stack.enter_context(loopback_range())
            processes = stack.enter_context(ProcessGroup.open())
            http = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30)))
            runtime = Runtime(processes, programs["kube-apiserver"], directory / "kms", isolate)
            self = cls(directory, runtime, addresses)
            for name, content in self.authority.apiserver_files(self.address, "localhost").items():
                write_private(directory / "pki" / name, content)
            write_private(self.kubeconfig, self.authority.kubeconfig(self.url))
            self.etcd = await Etcd.start(processes, directory, next(addresses))
            self.etcd_url = self.etcd.url
            self.client = await stack.enter_async_context(connect(await load_credentials(self.kubeconfig)))
            self._tasks = await stack.enter_async_context(task_group())
            self.node = Node(self.client, http, runtime, directory, _machine_name())
            self.scheduler = Scheduler(self.client, addresses, self._tasks)
            await self.start_apiserver()
            await self._start_controller_manager(programs["kube-controller-manager"])
            await self.scheduler.add(self.node)
            await self.scheduler.start()
            yield self

    async def start_apiserver(self) -> None:
        flags = manifests.apiserver_flags(self.etcd_url, "/registry", str(self.directory / "pki"), self.port)
        flags += ["--allow-privileged", "--feature-gates=HostnameOverride=true"]
        self.apiserver = self.processes.spawn(
            [self._runtime.apiserver, *flags, f"--bind-address={self.address}"],
            self.directory / "logs" / "kube-apiserver.log",
            env={**GO_SETTINGS, "GOGC": "300"},
        )
        await self.apiserver.until(lambda: self.node.probe(f"{self.url}/readyz"))

    async def stop_apiserver(self) -> None:
        await self.apiserver.stop()

    async def restart_apiserver(self) -> None:
        """Kill the management apiserver and wait until a new one is ready at the same address."""
        await self.stop_apiserver()
        await self.start_apiserver()

    async def compact_etcd(self) -> None:
        await self.etcd.compact()

    @asynccontextmanager
    async def etcd_cluster(
        self, members: int = 3, flags: Sequence[str] = (), *, client_certificates: bool = True
    ) -> AsyncIterator[EtcdCluster]:
        """An etcd with TLS and auth. Guests that are still on it are deleted with it."""
        addresses = [next(self._addresses) for _ in range(members)]
        home = self.directory / "etcd-clusters" / addresses[0]
        cluster = EtcdCluster(self.processes, home, addresses, flags, client_certificates=client_certificates)
        try:
            await cluster.create()
            yield cluster
        finally:
            await cluster.stop()
            for guest in [guest for guest in self.guests.values() if guest.etcd is cluster]:
                await guest.delete()

    def kms_key(self, name: str, *, image: str = kms.IMAGE, native: bool = False) -> dict[str, Any]:
        """A value for an EncryptionPolicy's `spec.key.kms` that works in this sandbox."""
        return kms.policy_key(name, isolated=self.isolated, image=image, native=native)

    def start_kms_plugin(self, socket: Path, keys: Sequence[str], *, bare_key_id: bool = False) -> Process:
        """A plugin outside any pod, as a node's is. Pods reach its folder through a hostPath volume."""
        settings = kms.PluginSettings(f"/{socket.name}", keys, bare_key_id)
        log = self.directory / "logs" / f"kms-{socket.stem}.log"
        folder = socket.parent
        process, _ = self._runtime.run_plugin(settings, {"/": str(folder)}, scratch=folder, log=log)
        return process

    def rotate_kms_key(self, name: str) -> str:
        """Give a key a new version, as Vault does, and return `NAME#VERSION`. Older ones still decrypt."""
        return kms.rotate_in_place(self._runtime.vault, name)

    def refuse_kms(
        self, name: str, call: kms.Call, message: str | None, *, version: int | None = None
    ) -> None:
        """Make every plugin fail this call with `message`, for a key or one version. None ends that."""
        kms.refuse(self._runtime.vault, name, call, message, version)

    async def add_node(self, guest: Guest, hostname: str | None = None) -> Node:
        """One more Node for a guest that has its own. `hostname` is its kernel's, by default its name."""
        name = f"{guest.namespace[-56:].lstrip('-')}-node{len(guest.nodes)}"
        node = self.node.sibling(name, hostname or name, {POOL_LABEL: guest.namespace})
        guest.nodes.append(node)
        await self.scheduler.add(node)
        return node

    async def install_crds(self, sources: Iterable[Path | str]) -> None:
        """Apply the CRDs in these files (a Path) or YAML texts (a str), and wait until they are served."""
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        names = []
        for source in sources:
            text = source.read_text() if isinstance(source, Path) else source
            for crd in filter(None, yaml.load_all(text, loader)):
                names.append(crd["metadata"]["name"])
                await self.client.patch(resources.CRDS, None, names[-1], crd, kind=APPLY_PATCH)
        with anyio.fail_after(START_TIMEOUT):
            for name in names:
                while not _established(await self.client.get(resources.CRDS, None, name)):  # noqa: ASYNC110
                    await anyio.sleep(0.05)

    async def create_namespace(self, name: str, labels: dict[str, str] | None = None) -> None:
        """Create a namespace that is ready for pods. It may exist already."""
        with suppress(Conflict):
            await self.client.create(
                resources.NAMESPACES, None, {"metadata": {"name": name, "labels": labels or {}}}
            )
        # A pod made before the controller-manager gets to this is refused, and retried only after a delay.
        with suppress(Conflict):
            await self.client.create(SERVICE_ACCOUNTS, name, {"metadata": {"name": "default"}})

    async def create_guest(
        self,
        namespace: str,
        replicas: int = 2,
        kind: Literal["Deployment", "StatefulSet"] = "Deployment",
        grace: float = 0,
        *,
        config: manifests.MountedConfig | None = None,
        extra_args: Sequence[str] = (),
        edit: Callable[[dict[str, Any]], object] | None = None,
        etcd: Etcd | None = None,
        etcd_flags: Sequence[str] | None = None,
        version: str = binaries.LATEST,
        nodes: int | Sequence[str] = 0,
        host_network: bool = False,
        wait: bool = True,
    ) -> Guest:
        """Start a guest whose terminating pods serve for `grace` seconds.

        `etcd` puts it on that one, and `etcd_flags` starts one for it.
        `nodes` gives it Nodes of its own: their number, or their kernels' hostnames.
        """
        if namespace in self.guests:
            raise SandboxError(f"There is a guest in {namespace} already.")
        await binaries.ensure("kube-apiserver", kubernetes=version)
        await self.create_namespace(namespace)
        etcd = etcd or self.etcd
        if etcd_flags is not None:
            home = self.directory / "guests" / namespace
            etcd = await Etcd.start(self.processes, home, next(self._addresses), etcd_flags)
        guest = self.guests[namespace] = Guest(self, namespace, kind, etcd, owns_etcd=etcd_flags is not None)
        await self._tasks.start(guest.serve)
        for hostname in [""] * nodes if isinstance(nodes, int) else nodes:
            await self.add_node(guest, hostname)
        service = f"{manifests.NAME}.{namespace}.svc"
        secrets = {
            manifests.PKI_SECRET: guest.authority.apiserver_files(
                manifests.NAME, service, "localhost", "127.0.0.1"
            ),
            "admin-kubeconfig": {"kubeconfig": guest.kubeconfig.read_bytes()},
        }
        secrets[manifests.PKI_SECRET] |= etcd.apiserver_files()
        if config and config.content is not None:
            content = config.content.encode() if isinstance(config.content, str) else config.content
            secrets[config.secret_name] = {config.data_key: content}
        for name, data in secrets.items():
            await self.client.create(resources.SECRETS, namespace, manifests.secret(namespace, name, data))
        flags = manifests.apiserver_flags(etcd.url, guest.etcd_prefix, manifests.PKI_PATH, self.port)
        flags += [f"--{name}={manifests.PKI_PATH}/{name}" for name in etcd.apiserver_files()]
        workload = manifests.workload(
            namespace,
            kind=kind,
            replicas=replicas,
            grace=grace,
            port=self.port,
            flags=[*flags, *manifests.guest_flags(grace, version), *extra_args],
            config=config,
            host_network=host_network or not self.isolated,
            version=version,
            node_selector={POOL_LABEL: namespace} if nodes else {},
        )
        if edit:
            edit(workload)
        await self.client.create(guest.resource, namespace, workload)
        if wait:
            await guest.settled()
        return guest

    async def _start_controller_manager(self, program: Path) -> None:
        process = self.processes.spawn(
            [
                program,
                f"--kubeconfig={self.kubeconfig}",
                f"--controllers={CONTROLLERS}",
                "--secure-port=0",
                "--leader-elect=false",
                "--kube-api-qps=200",
                "--kube-api-burst=400",
            ],
            self.directory / "logs" / "kube-controller-manager.log",
        )

        async def working() -> bool:
            return await self.client.find(SERVICE_ACCOUNTS, "default", "default") is not None

        await process.until(working)


def _machine_name() -> str:
    return re.sub("[^a-z0-9.]+", "-", socket.gethostname().lower()).strip("-.")[:63] or "sandbox"


def _prepare(directory: Path) -> Path:
    directory = directory.resolve()
    if (directory / "etcd").exists():
        raise SandboxError(f"{directory} holds another sandbox's data. Delete it, or choose another folder.")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (directory / "pods").mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise SandboxError(f"Cannot use {directory} for the sandbox: {error.strerror}.") from None
    return directory


def _established(crd: dict[str, Any]) -> bool:
    conditions = crd.get("status", {}).get("conditions") or []
    return any((each["type"], each["status"]) == ("Established", "True") for each in conditions)
