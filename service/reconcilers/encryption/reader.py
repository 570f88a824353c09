"""Uncached reads in the owner's namespace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from service.api.meta import Identity, Named, Secret
from service.kube.client import Client
from service.kube.errors import Conflict, Details
from service.kube.resources import SECRETS, Resource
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

    async def confirm(self, resource: Resource, name: str, read: Identity | None) -> None:
        """Raises `Conflict` unless the object is still as it was read, or still missing."""
        now = await self.find(resource, name, Named)
        if (now and now.metadata.resource_version) != (read and read.resource_version):
            raise Conflict(f"{resource.kind} {name}", 409, "it has changed since it was read", Details(), 0)

    async def secret_value(self, name: str, key: str, holding: str) -> bytes:
        secret = await self.find(SECRETS, name, Secret)
        if secret is None:
            raise Blocked(Reason.SECRET_NOT_FOUND, f"Secret {name}, for {holding}, does not exist")
        if key not in secret.data:
            raise Blocked(Reason.SECRET_NOT_FOUND, f"Secret {name} has no data key {key}, for {holding}")
        return secret.data[key]
