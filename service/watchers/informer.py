"""A cache of one resource, kept current by a list and then a watch."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
import structlog

from service.api.meta import Named, ObjectKey
from service.kube.client import Client, UnexpectedReply, decode
from service.kube.resources import Resource
from service.kube.watch import WatchEvent
from service.watchers.reflector import Reflector, Scope

T = TypeVar("T", bound=Named)

log = structlog.get_logger()

PAGE_SIZE = 50  # a page is held twice over, and whole objects take 5 to 20 KiB each
_METADATA_PAGE_SIZE = 500


@dataclass(frozen=True, slots=True)
class Change(Generic[T]):
    """`old` is None for a new object and `new` for a deleted one, whose last state is then `old`."""

    old: T | None
    new: T | None
    initial: bool = False  # from the first list, not from something that just happened

    @property
    def latest(self) -> T:
        latest = self.new or self.old
        assert latest is not None
        return latest


class _Everywhere(Container[str]):
    def __contains__(self, namespace: object) -> bool:
        return True


class Informer(Reflector, Generic[T]):
    """Keeps of each object only the fields that `model` names."""

    def __init__(
        self,
        client: Client,
        resource: Resource,
        model: type[T],
        *,
        namespaces: Sequence[str] = (),
        labels: str = "",
        metadata_only: bool = False,
        on_restart: Callable[[str], None] = lambda reason: None,
    ) -> None:
        super().__init__(
            client,
            resource,
            namespaces=namespaces,
            labels=labels,
            metadata_only=metadata_only,
            on_restart=on_restart,
        )
        self.lists = 0  # each after the first follows a gap, in which an object may have come and gone
        self._model = model
        self._objects: dict[str, dict[str, T]] = {}
        self._handlers: list[Callable[[Change[T]], None]] = []

    def subscribe(self, handler: Callable[[Change[T]], None]) -> None:
        """Handlers run after the cache is updated, and must not block."""
        self._handlers.append(handler)

    def get(self, key: ObjectKey) -> T | None:
        return self._objects.get(key.namespace, {}).get(key.name)

    def in_namespace(self, namespace: str) -> list[T]:
        return list(self._objects.get(namespace, {}).values())

    def __iter__(self) -> Iterator[T]:
        return (item for namespace in self._objects.values() for item in namespace.values())

    async def _list(self, scope: Scope) -> str:
        return await self._list_in(scope, _Everywhere())

    async def _list_in(self, scope: Scope, namespaces: Container[str]) -> str:
        """A list's changes are applied together, so that readers never see half of one.

        The first has no readers yet, and goes in page by page: all at once, it would hold up the probes.
        """
        listed, changed, version = set[ObjectKey](), list[T](), ""
        pages = self._client.pages(
            self.resource,
            scope,
            labels=self._labels,
            metadata_only=self._metadata_only,
            page_size=_METADATA_PAGE_SIZE if self._metadata_only else PAGE_SIZE,
        )
        async for page in pages:
            version = page.metadata.resource_version
            for item in filter(None, map(self._decode, page.items or ())):
                if item.metadata.namespace not in namespaces:
                    continue
                listed.add(item.key)
                if scope in self._unsynced:
                    self._apply(item, initial=True)
                elif item != self.get(item.key):
                    changed.append(item)
            del page  # not to be held while the next one arrives
        self.lists += 1
        for item in self._within(scope):
            if item.key not in listed and item.metadata.namespace in namespaces:
                self._apply(item, deleted=True)
        for item in changed:
            if item.metadata.namespace in namespaces:
                self._apply(item)
        return version

    def _handle(self, event: WatchEvent) -> str:
        if item := self._decode(event.object):
            self._apply(item, deleted=event.type == "DELETED")
            return item.metadata.resource_version
        # Dropped, as a list would drop it: its last readable state would stay for good.
        malformed = decode(event.object, Named, self.resource.kind)
        if stale := self.get(malformed.key):
            self._apply(stale, deleted=True)
        return malformed.metadata.resource_version

    def _clear(self, scope: Scope) -> None:
        for item in self._within(scope):
            self._apply(item, deleted=True)

    def _within(self, scope: Scope) -> list[T]:
        return list(self) if scope is None else self.in_namespace(scope)

    def _apply(self, item: T, *, deleted: bool = False, initial: bool = False) -> None:
        namespace, name = item.key
        objects = self._objects.setdefault(namespace, {})
        old = objects.get(name)
        if deleted:
            objects.pop(name, None)
            if not objects:
                del self._objects[namespace]
            change = Change(item, None)
        elif old == item:
            return
        else:
            objects[name] = item
            change = Change(old, item, initial)
        for handler in self._handlers:
            handler(change)

    def _decode(self, raw: msgspec.Raw) -> T | None:
        """One malformed object must not stop the rest."""
        try:
            return decode(raw, self._model, self.resource.kind)
        except UnexpectedReply as error:
            log.error(
                "object skipped", object=str(decode(raw, Named, self.resource.kind).key), error=str(error)
            )
            return None
