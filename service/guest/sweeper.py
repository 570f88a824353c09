"""Runs sweeps in the background, so that a long one never holds up a worker of the queue."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import anyio
import structlog
from anyio.abc import TaskGroup

from service.guest.sweep import Sweep, SweepPlan
from service.rotation.snapshot import SweepReport

log = structlog.get_logger()


@dataclass(slots=True)
class _Running:
    sweep: Sweep
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    whole_at: float | None = None


class Sweeper:
    def __init__(self, concurrency: int, total_concurrency: int, on_rewrite: Callable[[], None]) -> None:
        self._concurrency = concurrency
        self._shared = anyio.Semaphore(total_concurrency, fast_acquire=True)
        self._on_rewrite = on_rewrite
        self._tasks: TaskGroup | None = None
        self._running: dict[Hashable, _Running] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            await anyio.sleep_forever()

    def start(self, owner: Hashable, plan: SweepPlan, on_whole: Callable[[], None]) -> None:
        assert self._tasks is not None
        self.cancel(owner)
        self._running[owner] = _Running(Sweep(plan, self._concurrency, self._shared, self._on_rewrite))
        self._tasks.start_soon(self._run, owner, self._running[owner], on_whole, name="sweep")

    def cancel(self, owner: Hashable) -> None:
        if running := self._running.pop(owner, None):
            running.scope.cancel()

    def report(self, owner: Hashable) -> SweepReport | None:
        running = self._running.get(owner)
        if running is None:
            return None
        sweep = running.sweep
        return SweepReport(
            running.whole_at, sweep.blockers, sweep.progress, sweep.mark, sweep.lacks_key, sweep.restarted
        )

    async def _run(self, owner: Hashable, running: _Running, on_whole: Callable[[], None]) -> None:
        with running.scope:
            log.info("sweep started")
            try:
                await running.sweep.run()
            except Exception:  # one guest must not end the process; the next reconcile starts another
                log.exception("sweep crashed")
                if self._running.get(owner) is running:
                    del self._running[owner]
                return
            running.whole_at = anyio.current_time()
            log.info("sweep whole")
            on_whole()
