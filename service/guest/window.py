"""How many sweep requests a guest gets at once: more while it keeps up, half as many when it does not."""

import math

_START = 4
_SMOOTHING = 0.05
_SLOW_SECONDS = 0.25  # below this, latency is never taken as distress
_SLOW_FACTOR = 4


class Window:
    def __init__(self, maximum: int) -> None:
        self._maximum = maximum
        self._size = float(min(_START, maximum))
        self._latency: float | None = None
        self._best = math.inf
        self._has_backed_off = False
        self._in_flight_at_back_off = 0

    @property
    def size(self) -> int:
        return int(self._size)

    def answered(self, seconds: float) -> None:
        self._latency = (
            seconds if self._latency is None else self._latency + _SMOOTHING * (seconds - self._latency)
        )
        # The baseline creeps up, so that a run of large objects is not held to the pace of small ones.
        self._best = min(self._best * 1.01, self._latency)
        if self._latency > max(_SLOW_SECONDS, _SLOW_FACTOR * self._best):
            self.back_off()
        else:
            self._in_flight_at_back_off = max(0, self._in_flight_at_back_off - 1)
            self._size = min(self._maximum, self._size + (1 / self._size if self._has_backed_off else 1))

    def back_off(self) -> None:
        """The requests that were already under way tell of the same distress, and count once."""
        if self._in_flight_at_back_off:
            self._in_flight_at_back_off -= 1
        else:
            self._in_flight_at_back_off = self.size - 1
            self._size = max(1.0, self._size / 2)
            self._has_backed_off = True
