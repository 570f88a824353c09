"""The state machine: from a judgement to the next keyring.

Idle ──► ReadOnlyDeploy ──► WritePromote ──► Migrating ──► Retiring ──► Idle
  │            │ another key is wanted           ▲  │ nothing to drop     ▲
  │            └─► Idle (Interrupted)            │  └─────────────────────┤
  └──────────────── a sweep is all it takes ─────┘

A phase changes only in `RULES`, `WHATEVER_THE_GATE` and `ON_AN_OPEN_GATE`, which end this file.
"""

from dataclasses import dataclass, replace

from msgspec import structs

from service.api.blockers import Blocked, Blocker, Reason
from service.census import datastore
from service.keys import canary, plugins, retention, revocation, targets
from service.keys.key import PLAINTEXT, Generated, Key
from service.keys.keyring import HISTORY_LIMIT, Keyring, Phase, Rotation
from service.keys.revision import Revision
from service.rotation import repair, trials
from service.rotation.actions import Action
from service.rotation.judge import Judgement
from service.rotation.turn import Rule, Turn, Waiting
from service.rotation.work import Work, waiting_to_begin, waiting_to_enter


@dataclass(frozen=True, slots=True)
class Step:
    ring: Keyring
    revision: Revision
    blockers: tuple[Blocker, ...] = ()
    waits: tuple[Waiting, ...] = ()  # those of the blockers that `work.TABLE` is about
    deferred: bool = False  # nothing may be stored or delivered yet
    deliver: bool = False
    opened: bool = False  # the gate has opened on a revision for the first time: older ones can go
    awaits_gate: bool = False
    wants_proof: bool = False
    sweep: bool = False  # one should be running
    used_sweep: bool = False
    erase: bool = False  # an erasure should be running

    @property
    def jobs(self) -> list[Action]:
        return [each.run.action for each in self.waits if each.run and each.run.action]

    @property
    def settled(self) -> bool:
        return self.ring.phase is Phase.IDLE and not (
            self.awaits_gate or self.blockers or self.ring.sweep_owed or self.erase
        )


def decide(seen: Judgement) -> Step:
    """Raises `Blocked` where nothing may be written. A wish that is refused is among the step's blockers."""
    if seen.intent.refusal and seen.ring is None:
        raise Blocked(seen.intent.refusal.reason, seen.intent.refusal.message)
    turn = Turn.first(seen)
    for rule in RULES:
        turn = rule(turn)
    for phase, rule in WHATEVER_THE_GATE.items():
        turn = rule(turn) if turn.ring.phase is phase else turn

    revision = turn.revision()
    if turn.deferred:
        return Step(
            turn.ring, revision, tuple(each.blocker for each in turn.waits), turn.waits, deferred=True
        )
    is_open = seen.verdict.open and seen.delivery.carries(revision)
    if opened := is_open and not _has_settled_on(turn.ring, revision):
        turn = turn.noting(settled=revision.name, issued=(seen.verdict.config_hash,), adding=())
    if is_open and _may_advance(turn):
        turn = ON_AN_OPEN_GATE[turn.ring.phase](turn)
    return _step(_erase(turn), opened=opened)


def _has_settled_on(ring: Keyring, revision: Revision) -> bool:
    return ring.settled == revision.name and len(ring.issued) == 1


def _may_advance(turn: Turn) -> bool:
    """While the wanted key is refused, only a rotation whose key writes already goes on."""
    refusal = turn.intent.refusal
    if turn.seen.standing.doubts or turn.intent.stands_still:
        return False
    return refusal is None or (
        refusal.reason is not Reason.CANARY_UNAVAILABLE and turn.ring.phase is not Phase.READ_ONLY_DEPLOY
    )


