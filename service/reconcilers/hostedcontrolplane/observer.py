"""Observe mode: holds someone else's rotation to our gate. It writes nothing but Events and metrics."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import anyio

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import Json, Object, ObjectKey
from service.api.policy import approvals
from service.api.workloads import Pod, Workload
from service.guest.access import Guest
from service.guest.questions import identity_leases
from service.hypershift.rendering import HASH_ANNOTATION
from service.hypershift.sightings import Server, Sighting, left_behind
from service.keys import config
from service.keys.revision import short
from service.kube.client import connect
from service.kube.resources import DEPLOYMENTS, HOSTED_CONTROL_PLANES
from service.reconcilers.encryption.cluster import Cluster
from service.reconcilers.encryption.engine import RESYNC_SECONDS, Engine
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.report import BLOCKERS
from service.reconcilers.encryption.sources import apiserver_container, config_in_template
from service.reconcilers.hostedcontrolplane.subject import API_SERVER
from service.rotation import gate, ghosts
from service.rotation.actions import AskPods
from service.rotation.gate import Evidence, Expectation, Verdict
from service.rotation.ghosts import GHOST_SECONDS, Departures, Orphan
from service.runtime.controller import Result
from service.runtime.manager import Manager
from service.runtime.metrics import Family, Sample
from service.runtime.queue import Priority

SERVING = Family("planekeeper_serving_configs", "Distinct encryption configs that apiservers are serving.")
PREMATURE = Family(
    "planekeeper_premature_config_changes_total", "Config changes made while the gate was shut."
)

_SOURCE = "observer"
_POLL_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class _Delivered:
    workload: Workload
    container: Json
    config_hash: str  # empty if there is no config


@dataclass(frozen=True, slots=True)
class _Suspicion:
    """Identity Leases that had no pod just after a change. One that is renewed proves a ghost."""

    config_hash: str
    renewals: dict[str, str]  # by hostname
    until: float


@dataclass(slots=True)
class _Record:
    uid: str
    orphans: tuple[Orphan, ...] = ()
    last: Sighting | None = None
    premature: int = 0
    suspicions: list[_Suspicion] = field(default_factory=list)


class Observer:
    def __init__(self, manager: Manager, engine: Engine) -> None:
        self._client, self._events, self._metrics = manager.client, manager.events, manager.object_metrics
        self._engine = engine
        self._records: dict[ObjectKey, _Record] = {}

    def forget(self, key: ObjectKey) -> None:
        self._records.pop(key, None)
        self._metrics.forget(_SOURCE, key)

    async def look(self, plane: Object) -> Result:
        record = self._records.get(plane.key)
        if record is None or record.uid != plane.metadata.uid:
            record = self._records[plane.key] = _Record(plane.metadata.uid)
        serving = None
        try:
            blockers = await self._look(plane, record)
            if blockers is None:
                return Result(requeue=True)
            serving = len(record.last.serving) if record.last else None
        except Blocked as blocked:
            blockers = [blocked.blocker]
        for blocker in blockers:
            if blocker.reason.stalls:
                self._events.warning(HOSTED_CONTROL_PLANES, plane, blocker.reason, blocker.message)
        self._metrics.set(_SOURCE, plane.key, _samples(serving, record.premature, blockers))
        delay = _POLL_SECONDS if blockers or record.suspicions else RESYNC_SECONDS * random.uniform(0.9, 1.1)
        return Result(requeue_after=delay, priority=Priority.ROUTINE)

    async def _look(self, plane: Object, record: _Record) -> list[Blocker] | None:
        """What shuts the gate. None if the config changed meanwhile: then what came first is unknown."""
        reader = self._engine.reader(plane.key)
        delivered = await _delivered(reader)
        workload = delivered.workload
        await self._engine.tracker.follow(plane.key, workload.spec.selector)
        pods, cluster, problems = await reader.pods(workload), Cluster(reader), []
        try:
            await cluster.reach(API_SERVER, delivered.container)
        except Blocked as blocked:  # the pods' annotations still tell most of it
            problems.append(blocked.blocker)

        annotated = HASH_ANNOTATION in workload.spec.template.metadata.annotations
        expected = Expectation(
            delivered.config_hash, {HASH_ANNOTATION: delivered.config_hash} if annotated else {}
        )
        watched = self._engine.tracker.watched(plane.key)
        departures = Departures.of(workload, pods, watched, anyio.current_time(), approvals=approvals(plane))
        evidence = Evidence(workload, pods, expected, departures)
        running = [pod for pod in evidence.active if pod.status.pod_ip and pod.runs(API_SERVER.container)]
        answers = await cluster.ask(
            AskPods(running, not gate.judge_objects(evidence), thorough=False), workload
        )
        problems += [answers.refusal] if answers.refusal else []
        leases = answers.leases
        if not isinstance(leases, str):
            leases, record.orphans = ghosts.timed(leases, evidence.active, record.orphans, answers.leases_at)
        verdict = gate.judge(
            replace(evidence, attestations=answers.attestations, leases=leases, pods_after=answers.pods_after)
        )
        if (await _delivered(reader)).config_hash != delivered.config_hash:
            return None

        before, record.last = record.last, _sighting(delivered.config_hash, pods, verdict, record.last)
        advanced = before is not None and before.config != delivered.config_hash
        if before and (servers := left_behind(before, record.last)):
            self._raise(plane, record, delivered.config_hash, ", ".join(map(_describe, servers)))
            advanced = False
        if cluster.guest and not answers.refusal and (advanced or record.suspicions):
            await self._look_for_ghosts(plane, record, cluster.guest, evidence, advanced=advanced)
        # Pods that run with no config have none to report.
        expected_here = (
            () if delivered.config_hash or any(verdict.loaded.values()) else (Reason.CONFIG_NOT_LOADED,)
        )
        return [*problems, *(blocker for blocker in verdict.blockers if blocker.reason not in expected_here)]

    async def _look_for_ghosts(
        self, plane: Object, record: _Record, guest: Guest, evidence: Evidence, *, advanced: bool
    ) -> None:
        """A dead apiserver's Lease stays for an hour, so one with no pod proves nothing until it moves."""
        now = anyio.current_time()
        suspicions, record.suspicions = record.suspicions, [s for s in record.suspicions if s.until > now]
        pod = next((pod for pod in evidence.active if pod.ready and pod.status.pod_ip), None)
        if pod is None or evidence.workload.reuses_hostnames:
            return
        async with connect(guest.credentials, guest.options) as client:
            leases = await identity_leases(client.at(guest.url_of(pod)))
        if isinstance(leases, str):
            return
        renewals = {lease.hostname: lease.renew_time for lease in leases}
        for suspicion in suspicions:
            if alive := [name for name, at in suspicion.renewals.items() if renewals.get(name, at) != at]:
                record.suspicions = [each for each in record.suspicions if each is not suspicion]
                self._raise(plane, record, suspicion.config_hash, f"{alive[0]} was running with no pod")
        if advanced:
            pods = (*evidence.pods, *await Reader(self._client, plane.key.namespace).pods(evidence.workload))
            accounted_for = {pod.hostname for pod in pods} | evidence.departures.exited
            if orphans := {name: at for name, at in renewals.items() if name and name not in accounted_for}:
                record.suspicions.append(
                    _Suspicion(evidence.expected.config_hash, orphans, now + GHOST_SECONDS)
                )

    def _raise(self, plane: Object, record: _Record, config_hash: str, why: str) -> None:
        record.premature += 1
        message = (
            f"The encryption config changed to {short(config_hash) or 'none'} while {why}; "
            "keep every old key until a sweep under one config has finished"
        )
        self._events.warning(HOSTED_CONTROL_PLANES, plane, "PrematureConfigChange", message)


