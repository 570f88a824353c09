"""The part of a rotation controller that does not depend on the API that asks for it."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import anyio
from prometheus_client import Counter, Histogram

from service.api.meta import Json, Named, Object, ObjectKey
from service.api.workloads import PodSummary
from service.kube.errors import Conflict, KubeError
from service.kube.resources import PODS, SECRETS, Resource
from service.reconcilers.encryption.gate import Gate
from service.reconcilers.encryption.memory import Memory
from service.reconcilers.encryption.outcome import Outcome
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.report import Reporter
from service.reconcilers.encryption.slots import Slots
from service.reconcilers.encryption.store import KeyringStore
from service.reconcilers.encryption.subject import Subject
from service.reconcilers.encryption.survey import survey
from service.reconcilers.encryption.sweeper import Sweeper
from service.reconcilers.encryption.termination import TerminationChecker
from service.reconcilers.encryption.turn import Turn
from service.rotation.blockers import Blocked, Blocker, Reason
from service.rotation.keyring import Phase
from service.runtime.controller import Result
from service.runtime.manager import Manager
from service.runtime.queue import Priority
from service.watchers.informer import Change, Informer
from service.watchers.interests import Interests, asks_for_something_else
from service.watchers.pods import PodTracker

PROGRESS_SECONDS = 2.0
RESYNC_SECONDS = 3600.0
_SLOT_TIME = timedelta(minutes=30)  # a phase that takes longer stops counting toward the limit
_MIN_POLL, _MAX_POLL = 3.0, 30.0


@dataclass(frozen=True, slots=True)
class Limits:
    rotations: int
    sweep_concurrency: int
    sweep_total_concurrency: int
    key_id_poll_seconds: float


class Shared:
    """What all the engines of a process have in common."""

    def __init__(self, manager: Manager, limits: Limits) -> None:
        self.limits = limits
        self.slots = Slots(limits.rotations)
        swept = Counter(
            "planekeeper_swept_objects_total", "Objects that sweeps went through.", registry=manager.registry
        )
        self.durations = Histogram(
            "planekeeper_rotation_duration_seconds",
            "Time from a rotation's start to the end of its sweep.",
            buckets=(15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400),
            registry=manager.registry,
        )
        self.sweeper = Sweeper(limits.sweep_concurrency, limits.sweep_total_concurrency, swept.inc)
        manager.background("sweeper", self.sweeper.run)


class Engine:
    """Registers a controller for `owners`. Its `reconcile` reads the object, then calls `run` or `forget`."""

    def __init__(
        self,
        manager: Manager,
        shared: Shared,
        name: str,
        owners: Informer[Any],
        workloads: list[Resource],
        reconcile: Callable[[ObjectKey], Awaitable[Result]],
    ) -> None:
        self.limits, self.sweeper = shared.limits, shared.sweeper
        self.reporter = Reporter(manager, owners.resource, shared.durations)
        self._client, self._slots, self._owners = manager.client, shared.slots, owners
        self._memories: dict[ObjectKey, Memory] = {}

        pods = manager.informer(PODS, PodSummary)
        read = [manager.informer(resource, Named, metadata_only=True) for resource in (SECRETS, *workloads)]
        self._controller = manager.controller(name, reconcile, needs=[owners, pods, *read])
        self.wake: Callable[[ObjectKey], None] = self._controller.enqueue
        self.tracker = PodTracker(pods, self.wake, lambda namespace: bool(owners.in_namespace(namespace)))
        self.termination = TerminationChecker(manager.client, self.tracker)
        self._interests = Interests(self.wake)
        for informer in (owners, *read):
            self._interests.follow(informer)
        owners.subscribe(self._on_owner)

    def reader(self, key: ObjectKey) -> Reader:
        """What it reads wakes `key` when it changes, in place of what the last one read."""
        self._interests.forget(key)
        return Reader(
            self._client, key.namespace, lambda resource, name: self._interests.add(key, resource, name)
        )

    async def run(self, subject: Subject) -> Outcome:
        """The one exit path: whatever happened, slots, Events and metrics are settled here."""
        key = subject.object.key
        if key not in self._memories:
            first_poll = anyio.current_time() + random.uniform(0, self.limits.key_id_poll_seconds)
            self._memories[key] = Memory(Gate(self._client), first_poll)
        memory, outcome, failed = self._memories[key], Outcome(), False
        began = datetime.now(UTC).replace(microsecond=0)
        try:
            await self._take_turn(subject, memory, outcome)
        except Blocked as blocked:
            memory.drop_sweep()
            outcome.blockers = [blocked.blocker]
        except Conflict:
            raise
        except KubeError as error:
            outcome.blockers, failed = [Blocker(Reason.API_ERROR, str(error))], True
        memory.note(subject.object.metadata.generation, outcome.blockers)
        self._settle_slot(subject, outcome)
        outcome.result = Result(requeue=True) if failed else _next_run(outcome, memory, subject, began)
        self.reporter.report(subject, outcome)
        return outcome

    async def write_status(self, owner: Object, patch: Json) -> None:
        """Only if the owner is as it was read, so that a status never describes a spec it has not seen."""
        version = owner.metadata.resource_version
        written = await self._client.patch(
            self._owners.resource, *owner.key, patch, subresource="status", if_version=version
        )
        if memory := self._memories.get(owner.key):
            memory.status_version = written["metadata"]["resourceVersion"]

    def forget(self, key: ObjectKey) -> None:
        """The owner is gone. Its keys, config and workload stay as they are."""
        if memory := self._memories.pop(key, None):
            memory.drop_sweep()
        self._slots.release((self._owners.resource, key))
        self._interests.forget(key)
        self.tracker.forget(key)
        self.reporter.forget(key)

    def has_slot_for(self, subject: Subject) -> bool:
        return self._slots.has_room_for((subject.resource, subject.object.key))

    def take_slot(self, subject: Subject) -> None:
        self._slots.hold((subject.resource, subject.object.key))

    async def _take_turn(self, subject: Subject, memory: Memory, outcome: Outcome) -> None:
        key = subject.object.key
        swept = bool(memory.sweep and memory.sweep.whole)  # so that the reads that confirm it come after it

        def on_keyring(store: KeyringStore) -> None:
            outcome.before = outcome.ring = store.ring

        found = await survey(
            self.reader(key),
            subject,
            on_workload=lambda workload: self.tracker.follow(key, workload.spec.selector),
            on_keyring=on_keyring,
        )
        outcome.pods = found.pods
        await Turn(self, subject, found, memory, outcome, swept).take()
        if found.intent.schedule and outcome.ring:
            outcome.due = found.intent.schedule.due(outcome.ring)

    def _settle_slot(self, subject: Subject, outcome: Outcome) -> None:
        """A rotation that waits for a person, or has been stuck for long, leaves its slot to another."""
        key, ring = subject.object.key, outcome.ring
        reasons = {blocker.reason for blocker in outcome.blockers}
        parked = outcome.stall or reasons & {Reason.AWAITING_APPROVAL, Reason.PAUSED, Reason.SCALED_TO_ZERO}
        if Reason.AWAITING_SLOT in reasons:
            self._slots.wait((subject.resource, key), lambda: self.wake(key))
        elif (
            ring
            and ring.phase is not Phase.IDLE
            and not parked
            and datetime.now(UTC) - ring.phase_since < _SLOT_TIME
        ):
            self.take_slot(subject)
        else:
            self._slots.release((subject.resource, key))

    def _on_owner(self, change: Change[Any]) -> None:
        key = change.latest.key
        if asks_for_something_else(change):
            self._controller.enqueue(key, initial=change.initial)
        elif (
            key in self._memories
            and self._memories[key].status_version != change.latest.metadata.resource_version
        ):
            # Someone else wrote status, or this is our write and its reply has yet to arrive.
            self._controller.enqueue(key, initial=True)
        if change.new is None and not self._owners.in_namespace(key.namespace):
            self.tracker.forget_namespace(key.namespace)


def _next_run(outcome: Outcome, memory: Memory, subject: Subject, began: datetime) -> Result:
    """Watches wake us for what changes in the management cluster. What changes in a guest must be polled."""
    now, ring = datetime.now(UTC), outcome.ring
    if memory.sweep and not outcome.blockers:
        return Result(requeue_after=PROGRESS_SECONDS)
    if any(blocker.reason is Reason.AWAITING_SLOT for blocker in outcome.blockers):
        return Result(requeue_after=RESYNC_SECONDS, priority=Priority.ROUTINE)
    if not outcome.settled:
        waited = anyio.current_time() - memory.moved_at
        return Result(requeue_after=min(max(waited / 30, _MIN_POLL), _MAX_POLL), priority=Priority.ROUTINE)
    delays = [RESYNC_SECONDS * random.uniform(0.9, 1.1)]
    if ring and ring.kms_names() and subject.api_server.attestation == "Auto" and not subject.paused:
        delays.append(memory.next_poll - anyio.current_time())
    # Not `now`: the decision was made earlier and in whole seconds, so it may have just missed the time.
    if outcome.due and outcome.due > began:
        delays.append((outcome.due - now).total_seconds())
    return Result(requeue_after=max(min(delays), 1), priority=Priority.ROUTINE)
