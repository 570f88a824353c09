"""What only a watch can know about pods: how those that are gone ended, and that one came and went."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio

from service.api.meta import ObjectKey, Selector
from service.api.workloads import PodSummary
from service.rotation.blockers import Blocked, Reason
from service.rotation.ghosts import Departure, Watched
from service.watchers.informer import Change, Informer
from service.watchers.partial import PartialInformer

_REMEMBER_SECONDS = 7200  # an identity Lease outlives its apiserver by an hour
_REMEMBER_COUNT = 128  # per namespace, of each kind of ending
FILL_SECONDS = 10.0


@dataclass(slots=True)
class _Follower:
    selector: Selector
    arrivals: tuple[str, ...] = ()


class PodTracker:
    """It records on standbys too, so that a new leader knows what the old one saw."""

    def __init__(
        self, pods: PartialInformer[PodSummary], owners: Informer[Any], wake: Callable[[ObjectKey], None]
    ) -> None:
        self._pods = pods
        self._owners = owners
        self._wake = wake
        self._followers: dict[str, dict[ObjectKey, _Follower]] = {}
        self._departures: dict[tuple[str, bool], deque[Departure]] = {}
        pods.subscribe(self._handle)
        pods.keep(self._matters, known=owners.synced)
        owners.subscribe(lambda change: self._review(change.latest.metadata.namespace))

    async def follow(self, key: ObjectKey, selector: Selector) -> None:
        """From now on, any change to a pod that matches wakes `key`.

        Raises `Blocked` while the cache may lack a pod of its namespace, which could then vanish unseen.
        """
        self._followers.setdefault(key.namespace, {}).setdefault(key, _Follower(selector)).selector = selector
        self._review(key.namespace)
        if not await self._pods.is_complete(key.namespace, within=FILL_SECONDS):
            message = f"The pods of namespace {key.namespace} could not yet be listed for the watch on them"
            raise Blocked(Reason.POD_LIST_FAILED, message)

    def forget(self, key: ObjectKey) -> None:
        followers = self._followers.get(key.namespace, {})
        followers.pop(key, None)
        if not followers:
            self._followers.pop(key.namespace, None)
        self._review(key.namespace)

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
            follower.arrivals,
            self._pods.lists,
        )

    def _matters(self, namespace: str) -> bool:
        """A follower counts too: its owner may leave the shard and be back before its sweep is given up."""
        return namespace in self._followers or bool(self._owners.in_namespace(namespace))

    def _review(self, namespace: str) -> None:
        self._pods.review(namespace)
        if not self._matters(namespace):
            for exited in (True, False):
                self._departures.pop((namespace, exited), None)

    def _handle(self, change: Change[PodSummary]) -> None:
        old, new, namespace = change.old, change.new, change.latest.metadata.namespace
        same_pod = bool(old and new and old.metadata.uid == new.metadata.uid)  # a relist can skip a delete
        if old and not same_pod and old.spec.node_name and self._matters(namespace):
            record = self._departures.setdefault(
                (namespace, old.status.exited), deque(maxlen=_REMEMBER_COUNT)
            )
            record.append(Departure(old, anyio.current_time()))
        if change.initial:  # it was there before anyone could follow it
            return
        for key, follower in self._followers.get(namespace, {}).items():
            was, now = (bool(pod and follower.selector.matches(pod.metadata.labels)) for pod in (old, new))
            if new and now and not (was and same_pod):
                follower.arrivals = (*follower.arrivals, new.metadata.uid)[-_REMEMBER_COUNT:]
            if was or now:
                self._wake(key)
