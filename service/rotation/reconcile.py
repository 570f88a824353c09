"""One reconcile of one rotation, with no I/O.

A snapshot, the memory and the time go in; the next memory, the actions and the status come out. The
controller, `plan` and the model check all call this, and differ only in what they do with the actions.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import FIELD_MANAGER
from service.census import coverage, witness
from service.keys import canary, plugins, revocation
from service.keys.canary import Proof
from service.keys.key import Entropy
from service.keys.keyring import Keyring, Phase
from service.keys.revision import Revision
from service.rotation import asking, gate, health, machine, pacing, sweeps, verification
from service.rotation.actions import (
    Action,
    AskPods,
    ClaimGuest,
    CreateJob,
    Question,
    RemoveTrials,
    StartErasure,
    StartSweep,
    StoreKeyring,
    TakeSlot,
    TryKey,
)
from service.rotation.asking import Asking
from service.rotation.decision import Decision, Draft
from service.rotation.intent import Intent
from service.rotation.machine import Observed, Step
from service.rotation.memory import Memory, Tried
from service.rotation.snapshot import Answers, ErasureReport, Now, Snapshot
from service.rotation.status import NOT_CHECKED, Notice, Status, Verification
from service.rotation.sweeps import Sweep
from service.rotation.view import View
from service.rotation.waits import Deferred
from service.workloads.delivery import Delivery, Mode
from service.workloads.replicas import Replicas

WRITE_DRAIN_SECONDS = 60  # an apiserver's default --request-timeout
_REJECTION_SECONDS = 30


def reconcile(
    snapshot: Snapshot, memory: Memory, now: Now, entropy: Entropy = os.urandom
) -> Decision | Question:
    if snapshot.problem or not (snapshot.replicas and snapshot.delivery and snapshot.intent):
        return Draft(snapshot, memory, now, entropy).blocked(snapshot.problem)
    return _Rotation(
        snapshot, memory, now, entropy, snapshot.replicas, snapshot.delivery, snapshot.intent
    ).decide()


class _Rotation(Draft):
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
        self.replicas, self.delivery = replicas, delivery
        self.intent = intent.unhindered() if self.request.previewing else intent
        self.answers = snapshot.answers or Answers()
        self.checked = False  # in this very reconcile
        since = dict(self.memory.unready)
        unready = (
            p.metadata.uid for p in replicas.pods if not (p.ready or p.terminating or p.status.finished)
        )
        self.remember(unready=tuple((uid, since.get(uid, now.clock)) for uid in unready))
        if self.memory.next_check is None:
            self._take_up()

    def _take_up(self) -> None:
        """Checks are spread out, so that a fleet is not asked at once. One that found fault goes first."""
        last = self.request.verification
        faulted = (last and not last.passed and last.reason != NOT_CHECKED) or (
            self.ring and self.ring.doubts
        )
        share = 0 if faulted else (int.from_bytes(self.entropy(2)) + 1) / 65536
        idle = self.ring and self.ring.phase is Phase.IDLE
        checked = (last and last.state) or (self._state(self.ring) if idle else "")
        self.remember(
            next_check=self.now.clock + share * self._interval(), checked=checked, verification=last
        )

    def decide(self) -> Decision | Question:
        try:
            self.view = view = View.of(
                self.snapshot, self.replicas, self.delivery, self.memory, self.now.clock
            )
            self.remember(orphans=view.orphans, leaseless=view.leaseless)
            self.answers = view.answers
            self._judge_sweep()
            if view.stored and not self.request.paused:
                self._count_reverts(view.stored)
            if not self.snapshot.answers:
                return self._without_answers()
            if self.snapshot.readings is None and (suspects := self._asking.suspects()):
                return suspects
            self._check()
            return self._paused(self._step()) if self.request.paused else self._advance()
        except Deferred as deferred:
            return self._defer(deferred)
        except Blocked as blocked:
            # A pod's own word may explain a config that is missing, and lift the refusal.
            unasked = not (self.snapshot.answers or self.request.paused)
            if unasked and blocked.blocker.reason in (Reason.CONFIG_UNREADABLE, Reason.UNKNOWN_CONFIG):
                return self._ask(thorough=True)
            self._withdraw(self.ring)
            return self.blocked(blocked.blocker)

    def _defer(self, deferred: Deferred) -> Decision | AskPods:
        """The guest is asked all the same, so that what would stop the rotation shows before its turn."""
        paused = self.request.paused
        if not (self.snapshot.answers or paused or deferred.blocker.reason is Reason.AWAITING_SLOT):
            return self._ask(thorough=True)
        self.actions += [] if paused else map(CreateJob, deferred.waits.jobs)
        self.remember(next_check=self.now.clock + self._interval())
        return self._report(None, False, deferred.waits.blockers)

    def _count_reverts(self, stored: Revision) -> None:
        writer = target.last_writer(FIELD_MANAGER) if (target := self.delivery.target) else "Someone"
        self.remember(
            reverts=self.memory.reverts.seeing(stored.name, self.now.clock, writer, carried=self.view.carried)
        )

    # Whether the guest has to be asked, and what.

    def _without_answers(self) -> Decision | AskPods:
        draft, evidence, memory = self._step(), self.view.evidence, self.memory
        # An unready pod may know why.
        if self._asking.check_is_due or self._asking.long_unready or memory.must_ask:
            return self._ask(thorough=True, decrypts=bool(draft.ring.decrypting()))
        if self.request.paused:
            return self._paused(draft)
        acts = draft.ring != self.ring or draft.deliver or draft.jobs or draft.erase != bool(self.erasure)
        if acts or self.request.previewing:
            return self._ask(thorough=True, decrypts=bool(draft.ring.decrypting()))
        # A sweep that is stuck would not notice by itself that the KMS has moved on again.
        running = (
            self.sweep
            and self.sweep.whole_at is None
            and not (self.sweep.census and self.sweep.census.stranded)
        )
        if running and not self._has_unproven_pods():
            return self._report(self.ring, False, [*draft.blockers, *gate.judge_objects(evidence)])
        if draft.awaits_gate:
            # From the sweep on, what the pods have read bears on what happens when the gate opens.
            counts = self._asking.is_around_a_sweep and self._asking.may_open
            return self._ask(thorough=counts or self._has_unproven_pods() or draft.ring.phase is Phase.IDLE)
        return self._report(self.ring, draft.settled, draft.blockers)

    def _paused(self, draft: Step) -> Decision:
        self.end_sweep()
        self.end_erasure()
        self.remember(must_ask=bool(self.snapshot.answers and self.view.at_rest and not draft.settled))
        waiting = [b for b in gate.check_departures(self.view.evidence) if b.reason is Reason.POD_VANISHED]
        if waiting or not draft.settled:
            waiting.insert(0, Blocker(Reason.PAUSED, "The rotation is paused"))
        return self._report(
            self.ring, not waiting, [*waiting, *(b for b in draft.blockers if b.reason.stalls)]
        )

    @property
    def _asking(self) -> Asking:
        return Asking(self.view, self.intent, self.replicas.container["name"], self.memory, self.now.clock)

    def _ask(self, *, thorough: bool, decrypts: bool = False) -> AskPods:
        return self._asking.pods(thorough=thorough, decrypts=decrypts, sweeping=bool(self.sweep))

    def _state(self, ring: Keyring | None) -> str:
        return asking.state(self.request, self.replicas.pods, self.delivery, ring)

    def _interval(self) -> float:
        intervals = self.snapshot.intervals
        return min(intervals) if self.ring and self.ring.kms_names() else intervals.verify

    # With the guest's answers.

    def _check(self) -> None:
        view, ring = self.view, self.ring
        if not self.answers.thorough:
            return
        passed = {name for name, reading in view.readings.items() if reading == witness.Reading()}
        counts = {pod.name: (witness.process(pod), answer.failed_reads) for pod, answer in view.counted}
        read_all = (each for name, each in counts.items() if name in passed or each in self.memory.read_all)
        self.remember(read_all=frozenset(read_all))
        if view.unreadable or view.reads_all or not view.carried:
            self.remember(unreadable=view.unreadable)
        if ring is None:
            return
        state, self.checked = self._state(ring), True
        result = Verification(*verification.verify(ring, view), self.now.wall, state)
        if result.passed is False or result.reason in verification.SILENT:
            self.notices.append(Notice(result.reason, result.message, warning=True))
        well = view.verdict.open and result.passed is not False and not view.unread
        wait = self._interval() if well else min(self._interval(), pacing.RECHECK_SECONDS)
        checked = state if self.view.at_rest else ""
        self.remember(verification=result, next_check=self.now.clock + wait, checked=checked)

    def _advance(self) -> Decision | TryKey:
        doubts = self.view.standing.doubts
        self.remember(
            must_ask=self.view.allowed(self.intent) != self.intent or any(d.reason.stalls for d in doubts)
        )
        if self.ring is None:
            self.notices += self.view.first_contact(self.request)
        if refusal := self.delivery.refusal(self.view.evidence.answers, self.ring):
            self.actions += refusal.actions
            return self.blocked(refusal.blocker)
        step = self._step()
        if step.wants_proof and not self.request.previewing:
            return self._trial(step.ring)

        blockers, deliver = list(step.blockers), step.deliver
        if deliver and self.memory.reverts.repeated and (target := self.delivery.target):
            rolls = self.delivery.mode is Mode.ROLLOUT
            remedy = "leave our fields alone, or use Reload delivery" if rolls else "stop"
            message = f"{self.memory.reverts.by} keeps reverting {target.name}; make it {remedy}"
            deliver, blockers = False, [Blocker(Reason.REPEATEDLY_REVERTED, message)]
            self.cannot_verify(blockers[0])
        if step.deliver and step.ring.sweep_owed and self.view.lacks_key:
            self.remember(unreadable=None)  # a key that is being put back may help
        self._remove_trials(step)
        self.actions += [*self._writes(step, deliver=deliver), *map(CreateJob, step.jobs)]
        if step.used_sweep or step.doubted or step.ring.phase is not Phase.MIGRATING:
            self.end_sweep()  # last, so that a write that fails does not cost a whole sweep
        elif step.deliver:
            self.void_sweep(sweeps.CHANGES["target"])
        if not step.erase:
            self.end_erasure()
        if step.sweep and not self.sweep:
            self._start_sweep(step.ring)
        if step.erase and not self.erasure:
            self._start_erasure(step.ring)
        self.notices += self.view.warnings(step.ring)
        decision = self._report(step.ring, step.settled, blockers)
        return replace(decision, seen=self._observed(), revision=step.revision if deliver else None)

    def _writes(self, step: Step, *, deliver: bool) -> list[Action]:
        """The keyring comes before the delivery, so that no config ever has a key that is not stored."""
        delivery, stored = self.delivery, self.ring
        actions: list[Action] = []
        ready = [pod for pod in self.view.evidence.active if pod.ready]
        if (claim := self.view.standing.claim) and ready:
            actions.append(ClaimGuest(ready[0] if self.request.attest else None, claim))
        held = self.view.stored.plugins if self.view.stored else {}
        if deliver and any(held.get(name) != plugin for name, plugin in step.revision.plugins.items()):
            # Once stored, a sidecar that the apiserver refuses would stand in the way of every repair.
            actions += delivery.rehearse(step.revision)
        forgets = bool(stored and len(revocation.held(step.ring)) < len(revocation.held(stored)))
        if settles := step.opened or (forgets and self.view.verdict.open and self.view.carried):
            # Before the keyring forgets the old configs or a key. Left behind, they would be adopted again.
            actions += delivery.settle()
        if step.ring != stored:
            if stored and not self.view.carried:
                # Where two controllers overlap, the other may have delivered since we read the target.
                # Taking its step back would be safe, but the two could go on doing so for ever.
                actions.append(delivery.confirm())
            actions.append(StoreKeyring(step.ring, self.snapshot.ring_version))
        if deliver:
            actions += delivery.deliver(step.revision, step.ring.serial, settled=settles)
            self.remember(reverts=replace(self.memory.reverts, delivered=step.revision.name))
        elif not step.deliver:
            actions += delivery.nudge(self.now.wall)
        if step.ring.phase is not Phase.IDLE:
            self.actions.insert(0, TakeSlot())
        return actions

    # The trial of a KMS key.

    def _trial(self, ring: Keyring) -> TryKey:
        trial, pods = ring.trial, self.view.evidence.active
        if trial is None:
            return TryKey("", pods)
        # A sample says nothing of a key_id that has come since.
        current = trial.against or trial.key_id in (
            "",
            plugins.target_key_id(ring, self.view.verdict.key_ids),
        )
        read = f"sample-{trial.samples}" if trial.reading and current else None
        repaired = trial.sampled_with != canary.settings(ring)
        return TryKey(
            trial.resource, pods, read, f"sample-{trial.samples + 1}", repaired, bool(trial.against)
        )

    def _proof(self) -> Proof | None:
        occasion = (self.delivery.config_hash, sweeps.servers(self.replicas), self.request.approvals)
        key_ids = tuple(self.view.verdict.key_ids.values())
        if (proof := self.snapshot.proof) is not None:
            self.remember(tried=None if proof.sampled else Tried(occasion, proof, self.now.clock, key_ids))
            return proof
        last = self.memory.tried
        if last is None or last.occasion != occasion or key_ids not in ((), last.key_ids):
            self.remember(tried=None)
            return None
        return (
            None if last.proof.failure and self.now.clock - last.at >= pacing.RETRIAL_SECONDS else last.proof
        )

    def _remove_trials(self, step: Step) -> None:
        """At its end, while its object can still be deleted. Later, what a back-out or a restore left."""
        ring, pods = step.ring, [pod for pod in self.view.evidence.active if pod.ready]
        passed = bool(self.ring and self.ring.trial) and not ring.trial and self.view.verdict.open
        tidies = step.opened or (self.checked and self.view.at_rest)
        may_be_left = tidies and any(key.kms for key in ring.keys.values())
        if (
            pods
            and self.view.evidence.answers
            and self.view.can_try
            and not step.doubted
            and (passed or may_be_left)
        ):
            self.actions.append(RemoveTrials(pods[0], ring.trial.resource if ring.trial else None))

    # The sweep.

    def _basis(self) -> sweeps.Basis:
        return sweeps.Basis.of(
            self.replicas, (self.delivery.config_hash, self.delivery.version), self.view.verdict
        )

    def _judge_sweep(self) -> None:
        if self.erasure and self.ring and self.erasure.token != self._erasure_token(self.ring):
            self.end_erasure()
        if self.memory.sweep is None:
            return
        sweep = self.memory.sweep.proving(self.replicas, self.view.proven)
        if self.sweep and self.sweep.progress:
            sweep = replace(sweep, has_marked=True)
        if self.sweep and self.sweep.restarted:
            self.say_why_again(self.sweep.restarted)
        self.remember(sweep=sweep)
        if why := sweep.why_void(self._basis(), self.replicas, self.view.wrong, self.sweep, self.now.clock):
            self.void_sweep(why)
        elif why := sweep.why_interrupted(self.replicas, self._access(self.ring)) if self.sweep else None:
            if sweep.tokens:
                self.interrupt_sweep()
            else:
                self.void_sweep(f"{why}, and without the canary that may have been a restore")

    def _has_unproven_pods(self) -> bool:
        sweep = self.memory.sweep
        return bool(
            sweep
            and any(p.ready and p.metadata.uid not in sweep.accounted for p in self.view.evidence.active)
        )

    def _start_sweep(self, ring: Keyring) -> None:
        salt = self.entropy(8).hex() if self.memory.voided else ""
        sweep = self.memory.sweep or Sweep.begin(self._basis(), self.replicas, self.now.clock, salt)
        marking = None if self.view.no_canary else sweep.marking(ring, self.replicas, self.view.evidence)
        through = self.view.evidence.active if self.request.attest else []
        drain = WRITE_DRAIN_SECONDS if self.delivery.mode is Mode.RELOAD else 0
        delay = max(0, drain - round(self.now.clock - sweep.began))
        check = self.intent.census(ring)
        check = check and check.under(self.view.verdict.key_ids)
        required = {} if check else coverage.required(ring)  # a census sees what is really there
        self.actions.append(StartSweep(through, ring.swept_patterns(), delay, marking, check, required))
        self.remember(sweep=sweep.running(self.replicas, self._access(ring), marking))

    def _access(self, ring: Keyring | None) -> bytes | None:
        """All that a run of the sweep is given at its start, and would keep for ever."""
        access, check = self.snapshot.access, ring and self.intent.census(ring)
        return access and access + (check.digest if check else repr(ring and ring.served).encode())

    # The erasure.

    def _erasure_token(self, ring: Keyring) -> bytes:
        return f"{ring.swept_at}/{ring.mark}".encode() + (
            self.intent.datastore.digest if self.intent.datastore else b""
        )

    def _start_erasure(self, ring: Keyring) -> None:
        self.erasure = ErasureReport(self._erasure_token(ring))
        if check := self.intent.census(ring):
            self.actions.append(StartErasure(check.under(ring.key_ids), self.erasure.token))

    # The state machine.

    def _step(self) -> Step:
        intent = self.view.allowed(self.intent)
        if intent.refusal and self.ring is None:
            raise Blocked(intent.refusal.reason, intent.refusal.message)
        return machine.decide(intent, self.ring, self._observed(), self.delivery.render, self.entropy)

    def _observed(self) -> Observed:
        view, sweep = self.view, self.sweep
        return Observed(
            now=self.now.wall,
            configs=self.delivery.configs,
            carries=self.delivery.carries,
            verdict=view.verdict,
            servers=view.servers,
            swept=bool(sweep and sweep.whole_at is not None),
            may_start=self.snapshot.may_start,
            scaled_to_zero=self.replicas.workload.spec.replicas == 0,
            vanished=view.evidence.departures.untraceable,
            target_version=self.delivery.version,
            canary=view.can_try,
            proof=self._proof(),
            needs_serial=view.needs_serial and not view.no_canary,
            new_mark=sweep.mark if sweep else "",
            mark=self.answers.mark,
            lacks_key=view.lacks_key or bool(sweep and sweep.lacks_key),
            unserved=self.answers.unserved if self.snapshot.answers else (),
            served=self.answers.served,
            reads_all=view.reads_all if self.request.attest else self.answers.thorough,
            witnessed=view.witnessed if self.answers.thorough and self.request.attest else None,
            standing=view.standing if self.snapshot.answers else None,
            plugins=health.of_plugins(view, self._asking.long_unready),
            census=sweep.census if sweep else None,
            erasure_left=self.erasure.left if self.erasure else None,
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

    def _withdraw(self, ring: Keyring | None) -> None:
        """A verdict lasts only while what it was about is unchanged."""
        last = self.memory.verification
        if not (last and last.state) or (self.checked and not last.passed):
            return
        if last.state != self._state(ring):
            message = "The guest is checked once it is idle, and its pods are ready"
            self.remember(verification=Verification(None, NOT_CHECKED, message, self.now.wall))

    def _report(self, ring: Keyring | None, settled: bool, blockers: Sequence[Blocker]) -> Decision:
        sweep, unreadable = self.sweep, self.memory.unreadable
        found = [*([unreadable] if unreadable else []), *(sweep.blockers if sweep else ()), *blockers]
        if erasure := self.erasure:
            working = Blocker(Reason.ERASING, "etcd is being compacted and defragmented")
            found.append(Blocker(Reason.ERASURE_FAILED, erasure.failure) if erasure.failure else working)
        for name in (
            revocation.unknown(ring, self.intent.revoked_keys) if ring and not self.request.paused else ()
        ):
            message = f"revokedKeys names {name}, which the keyring does not hold; check its spelling"
            self.notices.append(Notice("UnknownRevokedKey", message, warning=True))
        self._withdraw(ring)
        found = list(dict.fromkeys(found))
        found.sort(key=lambda each: not each.reason.stalls)  # what needs a person comes first
        return self.conclude(
            Status(ring, settled and not unreadable, found, sweep.progress if sweep else None)
        )
