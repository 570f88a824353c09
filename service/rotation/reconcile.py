"""One reconcile of one rotation, with no I/O.

A snapshot, the memory and the time go in; the next memory, the actions and the status come out. The
controller, `plan` and the model check all call this, and differ only in what they do with the actions.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from service.api.meta import FIELD_MANAGER
from service.rotation import canary, datastore, gate, machine, pacing, revocation, sweeps, verification
from service.rotation.actions import (
    Action,
    AskPods,
    CreateJob,
    Question,
    RemoveTrials,
    StartErasure,
    StartSweep,
    StoreKeyring,
    TakeSlot,
    TryKey,
)
from service.rotation.blockers import Blocked, Blocker, Reason
from service.rotation.canary import Proof
from service.rotation.decision import Decision, Draft
from service.rotation.delivery import Delivery
from service.rotation.gate import Mode
from service.rotation.intent import Intent
from service.rotation.keyring import Keyring, Phase
from service.rotation.keys import Entropy
from service.rotation.machine import Observed, Step
from service.rotation.memory import Memory, Tried
from service.rotation.replicas import Replicas
from service.rotation.revision import Revision
from service.rotation.snapshot import Answers, ErasureReport, Now, Snapshot
from service.rotation.status import Notice, Status
from service.rotation.sweeps import Sweep
from service.rotation.view import View
from service.rotation.waits import Deferred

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
        if self.memory.next_check is None:  # spread out, so that a whole fleet is not asked at once
            share = (int.from_bytes(entropy(2)) + 1) / 65536
            self.remember(next_check=now.clock + share * self._interval())

    def decide(self) -> Decision | Question:
        try:
            self.view = view = View.of(
                self.snapshot, self.replicas, self.delivery, self.memory, self.now.clock
            )
            self.remember(orphans=view.orphans, leaseless=view.leaseless)
            self._judge_sweep()
            if view.stored and not self.request.paused:
                self._count_reverts(view.stored)
            return self._advance() if self.snapshot.answers else self._without_answers()
        except Deferred as deferred:
            return self._defer(deferred)
        except Blocked as blocked:
            # A pod's own word may explain a config that is missing, and lift the refusal.
            unasked = not (self.snapshot.answers or self.request.paused)
            if unasked and blocked.blocker.reason in (Reason.CONFIG_UNREADABLE, Reason.UNKNOWN_CONFIG):
                return self._ask(thorough=True)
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
        draft, evidence = self._step(), self.view.evidence
        if self.request.paused:
            self.end_sweep()
            self.end_erasure()
            waiting = [each for each in gate.check_departures(evidence) if each.reason is Reason.POD_VANISHED]
            if waiting or not draft.settled:
                waiting.insert(0, Blocker(Reason.PAUSED, "The rotation is paused"))
            return self._report(
                self.ring, not waiting, [*waiting, *(b for b in draft.blockers if b.reason.stalls)]
            )
        acts = draft.ring != self.ring or draft.deliver or draft.jobs or draft.erase != bool(self.erasure)
        if acts or self.request.previewing or self._check_is_due():
            return self._ask(thorough=True, decrypts=bool(draft.ring.decrypting()))
        # An unready pod may know why. What only the guest could tell us, only it can take back.
        if (
            self._is_long_unready()
            or self.memory.refused
            or (self.memory.unreadable and not self._is_at_rest())
        ):
            return self._ask(thorough=True)
        if self.sweep and self.sweep.whole_at is None and not self._has_unproven_pods():
            return self._report(self.ring, False, [*draft.blockers, *gate.judge_objects(evidence)])
        if draft.awaits_gate:
            return self._ask(thorough=self._has_unproven_pods() or draft.ring.phase is Phase.IDLE)
        return self._report(self.ring, draft.settled, draft.blockers)

    def _ask(self, *, thorough: bool, decrypts: bool = False) -> AskPods:
        ring, request, evidence = self.ring, self.request, self.view.evidence
        may_open, container = not gate.judge_objects(evidence), self.replicas.container["name"]
        running = [pod for pod in evidence.active if pod.status.pod_ip and pod.runs(container)]
        uses_canary = request.canary != "Disabled"
        writes = uses_canary and not request.previewing and ring is not None
        around_a_sweep = ring is not None and ring.phase not in (Phase.READ_ONLY_DEPLOY, Phase.WRITE_PROMOTE)
        return AskPods(
            running if request.attest and (may_open or thorough) else [],
            gate=may_open,
            thorough=thorough,
            version=thorough and not request.attest,
            kms_health=bool(evidence.expected.kms_names)
            and (may_open or self._is_long_unready() or self._is_at_rest()),
            resources=(self.intent.resources or ()) if decrypts else (),
            canary=uses_canary,
            mark=uses_canary and thorough and bool(ring and ring.mark),
            serial=writes and bool(ring and ring.names_serial) and self.delivery.mode is Mode.RELOAD,
            write=writes and may_open and around_a_sweep and bool(evidence.expected.secrets_kms),
        )

    def _is_at_rest(self) -> bool:
        ring, stored = self.ring, self.view.stored
        return bool(
            ring and stored and self.view.carried and ring.phase is Phase.IDLE and ring.settled == stored.name
        )

    def _check_is_due(self) -> bool:
        """A restore of etcd restarts every apiserver, so new ones are checked as soon as they are Ready."""
        changed = self.memory.checked not in (None, self._checking())
        due = self.now.clock >= (self.memory.next_check or 0)
        return self._is_at_rest() and (due or (changed and not gate.judge_objects(self.view.evidence)))

    def _checking(self) -> tuple[int, sweeps.Servers]:
        return self.request.generation, sweeps.servers(self.replicas)

    def _is_long_unready(self) -> bool:
        active, container = self.view.evidence.active, self.replicas.container["name"]
        unready = frozenset(
            p.metadata.uid for p in active if p.runs(container) and not (p.ready or p.terminating)
        )
        if unready != self.memory.unready[0]:
            self.remember(unready=(unready, self.now.clock))
        return bool(unready) and self.now.clock - self.memory.unready[1] >= pacing.START_UP_SECONDS

    def _interval(self) -> float:
        intervals = self.snapshot.intervals
        return min(intervals) if self.ring and self.ring.kms_names() else intervals.verify

    # With the guest's answers.

    def _advance(self) -> Decision | TryKey:
        self.remember(refused=self.view.allowed(self.intent) != self.intent)
        if self.ring is None:
            self.notices += self.view.first_contact(self.request)
        if refusal := self.delivery.refusal(self.view.verdict, self.ring):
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
        checked = self._verify(step)
        self._remove_trials(step, checked=checked)
        self.actions += [*self._writes(step, deliver=deliver), *map(CreateJob, step.jobs)]
        if step.used_sweep or step.ring.phase is not Phase.MIGRATING:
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
        held = self.view.stored.plugins if self.view.stored else {}
        if deliver and any(held.get(name) != plugin for name, plugin in step.revision.plugins.items()):
            # Once stored, a sidecar that the apiserver refuses would stand in the way of every repair.
            actions += delivery.rehearse(step.revision)
        if step.opened:
            # Before the keyring forgets the old configs. Left behind, they would be adopted again.
            actions += delivery.settle()
        if step.ring != stored:
            if stored and not self.view.carried:
                # Where two controllers overlap, the other may have delivered since we read the target.
                # Taking its step back would be safe, but the two could go on doing so for ever.
                actions.append(delivery.confirm())
            actions.append(StoreKeyring(step.ring, self.snapshot.ring_version))
        if deliver:
            actions += delivery.deliver(step.revision, step.ring.serial, settled=step.opened)
            self.remember(reverts=replace(self.memory.reverts, delivered=step.revision.name))
        elif not step.deliver:
            actions += delivery.nudge(self.now.wall)
        if step.ring.phase is not Phase.IDLE:
            self.actions.insert(0, TakeSlot())
        return actions

    def _verify(self, step: Step) -> bool:
        """Returns whether this was a check of an idle guest."""
        # A check may have fallen due while the guest was being asked for less.
        view, ring, due = self.view, self.ring, self._check_is_due() and self.answers.thorough
        if due or (self.answers.thorough and not self._is_at_rest()):
            # A key that is being put back may help.
            self.remember(unreadable=None if step.deliver else view.unreadable)
        if not (ring and due):
            if not self._is_at_rest():
                self.remember(next_check=self.now.clock)
            return False
        result = verification.verify(
            ring,
            view.evidence,
            view.verdict,
            self.answers.mark,
            self.memory.unreadable,
            view.no_canary,
            self.now.wall,
        )
        if result.passed is False:
            self.notices.append(Notice(result.reason, result.message, warning=True))
        wait = (
            self._interval()
            if view.verdict.open and result.passed is not False
            else min(self._interval(), pacing.RECHECK_SECONDS)
        )
        next_check = self.now.clock + (wait if step.ring.phase is Phase.IDLE else 0)
        self.remember(verification=result, next_check=next_check, checked=self._checking())
        return True

    # The trial of a KMS key.

    def _trial(self, ring: Keyring) -> TryKey:
        assert ring.trial
        samples, repaired = ring.trial.samples, ring.trial.sampled_with != canary.settings(ring)
        read = f"sample-{samples}" if samples else None
        return TryKey(ring.trial.resource, self.view.evidence.active, read, f"sample-{samples + 1}", repaired)

    def _proof(self) -> Proof | None:
        occasion = (self.delivery.config_hash, sweeps.servers(self.replicas), self.request.approvals)
        if (proof := self.snapshot.proof) is not None:
            self.remember(tried=None if proof.sampled else Tried(occasion, proof, self.now.clock))
            return proof
        last = self.memory.tried
        if last is None or last.occasion != occasion:
            self.remember(tried=None)
            return None
        return (
            None if last.proof.failure and self.now.clock - last.at >= pacing.RETRIAL_SECONDS else last.proof
        )

    def _remove_trials(self, step: Step, *, checked: bool) -> None:
        """At a promotion, while its object can still be deleted. Later, what a back-out or a restore left."""
        ring, pods = step.ring, [pod for pod in self.view.evidence.active if pod.ready]
        promoted = bool(self.ring and self.ring.trial) and ring.phase is Phase.WRITE_PROMOTE
        may_be_left = (step.opened or checked) and any(each.to.provider == "kms" for each in ring.history)
        if pods and self.view.can_try and (promoted or may_be_left):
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
        check = datastore.Check.of(ring, self.intent)
        self.actions.append(StartSweep(through, ring.swept_patterns(), delay, marking, check))
        self.remember(sweep=sweep.running(self.replicas, self._access(ring), marking))

    def _access(self, ring: Keyring | None) -> bytes | None:
        """All that a run of the sweep is given at its start, and would keep for ever."""
        access, check = self.snapshot.access, ring and datastore.Check.of(ring, self.intent)
        return access + check.digest if access and check else access

    # The erasure.

    def _erasure_token(self, ring: Keyring) -> bytes:
        return f"{ring.swept_at}/{ring.mark}".encode() + (
            self.intent.datastore.digest if self.intent.datastore else b""
        )

    def _start_erasure(self, ring: Keyring) -> None:
        self.erasure = ErasureReport(self._erasure_token(ring))
        if check := datastore.Check.of(ring, self.intent):
            self.actions.append(StartErasure(check, self.erasure.token))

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
            thorough=self.answers.thorough,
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
        found = list(dict.fromkeys(found))
        found.sort(key=lambda each: not each.reason.stalls)  # what needs a person comes first
        return self.conclude(
            Status(ring, settled and not unreadable, found, sweep.progress if sweep else None)
        )
