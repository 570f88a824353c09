"""How a revision reaches the apiservers. A `Delivery` is a value, made of what one reconcile has read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Protocol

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


class Delivery(Protocol):
    mode: Mode
    target: ManagedMetadata | None  # of the object that `deliver` writes to. None if there is none yet
    version: str  # of a target that is edited in place, else empty
    config_hash: str  # of the delivered config
    annotations: Mapping[str, str]  # what a pod on the delivered revision carries
    configs: Sequence[FoundConfig]  # all in use, the delivered one first, and any that `settle` may destroy

    def config_of(self, pod: Pod) -> tuple[str | None, Blocker | None]:
        """The `short` hash of the config that the pod's spec names, and what to say if that is gone."""

    def render(self, ring: Keyring) -> Revision: ...

    def carries(self, revision: Revision) -> bool: ...

    def refusal(self, answers: Attestations, ring: Keyring | None) -> Refusal | None:
        """Why no delivery could reach the pods."""

    def rehearse(self, revision: Revision) -> list[Write]:
        """A dry run of what `deliver` does to the workload. Raises `Blocked` as that would."""

    def deliver(self, revision: Revision, serial: int, *, settled: bool) -> list[Write]:
        """`settled` says that the actions of `settle` come first. Raises `Blocked`."""

    def confirm(self) -> Confirm: ...

    def nudge(self, now: datetime) -> list[Write]:
        """Helps along a delivery that would not finish by itself."""

    def settle(self) -> list[Write]:
        """The gate is open on the delivered revision. Removes every other copy of a config that we made.

        Raises `Blocked` if a revoked key is about to be forgotten, and a copy of it has to stay.
        """
