"""Runs sweeps and erasures in the background, so that a long one never holds up a worker of the queue."""

from collections.abc import Callable, Hashable
from typing import Protocol

import anyio
import structlog
from anyio.abc import TaskGroup

from service.guest.sweep import Sweep, SweepPlan
from service.rotation.sweep import ErasureReport, SweepReport

log = structlog.get_logger()


class Work(Protocol):
    @property
    def report(self) -> SweepReport | ErasureReport: ...

    async def run(self) -> None: ...


class Sweeper:
    """An owner has at most one piece of work."""

    def __init__(self, concurrency: int, total_concurrency: int, on_rewrite: Callable[[], None]) -> None:
        self._concurrency = concurrency
        self._shared = anyio.Semaphore(total_concurrency, fast_acquire=True)
        self._on_rewrite = on_rewrite
        self._tasks: TaskGroup | None = None
        self._running: dict[Hashable, tuple[Work, anyio.CancelScope]] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            await anyio.sleep_forever()

    def start(self, owner: Hashable, plan: SweepPlan, on_whole: Callable[[], None]) -> None:
        self.begin(owner, "sweep", Sweep(plan, self._concurrency, self._shared, self._on_rewrite), on_whole)

    def begin(self, owner: Hashable, name: str, work: Work, on_whole: Callable[[], None]) -> None:
        assert self._tasks is not None
        self.cancel(owner)
        self._running[owner] = running = (work, anyio.CancelScope())
        self._tasks.start_soon(self._run, owner, name, running, on_whole, name=name)

    def cancel(self, owner: Hashable) -> None:
        if running := self._running.pop(owner, None):
            running[1].cancel()

    def report(self, owner: Hashable) -> SweepReport | ErasureReport | None:
        running = self._running.get(owner)
        return running[0].report if running else None

    async def _run(
        self,
        owner: Hashable,
        name: str,
        running: tuple[Work, anyio.CancelScope],
        on_whole: Callable[[], None],
    ) -> None:
        work, scope = running
        with scope:
            log.info(f"{name} started")
            try:
                await work.run()
            except Exception:  # one guest must not end the process; the next reconcile starts another
                log.exception(f"{name} crashed")
                if self._running.get(owner) is running:
                    del self._running[owner]
                return
            log.info(f"{name} whole")
            on_whole()
