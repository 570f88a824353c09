import dataclasses
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import anyio
import msgspec
import structlog

from service import documents
from service.api.meta import Json, Object, ObjectKey
from service.api.policyset import SET_LABEL, Counts, EncryptionPolicySet, Labelled, RawPolicy, SetStatus
from service.fleet import tenants, waves
from service.fleet.templates import Template, Write
from service.fleet.waves import Decision, Health, Reason, Rejection
from service.kube.client import JSON_PATCH
from service.kube.errors import ApiError, Conflict
from service.kube.resources import ENCRYPTION_POLICIES, ENCRYPTION_POLICY_SETS, NAMESPACES, SECRETS, WORKLOADS
from service.reconcilers.encryption.store import KEYRING_LABEL, keyring_name
from service.runtime.controller import Result
from service.runtime.manager import Manager
from service.runtime.metrics import Family, Sample
from service.runtime.queue import Priority
from service.watchers.informer import Change
from service.watchers.interests import asks_for_something_else

NAME = "encryptionpolicyset"

READY = Family("planekeeper_set_ready", "1 if every policy of the set has the template and is Ready.")
HALTED = Family("planekeeper_set_halted", "1 if more policies are stalled than maxStalled allows.")
WAVE = Family("planekeeper_set_wave", "The number of the latest wave that was opened.")
WORKLOAD_COUNTS = Family("planekeeper_set_workloads", "Workloads that the set matches, by state.")

_RESYNC_SECONDS = 600.0
_RETRY_SECONDS = 3.0
_WRITING_SHARE = 0.6  # of a run's time limit. Each further run that a wave takes lists the fleet again
# A run goes through the whole fleet, so changes gather for a time that grows with it. The share of a core
# that they take then does not.
_SECONDS_PER_TENANT = 0.001

log = structlog.get_logger()


def register(manager: Manager, *, sees_keyrings: bool) -> None:
    """With no right to list Secrets, it takes a rebuilt tenant for one that has never had a keyring."""
    _Reconciler(manager, sees_keyrings=sees_keyrings)


