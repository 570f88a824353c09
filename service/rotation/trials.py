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
from service.rotation.step import Step
from service.rotation.work import Work

# Each of these three takes one trial a step further, while the gate is open.


def of_target(step: Step) -> tuple[Step, bool]:
    """A new name, and whether it has passed. If it has the active key's key_id, the two are then compared."""
    ring, key_ids = step.ring, step.seen.verdict.key_ids
    shared = plugins.shared_key_id(ring, key_ids)
    is_renewed = ring.target == ring.active and plugins.untried(ring, key_ids, has_stale=False)
    if not (step.seen.can_try and (canary.needs_trial(ring) or is_renewed)):
        return step.noting(same_key=plugins.is_telling(shared)) if shared else step, True
    if ring.trial is None:  # the rotation began without the canary
        return step.with_ring(canary.with_trial(ring)), False
    if not ring.trial.against:
        if not _has_decrypted(step):
            return _awaiting_proof(step), False
        compares = shared and ring.same_key is None
        return (
            (step.with_ring(canary.with_another_trial(ring, ring.active)), False)
            if compares
            else (step, True)
        )
    if ring.same_key is not None:
        return step, True
    if _cannot_decrypt(step):
        return step.with_ring(revocation.told_apart(ring, shared)).noting(same_key=False), True
    return (step.noting(same_key=True), True) if _has_decrypted(step) else (_awaiting_proof(step), False)


def of_key_id(step: Step) -> Step:
    """A new key_id. The pods write with it already, but a sweep would put every other object under it too."""
    ring, seen = step.ring, step.seen
    if not seen.can_try:
        return step.noting(trial=None)
    if not (ring.trial or seen.plugins.across):
        restarts = not seen.delivery.version
        waiting = work.waiting_to_begin(step, Work.TRIAL) if restarts else None
        return waiting or step.with_ring(canary.with_another_trial(ring))
    if _has_decrypted(step):
        return step.noting(tried=dict(seen.plugins.key_ids), trial=None)
    return _awaiting_proof(step)


def of_settings(step: Step) -> Step:
    """Other settings. They have to reach the key that the present ones do."""
    ring, wish, proof = step.ring, step.untried_settings, step.seen.proof
    if wish is None or any(each.approval for each in step.blockers):
        return step
    if ring.trial is None:
        return step.with_ring(canary.with_another_trial(ring, wish.id, wish.kms))
    if _has_decrypted(step) and step.seen.plugins.same_key_id:
        mended = targets.mended(ring, wish, first_contact=False)
        return replace(step, ring=mended, untried_settings=None).noting(trial=None)
    if not (_has_decrypted(step) or _cannot_decrypt(step)):
        return _awaiting_proof(step)
    why = proof.failure.message if proof and proof.failure else "the plugin reports another key_id"
    message = (
        f"The new settings of {wish.ref} do not reach the same key, so the old ones stay: {why}. "
        "Put them back; to move to another key, change kms.name too"
    )
    return step.blocked_by(Blocker(Reason.DECRYPT_FAILED, message))


def has_untried_key_id(step: Step) -> bool:
    seen = step.seen
    has_stale = bool(seen.witnessed and seen.witnessed.counts)
    untried = seen.can_try and plugins.untried(step.ring, seen.verdict.key_ids, has_stale=has_stale)
    return bool(step.ring.trial) or untried


def _has_decrypted(step: Step) -> bool:
    return bool(step.seen.proof and step.seen.proof.passed)


def _cannot_decrypt(step: Step) -> bool:
    proof = step.seen.proof
    return bool(proof and proof.failure and proof.failure.reason is Reason.DECRYPT_FAILED)


def _awaiting_proof(step: Step) -> Step:
    ring, proof = step.ring, step.seen.proof
    if proof is None:
        return replace(step, wants_proof=True)
    if proof.sampled:
        return step.with_ring(
            canary.with_sample(ring, plugins.target_key_id(ring, step.seen.plugins.key_ids))
        )
    return step.blocked_by(proof.failure)


# These two are rules for any phase.


def apply_settings(step: Step) -> Step:
    """Settings that may reach another key are first tried beside the old ones, while those work."""
    if isinstance(wish := step.intent.key, Key) and wish.name:
        step = step.unless_refused(lambda step: _with_settings(step, wish))
    on_trial = step.ring.trial and step.ring.trial.settings
    return (
        step.noting(trial=None)
        if on_trial and on_trial != (step.untried_settings and step.untried_settings.kms)
        else step
    )


