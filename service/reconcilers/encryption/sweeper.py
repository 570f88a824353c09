"""Runs sweeps in the background, so that a long one never holds up a worker of the queue."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
import structlog
from anyio.abc import TaskGroup

from service.reconcilers.encryption.guest import Guest
from service.reconcilers.encryption.sweep import Sweep, SweepPlan
from service.rotation.witness import Witness

log = structlog.get_logger()

FRESH_SECONDS = 60  # how long a finished sweep may wait for the gate


@dataclass(slots=True)
class RunningSweep:
    """It lives in memory alone, so a change of leader voids it."""

    sweep: Sweep
    witness: Witness
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended_at: float | None = None
    whole: bool = False

    @property
    def fresh(self) -> bool:
        return self.whole and anyio.current_time() - (self.ended_at or -math.inf) < FRESH_SECONDS

    def is_outdated_by(self, guest: Guest | None) -> bool:
        """A sweep keeps the credentials that it began with, and would retry expired ones for ever."""
        return guest is not None and guest.digest != self.sweep.plan.guest.digest


class Sweeper:
    def __init__(self, concurrency: int, total_concurrency: int, on_rewrite: Callable[[], None]) -> None:
        self._concurrency = concurrency
        self._shared = anyio.Semaphore(total_concurrency, fast_acquire=True)
        self._on_rewrite = on_rewrite
        self._tasks: TaskGroup | None = None

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            await anyio.sleep_forever()

    def start(self, plan: SweepPlan, witness: Witness, on_whole: Callable[[], None]) -> RunningSweep:
        assert self._tasks is not None
        running = RunningSweep(Sweep(plan, self._concurrency, self._shared, self._on_rewrite), witness)
        self._tasks.start_soon(self._run, running, on_whole, name="sweep")
        return running

    async def _run(self, running: RunningSweep, on_whole: Callable[[], None]) -> None:
        with running.scope:
            log.info("sweep started")
            try:
                await running.sweep.run()
                running.whole = True
                log.info("sweep whole")
                on_whole()
            except Exception:  # one guest must not end the process; the next reconcile starts another
                log.exception("sweep crashed")
            running.ended_at = anyio.current_time()