class _Reconciler:
    def __init__(self, manager: Manager, *, sees_keyrings: bool) -> None:
        self._manager, self._client = manager, manager.client
        self._ours = manager.shard_informer(ENCRYPTION_POLICY_SETS, EncryptionPolicySet)
        # Of every shard: they decide whose a workload is.
        self._sets = manager.informer(ENCRYPTION_POLICY_SETS, EncryptionPolicySet)
        self._policies = manager.informer(ENCRYPTION_POLICIES, RawPolicy)
        self._namespaces = manager.informer(NAMESPACES, Labelled, metadata_only=True)
        self._workloads = {
            kind: manager.informer(resource, Labelled, metadata_only=True)
            for kind, resource in WORKLOADS.items()
            if kind in ("Deployment", "StatefulSet")
        }
        self._keyrings = (
            manager.informer(SECRETS, Labelled, labels=f"{KEYRING_LABEL}=true", metadata_only=True)
            if sees_keyrings
            else None
        )
        self._shard_labels = _label_names(manager.settings.label_selector)
        # After a restart, the same write is simply rejected again.
        self._rejections: dict[ObjectKey, dict[ObjectKey, Rejection]] = {}
        self._stalls = Counter[str]()  # by set, the policies that have stalled since its last list
        self._in_mid_wave: set[ObjectKey] = set()  # the sets whose last run had policies to write
        self._gathering: dict[ObjectKey, float] = {}

        labelled = [self._namespaces, *self._workloads.values()]
        labelled += [] if self._keyrings is None else [self._keyrings]
        self._controller = manager.controller(
            NAME, self._reconcile, needs=[self._ours, self._sets, self._policies, *labelled]
        )
        for sets in {self._ours, self._sets}:
            sets.subscribe(self._on_set)
        self._policies.subscribe(self._on_policy)
        for informer in labelled:
            informer.subscribe(self._on_labelled)

    def _wake_soon(self, key: ObjectKey) -> None:
        self._controller.enqueue_after(key, self._gathering.get(key, 0))

    def _on_set(self, change: Change[EncryptionPolicySet]) -> None:
        if asks_for_something_else(change):
            for each in (change.latest, *self._ours):
                self._controller.enqueue(each.key)

    def _on_labelled(self, change: Change[Labelled]) -> None:
        def selectable(each: Labelled | None) -> object:
            return each and (each.metadata.labels, each.metadata.deletion_timestamp)

        for each in self._ours if selectable(change.old) != selectable(change.new) else ():
            self._wake_soon(each.key)
            if change.new and not change.initial:
                self._controller.enqueue(
                    ObjectKey(change.new.metadata.namespace or change.new.name, each.name)
                )

    def _on_policy(self, change: Change[RawPolicy]) -> None:
        old, new = change.old, change.new
        if not new:  # as to change an immutable field: what was rejected then may be accepted now
            for rejections in self._rejections.values():
                rejections.pop(change.latest.key, None)
        if not (old and new) or asks_for_something_else(change):
            for each in self._ours:
                self._wake_soon(each.key)
        elif maker := new.metadata.labels.get(SET_LABEL):
            was, now = waves.health(old), waves.health(new)
            if now[0] is Health.STALLED and was[0] is not Health.STALLED:
                self._stalls[maker] += 1
            if now != was:
                self._wake_soon(ObjectKey("", maker))

    async def _reconcile(self, key: ObjectKey) -> Result:
        """A key with a namespace stands for that set's part in that namespace."""
        if key.namespace:
            await self._welcome(key.namespace, key.name)
            return Result()
        # Read afresh: its status says how far the waves may go.
        owner = self._ours.get(key) and await self._client.find(
            ENCRYPTION_POLICY_SETS, *key, EncryptionPolicySet
        )
        if not owner or owner.metadata.deletion_timestamp:
            self._rejections.pop(key, None)
            self._gathering.pop(key, None)
            self._in_mid_wave.discard(key)
            self._stalls.pop(key.name, None)
            self._manager.object_metrics.forget(NAME, key)
            return Result()

        template = Template(owner, self._shard_labels)
        decision = None if key in self._in_mid_wave else self._decide(owner, template, list(self._policies))
        if not decision or _moves(owner, decision):
            # A cache may lack our last writes, or a stall. It neither moves the waves nor picks a tenant.
            self._stalls.pop(key.name, None)
            decision = self._decide(owner, template, await self._list_policies())
        (self._in_mid_wave.add if decision.writes else self._in_mid_wave.discard)(key)

        # No tenant is in two of these, so one decision serves them all. The next run tells of the writes.
        kinds = sum(map(bool, (decision.revocations, decision.arrivals, decision.writes)))
        seconds = _WRITING_SHARE * self._controller.timeout / max(1, kinds)
        await self._revoke_some(owner, decision.revocations, seconds)
        await self._write_some(owner, template, decision.arrivals, seconds, tolerated=None)
        owner = await self._store(owner, decision)
        tolerated = max(0, owner.spec.max_stalled - (decision.status.counts or Counts()).stalled)
        await self._write_some(owner, template, decision.writes, seconds, tolerated)

        if decision.writes:
            return Result(requeue_after=0)
        if decision.revocations or decision.arrivals:
            return Result(requeue_after=_RETRY_SECONDS)
        if decision.wake_at:
            return Result(requeue_after=(decision.wake_at - datetime.now(UTC)).total_seconds())
        return Result(requeue_after=_RESYNC_SECONDS, priority=Priority.ROUTINE)

    async def _welcome(self, namespace: str, name: str) -> None:
        """A new workload's pods are about to start, so its policy waits for no run through the fleet."""
        owner, around = self._ours.get(ObjectKey("", name)), self._namespaces.get(ObjectKey("", namespace))
        if not (owner and around) or owner.metadata.deletion_timestamp:
            return
        workloads = {kind: informer.in_namespace(namespace) for kind, informer in self._workloads.items()}
        policies = self._policies.in_namespace(namespace)
        for tenant in tenants.select(
            owner, self._sets, [around], workloads, policies, self._has_keyring
        ).tenants:
            if not tenant.policy and waves.is_new(tenant, datetime.now(UTC)):
                with suppress(ApiError):  # that run tries again, and reports it
                    await self._write(Template(owner, self._shard_labels).welcome(tenant))
                    log.info("policy written", policy=str(tenant.key))

    def _decide(
        self, owner: EncryptionPolicySet, template: Template, policies: Sequence[RawPolicy]
    ) -> Decision:
        fleet = tenants.select(
            owner, self._sets, self._namespaces, self._workloads, policies, self._has_keyring
        )
        self._gathering[owner.key] = _SECONDS_PER_TENANT * max(len(fleet.tenants), len(policies))
        known, present = self._rejections.get(owner.key, {}), {tenant.key for tenant in fleet.tenants}
        rejections = self._rejections[owner.key] = {key: known[key] for key in known.keys() & present}
        watched = self._manager.settings.namespaces
        return waves.decide(owner, template, fleet, rejections, datetime.now(UTC), watched)

    def _has_keyring(self, kind: str, workload: ObjectKey) -> bool:
        secret = ObjectKey(workload.namespace, keyring_name(kind, workload.name))
        return self._keyrings is not None and self._keyrings.get(secret) is not None

    async def _list_policies(self) -> list[RawPolicy]:
        return [
            policy
            for namespace in self._manager.settings.namespaces or [""]
            async for policy in self._client.each(ENCRYPTION_POLICIES, namespace, RawPolicy)
        ]

    async def _revoke_some(self, owner: EncryptionPolicySet, writes: Sequence[Write], seconds: float) -> None:
        """In no fixed order, so that those that keep failing cannot use up the time of the rest."""
        deadline = anyio.current_time() + seconds
        for write in random.sample(writes, len(writes)):
            key = write.tenant.key
            try:
                await self._write(write)
                log.info("keys revoked", policy=str(key))
            except Conflict:
                pass
            except ApiError as error:
                message = f"Policy {key} has not taken the template's revokedKeys: {error.cause}"
                self._manager.events.warning(ENCRYPTION_POLICY_SETS, owner, "RevocationRejected", message)
            if anyio.current_time() > deadline:
                return

    async def _write_some(
        self,
        owner: EncryptionPolicySet,
        template: Template,
        writes: Sequence[Write],
        seconds: float,
        tolerated: int | None,
    ) -> None:
        """It stops once more than `tolerated` policies have stalled meanwhile, or the set has changed."""
        rejections = self._rejections[owner.key]
        deadline = anyio.current_time() + seconds
        for write in writes:
            latest = self._ours.get(owner.key)
            edited = not latest or latest.metadata.generation > owner.metadata.generation
            may_halt = tolerated is not None and self._stalls[owner.name] > tolerated
            if may_halt or edited or anyio.current_time() > deadline:
                return
            key, why = write.tenant.key, ""
            try:
                written = documents.convert(await self._write(write), RawPolicy)
                log.info("policy written", policy=str(key), revision=template.revision)
                if changed := template.edited(dataclasses.replace(write.tenant, policy=written)):
                    why = f"Admission changes the policy's {', '.join(changed)}; make the template agree"
            except Conflict:
                pass  # a busy policy must not keep the rest waiting. The next run has it afresh
            except ApiError as error:
                if error.code not in (400, 403, 413, 422, 500):  # 500: a webhook that does not answer
                    raise
                why = f"The apiserver rejects the policy: {error.cause}"
            earlier = rejections.pop(key, None)
            if why:
                rejections[key] = Rejection(template.revision, why, datetime.now(UTC))
            if why and tolerated is not None and not (earlier and earlier.revision == template.revision):
                return  # it may halt the waves

    async def _write(self, write: Write) -> Json:
        policy, (namespace, name) = write.tenant.policy, write.tenant.key
        if policy is None:
            metadata = {"name": name, "labels": write.labels, "annotations": write.annotations}
            body = {"metadata": metadata, "spec": write.spec}
            return await self._client.create(ENCRYPTION_POLICIES, namespace, body)
        fields = {"metadata/labels": write.labels, "metadata/annotations": write.annotations}
        patch = _replacing(policy, fields | {"spec": write.spec})
        return await self._client.patch(ENCRYPTION_POLICIES, namespace, name, patch, kind=JSON_PATCH)

    async def _store(self, owner: EncryptionPolicySet, decision: Decision) -> EncryptionPolicySet:
        """The one exit path for status, Events and metrics."""
        before, status = owner.status, decision.status
        if status != before:
            patch = _replacing(owner, {"status": msgspec.to_builtins(status)})
            written = await self._client.patch(
                ENCRYPTION_POLICY_SETS, *owner.key, patch, kind=JSON_PATCH, subresource="status"
            )
            owner = documents.convert(written, EncryptionPolicySet)
            self._announce(owner, before, decision.reason)
        self._manager.object_metrics.set(NAME, owner.key, _samples(decision))
        return owner

    def _announce(self, owner: EncryptionPolicySet, before: SetStatus, reason: Reason) -> None:
        events, status = self._manager.events, owner.status
        if (wave := status.wave) and _progress(status)[:2] != _progress(before)[:2]:
            message = (
                f"Wave {wave.number} of {wave.count} takes revision {status.revision} to {wave.size} in all"
            )
            events.normal(ENCRYPTION_POLICY_SETS, owner, "WaveOpened", message)
        ready, earlier = status.condition("Ready"), before.condition("Ready")
        if ready and reason is not Reason.IN_PROGRESS and not (earlier and earlier.reason == reason):
            emit = events.warning if reason.stalls else events.normal
            emit(ENCRYPTION_POLICY_SETS, owner, reason, ready.message)


