"""Leader election on a Lease, judged by this process's own clock alone."""

import math
import random
import secrets
import socket
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
import structlog

from service.api.meta import Model, Object, ObjectKey
from service.kube.client import Client
from service.kube.errors import Conflict, Fenced, KubeError
from service.kube.resources import LEASES

log = structlog.get_logger()


class LeadershipLost(KubeError):
    pass


@dataclass(frozen=True, slots=True)
class LeaseTiming:
    duration: float = 15.0  # how long the others wait for a silent leader
    renew_deadline: float = 10.0  # how long the leader works without renewing
    retry: float = 2.0


class LeaseSpec(Model, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    lease_transitions: int = 0


class Lease(Object, frozen=True):
    spec: LeaseSpec = LeaseSpec()


class LeaderElector:
    """`client` should be its own, so that a renewal never waits behind other calls."""

    def __init__(self, client: Client, lease: ObjectKey, timing: LeaseTiming) -> None:
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._client = client
        self.lease = lease
        self._timing = timing
        self._valid_until = -math.inf
        self._writable_until = -math.inf  # the same moment by time.monotonic()
        self._seen_version = ""
        self._seen_at = 0.0

    def fence(self) -> None:
        """Checked before each write: a process that was frozen may run a ready task before its timers."""
        # uvloop reads its clock once per iteration, so after a freeze it shows the time before it.
        if anyio.current_time() >= self._valid_until or time.monotonic() >= self._writable_until:
            raise Fenced(f"this process does not hold Lease {self.lease}")

    async def acquire(self) -> None:
        log.info("waiting for the lease", lease=str(self.lease), identity=self.identity)
        while not await self._try():  # noqa: ASYNC110
            await anyio.sleep(self._timing.retry * random.uniform(1, 1.2))
        log.info("leading", lease=str(self.lease))

    async def hold(self) -> None:
        """Renews until cancelled. Raises `LeadershipLost` before anyone else can have taken over."""
        with anyio.CancelScope(deadline=self._valid_until) as term:
            while anyio.current_time() < self._valid_until:
                await anyio.sleep(self._timing.retry)
                await self._try()
                term.deadline = self._valid_until
        self._valid_until = -math.inf
        raise LeadershipLost(f"lost Lease {self.lease}")

    async def release(self) -> None:
        """Lets a standby take over at once. Call it only after all work has stopped."""
        self._valid_until = -math.inf
        with anyio.move_on_after(self._timing.retry, shield=True):
            try:
                lease = await self._client.get(LEASES, *self.lease, Lease)
                if lease.spec.holder_identity == self.identity:
                    body = {"spec": {"holderIdentity": "", "leaseDurationSeconds": 1}}
                    await self._client.patch(
                        LEASES, *self.lease, body, if_version=lease.metadata.resource_version
                    )
            except KubeError as error:
                log.warning("lease not released", error=str(error))

    async def _try(self) -> bool:
        # Counted from before the request: the others start counting when they see the write, which is later.
        started, monotonic = anyio.current_time(), time.monotonic()
        with anyio.move_on_after(self._timing.renew_deadline / 2):
            try:
                if await self._take():
                    self._valid_until = started + self._timing.renew_deadline
                    self._writable_until = monotonic + self._timing.renew_deadline
                    return True
                self._valid_until = -math.inf
            except Conflict:
                pass
            except KubeError as error:
                log.warning("lease not written", error=str(error))
        return False

    async def _take(self) -> bool:
        lease = await self._client.find(LEASES, *self.lease, Lease)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": math.ceil(self._timing.duration),
            "renewTime": now,
        }
        if self._held_by_another(lease):
            return False
        if lease is None:
            body = {"metadata": {"name": self.lease.name}, "spec": spec | {"acquireTime": now}}
            await self._client.create(LEASES, self.lease.namespace, body)
            return True
        if lease.spec.holder_identity != self.identity:
            spec |= {"acquireTime": now, "leaseTransitions": lease.spec.lease_transitions + 1}
        await self._client.patch(
            LEASES, *self.lease, {"spec": spec}, if_version=lease.metadata.resource_version
        )
        return True

    def _held_by_another(self, lease: Lease | None) -> bool:
        now = anyio.current_time()
        if lease is None:  # deleting a Lease does not stop its holder
            return bool(self._seen_version) and now < self._seen_at + self._timing.duration
        if lease.spec.holder_identity in ("", self.identity):
            self._seen_version = ""
            return False
        if lease.metadata.resource_version != self._seen_version:
            self._seen_version, self._seen_at = lease.metadata.resource_version, now
        return now < self._seen_at + lease.spec.lease_duration_seconds
