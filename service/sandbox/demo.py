"""The demo's scenario. It keeps its state where a display can read it, and prints nothing itself."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from service.api import crd_manifest
from service.api.meta import Json
from service.api.policy import EncryptionPolicy, PolicyStatus
from service.census.stored import StoredKey, key_of
from service.keys import age, escrow
from service.keys.patterns import CANARY_GROUP
from service.kube.client import JSON_PATCH, decode
from service.kube.resources import ENCRYPTION_POLICIES
from service.kube.watch import WatchEvent, watch
from service.sandbox import manifests
from service.sandbox.errors import SandboxError
from service.sandbox.guest import Guest, Server
from service.sandbox.management import Sandbox
from service.sandbox.processes import Process
from service.sandbox.traffic import Traffic
from service.sandbox.waiting import Signal, task_group

NAMESPACE, POLICY = "tenant-a", "main"
REPLICAS, SECRETS, GRACE_SECONDS = 3, 300, 4
FINAL_KEY = StoredKey("kms", "vault-1")
STEPS = 5


class CountedTraffic(Traffic):
    terminating_reads = 0

    async def read(self, server: Server, name: str) -> bool:
        terminating = server.terminating
        succeeded = await super().read(server, name)
        self.terminating_reads += terminating and succeeded
        return succeeded


@dataclass(slots=True)
class Step:
    number: int
    title: str
    started: float
    ended: float | None = None


@dataclass(slots=True)
class Tally:
    stored: Counter[StoredKey] = field(default_factory=Counter)
    reads: int = 0
    writes: int = 0
    terminating_reads: int = 0
    failed_reads: list[str] = field(default_factory=list)
    wrong_values: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    escrowed: list[StoredKey] = field(default_factory=list)  # what the identity opens of etcd's bytes

    def problems(self) -> list[str]:
        found = [
            f"{len(cases)} {what}, the first being {cases[0]}"
            for what, cases in (
                ("failed reads", self.failed_reads),
                ("reads of a wrong value", self.wrong_values),
                ("unreadable Secrets", self.unreadable),
            )
            if cases
        ]
        if self.stored != Counter({FINAL_KEY: SECRETS}):
            found.append(f"etcd does not hold exactly {SECRETS} Secrets, all under {FINAL_KEY}")
        if not self.escrowed:
            found.append("etcd holds no sealed copy of the generated key")
        if not (self.reads and self.writes):
            found.append("no traffic got through, so nothing was shown")
        return found


class Demo:
    def __init__(self, on_step: Callable[[Step], None], on_status: Callable[[PolicyStatus], None]) -> None:
        """`on_step` is called as a step starts and again as it ends."""
        self.step: Step | None = None
        self.guest: Guest | None = None
        self.traffic: CountedTraffic | None = None
        self.status: PolicyStatus | None = None
        self.stored: Counter[StoredKey] = Counter()
        self._on_step, self._on_status = on_step, on_status
        self._changed = Signal()

    async def run(self, directory: Path) -> Tally:
        self._begin(f"Start etcd, a management cluster and a guest with {REPLICAS} apiservers")
        identity, recipient = age.new_identity()  # never written to a file
        async with Sandbox.start(directory) as sandbox, task_group() as tasks:
            await sandbox.install_crds([crd_manifest()])
            tasks.start_soon(_fail_on_exit, _start_controller(sandbox, recipient))
            guest = self.guest = await sandbox.create_guest(NAMESPACE, REPLICAS, grace=GRACE_SECONDS)
            self._end()

            with self._doing(f"Store {SECRETS} Secrets, then use them through every replica"):
                traffic = self.traffic = CountedTraffic(guest)
                await traffic.seed(SECRETS)
                await self._count(guest)

            async with task_group() as meanwhile:
                meanwhile.start_soon(traffic.run)
                meanwhile.start_soon(self._keep_counting, guest)
                with self._doing("Turn encryption on, with a generated key that is sealed into etcd"):
                    policy = await sandbox.client.create(ENCRYPTION_POLICIES, NAMESPACE, _POLICY)
                    meanwhile.start_soon(self._follow, sandbox, policy["metadata"]["resourceVersion"])
                    await self._until_ready(guest, policy)
                with self._doing("Rotate to a KMS key"):
                    key = {"kms": sandbox.kms_key(FINAL_KEY.name)}
                    patch = [{"op": "replace", "path": "/spec/key", "value": key}]
                    policy = await sandbox.client.patch(
                        ENCRYPTION_POLICIES, NAMESPACE, POLICY, patch, kind=JSON_PATCH
                    )
                    await self._until_ready(guest, policy)

            with self._doing("Read every Secret back through every replica"):
                reads = traffic.reads
                unreadable = await traffic.unreadable()
                await self._count(guest)
            return Tally(
                self.stored,
                reads,
                traffic.writes,
                traffic.terminating_reads,
                traffic.failed_reads,
                traffic.wrong_values,
                unreadable,
                await _escrowed(guest, identity),
            )

    def _begin(self, title: str) -> None:
        self.step = Step(self.step.number + 1 if self.step else 1, title, anyio.current_time())
        self._on_step(self.step)

    def _end(self) -> None:
        assert self.step
        self.step.ended = anyio.current_time()
        self._on_step(self.step)

    @contextmanager
    def _doing(self, title: str) -> Iterator[None]:
        self._begin(title)
        yield
        self._end()

    async def _count(self, guest: Guest) -> None:
        self.stored = Counter(map(key_of, (await guest.stored("secrets")).values()))

    async def _keep_counting(self, guest: Guest) -> None:
        while True:
            await anyio.sleep(0.5)
            await self._count(guest)

    async def _follow(self, sandbox: Sandbox, version: str) -> None:
        """A watch, because a sweep of this size can pass between two polls."""

        def handle(event: WatchEvent) -> None:
            nonlocal version
            if event.type == "MODIFIED":
                policy = decode(event.object, EncryptionPolicy, "the policy")
                version = policy.metadata.resource_version
                if policy.status.observed_generation == policy.metadata.generation:
                    self.status = policy.status
                    self._on_status(policy.status)
                    self._changed.notify()

        while True:
            await watch(sandbox.client, ENCRYPTION_POLICIES, NAMESPACE, handle, since=version, seconds=3600)

    async def _until_ready(self, guest: Guest, policy: Json) -> None:
        def is_ready() -> bool:
            if not self.status or self.status.observed_generation != policy["metadata"]["generation"]:
                return False
            true = {each.type: each for each in self.status.conditions if each.status == "True"}
            if stalled := true.get("Stalled"):
                raise SandboxError(f"The rotation stalled with {stalled.reason}: {stalled.message}")
            return "Ready" in true

        await self._changed.until(is_ready)
        await self._count(guest)


async def _escrowed(guest: Guest, identity: str) -> list[StoredKey]:
    identities = age.identities_in(identity.encode())
    copies = map(escrow.parse, (await guest.stored(f"{CANARY_GROUP}/escrows")).values())
    keys = (key for copy in copies for key in escrow.open_keys(copy, identities).keys.values())
    return [StoredKey(key.provider, key.name) for key in keys]


def _start_controller(sandbox: Sandbox, recipient: str) -> Process:
    flags = [
        f"--kubeconfig={sandbox.kubeconfig}",
        "--controllers=encryptionpolicy",
        f"--escrow-recipient={recipient}",
        "--metrics-bind-address=0",
        "--health-probe-bind-address=0",
    ]
    return sandbox.processes.spawn(
        [sys.executable, "-m", "service", "run", *flags],
        sandbox.directory / "logs" / "planekeeper.log",
        # The child must find the packages that we found, however they were installed.
        env={"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        cwd=sandbox.directory,
    )


async def _fail_on_exit(controller: Process) -> None:
    code = await controller.wait()
    raise SandboxError(f"The controller exited with {code}. Its log ends:\n{controller.log_tail()}")


_POLICY = {
    "metadata": {"name": POLICY},
    "spec": {
        "apiServer": {"name": manifests.NAME, "kubeconfig": {"secretName": "admin-kubeconfig"}},
        "key": {"generated": {}},
    },
}