def _moves(owner: EncryptionPolicySet, decision: Decision) -> bool:
    return bool(decision.writes or decision.revocations) or _progress(decision.status) != _progress(
        owner.status
    )


def _progress(status: SetStatus) -> tuple[str, int, str]:
    return status.revision, status.wave.size if status.wave else 0, status.settled_revision


def _replacing(read: Object, fields: Mapping[str, object]) -> list[Json]:
    """A JSON patch that sets each field whole, and is a Conflict if the object has changed since."""
    values = {"metadata/resourceVersion": read.metadata.resource_version, **fields}
    return [{"op": "add", "path": f"/{path}", "value": value} for path, value in values.items()]


def _label_names(selector: str) -> list[str]:
    return re.findall(r"(?:^|,)[ !]*([\w./-]+)", re.sub(r"\(.*?\)", "", selector))


def _samples(decision: Decision) -> Iterator[Sample]:
    kind, counts = {"kind": ENCRYPTION_POLICY_SETS.kind}, decision.status.counts or Counts()
    yield Sample(READY, decision.reason is Reason.UP_TO_DATE, kind)
    yield Sample(HALTED, decision.reason is Reason.HALTED, kind)
    if wave := decision.status.wave:
        yield Sample(WAVE, wave.number, kind)
    for state, count in {
        "ready": counts.ready,
        "working": counts.updated - counts.ready - counts.held - counts.stalled,
        "held": counts.held,
        "stalled": counts.stalled,
        "outdated": counts.total - counts.updated,
        "skipped": counts.skipped,
    }.items():
        yield Sample(WORKLOAD_COUNTS, count, kind | {"state": state})
