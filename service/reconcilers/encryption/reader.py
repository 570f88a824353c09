"""Uncached reads in the owner's namespace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from service.api.meta import Secret
from service.kube.client import Client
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

    async def secret_value(self, name: str, key: str, holding: str) -> bytes:
        secret = await self.find(SECRETS, name, Secret)
        if secret is None:
            raise Blocked(Reason.SECRET_NOT_FOUND, f"Secret {name}, for {holding}, does not exist")
        if key not in secret.data:
            raise Blocked(Reason.SECRET_NOT_FOUND, f"Secret {name} has no data key {key}, for {holding}")
        return secret.data[key]
