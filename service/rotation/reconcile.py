"""One reconcile of one rotation, with no I/O.

A snapshot, the memory and the time go in; the next memory, the actions and the status come out. The
controller, `plan` and the model check all call this, and differ only in what they do with the actions.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from service.api.meta import FIELD_MANAGER
from service.rotation import gate, ghosts, machine, pacing, sweeps, versions
from service.rotation.actions import (
    Action,
    AskPods,
    CancelSweep,
    Cause,
    Failure,
    PatchWorkload,
    StartSweep,
    StoreKeyring,
    TakeSlot,
)
from service.rotation.adoption import Server
from service.rotation.blockers import Blocked, Blocker, Reason
from service.rotation.delivery import Delivery
from service.rotation.gate import Evidence, Expectation, Mode, Verdict
from service.rotation.ghosts import Departures
from service.rotation.intent import Intent
from service.rotation.keyring import Keyring, Phase
from service.rotation.keys import Entropy, Key
from service.rotation.machine import Observed, Step
from service.rotation.memory import Memory, Rejection
from service.rotation.revision import Revision, short
from service.rotation.snapshot import Answers, Now, Replicas, Snapshot
from service.rotation.status import Announced, Notice, Status

WRITE_DRAIN_SECONDS = 60  # an apiserver's default --request-timeout
_KEY_ID_RETRY_SECONDS = 15
_REJECTION_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Decision:
    """`memory` and `status` hold once every action is done. If one fails, `cut_short` gives the true ones."""

    memory: Memory
    actions: Sequence[Action]
    status: Status
    requeue: pacing.Requeue
    seen: Observed | None = None  # what the state machine was told, from which `plan` looks ahead
    revision: Revision | None = None  # the one that the actions deliver
    stale: bool = False  # a write met a newer object, so of the status only the notices are worth telling


def reconcile(
    snapshot: Snapshot, memory: Memory, now: Now, entropy: Entropy = os.urandom
) -> Decision | AskPods:
    if snapshot.problem or not (snapshot.replicas and snapshot.delivery and snapshot.intent):
        return _Reconcile(snapshot, memory, now, entropy).blocked(snapshot.problem)
    return _Rotation(
        snapshot, memory, now, entropy, snapshot.replicas, snapshot.delivery, snapshot.intent
    ).decide()


def cut_short(
    snapshot: Snapshot, before: Memory, now: Now, decision: Decision, done: int, failure: Failure
) -> Decision:
    """What holds if the first `done` actions were performed, and the next one failed."""
    performed, failed = decision.actions[:done], decision.actions[done]
    memory = replace(decision.memory, announced=before.announced)
    if not any(isinstance(action, CancelSweep) for action in performed):
        memory = replace(memory, sweep=before.sweep)  # the next reconcile judges it again
    blocker = Blocker(Reason.API_ERROR, failure.message)
    if revision := decision.revision:
        memory = replace(memory, reverts=replace(memory.reverts, delivered=""))
        if failure.cause is Cause.REJECTED and not isinstance(failed, StoreKeyring):
            blocker = Blocker(Reason.DELIVERY_REJECTED, f"The new revision was refused: {failure.message}")
            if isinstance(failed, PatchWorkload) and failed.if_version is None:
                memory = replace(memory, rejection=Rejection(revision.encoded_plugins, blocker, now.clock))
    stored = (action.ring for action in performed if isinstance(action, StoreKeyring))
    status = replace(
        decision.status, ring=next(stored, snapshot.ring), settled=False, blockers=[blocker], notices=()
    )
    result = _concluded(snapshot, memory, now, performed, status)
    retry = blocker.reason is Reason.API_ERROR or memory.rejection != decision.memory.rejection
    return replace(
        result, requeue=pacing.RETRY if retry else result.requeue, stale=failure.cause is Cause.CONFLICT
    )


def _concluded(
    snapshot: Snapshot, memory: Memory, now: Now, actions: Sequence[Action], status: Status
) -> Decision:
    if status.ring:
        news = (memory.announced or Announced.of(snapshot.ring)).news(status.ring)
        status = replace(status, notices=[*status.notices, *news])
        memory = replace(memory, announced=Announced.of(status.ring))
    if (waiting_for := hash((snapshot.request.generation, *status.blockers))) != memory.waiting_for:
        memory = replace(memory, waiting_for=waiting_for, waiting_since=now.clock)
    return Decision(memory, actions, status, pacing.next_run(status, memory, snapshot.request, now))


class _Reconcile:
    """What is decided even if the snapshot is not whole."""

    def __init__(self, snapshot: Snapshot, memory: Memory, now: Now, entropy: Entropy) -> None:
        self.snapshot, self.memory, self.now, self.entropy = snapshot, memory, now, entropy
        self.request, self.ring = snapshot.request, snapshot.ring
        self.actions: list[Action] = []
        self.notices: list[Notice] = []
        self.sweep = snapshot.sweep
        if not (self.sweep and memory.sweep):
            self.cancel_sweep()

    def blocked(self, blocker: Blocker | None) -> Decision:
        """A sweep outlasts a failed read. Whether it still counts is judged once reads work again."""
        if self.request.paused or (blocker and blocker.reason.stalls):
            self.cancel_sweep()
        return self.conclude(Status(self.ring, blockers=[blocker] if blocker else []))

    def cancel_sweep(self, why: str = "") -> None:
        self.actions += [CancelSweep(why)] if self.sweep else []
        self.sweep, self.memory = None, replace(self.memory, sweep=None)

    def departures(self) -> Departures:
        noted = (*(self.ring.vanished if self.ring else ()), *self.request.vanished)
        approvals, replicas = self.request.approvals, self.snapshot.replicas
        if replicas is None:
            return Departures(
                untraceable=tuple(pod for pod in dict.fromkeys(noted) if pod.uid not in approvals)
            )
        return Departures.of(
            replicas.workload,
            replicas.pods,
            replicas.watched,
            self.now.clock,
            noted=noted,
            approvals=approvals,
            leaseless=bool(self.memory.leaseless),
        )

    def conclude(self, status: Status) -> Decision:
        replicas, intent, ring = self.snapshot.replicas, self.snapshot.intent, status.ring
        if pod := self.memory.leaseless:
            message = (
                f"{pod} has no identity Lease, so an apiserver that outlives its pod cannot be seen; "
                "a pod that vanishes will need approval"
            )
            self.notices.append(Notice("NoIdentityLease", message, warning=True))
        status = replace(
            status,
            due=intent.schedule.due(ring) if intent and intent.schedule and ring else None,
            vanished=self.departures().untraceable,
            terminating=tuple(p.metadata.uid for p in (replicas.pods if replicas else ()) if p.terminating),
            notices=self.notices,
        )
        return _concluded(self.snapshot, self.memory, self.now, self.actions, status)


class _Rotation(_Reconcile):
    def __init__(
        self,
        snapshot: Snapshot,
        memory: Memory,
        now: Now,
        entropy: Entropy,
        replicas: Replicas,
        delivery: Delivery,
        intent: Intent,
    ) -> None:
        super().__init__(snapshot, memory, now, entropy)
        self.replicas, self.delivery, self.intent = replicas, delivery, intent
        self.evidence = self._evidence()
        self.verdict = Verdict() if snapshot.answers is None else gate.judge(self.evidence)
        self.carried = False
        if self.memory.next_poll is None:  # spread out, so that a whole fleet is not asked at once
            spread = int.from_bytes(entropy(2)) / 65536 * snapshot.poll_seconds
            self.memory = replace(self.memory, next_poll=now.clock + spread)

    def decide(self) -> Decision | AskPods:
        try:
            self._judge_sweep()
            return self._advance() if self.snapshot.answers else self._without_answers()
        except Blocked as blocked:
            # A pod's own word may explain a config that is missing, and lift the refusal.
            unasked = not (self.snapshot.answers or self.request.paused)
            if unasked and blocked.blocker.reason in (Reason.CONFIG_UNREADABLE, Reason.UNKNOWN_CONFIG):
                return self._ask(thorough=True)
            return self.blocked(blocked.blocker)

    def _without_answers(self) -> Decision | AskPods:
        """The pods are asked only if the decision could depend on it."""
        draft = self._step()
        if self.request.paused:
            self.cancel_sweep()
            waiting = [b for b in gate.check_departures(self.evidence) if b.reason is Reason.POD_VANISHED]
            if waiting or not draft.settled:
                waiting.insert(0, Blocker(Reason.PAUSED, "The rotation is paused"))
            return self._report(
                self.ring, not waiting, [*waiting, *(b for b in draft.blockers if b.reason.stalls)]
            )
        self._count_reverts()
        if draft.ring != self.ring or draft.deliver or self.request.previewing:
            return self._ask(thorough=True)
        if self.sweep and self.sweep.whole_at is None:  # asking again can wait until it ends
            return self._report(self.ring, False, [*draft.blockers, *gate.judge_objects(self.evidence)])
        polls = self.request.attest and self.evidence.expected.kms_names
        if draft.awaits_gate or (polls and self.now.clock >= (self.memory.next_poll or 0)):
            return self._ask(thorough=False)
        return self._report(self.ring, draft.settled, draft.blockers)

    def _ask(self, *, thorough: bool) -> AskPods:
        may_open, container = not gate.judge_objects(self.evidence), self.replicas.container["name"]
        running = [pod for pod in self.evidence.active if pod.status.pod_ip and pod.runs(container)]
        asked = running if self.request.attest and (may_open or thorough) else []
        return AskPods(asked, gate=may_open, thorough=thorough, version=thorough and not self.request.attest)

    def _advance(self) -> Decision:
        self._count_reverts()
        interval = (
            self.snapshot.poll_seconds
            if self.verdict.open
            else min(self.snapshot.poll_seconds, _KEY_ID_RETRY_SECONDS)
        )
        self.memory = replace(self.memory, next_poll=self.now.clock + interval)
        if self.ring is None:
            for blocker in () if self.request.previewing else self.verdict.unanswered:
                return self.blocked(blocker)  # it may run a config whose keys are nowhere else
            self._refuse_a_fresh_start()
        if refusal := self.delivery.refusal(self.verdict, self.ring):
            self.actions += refusal.actions
            return self.blocked(refusal.blocker)

        step = self._step()
        blockers = list(step.blockers)
        deliver = step.deliver
        if deliver and self.memory.reverts.repeated and (target := self.delivery.target):
            message = (
                f"{target.last_writer(FIELD_MANAGER)} keeps reverting {target.name}; "
                "make it leave our fields alone, or use Reload delivery"
            )
            deliver, blockers = False, [Blocker(Reason.REPEATEDLY_REVERTED, message)]
        self.actions += self._writes(step, deliver=deliver)
        if step.used_sweep or step.deliver or step.ring.phase is not Phase.MIGRATING:
            self.cancel_sweep()  # last, so that a write that fails does not cost a whole sweep
        if step.sweep and not self.sweep:
            self._start_sweep(step)
        decision = self._report(step.ring, step.settled, blockers)
        return replace(decision, seen=self._observed(), revision=step.revision if deliver else None)

    def _writes(self, step: Step, *, deliver: bool) -> list[Action]:
        """The keyring comes before the delivery, so that no config ever has a key that is not stored."""
        delivery, stored = self.delivery, self.ring
        actions: list[Action] = [TakeSlot()] if step.ring.phase is not Phase.IDLE else []
        held = delivery.render(stored).plugins if stored else {}
        if deliver and any(held.get(name) != plugin for name, plugin in step.revision.plugins.items()):
            # Once stored, a sidecar that the apiserver refuses would stand in the way of every repair.
            actions += delivery.rehearse(step.revision)
        if step.opened:
            # Before the keyring forgets the old configs. Left behind, they would be adopted again.
            actions += delivery.settle()
        if step.ring != stored:
            if stored and not self.carried:
                # Where two controllers overlap, the other may have delivered since we read the target.
                # Taking its step back would be safe, but the two could go on doing so for ever.
                actions.append(delivery.confirm())
            actions.append(StoreKeyring(step.ring, self.snapshot.ring_version))
        if deliver:
            actions += delivery.deliver(step.revision, step.ring.serial, settled=step.opened)
            self.memory = replace(
                self.memory, reverts=replace(self.memory.reverts, delivered=step.revision.name)
            )
        elif not step.deliver:
            actions += delivery.nudge(self.now.wall)
        return actions

    def _refuse_a_fresh_start(self) -> None:
        """With the keyring and the configs gone, a new rotation would only write plaintext meanwhile."""
        configs, active = self.delivery.configs, self.request.active_key
        keys = [key for each in configs for keys in each.providers.values() for key in keys if key.name]
        remedy = "import an export that holds it; see the recovery guide"
        if (
            active
            and active.name
            and not any(key.base.name == active.name for key in keys)
            and not any(c.serial for c in configs)
        ):
            raise Blocked(Reason.KEYRING_LOST, f"The keyring is gone, and no config holds {active}; {remedy}")
        for pod, answer in self.evidence.answers.items():
            if answer.unreadable and not keys:
                message = f"{pod} has no key for what is stored ({answer.unreadable})"
                raise Blocked(Reason.KEYRING_LOST, f"{message}; {remedy}")
        if active or any(each.serial for each in configs):
            message = (
                "The keyring was missing, and is rebuilt from the configs. Its retired keys are in none "
                "of them: import your latest export"
            )
            self.notices.append(Notice(Reason.KEYRING_LOST, message, warning=True))

    def _count_reverts(self) -> None:
        if self.ring:
            stored = self.delivery.render(self.ring)
            self.carried = self.delivery.carries(stored)
            reverts = self.memory.reverts.seeing(stored.name, self.now.clock, carried=self.carried)
            self.memory = replace(self.memory, reverts=reverts)

    def _basis(self) -> sweeps.Basis:
        return sweeps.Basis.of(self.replicas, self.delivery.version, self.snapshot.access, self.verdict)

    def _judge_sweep(self) -> None:
        began = self.memory.sweep
        if (
            began
            and self.sweep
            and (why := sweeps.why_void(began, self._basis(), self.sweep, self.now.clock))
        ):
            self.cancel_sweep(why)

    def _start_sweep(self, step: Step) -> None:
        through = self.evidence.active if self.request.attest else []
        delay = WRITE_DRAIN_SECONDS if self.delivery.mode is Mode.RELOAD else 0
        self.actions.append(StartSweep(through, step.ring.swept_patterns(), delay))
        self.memory = replace(self.memory, sweep=self._basis())

    def _evidence(self) -> Evidence:
        delivery, answers, replicas = self.delivery, self.snapshot.answers or Answers(), self.replicas
        kms_names = self.ring.kms_names() if self.ring else frozenset()
        expected = Expectation(
            delivery.config_hash, delivery.annotations, kms_names, self.request.attest, delivery.mode
        )
        evidence = Evidence(
            replicas.workload,
            replicas.pods,
            expected,
            self.departures(),
            answers.attestations,
            answers.leases,
            answers.pods_after,
        )
        if isinstance(answers.leases, str):
            return evidence
        leases, orphans = ghosts.timed(
            answers.leases, evidence.active, self.memory.orphans, answers.leases_at
        )
        leaseless = ghosts.leaseless(leases, evidence.active, evidence.answers, evidence.departures)
        self.memory = replace(self.memory, orphans=orphans, leaseless=next(iter(leaseless), ""))
        return replace(evidence, leases=leases, departures=self.departures())

    def _step(self) -> Step:
        intent, answers = self.intent, self.snapshot.answers or Answers()
        reported = (answers.version, *(answer.version for answer in self.evidence.answers.values()))
        oldest, kms = (
            min(filter(None, reported), default=None),
            isinstance(intent.key, Key) and intent.key.kms,
        )
        kms_v2 = bool(kms and kms.api_version == "v2")
        if oldest and (why := versions.refusal(oldest, kms_v2=kms_v2, resources=intent.resources)):
            intent = intent.refused(why)
        if answers.refusal:
            intent = intent.refused(answers.refusal)
        if intent.refusal and self.ring is None:
            raise Blocked(intent.refusal.reason, intent.refusal.message)
        return machine.decide(intent, self.ring, self._observed(), self.delivery.render, self.entropy)

    def _observed(self) -> Observed:
        servers = []
        for pod in self.replicas.pods:
            if not pod.status.exited and pod.has_started(self.replicas.container["name"]):
                config, lost = self.delivery.config_of(pod)
                if pod.name in self.verdict.loaded:
                    config = short(self.verdict.loaded[pod.name])
                answer = self.evidence.answers.get(pod.name)
                working = (pod.ready or pod.terminating) and not (answer and answer.unreadable)
                servers.append(Server(pod.name, config, working, lost))
        return Observed(
            now=self.now.wall,
            configs=self.delivery.configs,
            carries=self.delivery.carries,
            verdict=self.verdict,
            servers=servers,
            swept=bool(self.sweep and self.sweep.whole_at is not None),
            may_start=self.snapshot.may_start,
            scaled_to_zero=self.replicas.workload.spec.replicas == 0,
            vanished=self.evidence.departures.untraceable,
            target_version=self.delivery.version,
            vet=self._vet,
        )

    def _vet(self, revision: Revision) -> None:
        self.delivery.rehearse(revision)
        last = self.memory.rejection
        if (
            last
            and last.plugins == revision.encoded_plugins
            and self.now.clock - last.at < _REJECTION_SECONDS
        ):
            raise Blocked(last.blocker.reason, last.blocker.message)

    def _report(self, ring: Keyring | None, settled: bool, blockers: Sequence[Blocker]) -> Decision:
        sweep = self.sweep
        # A refusal comes first, as it needs a person.
        ordered = sorted(
            [*(sweep.blockers if sweep else ()), *blockers], key=lambda each: not each.reason.stalls
        )
        return self.conclude(Status(ring, settled, ordered, sweep.progress if sweep else None))
