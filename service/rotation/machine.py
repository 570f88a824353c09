"""The state machine: from a judgement to the next keyring.

Idle ──► ReadOnlyDeploy ──► WritePromote ──► Migrating ──► Retiring ──► Idle
  │            │ another key is wanted           ▲  │ nothing to drop     ▲
  │            └─► Idle (Interrupted)            │  └─────────────────────┤
  └──────────────── a sweep is all it takes ─────┘

A phase changes only in `RULES`, `WHATEVER_THE_GATE` and `ON_AN_OPEN_GATE`, which end this file.
"""

from dataclasses import replace

from msgspec import structs

from service.api.blockers import Blocked, Blocker, Reason
from service.census import coverage, datastore
from service.keys import canary, plugins, retention, revocation, sealing, targets
from service.keys.key import PLAINTEXT, Generated, Key
from service.keys.keyring import HISTORY_LIMIT, Entry, Keyring, Phase, Rotation
from service.keys.revision import Revision
from service.rotation import repair, trials
from service.rotation.judge import Judgement
from service.rotation.step import Rule, Step
from service.rotation.sweep import SweepReport
from service.rotation.work import Work, may_retire, waiting_to_begin, waiting_to_enter


def decide(seen: Judgement) -> Step:
    """Raises `Blocked` where nothing may be written. A wish that is refused is among the step's blockers."""
    if seen.intent.refusal and seen.ring is None:
        raise Blocked(seen.intent.refusal.reason, seen.intent.refusal.message)
    step = Step.first(seen)
    for rule in RULES:
        step = rule(step)
    for phase, rule in WHATEVER_THE_GATE:
        step = rule(step) if step.ring.phase is phase else step

    if step.deferred:
        return replace(step, blockers=tuple(each.blocker for each in step.waits))

    revision = step.revision()
    is_open = seen.verdict.open and seen.delivery.carries(revision)
    if is_open and not _has_settled_on(step.ring, revision):
        step = replace(step, opened=True).noting(
            settled=revision.name, issued=(seen.verdict.config_hash,), adding=(), newborn=False
        )
    if is_open and _may_advance(step):
        step = ON_AN_OPEN_GATE[step.ring.phase](step)
    return _conclude(_erase(step))


def _has_settled_on(ring: Keyring, revision: Revision) -> bool:
    return ring.settled == revision.name and len(ring.issued) == 1


def _may_advance(step: Step) -> bool:
    """While the wanted key is refused, only a rotation whose key writes already goes on."""
    refusal = step.intent.refusal
    if step.seen.standing.doubts or step.intent.stands_still:
        return False
    if step.ring.kms_names() - step.before.kms_names():  # adopted since the pods were asked
        return False
    return refusal is None or (
        refusal.reason is not Reason.CANARY_UNAVAILABLE and step.ring.phase is not Phase.READ_ONLY_DEPLOY
    )


def _conclude(step: Step) -> Step:
    seen, revision, version = step.seen, step.revision(), step.seen.delivery.version
    if deliver := not seen.delivery.carries(revision):
        issued = tuple(dict.fromkeys([*step.ring.issued, revision.config_hash]))
        adding = trials.may_be_taken_back(step) if version else ()
        step = step.noting(issued=issued, replaces=version, adding=adding)
    ring = step.numbered()
    tidies = revocation.forgettable(ring) or step.untried_settings or trials.is_worth_another_try(step)
    at_rest = ring.phase is Phase.IDLE and not tidies
    awaits_gate = deliver or not (at_rest and _has_settled_on(ring, revision))

    # A keyring that has only moved may stay where it is until there is work for it.
    if not at_rest or ring.sweep_owed or seen.needs_its_owner:
        step = step.blocked_by(*seen.standing.doubts)
    step = step.blocked_by(*(each.blocker for each in step.waits))
    if deliver:
        step = step.blocked_by(Blocker(Reason.ROLLOUT_IN_PROGRESS, f"Revision {revision.name} is on its way"))
    elif awaits_gate:
        step = step.blocked_by(*seen.verdict.blockers)
    blockers = tuple(dict.fromkeys(step.blockers))
    return replace(step, ring=ring, blockers=blockers, delivers=deliver, awaits_gate=awaits_gate)


# Changes of mind.


