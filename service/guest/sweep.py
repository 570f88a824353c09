"""The sweep: rewrites every stored object of the encrypted resources, for as long as that takes."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import anyio
import structlog

from service.api.blockers import Blocker, Reason
from service.api.meta import Named, ObjectKey
from service.api.policy import Progress
from service.census.datastore import Census, Check
from service.etcd.values import Access
from service.guest import admission, etcd, listing
from service.guest.access import Guest
from service.guest.coverage import covered
from service.guest.crew import work_through
from service.guest.headway import Headway, Position
from service.guest.mark import Marker
from service.guest.pace import Pace, gauges_of
from service.guest.rewriter import NOT_SERVED, Rewriter, Unwritten
from service.keys.canary import Marking
from service.kube.client import Client, connect
from service.kube.errors import ApiError, KubeError
from service.kube.paging import PageSize
from service.kube.resources import NAMESPACES, Resource
from service.kube.transport import TIMEOUT
from service.rotation.status import Notice
from service.rotation.sweep import SweepReport

log = structlog.get_logger()

MIN_BACKOFF, MAX_BACKOFF = 1.0, 120.0
_PASSING_BACKOFF = 8.0  # at most, while nothing waits for a person
_REMEMBERED_FAILURES = 1000
_REMEMBERED_WRITES = 500_000
_SHOWN_FAILURES = 10
_STALE_SECONDS = 600  # after so long, objects that were fine are gone through again too
_SHOWN_LENGTH = 1000
_PASSING = (410, 429, 502, 503, 504)  # a list that fails so needs nobody's help
_FULL = "(etcd)"  # among the gaps
_OUT_OF_SPACE = Blocker(
    Reason.SWEEP_BLOCKED,
    "etcd takes no writes (database space exceeded). Compact and defragment it, and disarm its alarm",
)


@dataclass(frozen=True, slots=True)
class SweepPlan:
    guest: Guest
    servers: Sequence[str]  # the attested pods, or the kubeconfig's server
    patterns: Sequence[str]
    delay: float = 0  # to outlast the writes that began under the last config
    timeout: float = TIMEOUT  # for each object
    marking: Marking | None = None
    check: Check | None = None
    required: Mapping[str, Blocker] = field(default_factory=dict)  # by resource, for when it is not served
    etcd_size: int = 0  # of its file, if the gate has just read that
    announce: Callable[[Notice], None] = lambda _: None


class Sweep:
    def __init__(
        self, plan: SweepPlan, concurrency: int, shared: anyio.Semaphore, on_rewrite: Callable[[], None]
    ) -> None:
        self.progress: Progress | None = None
        self.plan = plan
        self._concurrency = concurrency
        self._shared = shared
        self._on_rewrite = on_rewrite
        self._waiting = plan.delay > 0
        self._failed: dict[tuple[Resource, ObjectKey], Unwritten] = {}
        self._gaps: dict[str, Blocker] = {}  # what the last pass could not even list
        self._left_to_census: set[str] = set()  # required but not served: etcd shows what they have left
        self._keyless: set[str] = set()  # those of the gaps that a missing key caused
        self._overflowed = False
        self._marker = Marker(plan.marking)
        self._census: Census | None = None
        self._whole_at: float | None = None
        self._mark = ""  # the id of the one that it left at its end
        self._pace: Pace | None = None
        self._headway = Headway()
        self._page_sizes = defaultdict[Resource, PageSize](listing.page_size)
        self._mutators: Sequence[admission.Mutator] = ()
        self._mutable: Sequence[Resource] = ()
        self._changes_told = 0
        self._twice = False
        self._written_twice: set[int] = set()  # or each pass of a blocked sweep would fill the database

    @property
    def report(self) -> SweepReport:
        blockers, restarted = self.blockers, self._marker.restarted
        lacks_key = bool(self._keyless & self._gaps.keys()) or any(
            each.lacks_key for each in self._failed.values()
        )
        return SweepReport(
            self._whole_at, blockers, self.progress, self._mark, lacks_key, restarted, self._census
        )

    @property
    def blockers(self) -> list[Blocker]:
        if self._waiting:
            return [
                Blocker(
                    Reason.DRAINING_WRITES, f"The sweep starts {self.plan.delay:g} s after the gate opened"
                )
            ]
        failed = list(self._failed.items())
        blockers = [
            Blocker(Reason.SWEEP_BLOCKED, f"Cannot rewrite {resource} {key}: {why.cause}")
            for (resource, key), why in failed[:_SHOWN_FAILURES]
        ]
        if len(failed) > _SHOWN_FAILURES:
            more = f"{'Over ' * self._overflowed}{len(failed) - _SHOWN_FAILURES}"
            blockers.append(Blocker(Reason.SWEEP_BLOCKED, f"{more} more objects cannot be rewritten"))
        in_etcd = self._census.blockers(needed=bool(self._left_to_census)) if self._census else []
        gaps = (self._headway.judged(gap, self._position) for gap in self._gaps.values())
        room = [self._pace.blocker] if self._pace and self._pace.blocker else []
        shown = [*room, *islice(gaps, _SHOWN_FAILURES), *blockers, *in_etcd]
        return [replace(each, message=each.message[:_SHOWN_LENGTH]) for each in shown]

    @property
    def _position(self) -> Position:
        return (self.progress.resource, self.progress.done) if self.progress else ("", 0)

    async def run(self) -> None:
        """Returns only when every object has been rewritten."""
        plan, guest, backoff, listed_at = self.plan, self.plan.guest, MIN_BACKOFF, None
        async with connect(guest.credentials, guest.options) as client:
            servers = [client.at(server) for server in self.plan.servers]
            if self._waiting and not await self._marker.can_resume(servers[0]):
                await anyio.sleep(self.plan.delay)
            self._waiting = False
            rewriter = Rewriter(servers, self._concurrency, self._shared, plan.timeout)
            access = plan.check.datastore.access if plan.check else None
            access = access if isinstance(access, Access) else None
            # kine keeps an object's previous bytes in its live row, until the next write.
            self._twice = not (await gauges_of(access) if access else guest.shows_etcd)
            writes, size = 2 if self._twice else 1, plan.etcd_size
            pace = self._pace = Pace(servers[0], self._marker, access, guest.etcd_quota, writes, size)
            if plan.delay:
                pace.end_batch()
            while True:
                try:
                    if listed_at is None or self._must_list_again():
                        await self._go_through_everything(servers[0], rewriter)
                        listed_at = anyio.current_time()
                    else:
                        await self._rewrite_all(rewriter, _each(list(self._failed)))
                    if not (self._failed or self._gaps) and anyio.current_time() - listed_at > _STALE_SECONDS:
                        listed_at = None
                    elif not (self._failed or self._gaps or self._overflowed):
                        if await self._etcd_has_more(servers[0]):
                            listed_at = None
                            self._marker.start_over()
                            self._written_twice.clear()
                        elif not self.blockers:
                            self._mark = await self._marker.finish(servers[0])
                            self._whole_at = anyio.current_time()
                except* KubeError as errors:
                    error = _first(errors)
                    if isinstance(error, ApiError) and error.out_of_space:
                        await pace.refused()
                        self._gaps[_FULL] = _OUT_OF_SPACE
                    else:
                        self._gaps[""] = Blocker(Reason.SWEEP_FAILED, f"The sweep failed: {error}")
                        self._note_cause("", error)
                finally:
                    self._tell_of(rewriter.changes)
                if self._whole_at is not None:
                    return
                # A batch has room for each object once, and admission may make every pass store it again.
                pace.end_batch()
                if self._gaps:
                    self._headway.failed(self._position, anyio.current_time())
                else:
                    self._headway = Headway()
                if blockers := self.blockers:
                    if not any(blocker.reason.stalls for blocker in blockers):
                        backoff = min(backoff, _PASSING_BACKOFF)
                    log.info("sweep incomplete", failed=len(self._failed), retry_in=backoff)
                    await anyio.sleep(backoff)
                    backoff = min(2 * backoff, MAX_BACKOFF)

    async def _etcd_has_more(self, server: Client) -> bool:
        """Takes the census. Returns whether it has found objects that another pass would rewrite."""
        if self.plan.check is None:
            return False
        self._census = await etcd.census(self.plan.check, server)
        stranded = {stray.resource for stray in self._census.stranded}
        return bool(
            stranded and stranded & set(map(str, (await covered(server, self.plan.patterns)).resources))
        )

    def _tell_of(self, changes: admission.Changes) -> None:
        if changes.count > self._changes_told:
            self._changes_told = changes.count
            self.plan.announce(Notice("ObjectsChanged", changes.message(self._mutators), warning=True))

    def _note_cause(self, gap: str, error: BaseException) -> None:
        lacks_key = isinstance(error, ApiError) and error.lacks_key
        self._keyless = self._keyless | {gap} if lacks_key else self._keyless - {gap}

    def _must_list_again(self) -> bool:
        # Only discovery can tell a CRD that was deleted from one that has changed its versions.
        unknown = bool(self._gaps) or NOT_SERVED in self._failed.values()
        return unknown or (self._overflowed and not self._failed)

    async def _go_through_everything(self, server: Client, rewriter: Rewriter) -> None:
        # What blocked the last pass stays on show until this one is over.
        earlier_failures, gaps = set(self._failed), dict[str, Blocker]()
        self._overflowed = False
        found = await covered(server, self.plan.patterns) if self.plan.patterns else None
        for name in found.unserved if found else ():
            message = f"CRD {name} serves no version, so its stored objects cannot be rewritten"
            gaps[name] = Blocker(Reason.SWEEP_BLOCKED, message)
        served = set(map(str, found.resources if found else ()))
        unserved, check = self.plan.required.keys() - served, self.plan.check
        self._left_to_census = {name for name in unserved if check and check.datastore.holds(name)}
        gaps |= {name: self.plan.required[name] for name in sorted(unserved - self._left_to_census)}
        if found:
            self._mutators = await admission.mutators(server) or ()
            self._mutable = [each for each in found.resources if any(m.sees(each) for m in self._mutators)]
        async with self._marker.keeping(server) as begun:
            if gaps or self._left_to_census:
                self._marker.freeze()
            for resource in sorted(found.resources if found and not begun.done else (), key=str):
                if str(resource) >= begun.resource:
                    after = begun.after if str(resource) == begun.resource else ""
                    await self._rewrite_all(
                        rewriter, self._objects(server, resource, after, gaps, earlier_failures)
                    )
        for gone in earlier_failures:
            self._failed.pop(gone, None)
        self._gaps, self._keyless = gaps, self._keyless & gaps.keys()

    async def _objects(
        self,
        server: Client,
        resource: Resource,
        after: str,
        gaps: dict[str, Blocker],
        unlisted: set[tuple[Resource, ObjectKey]],
    ) -> AsyncIterator[tuple[Resource, ObjectKey]]:
        def on_total(total: int) -> None:
            self._marker.heard()
            done = self.progress.done if self.progress else 0
            self.progress = Progress(str(resource), done, max(done, total))

        scopes: list[str | None] = [None]
        for namespace in scopes:
            self.progress = Progress(str(resource), self._marker.done_of(resource) if after else 0, 0)
            try:
                size, timeout = self._page_sizes[resource], self.plan.timeout
                async for key in listing.names(server, resource, namespace, on_total, after, size, timeout):
                    if self._twice and self._marker.is_mark(resource, key):
                        continue  # it is written often enough, and must keep the version that we know
                    if unlisted:
                        unlisted.discard((resource, key))
                    self._marker.listed(key)
                    yield resource, key
            except ApiError as error:
                self._marker.freeze()
                what = f"{resource} in {namespace}" if namespace else str(resource)
                reason = Reason.SWEEP_FAILED if error.code in _PASSING else Reason.SWEEP_BLOCKED
                if len(gaps) < _REMEMBERED_FAILURES:
                    gaps[what] = Blocker(reason, f"Cannot list {what}: {error.cause}")
                    self._note_cause(what, error)
                # One object that cannot be decrypted fails the whole list. Spare the other namespaces.
                if error.code == 500 and resource.namespaced and namespace is None:
                    scopes += [
                        each.name for each in await server.list(NAMESPACES, None, Named, metadata_only=True)
                    ]

    async def _rewrite_all(
        self, rewriter: Rewriter, objects: AsyncIterator[tuple[Resource, ObjectKey]]
    ) -> None:
        assert self._pace
        async for batch in self._pace.batches(objects):
            await work_through(batch, partial(self._rewrite, rewriter), rewriter.concurrency)

    async def _rewrite(self, rewriter: Rewriter, each: tuple[Resource, ObjectKey]) -> None:
        twice = self._twice and hash(each) not in self._written_twice
        cause = await rewriter.rewrite(*each, twice=twice, mutable=each[0] in self._mutable)
        if cause is None:
            if twice and len(self._written_twice) < _REMEMBERED_WRITES:
                self._written_twice.add(hash(each))
            self._marker.rewritten(*each)
            if self._failed:
                self._failed.pop(each, None)
            self._gaps.pop(_FULL, None)
            self._on_rewrite()
            if (progress := self.progress) and progress.resource == str(each[0]):
                done = min(progress.done + 1, progress.total)
                self.progress = Progress(progress.resource, done, progress.total)
            return
        self._marker.freeze()
        if each in self._failed or len(self._failed) < _REMEMBERED_FAILURES:
            self._failed[each] = cause
        else:
            self._overflowed = True


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _each(items: list[tuple[Resource, ObjectKey]]) -> AsyncIterator[tuple[Resource, ObjectKey]]:
    for item in items:
        yield item
