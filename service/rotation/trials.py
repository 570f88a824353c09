"""Read before write, for a KMS: whatever a name is to reach has to load and decrypt first.

That is so for a new name, a new key_id and new settings. `keys.canary` says how a trial is made.
"""

from dataclasses import replace

from msgspec import structs

from service.api.blockers import Blocked, Blocker, Reason
from service.keys import canary, plugins, revocation, targets
from service.keys.key import Key
from service.keys.keyring import Keyring, Phase, TakenBack
from service.rotation import work
from service.rotation.turn import Turn
from service.rotation.work import Work

# Each of these three takes one trial a step further, while the gate is open.


def of_target(turn: Turn) -> tuple[Turn, bool]:
    """A new name, and whether it has passed. If it has the active key's key_id, the two are then compared."""
    ring = turn.ring
    shared = plugins.shared_key_id(ring, turn.seen.verdict.key_ids)
    if not (turn.seen.can_try and canary.needs_trial(ring)):
        return turn.noting(same_key=plugins.is_telling(shared)) if shared else turn, True
    if ring.trial is None:  # the rotation began without the canary
        return turn.with_ring(canary.with_trial(ring)), False
    if not ring.trial.against:
        if not _has_decrypted(turn):
            return _awaiting_proof(turn), False
        compares = shared and ring.same_key is None
        return (
            (turn.with_ring(canary.with_another_trial(ring, ring.active)), False)
            if compares
            else (turn, True)
        )
    if ring.same_key is not None:
        return turn, True
    if _cannot_decrypt(turn):
        return turn.with_ring(revocation.told_apart(ring, shared)).noting(same_key=False), True
    return (turn.noting(same_key=True), True) if _has_decrypted(turn) else (_awaiting_proof(turn), False)


def of_key_id(turn: Turn) -> Turn:
    """A new key_id. The pods write with it already, but a sweep would put every other object under it too."""
    ring, seen = turn.ring, turn.seen
    if not seen.can_try:
        return turn.noting(trial=None)
    if not (ring.trial or seen.plugins.across):
        restarts = not seen.delivery.version
        kind = Work.REVOCATION if revocation.held(ring) else Work.TRIAL
        waiting = work.waiting_to_begin(turn, kind) if restarts else None
        return waiting or turn.with_ring(canary.with_another_trial(ring))
    if _has_decrypted(turn):
        return turn.noting(tried=dict(seen.plugins.key_ids), trial=None)
    return _awaiting_proof(turn)


def of_settings(turn: Turn) -> Turn:
    """Other settings. They have to reach the key that the present ones do."""
    ring, wish, proof = turn.ring, turn.redirect, turn.seen.proof
    if wish is None or any(each.approval for each in turn.blockers):
        return turn
    if ring.trial is None:
        return turn.with_ring(canary.with_another_trial(ring, wish.id, wish.kms))
    if _has_decrypted(turn) and turn.seen.plugins.same_key_id:
        mended = targets.mended(ring, wish, first_contact=False)
        return replace(turn, ring=mended, redirect=None).noting(trial=None)
    if not (_has_decrypted(turn) or _cannot_decrypt(turn)):
        return _awaiting_proof(turn)
    why = proof.failure.message if proof and proof.failure else "the plugin reports another key_id"
    message = (
        f"The new settings of {wish.ref} do not reach the same key, so the old ones stay: {why}. "
        "Put them back; to move to another key, change kms.name too"
    )
    return turn.blocked_by(Blocker(Reason.DECRYPT_FAILED, message))


def has_untried_key_id(turn: Turn) -> bool:
    seen = turn.seen
    has_stale = bool(seen.witnessed and seen.witnessed.counts)
    untried = seen.can_try and plugins.untried(turn.ring, seen.verdict.key_ids, has_stale=has_stale)
    return bool(turn.ring.trial) or untried


def _has_decrypted(turn: Turn) -> bool:
    return turn.seen.proof == canary.Proof()


def _cannot_decrypt(turn: Turn) -> bool:
    proof = turn.seen.proof
    return bool(proof and proof.failure and proof.failure.reason is Reason.DECRYPT_FAILED)


def _awaiting_proof(turn: Turn) -> Turn:
    ring, proof = turn.ring, turn.seen.proof
    if proof is None:
        return replace(turn, wants_proof=True)
    if proof.sampled:
        return turn.with_ring(
            canary.with_sample(ring, plugins.target_key_id(ring, turn.seen.plugins.key_ids))
        )
    return turn.blocked_by(proof.failure)


# These two are rules for any phase.


def apply_settings(turn: Turn) -> Turn:
    """Settings that may reach another key are first tried beside the old ones, while those work."""
    if isinstance(wish := turn.intent.key, Key) and wish.name:
        turn = turn.unless_refused(lambda turn: _with_settings(turn, wish))
    on_trial = turn.ring.trial and turn.ring.trial.settings
    return turn.noting(trial=None) if on_trial and on_trial != (turn.redirect and turn.redirect.kms) else turn


