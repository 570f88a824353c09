"""All that is remembered of one owner between reconciles. Losing it costs time, never safety."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from service.api.blockers import Blocker
from service.keys.canary import Proof
from service.rotation.ghosts import Orphan
from service.rotation.status import Announced, Verification
from service.rotation.sweeps import Sweep

MAX_REPAIRS = 3
REVERT_WINDOW_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Reverts:
    """Notices a fight with another writer, which each repair would feed with a restart of the apiservers."""

    delivered: str = ""  # the revision that the target last carried
    times: tuple[float, ...] = ()
    by: str = ""  # who had last written the target when the last one was seen

    def seeing(self, stored: str, clock: float, writer: str, *, carried: bool) -> "Reverts":
        """A keyring that has moved on, by an import or another controller's step, is no revert."""
        times = tuple(time for time in self.times if clock - time < REVERT_WINDOW_SECONDS)
        if self.delivered == stored and not carried:
            return Reverts("", (*times, clock), writer)
        return Reverts(stored if carried else "", times, self.by if times else "")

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
class Tried:
    """The last trial of the target. It stands for these pods, this config and these approvals."""

    occasion: Hashable
    proof: Proof
    at: float
    key_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Memory:
    orphans: tuple[Orphan, ...] = ()
    leaseless: str = ""  # a pod that had no identity Lease at the last look
    reverts: Reverts = field(default_factory=Reverts)
    rejection: Rejection | None = None
    tried: Tried | None = None
    sweep: Sweep | None = None
    voided: str = ""  # why the last sweep does not count, until one does
    next_check: float | None = None
    checked: str = ""  # the state that the last one was about
    must_ask: bool = (
        False  # the guest's last answers stood in the way, and only it can say that they no longer do
    )
    read_all: frozenset[tuple[str, int]] = frozenset()  # processes, with their failed reads at the time
    unreadable: Blocker | None = None  # as the last check found

    # These decide only what is said, and how soon we look again.
    verification: Verification | None = field(default=None, compare=False)
    unready: tuple[tuple[str, float], ...] = field(default=(), compare=False)  # pods' uids, and since when
    announced: Announced | None = field(default=None, compare=False)
    waiting_for: int = field(default=0, compare=False)
    waiting_since: float = field(default=0, compare=False)