def _step(turn: Turn, *, opened: bool) -> Step:
    seen, revision, version = turn.seen, turn.revision(), turn.seen.delivery.version
    if deliver := not seen.delivery.carries(revision):
        issued = tuple(dict.fromkeys([*turn.ring.issued, revision.config_hash]))
        adding = trials.may_be_taken_back(turn) if version else ()
        turn = turn.noting(issued=issued, replaces=version, adding=adding)
    ring = turn.numbered()
    tidies = revocation.forgettable(ring) or turn.redirect or trials.is_worth_another_try(turn)
    at_rest = ring.phase is Phase.IDLE and not tidies
    awaits_gate = deliver or not (at_rest and _has_settled_on(ring, revision))

    # A keyring that has only moved may stay where it is until there is work for it.
    if not at_rest or ring.sweep_owed or seen.standing.stalls:
        turn = turn.blocked_by(*seen.standing.doubts)
    turn = turn.blocked_by(*(each.blocker for each in turn.waits))
    if deliver:
        turn = turn.blocked_by(Blocker(Reason.ROLLOUT_IN_PROGRESS, f"Revision {revision.name} is on its way"))
    elif awaits_gate:
        turn = turn.blocked_by(*seen.verdict.blockers)
    return Step(
        ring,
        revision,
        tuple(dict.fromkeys(turn.blockers)),
        turn.waits,
        deliver=deliver,
        opened=opened,
        awaits_gate=awaits_gate,
        wants_proof=turn.wants_proof,
        sweep=turn.wants_sweep,
        used_sweep=turn.used_sweep,
        erase=turn.wants_erasure,
    )


# Changes of mind.


def _interrupt_if_unwanted(turn: Turn) -> Turn:
    ring, intent = turn.ring, turn.intent
    if intent.key is None:
        unwanted = ring.is_revoked(ring.keys[ring.target or PLAINTEXT.id])
    else:
        key = targets.wanted_key(ring, intent.key, turn.seen.facts.entropy)
        wanted = {p: new.base.id for p, new in targets.changes(ring, intent, key).items()}
        under_way = {p: ring.keys[e.target].base.id for p, e in ring.resources.items() if e.target}
        moving = {p: id_ for p, id_ in under_way.items() if id_ != ring.keys[ring.entry(p).write].base.id}
        unwanted = key.id != ring.target or wanted != moving
    return turn.with_ring(ring.interrupted(turn.now)) if unwanted else turn


def _interrupt_if_escaping(turn: Turn) -> Turn:
    if not _escapes(turn):
        return turn
    return turn.with_ring(turn.ring.interrupted(turn.now)).noting(active=turn.ring.target or turn.ring.active)


def _escapes(turn: Turn) -> bool:
    """From a key whose new key_id has yet to pass its trial, and perhaps never will."""
    ring, wish = turn.ring, turn.intent.key
    if wish is None or not trials.has_untried_key_id(turn):
        return False
    key = targets.wanted_key(ring, wish, turn.seen.facts.entropy)
    return key.id != (ring.target or ring.active) and not _needs_room_for(turn, key)


# Leaving Idle.


def _start(turn: Turn) -> Turn:
    seen, intent, wish = turn.seen, turn.intent, turn.intent.key
    stale = seen.verdict.open and seen.stale_reads(turn.ring)
    restored = canary.is_restored(turn.ring, seen.answers.mark)
    if stale or restored or datastore.wants_a_census(turn.ring, intent.datastore):
        turn = turn.noting(sweep_owed=True)
    if wish is not None and not trials.holds_back_the_wish(turn):
        turn = turn.unless_refused(lambda turn: _start_rotation(turn, wish))
    if turn.ring.phase is not Phase.IDLE or turn.deferred or intent.stands_still:
        return turn
    return _start_sweep(turn)


def _start_rotation(turn: Turn, wish: Key | Generated) -> Turn:
    ring, intent, seen = turn.ring, turn.intent, turn.seen
    scheduled = intent.schedule and turn.now >= intent.schedule.next_start(ring)
    due = intent.trigger != ring.trigger or bool(scheduled and seen.replicas.workload.spec.replicas)
    key = targets.wanted_key(ring, wish, seen.facts.entropy, renew=due)
    changes = targets.changes(ring, intent, key)
    if changes and _needs_room_for(turn, key):
        return waiting_to_begin(turn, Work.RETIREMENT) or _migrate(turn)
    if changes:
        targets.refuse_namesake(ring, key)
        waiting = waiting_to_begin(turn, Work.ROTATION, Phase.READ_ONLY_DEPLOY)
        return waiting or _deploy_read_only(turn, key, changes)
    if _has_new_version(turn):
        return waiting_to_begin(turn, Work.SWEEP) or _rotate_in_place(turn, key)
    if due:
        return waiting_to_begin(turn, Work.ROTATION, Phase.MIGRATING) or _rotate_in_place(turn, key)
    return turn