def _interrupt_if_unwanted(step: Step) -> Step:
    ring, intent = step.ring, step.intent
    if intent.key is None:
        unwanted = ring.is_revoked(ring.keys[ring.target or PLAINTEXT.id])
    else:
        key = targets.wanted_key(ring, intent.key, step.seen.facts.entropy)
        wanted = {p: new.base.id for p, new in targets.changes(ring, intent, key).items()}
        under_way = {p: ring.keys[e.target].base.id for p, e in ring.resources.items() if e.target}
        moving = {p: id_ for p, id_ in under_way.items() if id_ != ring.keys[ring.entry(p).write].base.id}
        unwanted = key.id != ring.target or wanted != moving or bool(step.untried_settings)
    if not unwanted:
        return step
    if not (step.seen.witnessed and step.seen.evidence.counted):
        # A keyring that was restored with its workload looks like any other. Only a pod's counts tell.
        local = (id_ for id_, key in ring.keys.items() if not key.kms)
        ring = retention.with_written_target(ring, {*local, *step.found.alive_keys})
    return step.with_ring(ring.interrupted(step.now))


def _interrupt_if_abandoned(step: Step) -> Step:
    return step.with_ring(step.ring.interrupted(step.now)) if _abandons_untried_key(step) else step


def _abandons_untried_key(step: Step) -> bool:
    """Whether another key is wanted in place of one whose new key_id may never pass its trial."""
    ring, wish = step.ring, step.intent.key
    if wish is None or not trials.has_untried_key_id(step):
        return False
    key = targets.wanted_key(ring, wish, step.seen.facts.entropy)
    return key.id != (ring.target or ring.active) and not _needs_room_for(step, key)


# Leaving Idle.


def _start(step: Step) -> Step:
    intent, wish = step.intent, step.intent.key
    if datastore.wants_a_sweep(step.ring, intent.datastore):
        step = step.noting(sweep_owed=True)
    if wish is not None and not trials.holds_back_the_wish(step):
        step = step.unless_refused(lambda step: _start_rotation(step, wish))
    if step.ring.phase is not Phase.IDLE or step.deferred or intent.stands_still:
        return step
    return _start_sweep(step)


def _start_rotation(step: Step, wish: Key | Generated) -> Step:
    ring, intent, seen = step.ring, step.intent, step.seen
    scheduled = (start := intent.next_start(ring)) and step.now >= start
    due = intent.triggers(ring) or bool(scheduled and seen.replicas.workload.spec.replicas)
    key = targets.wanted_key(ring, wish, seen.facts.entropy, renew=due)
    changes = targets.changes(ring, intent, key)
    if changes and _needs_room_for(step, key):
        return waiting_to_begin(step, Work.RETIREMENT) or _migrate(step)
    if changes:
        targets.refuse_namesake(ring, key)
        new = (p for p in changes if ring.resources.get(p, Entry()).write == PLAINTEXT.id != key.id)
        coverage.refuse_misspelt(new)
        begun = _deploy_read_only(step, key, changes)  # first, so that no wait hides a refusal
        waiting = waiting_to_begin(step, Work.ROTATION, Phase.READ_ONLY_DEPLOY)
        if not (waiting or key.id == PLAINTEXT.id or intent.fixed_layout):
            targets.refuse_to_decrypt_by_mistake(begun.ring, seen.unserved)
        return waiting or begun
    if _has_new_version(step):
        return waiting_to_begin(step, Work.SWEEP) or _rotate_in_place(step, key)
    if due:
        return waiting_to_begin(step, Work.ROTATION, Phase.MIGRATING) or _sweep_again(step)
    return step


def _start_sweep(step: Step) -> Step:
    ring = step.ring
    if not (ring.sweep_owed or retention.has_excess(ring, step.intent)) or _abandons_untried_key(step):
        return step
    return waiting_to_begin(step, Work.SWEEP if ring.sweep_owed else Work.RETIREMENT) or _migrate(step)


def _has_new_version(step: Step) -> bool:
    """Whether the KMS has changed the key under us. A dropped target's key_id is no news."""
    ring, verdict = step.ring, step.seen.verdict
    key_ids = {name: id_ for name, id_ in verdict.key_ids.items() if name in ring.kms_names()}
    return step.renewed or (bool(verdict.open and key_ids and ring.swept_at) and key_ids != ring.key_ids)


def _needs_room_for(step: Step, key: Key) -> bool:
    others = {other.id for other in step.ring.previous_keys()} - {key.id, PLAINTEXT.id}
    return step.intent.fixed_layout and bool(others) and retention.has_excess(step.ring, step.intent)


def _towards(step: Step, key: Key, *, new_version: bool = False) -> Step:
    ring = step.ring.with_keys([key], step.now)
    rotation = Rotation(ring.keys[ring.active].ref, key.ref, ring.phase, step.now, new_version=new_version)
    return step.with_ring(ring).noting(target=key.id, history=(rotation, *ring.history)[:HISTORY_LIMIT])


