"""What a front end tells the engine about one of its objects."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from service.api.meta import Json, Object
from service.api.policy import ApiServer
from service.api.workloads import Workload
from service.kube.resources import Resource
from service.reconcilers.encryption.delivery import Delivery
from service.reconcilers.encryption.reader import Reader
from service.rotation.adoption import FoundConfig
from service.rotation.intent import Intent
from service.rotation.keyring import Keyring, Owner


@dataclass(frozen=True, slots=True)
class Subject:
    resource: Resource
    object: Object
    api_server: ApiServer
    # Given the workload and its apiserver container. It reads whatever it will later write to.
    delivery: Callable[[Reader, Workload, Json], Awaitable[Delivery]]
    # May raise `Blocked`. Then nothing new is begun, but a reverted template is still repaired.
    intent: Callable[[Reader, Keyring | None, Sequence[FoundConfig]], Awaitable[Intent]]
    paused: bool = False

    @property
    def owner(self) -> Owner:
        return Owner(self.resource.kind, self.object.name)
