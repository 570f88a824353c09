"""A keyed work queue with client-go's semantics. It does no waiting: callers pass in the time."""

import heapq
from collections import OrderedDict
from enum import IntEnum

from service.api.meta import ObjectKey


class Priority(IntEnum):
    FRESH = 0  # something just changed
    UNDER_WAY = 1  # work that is polled
    ROUTINE = 2  # the initial list, and resyncs
    LAST = 3  # it is likely to hold its worker until it times out


class WorkQueue:
    """A key is handed to one worker at a time. Any number of adds while it runs give one more run."""

    def __init__(self) -> None:
        self._ready: dict[Priority, OrderedDict[ObjectKey, float]] = {p: OrderedDict() for p in Priority}
        self._running: dict[ObjectKey, float] = {}
        self._again: dict[ObjectKey, Priority] = {}
        self._timers: dict[ObjectKey, tuple[float, Priority]] = {}
        self._heap: list[tuple[float, ObjectKey]] = []  # may hold timers that were since replaced
        self.adds = 0

    def __len__(self) -> int:
        return sum(map(len, self._ready.values()))

    def running_since(self) -> list[float]:
        return list(self._running.values())

    def add(self, key: ObjectKey, now: float, priority: Priority = Priority.FRESH) -> None:
        waiting = next((each for each in Priority if key in self._ready[each]), None)
        if key in self._running:
            self._again[key] = min(priority, self._again.get(key, priority))
        elif waiting is None:
            self._ready[priority][key] = now
            self.adds += 1
        elif priority < waiting:
            self._ready[priority][key] = self._ready[waiting].pop(key)

    def add_at(self, key: ObjectKey, due: float, priority: Priority = Priority.FRESH) -> None:
        """A key has one timer, and the earliest wins."""
        if key in self._timers and self._timers[key][0] <= due:
            return
        self._timers[key] = (due, priority)
        heapq.heappush(self._heap, (due, key))
        if len(self._heap) > 2 * len(self._timers) + 64:
            self._heap = sorted((due, key) for key, (due, _) in self._timers.items())

    def fire_timers(self, now: float) -> float | None:
        """Adds the keys that are due, and returns when to call again."""
        while self._heap and self._heap[0][0] <= now:
            due, key = heapq.heappop(self._heap)
            if key in self._timers and self._timers[key][0] == due:
                self.add(key, now, self._timers.pop(key)[1])
        return self._heap[0][0] if self._heap else None

    def take(self, now: float, *, routine: bool = True) -> tuple[ObjectKey, float] | None:
        """The next key and how long it waited. The caller owes a `done`."""
        for priority, ready in self._ready.items():
            if ready and (routine or priority < Priority.ROUTINE):
                key, added = ready.popitem(last=False)
                self._running[key] = now
                return key, now - added
        return None

    def done(self, key: ObjectKey, now: float) -> None:
        del self._running[key]
        if key in self._again:
            self.add(key, now, self._again.pop(key))
