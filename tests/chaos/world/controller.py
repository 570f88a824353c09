"""The controller's process, with the chart's arguments and rights."""

import signal
from contextlib import contextmanager

from tests.chaos.world.loop import call
from tests.oracle.violation import Violation

CHECK_SECONDS = 10
_VALUES = {"verifyInterval": f"{CHECK_SECONDS}s", "keyIdPollInterval": f"{CHECK_SECONDS}s"}


class Controller:
    def __init__(self, launcher, recipients):
        self._values = _VALUES | {"escrow": {"enabled": bool(recipients), "recipients": list(recipients)}}
        self._launcher, self._running = launcher, None

    @property
    def alive(self):
        return self._running is not None

    def start(self):
        self.kill()
        self._running = call(self._launcher.start, values=self._values)

    def kill(self):
        if self._running:
            self.check()
            call(self._running.kill)
        self._running = None

    @contextmanager
    def frozen(self):
        """It goes on from wherever it was, which may be the middle of a reconcile or of a sweep."""
        running = self._running
        if running:
            running.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            if running:
                running.signal(signal.SIGCONT)

    def check(self):
        if self._running and not self._running.running:
            raise Violation("keeps running", f"the controller has exited; see {self._running.process.log}")

    def check_its_rights(self):
        if denied := {pair for each in self._launcher.started for pair in each.denials()}:
            raise Violation("has its rights", f"the chart's RBAC lacks {sorted(denied)}")