def _start_sweep(turn: Turn) -> Turn:
    ring = turn.ring
    if not (ring.sweep_owed or retention.has_excess(ring, turn.intent)) or _escapes(turn):
        return turn
    if any(ring.is_revoked(key) for key in ring.previous_keys()):
        work = Work.REVOCATION
    else:
        work = Work.SWEEP if ring.sweep_owed else Work.RETIREMENT
    return waiting_to_begin(turn, work) or _migrate(turn)


def _has_new_version(turn: Turn) -> bool:
    """Whether the KMS has changed the key under us. A dropped target's key_id is no news."""
    ring, verdict = turn.ring, turn.seen.verdict
    key_ids = {name: id_ for name, id_ in verdict.key_ids.items() if name in ring.kms_names()}
    return turn.renewed or (bool(verdict.open and key_ids and ring.swept_at) and key_ids != ring.key_ids)


def _needs_room_for(turn: Turn, key: Key) -> bool:
    others = {other.id for other in turn.ring.previous_keys()} - {key.id, PLAINTEXT.id}
    return turn.intent.fixed_layout and bool(others) and retention.has_excess(turn.ring, turn.intent)


def _towards(turn: Turn, key: Key) -> Turn:
    ring = turn.ring.with_keys([key], turn.now)
    rotation = Rotation(ring.keys[ring.active].ref, key.ref, ring.phase, turn.now)
    return turn.with_ring(ring).noting(target=key.id, history=(rotation, *ring.history)[:HISTORY_LIMIT])


def _rotate_in_place(turn: Turn, key: Key) -> Turn:
    return _migrate(_towards(turn, key).noting(trigger=turn.intent.trigger))


def _deploy_read_only(turn: Turn, key: Key, changes: dict[str, Key]) -> Turn:
    seen, intent, turn = turn.seen, turn.intent, _towards(turn, key)
    if not intent.fixed_layout:
        changes = targets.named(turn.ring, changes)
    resources = dict(turn.ring.resources)
    for pattern, new in changes.items():
        entry = turn.ring.entry(pattern)
        # A key that has written before is not dropped without a sweep, even if this is interrupted.
        entry = entry.reading(new.id) if new.id in entry.earlier else entry
        resources[pattern] = structs.replace(entry, target=new.id)
    turn = turn.with_ring(turn.ring.with_keys(list(changes.values()), turn.now))
    turn = turn.noting(resources=resources, pending_trigger=intent.trigger).entering(Phase.READ_ONLY_DEPLOY)
    if seen.can_try and canary.needs_trial(turn.ring):
        turn = turn.with_ring(canary.with_trial(turn.ring))
    seen.delivery.render(turn.ring.promoted())  # a rotation that could not go on is refused before it begins
    if key.id != PLAINTEXT.id and not intent.fixed_layout:
        targets.refuse_to_decrypt_by_mistake(turn.ring, seen.answers.unserved if seen.facts.answers else ())
    return turn


def _migrate(turn: Turn) -> Turn:
    return turn.noting(sweep_owed=True).entering(Phase.MIGRATING)


# The gate is open on this phase's config.


def _promote(turn: Turn) -> Turn:
    turn, passed = trials.of_target(turn)
    if not passed:
        return turn
    ring, key_ids = turn.ring, turn.seen.verdict.key_ids
    if blocker := revocation.same_kms_key(ring, plugins.target_key_id(ring, key_ids)):
        return turn.blocked_by(blocker)
    if ring.trial and ring.trial.against and turn.intent.waits_before(Phase.WRITE_PROMOTE):
        return turn.with_ring(canary.with_another_trial(ring))  # which is made again once the wait is over
    if waiting := waiting_to_enter(turn, Phase.WRITE_PROMOTE):
        return waiting
    return turn.with_ring(plugins.as_tried(ring, key_ids).promoted()).entering(Phase.WRITE_PROMOTE)


def _begin_sweep(turn: Turn) -> Turn:
    return waiting_to_enter(turn, Phase.MIGRATING) or _migrate(turn)


