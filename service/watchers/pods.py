"""What only a watch can know about pods: how those that are gone ended, and that one came and went."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import anyio

from service.api.blockers import Blocked, Reason
from service.api.meta import ObjectKey, Selector
from service.api.workloads import Placement, PodIdentity, PodSummary
from service.watchers.informer import Change, Informer
from service.watchers.partial import PartialInformer
from service.workloads.replicas import Departure, Watched

_REMEMBER_SECONDS = 7200  # an identity Lease outlives its apiserver by an hour
_REMEMBER_COUNT = 128  # per namespace, of each kind of ending
FILL_SECONDS = 10.0


@dataclass(slots=True)
class _Follower:
    selector: Selector
    arrivals: tuple[str, ...] = ()
    dropped: Departure | None = None  # stands for the vanished pods that may be its own and are off record

    def wants(self, pod: PodSummary) -> bool:
        return self.selector.matches(pod.metadata.labels)


@dataclass(slots=True)
class _Endings:
    """Of one namespace. To lose an exit only costs a wait for its Lease."""

    exits: deque[Departure] = field(default_factory=lambda: deque(maxlen=_REMEMBER_COUNT))
    vanished: list[Departure] = field(default_factory=list)
    dropped: Departure | None = None  # stands for all that `vanished` had no room for


def _stand_in(dropped: Departure, earlier: Departure | None, owner: str = "") -> Departure:
    """One vanished pod in the place of many, as late and as hard to trace as any of them.

    Its uid is new with each pod and for each owner, so that no approval covers what was not looked at.
    """
    both = (dropped, earlier or dropped)
    identity = PodIdentity("A pod that is no longer on record", uid=dropped.pod.metadata.uid + owner)
    placement = Placement("(unknown)", host_network=any(each.pod.spec.fixes_hostname for each in both))
    return Departure(PodSummary(identity, placement), max(each.at for each in both))


class PodTracker:
    """It records on standbys too, so that a new leader knows what the old one saw."""

    def __init__(
        self, pods: PartialInformer[PodSummary], owners: Informer[Any], wake: Callable[[ObjectKey], None]
    ) -> None:
        self._pods = pods
        self._owners = owners
        self._wake = wake
        self._followers: dict[str, dict[ObjectKey, _Follower]] = {}
        self._endings: dict[str, _Endings] = {}
        pods.subscribe(self._handle)
        pods.keep(self._matters, known=owners.synced)
        owners.subscribe(lambda change: self._review(change.latest.metadata.namespace))

    async def follow(self, key: ObjectKey, selector: Selector) -> None:
        """From now on, any change to a pod that matches wakes `key`.

        Raises `Blocked` while the cache may lack a pod of its namespace, which could then vanish unseen.
        """
        followers = self._followers.setdefault(key.namespace, {})
        if key not in followers or followers[key].selector != selector:
            follower = followers.setdefault(key, _Follower(selector))
            follower.selector = selector
            if dropped := self._endings.get(key.namespace, _Endings()).dropped:  # nothing says whose
                follower.dropped = _stand_in(dropped, None, f"/{key.name}")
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
        if endings := self._endings.get(namespace):
            endings.vanished = [each for each in endings.vanished if each.pod.metadata.uid not in uids]
        for follower in self._followers.get(namespace, {}).values():
            if follower.dropped and follower.dropped.pod.metadata.uid in uids:
                follower.dropped = None

    def watched(self, key: ObjectKey) -> Watched:
        """An exit is forgotten with its Lease. A pod that vanished is not: it may run for any time."""
        follower, since = self._followers[key.namespace][key], anyio.current_time() - _REMEMBER_SECONDS
        endings = self._endings.get(key.namespace, _Endings())
        ended = (*(each for each in endings.exits if each.at > since), *endings.vanished)
        departures = [each for each in ended if follower.wants(each.pod)]
        return Watched(
            [pod for pod in self._pods.in_namespace(key.namespace) if follower.wants(pod)],
            [*departures, follower.dropped] if follower.dropped else departures,
            follower.arrivals,
            self._pods.lists,
        )

    def _matters(self, namespace: str) -> bool:
        """A follower counts too: its owner may leave the shard and be back before its sweep is given up."""
        return namespace in self._followers or bool(self._owners.in_namespace(namespace))

    def _review(self, namespace: str) -> None:
        self._pods.review(namespace)
        if not self._matters(namespace):
            self._endings.pop(namespace, None)

    def _record(self, namespace: str, departure: Departure) -> None:
        endings, followers = (
            self._endings.setdefault(namespace, _Endings()),
            self._followers.get(namespace, {}),
        )
        (endings.exits if departure.pod.status.exited else endings.vanished).append(departure)
        if len(endings.vanished) <= _REMEMBER_COUNT:
            return
        unwanted = (d for d in endings.vanished if not any(each.wants(d.pod) for each in followers.values()))
        dropped = next(unwanted, endings.vanished[0])
        endings.vanished.remove(dropped)
        endings.dropped = _stand_in(dropped, endings.dropped)
        for key, follower in followers.items():
            if follower.wants(dropped.pod):
                follower.dropped = _stand_in(dropped, follower.dropped, f"/{key.name}")

    def _handle(self, change: Change[PodSummary]) -> None:
        old, new, namespace = change.old, change.new, change.latest.metadata.namespace
        same_pod = bool(old and new and old.metadata.uid == new.metadata.uid)  # a relist can skip a delete
        if old and not same_pod and old.spec.node_name and self._matters(namespace):
            self._record(namespace, Departure(old, anyio.current_time()))
        if change.initial:  # it was there before anyone could follow it
            return
        for key, follower in self._followers.get(namespace, {}).items():
            was, now = (bool(pod and follower.wants(pod)) for pod in (old, new))
            if new and now and not (was and same_pod):
                if len(follower.arrivals) == _REMEMBER_COUNT:
                    # No sweep under way can account for this one. They all go at once, so that it is rare.
                    follower.arrivals = (f"before-{new.metadata.uid}",)
                follower.arrivals += (new.metadata.uid,)
            if was or now:
                self._wake(key)
