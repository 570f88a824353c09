"""All that is remembered of one owner between reconciles. Losing it costs time, never safety."""

from dataclasses import dataclass, field

from service.rotation.blockers import Blocker
from service.rotation.ghosts import Orphan
from service.rotation.status import Announced
from service.rotation.sweeps import Basis

MAX_REPAIRS = 3
REVERT_WINDOW_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Reverts:
    """Notices a fight with another writer, which each repair would feed with a restart of the apiservers."""

    delivered: str = ""  # the revision that the target last carried
    times: tuple[float, ...] = ()

    def seeing(self, stored: str, clock: float, *, carried: bool) -> "Reverts":
        """A keyring that has moved on, by an import or another controller's step, is no revert."""
        times = tuple(time for time in self.times if clock - time < REVERT_WINDOW_SECONDS)
        reverted = self.delivered == stored and not carried
        return Reverts(stored if carried else "", (*times, clock) if reverted else times)

    @property
    def repeated(self) -> bool:
        return len(self.times) > MAX_REPAIRS


@dataclass(frozen=True, slots=True)
class Rejection:
    """KMS plugins that the management cluster refused in a dry run."""

    plugins: bytes
    blocker: Blocker
    at: float


@dataclass(frozen=True, slots=True)
class Memory:
    orphans: tuple[Orphan, ...] = ()
    leaseless: str = ""  # a pod that had no identity Lease at the last look
    reverts: Reverts = field(default_factory=Reverts)
    rejection: Rejection | None = None
    sweep: Basis | None = None  # of the one that is running
    next_poll: float | None = None  # when an idle KMS guest is next asked for its key_id

    # These decide only which Events are sent, and how soon the next reconcile is.
    announced: Announced | None = field(default=None, compare=False)
    waiting_for: int = field(default=0, compare=False)
    waiting_since: float = field(default=0, compare=False)