def _rotate_in_place(step: Step, key: Key) -> Step:
    return _migrate(_towards(step, key, new_version=True).noting(trigger=step.intent.trigger))


def _sweep_again(step: Step) -> Step:
    """All that can be done for a key that we cannot replace. It is no rotation: the key gets no younger."""
    since = step.ring.key_since
    return _migrate(step.noting(trigger=step.intent.trigger, rotated_at=step.now, renewed_at=since))


def _deploy_read_only(step: Step, key: Key, changes: dict[str, Key]) -> Step:
    seen, intent, step = step.seen, step.intent, _towards(step, key)
    if not intent.fixed_layout:
        changes = targets.named(step.ring, changes)
    resources = dict(step.ring.resources)
    for pattern, new in changes.items():
        entry = step.ring.entry(pattern)
        # A key that may have written before is not dropped without a sweep, even if this is interrupted.
        entry = entry.reading(new.id) if new.id in (*entry.earlier, PLAINTEXT.id) else entry
        resources[pattern] = structs.replace(entry, target=new.id)
    step = step.with_ring(step.ring.with_keys(list(changes.values()), step.now))
    step = step.noting(resources=resources, pending_trigger=intent.trigger).entering(Phase.READ_ONLY_DEPLOY)
    if seen.can_try and canary.needs_trial(step.ring):
        step = step.with_ring(canary.with_trial(step.ring))
    seen.delivery.render(step.ring.promoted())  # a rotation that could not go on is refused before it begins
    return step


def _migrate(step: Step) -> Step:
    return step.noting(sweep_owed=True).entering(Phase.MIGRATING)


def _give_birth(step: Step) -> Step:
    """With no apiserver, there is none that could fail to read a key, so one writes at once.

    A KMS key has to pass its trial first, and a generated key stands in for it meanwhile.
    """
    ring, seen = step.ring, step.seen
    # Nothing can be sealed in a guest that has yet to start.
    waits = step.intent.waits_before(Phase.WRITE_PROMOTE) or seen.facts.request.escrow.mode == "Required"
    if waits or not (step.takes_over and seen.is_unborn):
        return step
    step = step.noting(newborn=True)
    if not ring.keys[ring.target or ring.active].kms:
        return step.with_ring(step.ring.promoted()).entering(Phase.WRITE_PROMOTE)
    return step.with_ring(step.ring.standing_in(Generated("secretbox").make(seen.facts.entropy), step.now))


# The gate is open on this phase's config.


def _promote(step: Step) -> Step:
    escrow = step.seen.facts.request.escrow
    if sealing.is_on(escrow) and not sealing.is_stored_in_the_clear(step.ring):
        return step.noting(spares_escrow=True)  # the rotation began in a release that had no escrow
    if not step.seen.facts.request.previewing and (
        blocker := sealing.before_promotion(step.ring, escrow, step.seen.answers.escrow)
    ):
        return step.blocked_by(blocker)
    step, passed = trials.of_target(step)
    if not passed:
        return step
    ring, key_ids = step.ring, step.seen.verdict.key_ids
    if blocker := revocation.same_kms_key(ring, plugins.target_key_id(ring, key_ids)):
        return step.blocked_by(blocker)
    if ring.trial and ring.trial.against and step.intent.waits_before(Phase.WRITE_PROMOTE):
        return step.with_ring(canary.with_another_trial(ring))  # which is made again once the wait is over
    if waiting := waiting_to_enter(step, Phase.WRITE_PROMOTE):
        return waiting
    return step.with_ring(plugins.as_tried(ring, key_ids).promoted()).entering(Phase.WRITE_PROMOTE)


def _begin_sweep(step: Step) -> Step:
    return waiting_to_enter(step, Phase.MIGRATING) or _migrate(step)


def _finish_sweep(step: Step) -> Step:
    ring, intent = step.ring, step.intent
    sweep = step.seen.background.whole(intent.census(ring))
    retires = retention.has_excess(ring, intent) and may_retire(step)
    held = waiting_to_enter(step, Phase.RETIRING) if retires and (sweep or not ring.sweep_owed) else None
    if held and not ring.sweep_owed:
        return held  # it is swept again after the wait: a key leaves only straight after a sweep
    if trials.has_untried_key_id(step):
        return trials.of_key_id(held or step)
    if sweep is None:
        return replace(step, wants_sweep=True)
    if held:
        return _record_sweep(held, sweep)
    step = _record_sweep(step, sweep)
    return (
        step.with_ring(retention.without_excess(step.ring, intent)).entering(Phase.RETIRING)
        if retires
        else _rest(step)
    )


