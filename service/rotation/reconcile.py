"""One reconcile of one owner: observe, judge, plan.

Facts go in. Out comes a decision, or a question for the guest, with whose answer it is called again. The
controller, `plan`, the model check and the walks all call this, and differ only in what they do with it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from service.api.blockers import Blocked, Blocker, Reason
from service.census import coverage
from service.census.witness import Readings
from service.keys import canary, plugins, revocation, targets
from service.keys.keyring import Keyring, Phase
from service.rotation import checks, gate, machine, sweep
from service.rotation.actions import (
    Action,
    ClaimGuest,
    Question,
    RemoveTrials,
    StartErasure,
    StartSweep,
    StoreKeyring,
    TakeSlot,
    TryKey,
)
from service.rotation.decision import Decision, blocked, conclude, unable_to_verify
from service.rotation.facts import Facts
from service.rotation.judge import Judgement, judge
from service.rotation.status import Notice, Status
from service.rotation.step import Step
from service.rotation.sweep import Background, Basis, Sweep
from service.workloads import reverts
from service.workloads.delivery import Mode

WRITE_DRAIN_SECONDS = 60  # an apiserver's default --request-timeout


def reconcile(facts: Facts) -> Decision | Question:
    replicas, delivery, intent = facts.replicas, facts.delivery, facts.intent
    unjudged = Background.of(facts.memory.sweep, facts.memory.voided, facts.background)
    if facts.problem or not (replicas and delivery and intent):
        return blocked(facts, facts.memory, unjudged, facts.problem)
    if facts.memory.next_check is None:
        facts = replace(facts, memory=checks.scheduled(facts))
    try:
        seen = judge(facts, replicas, delivery, intent.unhindered() if facts.request.previewing else intent)
    except Blocked as refusal:
        return blocked(facts, facts.memory, unjudged, refusal.blocker)

    if facts.answers:
        if facts.readings is None and (suspects := checks.suspects(seen)):
            return suspects
        if facts.sealed is None and (seal := checks.repair_of_escrow(seen)):
            return seal
        seen = replace(seen, memory=checks.after_answers(seen))
    if facts.answers and not facts.request.paused:
        refused = seen.intent.refusal != intent.refusal
        seen = _remembering(seen, must_ask=refused or seen.needs_its_owner)
    try:
        return _plan(seen) if facts.answers and not facts.request.paused else _look(seen)
    except Blocked as refusal:
        # A pod's own word may explain a config that is missing, or change what there is to approve.
        unexplained = refusal.blocker.reason in (Reason.CONFIG_UNREADABLE, Reason.UNKNOWN_CONFIG)
        if (unexplained or refusal.blocker.approval) and not (facts.answers or facts.request.paused):
            return checks.question(seen, thorough=True)
        return _refuse(seen, refusal.blocker)


# Nothing is written without the guest's answers, or while paused.


def _look(seen: Judgement) -> Decision | Question:
    step, ring, request = machine.decide(seen), seen.ring, seen.facts.request
    if step.deferred:
        # The guest is asked all the same, so that what would stop the rotation shows before its turn.
        asks = not (request.paused or step.blockers[0].reason is Reason.AWAITING_SLOT)
        return checks.question(seen, thorough=True) if asks else _defer(seen, step, [])

    due = checks.is_due(seen) or seen.stuck or seen.memory.must_ask  # an unready pod may know why
    acts = (
        step.ring != ring or step.delivers or step.jobs or step.wants_erasure != bool(seen.background.erasure)
    )
    if not seen.facts.answers and (due or (not request.paused and (acts or request.previewing))):
        return checks.question(seen, thorough=True, decrypts=bool(step.ring.decrypting()))
    if request.paused:
        return _pause(seen, step)

    begun = seen.background.sweep
    unproven = bool(
        begun and any(p.ready and p.metadata.uid not in begun.accounted for p in seen.evidence.active)
    )
    if seen.background.is_working and not unproven:
        return _report(seen, ring, [*step.blockers, *gate.judge_objects(seen.evidence)])
    if step.awaits_gate:
        thorough = checks.counts_matter(seen) or unproven or step.ring.phase is Phase.IDLE
        return checks.question(seen, thorough=thorough)
    return _report(seen, ring, step.blockers, settled=step.settled)


def _pause(seen: Judgement, step: Step) -> Decision:
    seen = _remembering(seen, must_ask=bool(seen.facts.answers and seen.at_rest and not step.settled))
    waiting = [each for each in gate.check_departures(seen.evidence) if each.reason is Reason.POD_VANISHED]
    if waiting or not step.settled:
        waiting.insert(0, Blocker(Reason.PAUSED, "The rotation is paused"))
    if why := seen.ring and reverts.unrepaired(seen.delivery, seen.ring, is_delivered=seen.is_delivered):
        waiting.insert(0, why)
        seen = replace(seen, memory=unable_to_verify(seen.memory, why, seen.facts.now))
    blockers = [*waiting, *(each for each in step.blockers if each.reason.stalls)]
    stopped = replace(seen, background=seen.background.stopped())
    decision = _report(stopped, seen.ring, blockers, settled=not waiting)
    return replace(decision, status=replace(decision.status, returned=revocation.held(step.ring)))


def _defer(seen: Judgement, step: Step, actions: Sequence[Action]) -> Decision:
    seen = _remembering(seen, next_check=seen.facts.now.clock + checks.interval(seen.facts))
    return _report(seen, None, step.blockers, actions)


# With the guest's answers.


def _plan(seen: Judgement) -> Decision | TryKey:
    facts = seen.facts
    notices = list(_first_contact(seen)) if seen.ring is None else []
    if not seen.is_unborn and (refusal := seen.delivery.refusal(seen.evidence.answers, seen.ring)):
        return _refuse(seen, refusal.blocker, refusal.actions)
    step = machine.decide(seen)
    if step.deferred and Readings(facts.readings or {}).lacks_key:
        return _refuse(seen, step.blockers[0])  # which names the missing key in place of the wait
    if step.deferred:
        return _defer(seen, step, [TakeSlot(), *step.jobs] if step.jobs else [])
    if step.wants_proof and not facts.request.previewing:
        return _trial(seen, step.ring)

    memory, blockers, deliver = seen.memory, step.blockers, step.delivers
    if deliver and (fight := memory.reverts.fight(seen.delivery)):
        memory, blockers, deliver = unable_to_verify(memory, fight, facts.now), (fight,), False
    if deliver:
        memory = replace(memory, reverts=replace(memory.reverts, delivered=step.revision().name))
    if step.delivers and step.ring.sweep_owed and seen.readings.lacks_key:
        memory = replace(memory, unreadable=None)  # a key that is being put back may help

    # The sweep is ended last, so that a write that fails does not cost a whole one.
    background = _background(seen, step)
    actions: list[Action] = [TakeSlot()] if step.ring.phase is not Phase.IDLE or step.jobs else []
    actions += [*_trials_to_remove(seen, step), *_writes(seen, step, deliver=deliver), *step.jobs]
    after = replace(seen, memory=memory, background=replace(background, actions=seen.background.actions))
    notices += _warnings(seen, step.ring)
    decision = _report(
        after, step.ring, blockers, [*actions, *background.actions], notices, settled=step.settled
    )
    return replace(decision, seen=seen, revision=step.revision() if deliver else None)


def _first_contact(seen: Judgement) -> Iterator[Notice]:
    """Raises `Blocked` where a new keyring could only lose a key, or write plaintext beside lost ones."""
    request, configs = seen.facts.request, seen.delivery.configs
    for blocker in () if request.previewing else seen.verdict.unanswered:
        raise Blocked(blocker.reason, blocker.message)  # it may run a config whose keys are nowhere else
    keys = {key.base.name for each in configs for key in each.all_keys} - {""}
    ours, active = any(each.serial for each in configs), request.active_key
    if active and active.name and active.name not in keys and not ours:
        message = f"The keyring is gone, and no config holds {active}; import an export or a snapshot"
        raise Blocked(Reason.KEYRING_LOST, message)
    if not keys and (lost := Readings(seen.facts.readings or {}).lost_keyring):
        raise Blocked(lost.reason, lost.message)
    if not (request.previewing or seen.delivery.refusal(seen.evidence.answers, None)):
        for blocker in seen.delivery.unheard():
            raise Blocked(blocker.reason, blocker.message)
    if active or ours:
        message = (
            "The keyring was missing, and is rebuilt from the configs. Its retired keys are in none of them: "
            "import your latest export"
        )
        yield Notice(Reason.KEYRING_LOST, message, warning=True)


def _writes(seen: Judgement, step: Step, *, deliver: bool) -> list[Action]:
    """The keyring comes before the delivery, so that no config ever has a key that is not stored."""
    delivery, stored, facts = seen.delivery, seen.ring, seen.facts
    actions: list[Action] = []
    ready = [pod for pod in seen.evidence.active if pod.ready]
    if (claim := seen.standing.claim) and ready:
        actions.append(ClaimGuest(ready[0] if facts.request.attest else None, claim))
    held = seen.stored.plugins if seen.stored else {}
    if deliver and any(held.get(name) != plugin for name, plugin in step.revision().plugins.items()):
        # Once stored, a sidecar that the apiserver refuses would stand in the way of every repair.
        actions += delivery.rehearse(step.revision())
    forgets = bool(stored and len(revocation.held(step.ring)) < len(revocation.held(stored)))
    if cleans := step.opened or (forgets and seen.verdict.open and seen.is_delivered):
        # Before the keyring forgets the old configs or a key. Left behind, they would be adopted again.
        actions += delivery.clean_up()
    if step.ring != stored:
        if stored and not seen.is_delivered:
            # Where two controllers overlap, the other may have delivered since we read the target.
            # Taking its step back would be safe, but the two could go on doing so for ever.
            actions.append(delivery.confirm())
        actions.append(StoreKeyring(step.ring, facts.ring_version))
    if deliver:
        actions += delivery.deliver(step.revision(), step.ring.serial, cleaned=cleans)
    elif not step.delivers:
        actions += delivery.nudge(facts.now.wall)
    return actions


def _trial(seen: Judgement, ring: Keyring) -> TryKey:
    trial, pods = ring.trial, seen.evidence.active
    if trial is None:
        return TryKey("", pods)
    # A sample says nothing of a key_id that has come since.
    current = trial.against or trial.key_id in ("", plugins.target_key_id(ring, seen.verdict.key_ids))
    read = f"sample-{trial.samples}" if trial.reading and current else None
    repaired = trial.sampled_with != canary.settings(ring)
    return TryKey(trial.resource, pods, read, f"sample-{trial.samples + 1}", repaired, bool(trial.against))


def _trials_to_remove(seen: Judgement, step: Step) -> Iterator[RemoveTrials]:
    """At its end, while its object can still be deleted. Later, what a back-out or a restore left."""
    ring, pods = step.ring, [pod for pod in seen.evidence.active if pod.ready]
    passed = bool(seen.ring and seen.ring.trial) and not ring.trial and seen.verdict.open
    tidies = step.opened or (checks.was_checked(seen) and seen.at_rest)
    may_be_left = tidies and any(key.kms for key in ring.keys.values())
    can_remove = pods and seen.evidence.answers and seen.can_try and not seen.standing.is_doubted
    if can_remove and (passed or may_be_left):
        yield RemoveTrials(pods[0], ring.trial.resource if ring.trial else None)


def _background(seen: Judgement, step: Step) -> Background:
    """As the step leaves it, with only the actions that this takes."""
    ring, is_over = step.ring, step.used_sweep or seen.standing.is_doubted
    background = replace(seen.background, actions=()).following(ring, delivers=step.delivers, is_over=is_over)
    if not step.wants_erasure:
        background = background.without_erasure()
    if step.wants_sweep and not background.report:
        return _with_sweep(seen, ring, background)
    if step.wants_erasure and not background.erasure and (check := seen.intent.census(ring)):
        return background.erasing(StartErasure(check.under(ring.key_ids), seen.intent.erasure_token(ring)))
    return background


def _with_sweep(seen: Judgement, ring: Keyring, background: Background) -> Background:
    facts, replicas, check = seen.facts, seen.replicas, seen.intent.census(ring)
    salt = facts.entropy(8).hex() if background.voided else ""
    basis = Basis.of(replicas, seen.delivery, seen.verdict)
    begun = background.sweep or Sweep.begin(basis, replicas, facts.now.clock, salt)
    drain = WRITE_DRAIN_SECONDS if seen.delivery.mode is Mode.RELOAD else 0
    patterns = [*ring.swept_patterns(), *coverage.unknown(ring, mark := seen.answers.mark)]
    start = StartSweep(
        through=seen.evidence.active if facts.request.attest else [],
        patterns=patterns,
        delay=max(0, drain - round(facts.now.clock - begun.began)),
        marking=None if seen.no_canary else begun.marking(ring, patterns, replicas, seen.evidence),
        check=check and check.under(seen.verdict.key_ids),
        required=coverage.required(ring, mark),
    )
    access = sweep.access_of(facts.access, ring, check)
    return background.sweeping(begun.running(replicas, access, start.marking), start)


# What is said.


def _warnings(seen: Judgement, ring: Keyring) -> Iterator[Notice]:
    if seen.answers.rights_missing and seen.facts.request.canary == "Auto":
        of_kms = (
            "that a KMS key decrypts, which key_id is really written with, or " if ring.kms_names() else ""
        )
        message = f"Nothing shows {of_kms}that etcd has not been restored, as {seen.no_canary}"
        yield Notice("Unproven", message, warning=True)
    if seen.unserved and not seen.intent.fixed_layout:
        message = f"{targets.not_served(seen.unserved)}; check its spelling"
        yield Notice(Reason.RESOURCE_NOT_SERVED, message, warning=True)
    if ring.same_key and ring.target:
        old, new = (ring.keys[id_].name for id_ in (ring.active, ring.target))
        message = f"KMS plugin {new} holds the key of {old}, so this is no new key"
        yield Notice("KeyIDUnchanged", message, warning=True)


def _report(
    seen: Judgement,
    ring: Keyring | None,
    blockers: Sequence[Blocker],
    actions: Sequence[Action] = (),
    notices: Sequence[Notice] = (),
    *,
    settled: bool = False,
) -> Decision:
    background, unreadable, report = seen.background, seen.memory.unreadable, seen.background.report
    faults = (unreadable, *seen.verdict.unanswered) if unreadable else ()  # a repair needs the pods' word
    found = [*faults, *(report.blockers if report else ()), *blockers]
    if erasure := background.erasure:
        working = Blocker(Reason.ERASING, "etcd is being compacted and defragmented")
        found.append(Blocker(Reason.ERASURE_FAILED, erasure.failure) if erasure.failure else working)
    found = sorted(dict.fromkeys(found), key=lambda each: not each.reason.stalls)  # what needs a person first
    notices = [*checks.warnings(seen), *notices]
    for name in (
        revocation.unknown(ring, seen.intent.revoked_keys) if ring and not seen.facts.request.paused else ()
    ):
        message = f"revokedKeys names {name}, which the keyring does not hold; check its spelling"
        notices.append(Notice("UnknownRevokedKey", message, warning=True))
    status = Status(
        ring, settled and not unreadable, found, report.progress if report else None, notices=notices
    )
    memory = checks.withdrawn(seen, seen.memory, ring)
    return conclude(seen.facts, memory, background, [*background.actions, *actions], status)


def _refuse(seen: Judgement, why: Blocker, actions: Sequence[Action] = ()) -> Decision:
    if seen.ring is None and not why.reason.stalls:  # no wait helps a pod that lacks a key
        why = Readings(seen.facts.readings or {}).lost_keyring or why
    memory = checks.withdrawn(seen, seen.memory, seen.ring)
    return blocked(seen.facts, memory, seen.background, why, actions, checks.warnings(seen))


def _remembering(seen: Judgement, **fields: Any) -> Judgement:
    return replace(seen, memory=replace(seen.memory, **fields))