def _finish_sweep(turn: Turn) -> Turn:
    ring, intent, seen = turn.ring, turn.intent, turn.seen
    excess, sweep = retention.has_excess(ring, intent), seen.background.whole(intent.census(ring))
    waiting = waiting_to_enter(turn, Phase.RETIRING) if excess and (sweep or not ring.sweep_owed) else None
    turn = waiting or turn
    if waiting and not ring.sweep_owed:
        return turn  # its end brings a new sweep, as this one will be old by then
    if trials.has_untried_key_id(turn):
        return trials.of_key_id(turn)
    if sweep is None:
        return replace(turn, wants_sweep=True)

    key_ids, urgent = dict(seen.verdict.key_ids), _erases_at_once(ring)
    turn = replace(turn, ring=ring.completed(key_ids, turn.now), used_sweep=True).noting(
        sweep_owed=False,
        swept_at=turn.now,
        key_ids=key_ids,
        tried={},
        mark=sweep.mark,
        etcd=sweep.census.record(turn.now, erases_at_once=urgent) if sweep.census else None,
        witnessed=seen.witnessed.counts if seen.witnessed else None,
    )
    if not excess:
        return _rest(turn)
    return (
        turn
        if waiting
        else turn.with_ring(retention.without_excess(turn.ring, intent)).entering(Phase.RETIRING)
    )


def _rest(turn: Turn) -> Turn:
    """It starts again at once, so that Ready is never reported while another key waits its turn."""
    return _start(turn.with_ring(retention.archived(turn.ring)).entering(Phase.IDLE))


def _tidy(turn: Turn) -> Turn:
    """Forgets the revoked keys that a sweep has shown nothing to need, unless a restore has undone that."""
    turn, seen = trials.of_settings(turn), turn.seen
    reads_all = seen.readings.reads_all if seen.facts.request.attest else seen.answers.thorough
    unchecked = not reads_all or (seen.can_try and turn.ring.mark and seen.answers.mark is None)
    if turn.ring.sweep_owed or seen.lacks_key or unchecked:
        return turn
    return turn.with_ring(revocation.forgotten(turn.ring))


# The erasure, which is no phase: the keys are where they should be by then.


def _erases_at_once(ring: Keyring) -> bool:
    """For a sweep that is just ending. A hold before Retiring brings a second sweep, of the same work."""
    held_up = ring.etcd and ring.etcd.erases_at_once and not ring.etcd.erased_at
    return bool(held_up or revocation.held(ring) or ring.target not in (None, ring.active))


def _erase(turn: Turn) -> Turn:
    store, running = turn.intent.datastore, turn.seen.background.erasure
    if turn.ring.phase is not Phase.IDLE or turn.seen.standing.is_doubted:
        return turn
    turn = turn.with_ring(
        datastore.with_erasure_noted(turn.ring, store, running.left if running else None, turn.now)
    )
    record = turn.ring.etcd
    if record and record.remains:
        return turn.blocked_by(Blocker(Reason.ERASURE_FAILED, record.remains))
    if not (record and datastore.owes_erasure(turn.ring, store)):
        return turn
    waiting = None if running or record.erases_at_once else waiting_to_begin(turn, Work.ERASURE)
    return waiting or replace(turn, wants_erasure=True)


# fmt: off
# First these, in this order and in any phase. The comments say how each may change the phase.
RULES: tuple[Rule, ...] = (
    repair.note_finished_hooks,
    repair.distrust_the_past,            # WritePromote ► ReadOnlyDeploy, Retiring ► Migrating
    repair.adopt_configs,                # Retiring ► Migrating, any ► Idle, and see `was_about_to_promote`
    repair.note_revocations,
    repair.note_the_guest,
    repair.put_back_needed_keys,         # Retiring ► Migrating
    repair.refuse_a_revoked_wish,
    trials.apply_settings,
    repair.keep_wanted_keys,
    repair.report_invalid_settings,
    trials.take_back_refused_plugins,    # ReadOnlyDeploy ► Idle
)

# Then each of these that is of the phase by then.
WHATEVER_THE_GATE: dict[Phase, Rule] = {
    Phase.READ_ONLY_DEPLOY: _interrupt_if_unwanted,   # ► Idle
    Phase.MIGRATING:        _interrupt_if_escaping,   # ► Idle
    Phase.IDLE:             _start,                   # ► ReadOnlyDeploy, Migrating
}

# Then one of these, if every apiserver is on the keyring's config and the guest is ours.
ON_AN_OPEN_GATE: dict[Phase, Rule] = {
    Phase.READ_ONLY_DEPLOY: _promote,                 # ► WritePromote
    Phase.WRITE_PROMOTE:    _begin_sweep,             # ► Migrating
    Phase.MIGRATING:        _finish_sweep,            # ► Retiring, Idle
    Phase.RETIRING:         _rest,                    # ► Idle
    Phase.IDLE:             _tidy,
}
# fmt: on