def _record_sweep(step: Step, sweep: SweepReport) -> Step:
    seen, key_ids, at_once = step.seen, dict(step.seen.verdict.key_ids), _erases_at_once(step.ring)
    return replace(step, ring=step.ring.completed(key_ids, step.now), used_sweep=True).noting(
        sweep_owed=False,
        swept_at=step.now,
        key_ids=key_ids,
        tried={},
        mark=sweep.mark,
        etcd=sweep.census.record(step.now, erases_at_once=at_once) if sweep.census else None,
        witnessed=seen.witnessed.counts if seen.witnessed else None,
    )


def _rest(step: Step) -> Step:
    """It starts again at once, so that Ready is never reported while another key waits its turn."""
    return _start(repair.note_strays(step.with_ring(retention.archived(step.ring)).entering(Phase.IDLE)))


def _tidy(step: Step) -> Step:
    """Forgets the revoked keys that a sweep has shown nothing to need, unless a restore has undone that."""
    step, seen = trials.of_settings(step), step.seen
    if step.ring.sweep_owed or not seen.reads_all:
        return step
    ids = revocation.forgettable(step.ring)
    if blocker := sealing.before_forgetting(step.ring, ids, seen.answers.escrow, step.intent.approvals):
        return step.blocked_by(blocker)
    return step.with_ring(revocation.forgotten(step.ring))


# The erasure, which is no phase: the keys are where they should be by then.


def _erases_at_once(ring: Keyring) -> bool:
    """For a sweep that is just ending. A hold before Retiring brings a second sweep, of the same work."""
    held_up = ring.etcd and ring.etcd.erases_at_once and not ring.etcd.erased_at
    return bool(held_up or revocation.held(ring) or ring.target not in (None, ring.active))


def _erase(step: Step) -> Step:
    store, running = step.intent.datastore, step.seen.background.erasure
    if step.ring.phase is not Phase.IDLE or step.seen.standing.is_doubted:
        return step
    step = step.with_ring(
        datastore.with_erasure_noted(step.ring, store, running.left if running else None, step.now)
    )
    record = step.ring.etcd
    if record and record.remains:
        return step.blocked_by(Blocker(Reason.ERASURE_FAILED, record.remains))
    if not (record and datastore.owes_erasure(step.ring, store)):
        return step
    waiting = None if running or record.erases_at_once else waiting_to_begin(step, Work.ERASURE)
    return waiting or replace(step, wants_erasure=True)


# fmt: off
# First these, in any phase. "►" says how one may change the phase.
RULES: tuple[Rule, ...] = (
    repair.note_finished_hooks,        # first, as a Job's name depends on the phase
    repair.undo_a_late_birth,          # any ► Idle
    repair.promote_after_an_import,    # ReadOnlyDeploy ► WritePromote
    repair.undo_unconfirmed_progress,  # WritePromote ► ReadOnlyDeploy; Retiring ► Migrating
    repair.keep_a_target_that_may_have_written,
    repair.adopt_configs,              # Retiring ► Migrating; any ► Idle
    repair.note_revocations,           # after adoption, so that an adopted key is revoked too
    repair.note_the_guest,
    repair.note_strays,
    repair.put_back_needed_keys,       # Retiring ► Migrating; any ► Idle, if that takes pooling
    repair.refuse_a_revoked_wish,      # before the rules that act on the wish
    trials.apply_settings,
    repair.keep_wanted_keys,
    repair.report_invalid_settings,
    trials.take_back_refused_plugins,  # ReadOnlyDeploy ► Idle. Last, as the others put those keys back
)

# Then, in this order, each of these that is of the phase by then.
WHATEVER_THE_GATE: tuple[tuple[Phase, Rule], ...] = (
    (Phase.READ_ONLY_DEPLOY, _interrupt_if_unwanted),   # ► Idle
    (Phase.MIGRATING,        _interrupt_if_abandoned),  # ► Idle
    (Phase.IDLE,             _start),                   # ► ReadOnlyDeploy, Migrating
    (Phase.READ_ONLY_DEPLOY, _give_birth),              # ► WritePromote
)

# Then one of these, if every apiserver is on the keyring's config and the guest is ours.
ON_AN_OPEN_GATE: dict[Phase, Rule] = {
    Phase.READ_ONLY_DEPLOY: _promote,                 # ► WritePromote
    Phase.WRITE_PROMOTE:    _begin_sweep,             # ► Migrating
    Phase.MIGRATING:        _finish_sweep,            # ► Retiring, Idle
    Phase.RETIRING:         _rest,                    # ► Idle
    Phase.IDLE:             _tidy,
}
# fmt: on
