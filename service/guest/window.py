"""How many sweep requests a guest gets at once: enough to keep it at work, and no more.

An etcd that syncs to disk rewards many, as it commits them together. Beyond that they only queue, and the
guest's other clients wait behind them. Priority and fairness would prevent that, but exempts
`system:masters`. So, as in TCP Vegas, the time that a request takes beyond the quickest one counts as
waiting, and the window shrinks when too many requests wait. A busy guest cannot be told from a slow one, so
it also shrinks when requests simply take long.
"""

import math

_START = 4  # only distress takes the window lower
_SMOOTHING = 0.05
_MAX_SECONDS = 0.07  # for a request, unless even the quickest takes half as long
_MAX_WAITING_REQUESTS = 28
_SLOW_SECONDS = 0.25  # below this, latency is never taken as distress
_SLOW_FACTOR = 4
_CREEP = 1.01  # of the baselines, so that a run of large objects is not held to the pace of small ones


class Window:
    def __init__(self, maximum: int) -> None:
        self._maximum = maximum
        self._size = float(min(_START, maximum))
        self._latency: float | None = None
        self._usual = self._quickest = math.inf
        self._in_flight_at_back_off = 0

    @property
    def size(self) -> int:
        return int(self._size)

    def answered(self, seconds: float) -> None:
        latency = seconds if self._latency is None else self._latency + _SMOOTHING * (seconds - self._latency)
        self._latency, self._usual = latency, min(self._usual * _CREEP, latency)
        # In a wider window the delay may be our own, and must not become the baseline.
        self._quickest = min(self._quickest * (_CREEP if self.size <= _START else 1), seconds)
        if latency > max(_SLOW_SECONDS, _SLOW_FACTOR * self._usual):
            self.back_off()
            return
        self._in_flight_at_back_off = max(0, self._in_flight_at_back_off - 1)
        crowded = (
            latency > max(_MAX_SECONDS, 2 * self._quickest)
            or self._size * (latency - self._quickest) > _MAX_WAITING_REQUESTS * latency
        )
        if crowded and self._size >= _START:
            self._size = max(_START, self._size - 1 / self._size)
        else:
            self._size = min(self._maximum, self._size + 1 / self._size)

    def back_off(self) -> None:
        """The requests that were already under way tell of the same distress, and count once."""
        if self._in_flight_at_back_off:
            self._in_flight_at_back_off -= 1
        else:
            self._in_flight_at_back_off = self.size - 1
            self._size = max(1.0, self._size / 2)
