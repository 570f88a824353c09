"""What one reconcile of a rotation came to."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from service.api.policy import Progress
from service.api.workloads import Pod
from service.rotation.blockers import Blocker
from service.rotation.keyring import Keyring
from service.runtime.controller import Result


@dataclass(slots=True)
class Outcome:
    before: Keyring | None = None
    ring: Keyring | None = None  # as stored now; None if there is none, or it could not be read
    settled: bool = False  # the wanted key is active, swept, and the gate has opened on the final config
    blockers: Sequence[Blocker] = ()
    progress: Progress | None = None
    pods: Sequence[Pod] = ()
    due: datetime | None = None  # the next scheduled rotation
    result: Result = Result()  # noqa: RUF009

    @property
    def stall(self) -> Blocker | None:
        return next((blocker for blocker in self.blockers if blocker.reason.stalls), None)
