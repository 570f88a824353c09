"""Which event wakes which key: each reconcile names the objects that it depends on, before it reads them."""

from collections.abc import Callable, Hashable
from typing import Any

from service.api.meta import Object, ObjectKey
from service.kube.resources import Resource
from service.watchers.informer import Change, Informer

_Dependency = tuple[Resource, ObjectKey]


class Interests:
    def __init__(self, wake: Callable[[ObjectKey], None]) -> None:
        self._wake = wake
        self._dependents: dict[_Dependency, set[ObjectKey]] = {}
        self._dependencies: dict[ObjectKey, set[_Dependency]] = {}

    def follow(self, informer: Informer[Any]) -> None:
        def handle(change: Change[Any]) -> None:
            for key in self._dependents.get((informer.resource, change.latest.key), ()):
                self._wake(key)

        informer.subscribe(handle)

    def add(self, key: ObjectKey, resource: Resource, name: str) -> None:
        """The object need not exist, and is in the key's own namespace."""
        dependency = (resource, ObjectKey(key.namespace, name))
        self._dependents.setdefault(dependency, set()).add(key)
        self._dependencies.setdefault(key, set()).add(dependency)

    def forget(self, key: ObjectKey) -> None:
        for dependency in self._dependencies.pop(key, ()):
            self._dependents[dependency].discard(key)
            if not self._dependents[dependency]:
                del self._dependents[dependency]


def asks_for_something_else(change: Change[Any]) -> bool:
    """False for a change of status alone, such as our own write."""

    def request(owner: Object | None) -> Hashable:
        if owner is None:
            return None
        metadata = owner.metadata
        return (metadata.uid, metadata.generation, *metadata.labels.items(), *metadata.annotations.items())

    return request(change.old) != request(change.new)
