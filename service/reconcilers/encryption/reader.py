"""Uncached reads in the owner's namespace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from service.api.meta import Secret
from service.api.workloads import Pod, Workload
from service.kube.client import Client
from service.kube.errors import KubeError
from service.kube.resources import PODS, SECRETS, Resource
from service.rotation.blockers import Blocked, Reason

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Reader:
    client: Client
    namespace: str
    # Told before each read, so that a change just after it still wakes the reconciler.
    depend_on: Callable[[Resource, str], None] = lambda resource, name: None

    async def find(self, resource: Resource, name: str, into: type[T]) -> T | None:
        self.depend_on(resource, name)
        return await self.client.find(resource, self.namespace, name, into)

    async def list(self, resource: Resource, into: type[T], labels: str = "") -> Sequence[T]:
        return await self.client.list(resource, self.namespace, into, labels=labels)

    async def pods(self, workload: Workload) -> Sequence[Pod]:
        """Terminating ones included. A list that fails is a blocker, never an empty list."""
        try:
            return await self.list(PODS, Pod, str(workload.spec.selector))
        except KubeError as error:
            raise Blocked(Reason.POD_LIST_FAILED, f"Cannot list the pods of {workload}: {error}") from None

    async def secret_value(self, name: str, key: str, holding: str) -> bytes:
        secret = await self.find(SECRETS, name, Secret)
        if secret is None:
            raise Blocked(Reason.SECRET_NOT_FOUND, f"Secret {name}, for {holding}, does not exist")
        if key not in secret.data:
            raise Blocked(Reason.SECRET_NOT_FOUND, f"Secret {name} has no data key {key}, for {holding}")
        return secret.data[key]