async def _delivered(reader: Reader) -> _Delivered:
    workload = await reader.find(DEPLOYMENTS, API_SERVER.name, Workload)
    if workload is None:
        raise Blocked(Reason.WORKLOAD_NOT_FOUND, f"Deployment {API_SERVER.name} does not exist")
    container = await apiserver_container(reader, workload, API_SERVER.container)
    file, content = await config_in_template(reader, workload, container) or (None, None)
    if file and content is None:
        raise Blocked(
            Reason.SECRET_NOT_FOUND, f"The config of {workload}, {file.key} in {file.secret}, is missing"
        )
    return _Delivered(workload, container, "" if content is None else config.digest(content))


def _sighting(config_hash: str, pods: Sequence[Pod], verdict: Verdict, last: Sighting | None) -> Sighting:
    def server(pod: Pod) -> Server:
        earlier = last.servers.get(pod.metadata.uid) if last and not pod.restarts else None
        guess = earlier.config if earlier else pod.metadata.annotations.get(HASH_ANNOTATION)
        return Server(pod.name, verdict.loaded.get(pod.name, guess), pod.terminating)

    running = (pod for pod in pods if not pod.status.finished and pod.runs(API_SERVER.container))
    return Sighting(config_hash, {pod.metadata.uid: server(pod) for pod in running})


def _describe(server: Server) -> str:
    state = "terminating" if server.terminating else "serving"
    return f"{server.name} was still {state}" + (
        f" on config {short(server.config)}" if server.config else ""
    )


def _samples(serving: int | None, premature: int, blockers: Sequence[Blocker]) -> Iterator[Sample]:
    kind = {"kind": HOSTED_CONTROL_PLANES.kind}
    yield Sample(PREMATURE, premature, kind)
    if serving is not None:
        yield Sample(SERVING, serving, kind)
    reasons = [blocker.reason.value for blocker in blockers]
    for reason in dict.fromkeys(reasons):
        yield Sample(BLOCKERS, reasons.count(reason), kind | {"reason": reason})
