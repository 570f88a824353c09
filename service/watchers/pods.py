"""What only a watch can know about pods: how those that are gone ended, and that one came and went."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

from service.api.meta import ObjectKey, Selector
from service.api.workloads import PodSummary
from service.rotation.ghosts import Departure, Watched
from service.watchers.informer import Change, Informer

_REMEMBER_SECONDS = 7200  # an identity Lease outlives its apiserver by an hour
_REMEMBER_COUNT = 128  # per namespace, of each kind of ending


@dataclass(slots=True)
class _Follower:
    selector: Selector
    arrivals: deque[str] = field(default_factory=lambda: deque(maxlen=_REMEMBER_COUNT))


class PodTracker:
    """It records on standbys too, so that a new leader knows what the old one saw."""

    def __init__(
        self, pods: Informer[PodSummary], wake: Callable[[ObjectKey], None], matters: Callable[[str], bool]
    ) -> None:
        self._pods = pods
        self._wake = wake
        self._matters = matters  # whether a namespace holds anything that we reconcile
        self._followers: dict[str, dict[ObjectKey, _Follower]] = {}
        self._departures: dict[tuple[str, bool], deque[Departure]] = {}
        pods.subscribe(self._handle)

    def follow(self, key: ObjectKey, selector: Selector) -> None:
        """From now on, any change to a pod that matches wakes `key`."""
        self._followers.setdefault(key.namespace, {}).setdefault(key, _Follower(selector)).selector = selector

    def forget(self, key: ObjectKey) -> None:
        followers = self._followers.get(key.namespace, {})
        followers.pop(key, None)
        if not followers:
            self._followers.pop(key.namespace, None)

    def forget_namespace(self, namespace: str) -> None:
        for exited in (True, False):
            self._departures.pop((namespace, exited), None)

    def dismiss(self, namespace: str, uids: frozenset[str]) -> None:
        """These pods, if they vanished, are known to run no more."""
        record = self._departures.get((namespace, False), deque())
        for departure in [each for each in record if each.pod.metadata.uid in uids]:
            record.remove(departure)

    def watched(self, key: ObjectKey) -> Watched:
        """An exit is forgotten with its Lease. A pod that vanished is not: it may run for any time."""
        follower, since = self._followers[key.namespace][key], anyio.current_time() - _REMEMBER_SECONDS
        exits = (each for each in self._departures.get((key.namespace, True), ()) if each.at > since)
        departures = (*exits, *self._departures.get((key.namespace, False), ()))
        matches = follower.selector.matches
        return Watched(
            [pod for pod in self._pods.in_namespace(key.namespace) if matches(pod.metadata.labels)],
            [departure for departure in departures if matches(departure.pod.metadata.labels)],
            tuple(follower.arrivals),
            self._pods.lists,
        )

    def _handle(self, change: Change[PodSummary]) -> None:
        old, new, namespace = change.old, change.new, change.latest.metadata.namespace
        same_pod = bool(old and new and old.metadata.uid == new.metadata.uid)  # a relist can skip a delete
        if old and not same_pod and old.spec.node_name and self._matters(namespace):
            record = self._departures.setdefault(
                (namespace, old.status.exited), deque(maxlen=_REMEMBER_COUNT)
            )
            record.append(Departure(old, anyio.current_time()))
        for key, follower in self._followers.get(namespace, {}).items():
            was, now = (bool(pod and follower.selector.matches(pod.metadata.labels)) for pod in (old, new))
            if new and now and not (was and same_pod):
                follower.arrivals.append(new.metadata.uid)
            if was or now:
                self._wake(key)
