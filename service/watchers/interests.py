"""Which event wakes which key: each reconcile names the objects that it depends on, before it reads them."""

import sys
from collections.abc import Hashable
from typing import Any, Protocol

from service.api.meta import Object, ObjectKey
from service.kube.resources import Resource
from service.watchers.informer import Change, Informer
from service.watchers.reflector import Notifier, Scope


class Wake(Protocol):
    def __call__(self, key: ObjectKey, *, initial: bool = False) -> None: ...


class Interests:
    """A key depends only on objects in its own namespace, and few keys share one."""

    def __init__(self, wake: Wake) -> None:
        self._wake = wake
        self._namespaces: dict[str, dict[ObjectKey, list[tuple[Resource, str]]]] = {}

    def follow_cache(self, informer: Informer[Any]) -> None:
        informer.subscribe(lambda change: self._changed(informer.resource, change.latest.key))

    def follow(self, notifier: Notifier) -> None:
        resource = notifier.resource
        notifier.subscribe(
            lambda key: self._changed(resource, key), lambda scope: self._missed(resource, scope)
        )

    def add(self, key: ObjectKey, resource: Resource, name: str) -> None:
        """The object need not exist."""
        dependencies = self._namespaces.setdefault(key.namespace, {}).setdefault(key, [])
        if (resource, name) not in dependencies:
            dependencies.append((resource, sys.intern(name)))  # most names are the same all over a fleet

    def forget(self, key: ObjectKey) -> None:
        dependents = self._namespaces.get(key.namespace, {})
        dependents.pop(key, None)
        if not dependents:
            self._namespaces.pop(key.namespace, None)

    def _changed(self, resource: Resource, changed: ObjectKey) -> None:
        for key, dependencies in self._namespaces.get(changed.namespace, {}).items():
            if (resource, changed.name) in dependencies:
                self._wake(key)

    def _missed(self, resource: Resource, scope: Scope) -> None:
        """Few of them will find a change, so they rank below those that have one."""
        for namespace in self._namespaces if scope is None else (scope,):
            for key, dependencies in self._namespaces.get(namespace, {}).items():
                if any(each == resource for each, _ in dependencies):
                    self._wake(key, initial=True)


def asks_for_something_else(change: Change[Any]) -> bool:
    """False for a change of status alone, such as our own write."""

    def request(owner: Object | None) -> Hashable:
        if owner is None:
            return None
        metadata = owner.metadata
        return (metadata.uid, metadata.generation, *metadata.labels.items(), *metadata.annotations.items())

    return request(change.old) != request(change.new)
