"""What the engine remembers of one owner between reconciles. Losing it costs time, never safety."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import anyio

from service.reconcilers.encryption.gate import Gate
from service.reconcilers.encryption.sweeper import RunningSweep
from service.rotation.blockers import Blocker

MAX_REPAIRS = 3
REVERT_WINDOW_SECONDS = 600


@dataclass(slots=True)
class Reverts:
    """Notices a fight with another writer, which each repair would feed with a restart of the apiservers."""

    delivered: str = ""  # the revision that the target last carried
    times: list[float] = field(default_factory=list)

    def observe(self, stored: str, *, carried: bool) -> None:
        """A keyring that has moved on, by an import or another controller's step, is no revert."""
        now = anyio.current_time()
        self.times = [time for time in self.times if now - time < REVERT_WINDOW_SECONDS]
        if self.delivered == stored and not carried:
            self.times.append(now)
        self.delivered = stored if carried else ""

    @property
    def repeated(self) -> bool:
        return len(self.times) > MAX_REPAIRS


@dataclass(slots=True)
class Memory:
    gate: Gate
    next_poll: float  # when an idle KMS guest is next asked for its key_id
    reverts: Reverts = field(default_factory=Reverts)
    sweep: RunningSweep | None = None
    status_version: str = ""  # the owner's resourceVersion after our last write
    moved_at: float = 0  # when what we wait for last changed; polling slows down from then
    _waiting_for: int = 0

    def note(self, generation: int, blockers: Sequence[Blocker]) -> None:
        if (waiting_for := hash((generation, *blockers))) != self._waiting_for:
            self._waiting_for, self.moved_at = waiting_for, anyio.current_time()

    def drop_sweep(self) -> None:
        if self.sweep:
            self.sweep.scope.cancel()
            self.sweep = None
