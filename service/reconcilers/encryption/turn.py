"""One reconcile of one rotation: survey, decide, consult the gate if that matters, write."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import anyio
import structlog

from service.kube.client import FIELD_MANAGER
from service.kube.errors import ApiError, Conflict
from service.reconcilers.encryption.memory import Memory
from service.reconcilers.encryption.outcome import Outcome
from service.reconcilers.encryption.reload import NeedsBootstrap
from service.reconcilers.encryption.subject import Subject
from service.reconcilers.encryption.survey import Survey
from service.reconcilers.encryption.sweep import SweepPlan
from service.rotation.blockers import Blocked, Blocker, Reason
from service.rotation.gate import Evidence, Verdict, judge_objects
from service.rotation.keyring import Phase
from service.rotation.machine import Observed, Step, decide
from service.rotation.witness import Witness

if TYPE_CHECKING:
    from service.reconcilers.encryption.engine import Engine

log = structlog.get_logger()

WRITE_DRAIN_SECONDS = 60  # an apiserver's default --request-timeout
_KEY_ID_RETRY_SECONDS = 15


@dataclass(slots=True)
class Turn:
    engine: "Engine"
    subject: Subject
    found: Survey
    memory: Memory
    outcome: Outcome
    swept: bool  # a sweep had ended before the survey began

    async def take(self) -> None:
        found, memory, ring = self.found, self.memory, self.found.store.ring
        departures = await self.engine.termination.departures(
            found.workload, found.pods, ring.vanished if ring else (), found.intent.approvals
        )
        evidence = Evidence(found.workload, found.pods, found.expected, departures)
        draft = self._decide(evidence, Verdict())
        writes = draft.ring != ring or draft.deliver
        if self.subject.paused:
            memory.drop_sweep()
            self._conclude(draft, [] if draft.settled else [Blocker(Reason.PAUSED, "The rotation is paused")])
            return
        if ring:
            stored = found.delivery.render(ring)
            memory.reverts.observe(stored.name, carried=found.delivery.carries(stored))

        if writes or found.problem:
            memory.drop_sweep()
        self._check_sweep(evidence, Verdict())
        if memory.sweep and not self.swept:
            self._conclude(draft, judge_objects(evidence))  # asking the pods again can wait until it ends
        elif writes or draft.awaits_gate or self._poll_is_due():
            await self._advance(evidence, thorough=writes)
        else:
            self._conclude(draft, draft.blockers)

    async def _advance(self, evidence: Evidence, *, thorough: bool) -> None:
        found, memory = self.found, self.memory
        verdict = await memory.gate.check(evidence, found.guest, found.container["name"], thorough=thorough)
        interval = self.engine.limits.key_id_poll_seconds
        memory.next_poll = anyio.current_time() + (
            interval if verdict.open else min(interval, _KEY_ID_RETRY_SECONDS)
        )
        try:
            found.delivery.check(verdict, found.store.ring)
        except NeedsBootstrap as missing:
            await missing.create()
            raise
        self._check_sweep(evidence, verdict)
        step = self._decide(evidence, verdict)
        if step.ring.phase is not Phase.IDLE:
            self.engine.take_slot(self.subject)  # before anything is awaited, so that no other takes it too
        await self._write(step)
        if step.sweep and not memory.sweep:
            self._start_sweep(step, evidence, verdict)
        self._conclude(step, step.blockers)

    def _decide(self, evidence: Evidence, verdict: Verdict) -> Step:
        found = self.found
        seen = Observed(
            now=datetime.now(UTC).replace(microsecond=0),
            configs=found.configs,
            carries=found.delivery.carries,
            verdict=verdict,
            swept=self.swept and self.memory.sweep is not None,
            may_start=self.engine.has_slot_for(self.subject),
            scaled_to_zero=found.workload.spec.replicas == 0,
            vanished=evidence.departures.untraceable,
            opaque_pods=found.expected.annotations is None,
            target_version=found.target_version,
        )
        return decide(found.intent, found.store.ring, seen, found.delivery.render)

    async def _write(self, step: Step) -> None:
        delivery, store, reverts = self.found.delivery, self.found.store, self.memory.reverts
        deliver = delivery.prepare(step.revision) if step.deliver else None
        if step.opened:
            # Before the keyring forgets the old configs. Left behind, they would be adopted again.
            await delivery.settle()
        if deliver:
            reverts.delivered = ""
        if step.ring != store.ring:
            self.memory.drop_sweep()
            if store.ring and not delivery.carries(delivery.render(store.ring)):
                # Where two controllers overlap, the other may have delivered since we read the target.
                # Taking its step back would be safe, but the two could go on doing so for ever.
                await delivery.confirm_target()
            await store.write(step.ring)
            self.outcome.ring = step.ring
        if deliver is None:
            await delivery.nudge(self.found.pods)
            return
        if reverts.repeated and delivery.target:
            raise Blocked(
                Reason.REPEATEDLY_REVERTED,
                f"{delivery.target.last_writer(FIELD_MANAGER)} keeps reverting {delivery.target.name}; "
                "make it leave our fields alone, or use Reload delivery",
            )
        try:
            await deliver()
        except ApiError as error:
            if isinstance(error, Conflict) or error.code not in (400, 403, 422):
                raise
            raise Blocked(
                Reason.DELIVERY_REJECTED, f"Revision {step.revision.name} was refused: {error}"
            ) from None
        reverts.delivered = step.revision.name
        log.info("revision delivered", revision=step.revision.name, phase=step.ring.phase)

    def _witness(self, evidence: Evidence, verdict: Verdict) -> Witness:
        found = self.found
        target = found.target_version or found.delivery.config_hash
        arrivals = self.engine.tracker.arrivals(self.subject.object.key)
        return Witness.of(evidence, verdict, target, found.store.version, arrivals)

    def _check_sweep(self, evidence: Evidence, verdict: Verdict) -> None:
        running = self.memory.sweep
        if running is None:
            return
        expired = running.ended_at is not None and not running.fresh
        outdated = running.is_outdated_by(self.found.guest)
        if expired or outdated or self._witness(evidence, verdict).voids(running.witness):
            log.info("sweep void")
            self.memory.drop_sweep()

    def _start_sweep(self, step: Step, evidence: Evidence, verdict: Verdict) -> None:
        guest, expected = self.found.guest, self.found.expected
        assert guest is not None  # the gate is open
        plan = SweepPlan(
            guest,
            servers=[guest.url_of(pod) for pod in evidence.active]
            if expected.attest
            else [guest.credentials.server],
            patterns=step.ring.swept_patterns(),
            delay=WRITE_DRAIN_SECONDS if expected.annotations is None else 0,
        )
        key, wake = self.subject.object.key, self.engine.wake
        self.memory.sweep = self.engine.sweeper.start(
            plan, self._witness(evidence, verdict), lambda: wake(key)
        )

    def _poll_is_due(self) -> bool:
        expected = self.found.expected
        return expected.attest and bool(expected.kms_names) and anyio.current_time() >= self.memory.next_poll

    def _conclude(self, step: Step, blockers: Sequence[Blocker]) -> None:
        outcome, problem, running = self.outcome, self.found.problem, self.memory.sweep
        outcome.settled = step.settled and not problem
        outcome.blockers = [
            *([problem] if problem else []),
            *(running.sweep.blockers if running else []),
            *blockers,
        ]
        outcome.progress = running.sweep.progress if running else None
