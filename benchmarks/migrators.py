"""The other ways to re-encrypt a guest's Secrets. Each returns the seconds that it took."""

import sys
import time
import uuid

import anyio

from benchmarks import machine, observing
from benchmarks.stale import StaleGuest
from service.kube.resources import SECRETS, Resource
from service.sandbox import binaries

MIGRATIONS = Resource(
    "storagemigration.k8s.io", "v1alpha1", "storageversionmigrations", "StorageVersionMigration", False
)
_GATES = "--feature-gates=StorageVersionMigrator=true,InformerResourceVersion=true"
APISERVER_FLAGS = (_GATES, f"--runtime-config={MIGRATIONS.api_version}=true")


async def bare_loop(guest: StaleGuest, concurrency: int) -> float:
    """By its own clock, which leaves out the interpreter's start."""
    program = [sys.executable, "-m", "benchmarks.programs.bare_loop", guest.kubeconfig, str(concurrency)]
    return float((await anyio.run_process(program, stderr=None)).stdout)


async def kubectl(guest: StaleGuest) -> float:
    """The command in Kubernetes' guide to encryption at rest."""
    program = (await binaries.ensure("kubectl"))["kubectl"]
    script = '"$0" get secrets --all-namespaces -o json | "$0" replace -f -'
    env = {"KUBECONFIG": str(guest.kubeconfig), "HOME": str(guest.sandbox.directory)}
    return await observing.timed(anyio.run_process(["/bin/sh", "-c", script, program], env=env))


async def storage_version_migrator(guest: StaleGuest) -> float:
    """With its cache already filled, and without its limit of 20 requests a second."""
    name = f"secrets-{uuid.uuid4().hex[:8]}"
    process = guest.sandbox.processes.spawn(
        [
            (await binaries.ensure("kube-controller-manager"))["kube-controller-manager"],
            f"--kubeconfig={guest.kubeconfig}",
            "--controllers=garbagecollector,storage-version-migrator-controller",
            _GATES,
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=100000",
            "--kube-api-burst=100000",
        ],
        guest.sandbox.directory / "logs" / f"migrator-{name}.log",
    )

    async def synced() -> bool:
        return "resource monitors have synced" in process.log.read_text()

    try:
        await process.until(synced)
        await machine.quiet(process, guest.server.process)
        with anyio.fail_after(observing.TIMEOUT):
            return await _migrate(guest, name)
    finally:
        await process.stop()


async def _migrate(guest: StaleGuest, name: str) -> float:
    client, started = guest.server.client, time.monotonic()

    async def until(reached) -> None:
        while not reached((await client.get(MIGRATIONS, None, name)).get("status", {})):
            await anyio.sleep(0.1)

    spec = {"resource": {"group": "", "version": "v1", "resource": "secrets"}}
    await client.create(MIGRATIONS, None, {"metadata": {"name": name}, "spec": spec})
    await until(lambda status: status.get("resourceVersion"))
    # It waits for its cache to pass that version. In a cluster this quiet, that would take a minute.
    await client.create(SECRETS, "kube-public", {"metadata": {"name": name}})
    await until(lambda status: any(each["type"] == "Succeeded" for each in status.get("conditions", [])))
    return time.monotonic() - started
