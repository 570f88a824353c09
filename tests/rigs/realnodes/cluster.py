"""A management cluster in the site. Any process there can attach to it, and add nodes and guests."""

import base64
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import pyrage  # type: ignore[import-untyped]
import yaml

from service.keys import age
from service.kube import resources
from service.kube.client import Client, connect
from service.kube.credentials import load_credentials
from service.sandbox import kms
from service.sandbox.pki import write_private
from tests.rigs.realnodes import controlplane, images
from tests.rigs.realnodes.commands import run
from tests.rigs.realnodes.machine import Machine
from tests.rigs.realnodes.node import Node
from tests.rigs.realnodes.site import Site

MAIN = "main"
RELEASE, RELEASE_NAMESPACE = "planekeeper", "planekeeper-system"
# A dozen apiservers that start at once on two cores can hold a renewal up for longer than the default 10 s.
_PATIENT_LEASE = "leaderElection.leaseDuration=60s,leaderElection.renewDeadline=45s"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


class Cluster:
    def __init__(self, site: Site, name: str, client: Client, http: aiohttp.ClientSession) -> None:
        self.site = site
        self.name = name
        self.client = client
        self.http = http
        self.directory = folder_of(site, name)
        self.kubeconfig = self.directory / "kubeconfig"
        self.identity = self.directory / "escrow-identity"
        self.address = urlsplit(client.server).hostname or ""
        self.etcd_url = f"http://{self.address}:{controlplane.ETCD_PORT}"

    @classmethod
    @asynccontextmanager
    async def start(cls, site: Site, name: str) -> AsyncIterator["Cluster"]:
        """A control plane with no nodes yet."""
        async with Machine.start(site, f"{name}-control-plane") as machine:
            await controlplane.start(site, machine, folder_of(site, name))
            async with cls.attach(site, name) as self:
                yield self

    @classmethod
    @asynccontextmanager
    async def attach(cls, site: Site, name: str = MAIN) -> AsyncIterator["Cluster"]:
        async with (
            connect(await load_credentials(folder_of(site, name) / "kubeconfig")) as client,
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60)) as http,
        ):
            yield cls(site, name, client, http)

    @asynccontextmanager
    async def node(
        self, name: str, loaded: Iterable[str], settings: Mapping[str, Any] | None = None
    ) -> AsyncIterator[Node]:
        """A Ready node with these images. It is powered off at the end, and its Node is left."""
        async with Machine.start(self.site, name) as machine:
            node = Node(machine)
            await node.start_runtime()
            await node.load(images.archive(self.site, image) for image in (images.PAUSE, *loaded))
            admin = self.kubeconfig.read_bytes()
            ca = base64.b64decode(
                yaml.safe_load(admin)["clusters"][0]["cluster"]["certificate-authority-data"]
            )
            kubeconfigs = {
                "kubelet": acting_as(admin, f"system:node:{name}", ["system:nodes"]),
                "kube-proxy": acting_as(admin, "system:kube-proxy", []),
            }
            node.join(kubeconfigs, ca, self.address, settings or {})

            async def ready() -> bool:
                found = await self.client.find(resources.NODES, None, name) or {}
                conditions = found.get("status", {}).get("conditions", [])
                return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

            await node.kubelet.until(ready)
            yield node

    async def install(self, tag: str, *more: str) -> None:
        """Install or upgrade the release, in a `restricted` namespace, and wait. `more` goes to helm."""
        chart = self.site.source(tag) / "charts" / "planekeeper"
        if not await self.client.find(resources.NAMESPACES, None, RELEASE_NAMESPACE):
            await self.create_namespace(RELEASE_NAMESPACE)
        values = f"--set-string=image.repository={images.PLANEKEEPER},image.tag={tag},{_PATIENT_LEASE}"
        options = (f"--namespace={RELEASE_NAMESPACE}", values, *more, "--wait", "--timeout=8m")
        await self._run("helm", "upgrade", "--install", RELEASE, str(chart), *options)

    def escrow_value(self) -> str:
        """For `install`. The first call makes the identity, in the file `self.identity`."""
        if not self.identity.exists():
            write_private(self.identity, f"{pyrage.x25519.Identity.generate()}\n".encode())
        (identity,) = age.identities_in(self.identity.read_bytes())
        return f"--set=escrow.recipients={{{identity.to_public()}}}"

    async def create_namespace(self, name: str) -> None:
        await self.client.create(
            resources.NAMESPACES, None, {"metadata": {"name": name, "labels": RESTRICTED}}
        )

    async def kubectl(self, *arguments: str) -> str:
        return await self._run("kubectl", *arguments)

    def kms_key(self, name: str, *, image: str = images.KMS_PLUGIN) -> dict[str, Any]:
        """A value for an EncryptionPolicy's `spec.key.kms`."""
        key = kms.policy_key(name, isolated=True, image=image)
        key["sidecars"][0]["securityContext"] = CONFINED
        return key | {"timeout": "30s"}  # the plugins share two cores with twenty apiservers

    def publish(self, name: str, address: str) -> None:
        """Make the cluster's DNS answer for a Service's `name`, such as `api.tenant-a.svc`."""
        (self.directory / "hosts" / name).write_text(f"{address} {name} {name}.cluster.local\n")

    async def _run(self, program: str, *arguments: str) -> str:
        env = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.directory)}
        return await run(self.site.program(program), *arguments, env=env)


CONFINED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def folder_of(site: Site, name: str) -> Path:
    return site.directory / "clusters" / name


def acting_as(kubeconfig: bytes, user: str, groups: list[str]) -> bytes:
    """Only the process that started the cluster has its CA's key. Authorization sees no difference."""
    document = yaml.safe_load(kubeconfig)
    document["users"][0]["user"] |= {"as": user, "as-groups": [*groups, "system:authenticated"]}
    return yaml.safe_dump(document).encode()
