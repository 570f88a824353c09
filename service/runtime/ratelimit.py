"""How long a failed key waits: client-go's default controller rate limiter."""

from collections.abc import Hashable

BASE_DELAY = 0.005
MAX_DELAY = 300.0
RATE, BURST = 10.0, 100.0


class RateLimiter:
    """The longer of a per-key exponential delay and a wait on a token bucket that all keys share."""

    def __init__(self) -> None:
        self._failures: dict[Hashable, int] = {}
        self._tokens = BURST
        self._refilled: float | None = None

    def delay(self, key: Hashable, now: float) -> float:
        failures = self._failures.get(key, 0)
        self._failures[key] = failures + 1
        if self._refilled is not None:
            self._tokens = min(BURST, self._tokens + (now - self._refilled) * RATE)
        self._refilled = now
        self._tokens -= 1
        return max(min(BASE_DELAY * 2.0 ** min(failures, 32), MAX_DELAY), -self._tokens / RATE)

    def forget(self, key: Hashable) -> None:
        self._failures.pop(key, None)