def take_back_refused_plugins(turn: Turn) -> Turn:
    """In Reload, a pod refuses a config with a KMS plugin that does not answer, and goes on with its old one.

    The next pod to start would have no old one, and would never be ready. So the new plugins are taken out
    again, until someone approves or changes something.
    """
    if is_worth_another_try(turn) and turn.seen.verdict.open and turn.carried:
        turn = turn.noting(taken_back=None)
    ring, refused = turn.ring, turn.seen.plugins.refused
    if refused and ring.adding:
        keys = {*ring.adding, *(ring.keys[id_].base.id for id_ in ring.adding if id_ in ring.keys)}
        keys.update(ring.taken_back.keys if ring.taken_back else ())
        taken_back = TakenBack(tuple(sorted(keys)), refused, _asked_for(turn), ring.serial)
        if ring.target in keys or (ring.trial and ring.trial.settings):
            turn = turn.with_ring(ring.interrupted(turn.now)).noting(trial=None)
        turn = turn.noting(taken_back=taken_back, adding=())
    if (out := turn.ring.taken_back) is None:
        return turn
    resources = {
        pattern: structs.replace(entry, read=tuple(id_ for id_ in entry.read if id_ not in out.keys))
        for pattern, entry in turn.ring.resources.items()
    }
    return turn.noting(resources=resources).blocked_by(_taken_back(out))


def may_be_taken_back(turn: Turn) -> tuple[str, ...]:
    """The plugins that a delivery adds. Settings on trial go by the trial's name."""
    ring, trial = turn.ring, turn.ring.trial
    configs = (each for each in turn.found.configs if each.in_use)
    in_use = {id_ for each in configs for pattern in each.providers for id_ in each.keys_of(pattern)}
    new = {id_ for id_ in plugins.configured(ring) if id_ in ring.adding or id_ not in in_use}
    new -= {entry.write for entry in ring.resources.values()}
    return (*sorted(new), *([trial.resource] if trial and trial.settings and trial.reading else []))


def holds_back_the_wish(turn: Turn) -> bool:
    out, wish = turn.ring.taken_back, turn.intent.key
    return bool(turn.redirect or (out and isinstance(wish, Key) and wish.id in out.keys))


def is_worth_another_try(turn: Turn) -> bool:
    out = turn.ring.taken_back
    return out is not None and (
        out.asked_for != _asked_for(turn) or _taken_back(out).approval in turn.intent.approvals
    )


def _with_settings(turn: Turn, wish: Key) -> Turn:
    ring = turn.ring
    held = None if turn.takes_over else plugins.redirected(ring, wish)
    token = f"Settings-{canary.digest(held and held.kms, wish.kms)[:8]}"
    if held and token not in turn.intent.approvals and held.name not in turn.seen.plugins.dead:
        turn = replace(turn, redirect=wish)
        if obstacle := _obstacle_to(turn, canary.with_another_trial(ring, held.id, wish.kms)):
            message = (
                f"The new settings of {held.ref} may reach another key, and cannot be tried beside the "
                f"old ones: {obstacle.message}. If it is the same key, approve; if not, change kms.name"
            )
            return turn.blocked_by(Blocker(obstacle.reason, message, token))
        return turn
    turn = turn.with_ring(targets.mended(ring, wish, first_contact=turn.is_first_contact))
    if turn.intent.new_version:
        turn = replace(turn, renewed=True).noting(sweep_owed=True)
    if ring.phase is not Phase.READ_ONLY_DEPLOY or turn.ring.keys == ring.keys:
        return turn
    turn = turn.noting(same_key=None)  # the target may be another key now
    return turn.with_ring(canary.with_another_trial(turn.ring)) if ring.trial and ring.trial.against else turn


def _obstacle_to(turn: Turn, on_trial: Keyring) -> Blocker | None:
    try:
        turn.vet(turn.seen.delivery.render(canary.with_sample(on_trial)))
    except Blocked as refusal:
        return refusal.blocker
    if not turn.seen.can_try:
        return Blocker(Reason.CANARY_UNAVAILABLE, "that needs the canary and attestation")
    stuck = turn.seen.plugins.stuck
    return Blocker(Reason.POD_NOT_READY, f"{stuck} is not ready") if stuck else None


def _taken_back(out: TakenBack) -> Blocker:
    message = (
        f"{out.message}, so that config was taken back. Start the plugin and approve, or correct the policy"
    )
    return Blocker(Reason.KMS_UNHEALTHY, message, f"Retry-{canary.digest(out)[:8]}")


def _asked_for(turn: Turn) -> str:
    intent = turn.intent
    kms = intent.key.kms if isinstance(intent.key, Key) else None
    kept = (sorted(intent.keep_keys), intent.previous_keys_limit)
    return canary.digest(intent.wish, kms, kept, turn.seen.plugins.template)