def take_back_refused_plugins(step: Step) -> Step:
    """In Reload, a pod refuses a config with a KMS plugin that does not answer, and goes on with its old one.

    The next pod to start would have no old one, and would never be ready. So the new plugins are taken out
    again, until someone approves or changes something.
    """
    is_back = step.is_delivered and (step.seen.verdict.open or step.seen.lacks_key)  # or never will be ready
    if is_worth_another_try(step) and is_back:
        step = step.noting(taken_back=None)
    ring, refused = step.ring, step.seen.plugins.refused
    if refused and ring.adding:
        keys = {*ring.adding, *(ring.keys[id_].base.id for id_ in ring.adding if id_ in ring.keys)}
        keys.update(ring.taken_back.keys if ring.taken_back else ())
        taken_back = TakenBack(tuple(sorted(keys)), refused, _asked_for(step), ring.serial)
        if ring.target in keys or (ring.trial and ring.trial.settings):
            step = step.with_ring(ring.interrupted(step.now)).noting(trial=None)
        step = step.noting(taken_back=taken_back, adding=())
    if (out := step.ring.taken_back) is None:
        return step
    resources = {
        pattern: structs.replace(entry, read=tuple(id_ for id_ in entry.read if id_ not in out.keys))
        for pattern, entry in step.ring.resources.items()
    }
    return step.noting(resources=resources).blocked_by(_taken_back(out))


def may_be_taken_back(step: Step) -> tuple[str, ...]:
    """The plugins that a delivery adds. Settings on trial go by the trial's name."""
    ring, trial, found = step.ring, step.ring.trial, step.found
    # A restored keyring may have adopted a plugin from a config that no pod would load.
    configs = (found.all_known and found.run_by(found.servers)) or [c for c in found.configs if c.in_use]
    loaded = {id_ for each in configs for pattern in each.providers for id_ in each.keys_of(pattern)}
    loaded -= plugins.moved_targets(step.before, ring)
    new = {id_ for id_ in plugins.configured(ring) if id_ in ring.adding or id_ not in loaded}
    new -= {entry.write for entry in ring.resources.values()}
    return (*sorted(new), *([trial.resource] if trial and trial.settings and trial.reading else []))


def holds_back_the_wish(step: Step) -> bool:
    out, wish = step.ring.taken_back, step.intent.key
    return bool(step.untried_settings or (out and isinstance(wish, Key) and wish.id in out.keys))


def is_worth_another_try(step: Step) -> bool:
    out = step.ring.taken_back
    return out is not None and (
        out.asked_for != _asked_for(step) or _taken_back(out).approval in step.intent.approvals
    )


def _with_settings(step: Step, wish: Key) -> Step:
    ring = step.ring
    held = None if step.takes_over else plugins.redirected(ring, wish)
    token = f"Settings-{canary.digest(held and held.kms, wish.kms)[:8]}"
    is_repair = held and (held.name in step.seen.plugins.dead or _is_serving(step, wish))
    if held and not is_repair and token not in step.intent.approvals:
        step = replace(step, untried_settings=wish)
        if obstacle := _obstacle_to(step, canary.with_another_trial(ring, held.id, wish.kms)):
            message = (
                f"The new settings of {held.ref} may reach another key, and cannot be tried beside the "
                f"old ones: {obstacle.message}. If it is the same key, approve; if not, change kms.name"
            )
            return step.blocked_by(Blocker(obstacle.reason, message, token))
        return step
    step = step.with_ring(targets.mended(ring, wish, first_contact=step.is_first_contact))
    if step.intent.new_version:
        step = replace(step, renewed=True).noting(sweep_owed=True)
    if ring.phase is not Phase.READ_ONLY_DEPLOY or step.ring.keys == ring.keys:
        return step
    step = step.noting(same_key=None)  # the target may be another key now
    return step.with_ring(canary.with_another_trial(step.ring)) if ring.trial and ring.trial.against else step


def _is_serving(step: Step, wish: Key) -> bool:
    """Whether a Ready pod runs these settings, as when a change of them is undone in mid-rollout."""
    revision = step.with_ring(targets.mended(step.ring, wish, first_contact=False)).revision()
    ready = (pod for pod in step.seen.evidence.active if pod.ready and not pod.terminating)
    return any(step.seen.delivery.was_started_on(pod, revision) for pod in ready)


def _obstacle_to(step: Step, on_trial: Keyring) -> Blocker | None:
    try:
        step.vet(step.seen.delivery.render(canary.with_sample(on_trial)))
    except Blocked as refusal:
        return refusal.blocker
    if not step.seen.can_try:
        return Blocker(Reason.CANARY_UNAVAILABLE, "that needs the canary and attestation")
    stuck = step.seen.plugins.stuck
    return Blocker(Reason.POD_NOT_READY, f"{stuck} is not ready") if stuck else None


def _taken_back(out: TakenBack) -> Blocker:
    message = (
        f"{out.message}, so that config was taken back. Start the plugin and approve, or correct the policy"
    )
    return Blocker(Reason.KMS_UNHEALTHY, message, f"Retry-{canary.digest(out)[:8]}")


def _asked_for(step: Step) -> str:
    intent = step.intent
    kms = intent.key.kms if isinstance(intent.key, Key) else None
    kept = (sorted(intent.keep_keys), intent.previous_keys_limit)
    return canary.digest(intent.request_id, kms, kept, step.seen.plugins.template)
