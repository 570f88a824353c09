"""A cache of only some namespaces, behind one watch of all. Which ones may change at any time.

A namespace that joins takes the watch's events from that moment. What it held already is then listed as of
the version that the watch has reached, not as of now. So the cache is what it would be had the namespace
always been kept: an object that has gone, but whose deletion the watch has yet to bring, is still in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import structlog

from service.api.meta import Named
from service.kube.client import Client
from service.kube.errors import KubeError
from service.kube.resources import Resource
from service.watchers.informer import PAGE_SIZE, Informer
from service.watchers.reflector import Scope, is_out_of_reach

T = TypeVar("T", bound=Named)

log = structlog.get_logger()

RETRY_SECONDS = 1.0
_START_SECONDS = 15.0
_FILLS_AT_ONCE = 4


@dataclass(slots=True)
class _Joining:
    heard_of: set[str] = field(default_factory=set)  # names of which the watch has later news than any list
    over: anyio.Event = field(default_factory=anyio.Event)
    begun: bool = False


class PartialInformer(Informer[T]):
    def __init__(self, client: Client, resource: Resource, model: type[T], **options: Any) -> None:
        super().__init__(client, resource, model, **options)
        self._keepers: list[tuple[Callable[[str], bool], anyio.Event]] = []
        self._kept: set[str] = set()
        self._joining: dict[str, _Joining] = {}  # those of them that are not complete
        self._listing: dict[Scope, set[str]] = {}  # those that were kept since a list under way began
        self._joined = anyio.Event()

    def keep(self, wanted: Callable[[str], bool], *, known: anyio.Event) -> None:
        """Call `review` when an answer of `wanted` changes. `known` is set once its first ones are in."""
        self._keepers.append((wanted, known))

    def review(self, namespace: str) -> None:
        """A namespace that nobody wants any more is dropped in silence: its objects were not deleted."""
        if not any(wanted(namespace) for wanted, _ in self._keepers):
            for namespaces in (self._kept, *self._listing.values()):
                namespaces.discard(namespace)
            self._objects.pop(namespace, None)
            self._end_joining(namespace)
        elif namespace not in self._kept:
            self._kept.add(namespace)
            self._joining[namespace] = _Joining()
            self._joined.set()

    async def is_complete(self, namespace: str, *, within: float) -> bool:
        """Waits that many seconds for it to be. It then stays so for as long as it is wanted."""
        if joining := self._joining.get(namespace):
            with anyio.move_on_after(within):
                await joining.over.wait()
        return namespace in self._kept and namespace not in self._joining

    async def run(self) -> None:
        with anyio.move_on_after(_START_SECONDS):  # only to save a list for each namespace
            for _, known in self._keepers:
                await known.wait()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(super().run)
            await self.synced.wait()
            limit = anyio.Semaphore(_FILLS_AT_ONCE)
            while True:
                self._joined = anyio.Event()
                for namespace, joining in self._joining.items():
                    if not joining.begun:
                        joining.begun = True
                        tasks.start_soon(self._fill, namespace, joining, limit)
                await self._joined.wait()

    async def _list(self, scope: Scope) -> str:
        covered = self._listing[scope] = {each for each in self._kept if scope in (None, each)}
        try:
            version = await self._list_in(scope, covered)
        finally:
            del self._listing[scope]
        for namespace in covered:
            self._end_joining(namespace)
        return version

    async def _fill(self, namespace: str, joining: _Joining, limit: anyio.Semaphore) -> None:
        scope = None if None in self._scopes else namespace
        while not joining.over.is_set():
            async with limit:
                # With no version there is a gap, and what is listed now might change within it.
                version = self._versions.get(scope)
                found = await self._as_of(namespace, version) if version else None
            if found is None:
                await anyio.sleep(RETRY_SECONDS)
            elif not joining.over.is_set():  # else it was dropped, or a later list has covered it
                for item in found:
                    if item.name not in joining.heard_of:
                        self._apply(item, initial=True)
                self._end_joining(namespace)

    async def _as_of(self, namespace: str, version: str) -> list[T] | None:
        """If etcd no longer has that version, the present has to do, as it does for a process that starts."""

        async def listed(at: str = "") -> list[T]:
            pages = self._client.pages(
                self.resource, namespace, labels=self._labels, page_size=PAGE_SIZE, at=at
            )
            return [item async for page in pages for item in map(self._decode, page.items or ()) if item]

        try:
            try:
                return await listed(version)
            except KubeError as error:
                if not is_out_of_reach(error):
                    raise
                return await listed()
        except KubeError as error:
            log.warning("list failed", resource=str(self.resource), namespace=namespace, error=str(error))
            return None

    def _apply(self, item: T, *, deleted: bool = False, initial: bool = False) -> None:
        namespace, name = item.key
        if namespace in self._kept:
            if joining := self._joining.get(namespace):
                joining.heard_of.add(name)
            super()._apply(item, deleted=deleted, initial=initial)

    def _end_joining(self, namespace: str) -> None:
        if joining := self._joining.pop(namespace, None):
            joining.over.set()
