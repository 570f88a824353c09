"""A cache of one resource, kept current by a list and then a watch."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import anyio
import msgspec
import structlog

from service.api.meta import Model, Named, ObjectKey
from service.kube.client import Client, UnexpectedReply, decode
from service.kube.errors import ApiError, Expired, KubeError, NotFound
from service.kube.resources import Resource
from service.kube.watch import WatchEvent, watch

T = TypeVar("T", bound=Named)

log = structlog.get_logger()

WATCH_SECONDS = (45, 90)
MIN_BACKOFF, MAX_BACKOFF = 0.25, 15.0
NOT_INSTALLED_SECONDS = 5.0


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


class _Version(Model, frozen=True):
    resource_version: str


class _Versioned(Model, frozen=True):
    metadata: _Version


class Informer(Generic[T]):
    """Keeps of each object only the fields that `model` names.

    A resource that is not installed counts as synced and empty, and is picked up when it appears.
    """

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
        self.resource = resource
        self.installed = True
        self.lists = 0  # each after the first follows a gap, in which an object may have come and gone
        self.synced = anyio.Event()
        self._client = client
        self._model = model
        self._labels = labels
        self._metadata_only = metadata_only
        self._on_restart = on_restart
        self._scopes: set[str | None] = set(namespaces) if namespaces and resource.namespaced else {None}
        self._unsynced = set(self._scopes)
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

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for scope in self._scopes:
                tasks.start_soon(self._reflect, scope, name=f"watch {self.resource}")

    async def _reflect(self, scope: str | None) -> None:
        version: str | None = None
        backoff = MIN_BACKOFF

        def handle(event: WatchEvent) -> None:
            nonlocal version
            if event.type == "BOOKMARK":
                version = decode(event.object, _Versioned, "a bookmark").metadata.resource_version
            elif item := self._decode(event.object):
                self._apply(item, deleted=event.type == "DELETED")
                version = item.metadata.resource_version
            else:  # dropped, as a list would drop it: its last readable state would stay for good
                malformed = decode(event.object, Named, self.resource.kind)
                if stale := self.get(malformed.key):
                    self._apply(stale, deleted=True)
                version = malformed.metadata.resource_version

        while True:
            started = anyio.current_time()
            try:
                version = version or await self._list(scope)
                await watch(
                    self._client,
                    self.resource,
                    scope,
                    handle,
                    since=version,
                    seconds=random.randint(*WATCH_SECONDS),
                    labels=self._labels,
                    metadata_only=self._metadata_only,
                )
                self._on_restart("closed")
            except NotFound:
                version = None
                self._swap(scope, set(), [], installed=False)
                await anyio.sleep(NOT_INSTALLED_SECONDS)
                continue
            except Expired:
                version = None
                self._on_restart("expired")
            except KubeError as error:
                if isinstance(error, ApiError) and error.code == 504:
                    version = None  # ours is ahead of a restored etcd
                self._on_restart("error")
                log.warning("watch failed", resource=str(self.resource), error=str(error))
            # Even a clean end backs off if it came early: a proxy may close every watch at once.
            if anyio.current_time() - started > 2 * MAX_BACKOFF:
                backoff = MIN_BACKOFF
            else:
                await anyio.sleep(backoff * random.uniform(0.5, 1))
                backoff = min(2 * backoff, MAX_BACKOFF)

    async def _list(self, scope: str | None) -> str:
        """A list's changes are applied together, so that readers never see half of one.

        The first has no readers yet, and goes in page by page: all at once, it would hold up the probes.
        """
        listed, changed, version = set[ObjectKey](), list[T](), ""
        pages = self._client.pages(
            self.resource, scope, labels=self._labels, metadata_only=self._metadata_only
        )
        async for page in pages:
            version = page.metadata.resource_version
            for item in filter(None, map(self._decode, page.items or ())):
                listed.add(item.key)
                if scope in self._unsynced:
                    self._apply(item, initial=True)
                elif item != self.get(item.key):
                    changed.append(item)
        self.lists += 1
        self._swap(scope, listed, changed, installed=True)
        return version

    def _swap(self, scope: str | None, listed: set[ObjectKey], changed: list[T], *, installed: bool) -> None:
        if installed != self.installed:
            self.installed = installed
            log.info(
                "resource installed" if installed else "resource not installed", resource=str(self.resource)
            )
        for item in list(self) if scope is None else self.in_namespace(scope):
            if item.key not in listed:
                self._apply(item, deleted=True)
        for item in changed:
            self._apply(item)
        self._unsynced.discard(scope)
        if not self._unsynced:
            self.synced.set()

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
