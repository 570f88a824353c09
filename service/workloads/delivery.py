"""How a revision reaches the apiservers. A `Delivery` is a value, made of what one reconcile has read."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from service.api.blockers import Blocker
from service.api.meta import ManagedMetadata
from service.api.workloads import Pod
from service.keys.keyring import Keyring
from service.keys.revision import FoundConfig, Revision
from service.workloads.attestation import Attestations
from service.workloads.writes import Confirm, Write


class Mode(StrEnum):
    ROLLOUT = "Rollout"  # a pod's spec names its config, which never changes under it
    RELOAD = "Reload"  # only the pod itself can say what it has loaded


@dataclass(frozen=True, slots=True)
class Refusal:
    blocker: Blocker
    actions: Sequence[Write] = ()  # what helps the user to lift it


class Delivery(ABC):
    mode = Mode.RELOAD
    target: ManagedMetadata | None = None  # of the object that `deliver` writes to, if there is one yet
    version = ""  # of a target that is edited in place
    config_hash: str  # of the delivered config
    annotations: Mapping[str, str] = {}  # what a pod on the delivered revision carries
    configs: Sequence[FoundConfig]  # all in use, the delivered one first, and any that `clean_up` may destroy
    is_awaited = False  # no pod has started, and none will but on the first config that is delivered

    @abstractmethod
    def render(self, ring: Keyring) -> Revision: ...

    @abstractmethod
    def carries(self, revision: Revision) -> bool: ...

    @abstractmethod
    def deliver(self, revision: Revision, serial: int, *, cleaned: bool) -> list[Write]:
        """`cleaned` says that the writes of `clean_up` come first. Raises `Blocked`."""

    @abstractmethod
    def confirm(self) -> Confirm: ...

    def clean_up(self) -> list[Write]:
        """The gate is open on the delivered revision. Removes every other copy of a config that we made.

        Raises `Blocked` if a revoked key is about to be forgotten, and a copy of it has to stay.
        """
        return []

    def reaches(self, pod: Pod) -> bool:
        """False if its spec shows that no edit in place can get to it."""
        return True

    def config_of(self, pod: Pod) -> tuple[str | None, Blocker | None]:
        """The `short` hash of the config that the pod's spec names, and what to say if that is gone."""
        return None, None

    def was_started_on(self, pod: Pod, revision: Revision) -> bool:
        """Whether the pod's spec shows that it has this revision, with its sidecars."""
        return False

    def refusal(self, answers: Attestations, ring: Keyring | None) -> Refusal | None:
        """Why no delivery could reach the pods."""
        return None

    def undelivered(self) -> list[Blocker]:
        """Why a pod that restarted now would not load the delivered config."""
        return []

    def unheard(self) -> list[Blocker]:
        """Why there may be a config that is not among `configs`."""
        return []

    def rehearse(self, revision: Revision) -> list[Write]:
        """A dry run of what `deliver` does to the workload. Raises `Blocked` as that would."""
        return []

    def nudge(self, now: datetime) -> list[Write]:
        """Helps along a delivery that would not finish by itself."""
        return []
