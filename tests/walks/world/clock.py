"""The time of a world, which goes on from where it stood when the world was saved."""

import asyncio
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)


class Clock:
    def __init__(self):
        self._start = 0.0

    def __getstate__(self):
        return {"_start": self.monotonic()}

    def monotonic(self):
        return self._start + asyncio.get_running_loop().time()

    def now(self, zone=UTC):
        return _EPOCH + timedelta(seconds=self.monotonic())

    def timestamp(self):
        return self.now().strftime("%Y-%m-%dT%H:%M:%SZ")
