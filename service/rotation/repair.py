"""The rules that apply in any phase: they make the keyring account for all that is out there.

They wait for nothing, and go on while the wanted key is refused. `machine.RULES` has their order.
"""

from dataclasses import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.census import coverage
from service.keys import canary, recovery, retention, revocation, sealing, wildcards
from service.keys.key import Key
from service.keys.keyring import Keyring, Phase, leading
from service.keys.revision import short
from service.rotation import adoption
from service.rotation.step import Step

_CLASHES = (Reason.CONFIG_NOT_EXPRESSIBLE, Reason.SIDECAR_CONFLICT)


def note_finished_hooks(step: Step) -> Step:
    """So that a Job which is cleaned away is not made again. In Idle the Job itself is the only record."""
    ring, intent = step.ring, step.intent
    if ring.phase is Phase.IDLE:
        return step
    runs = filter(None, (intent.hook_runs.get(intent.job_name(hook, ring)) for hook in intent.hooks))
    done = [str(run.hook) for run in runs if not run.blocker and str(run.hook) not in ring.hooks_done]
    return step.noting(hooks_done=(*ring.hooks_done, *done)) if done else step


def undo_a_late_birth(step: Step) -> Step:
    """Between storing the keyring and delivering it, a pod has started without its key, or may do so."""
    seen, ring = step.seen, step.ring
    ours = [short(config_hash) for config_hash in ring.issued if config_hash]
    took_it_up = any(each.config is None or each.config in ours for each in seen.servers)
    if not ring.newborn or step.is_delivered or seen.is_unborn or took_it_up:
        return step
    return step.with_ring(ring.unborn(step.now))


def promote_after_an_import(step: Step) -> Step:
    """The export was made just before the promotion, which has very likely happened since."""
    ring = step.ring
    if (
        ring.imported
        and ring.imported.whole
        and recovery.was_about_to_promote(ring)
        and not step.found.working
    ):
        return step.with_ring(ring.promoted()).entering(Phase.WRITE_PROMOTE)
    return step


def undo_unconfirmed_progress(step: Step) -> Step:
    """If the stored revision was reverted or never delivered, an earlier gate or sweep proves nothing."""
    if not step.is_missing:
        return step
    ring = step.ring.unretired(step.now)
    gate_stands = step.seen.verdict.open and not ring.imported
    if waiting := step.found.not_yet_promoted(ring, gate_stands=gate_stands, delivered=step.was_overwritten):
        ring = ring.unpromoted(waiting, step.now)
    step = step.with_ring(ring)
    if ring.settled == step.revision_before.name:
        return step.noting(sweep_owed=True, settled="")
    return step.noting(sweep_owed=True) if step.was_replaced else step


def keep_a_target_that_may_have_written(step: Step) -> Step:
    """A keyring that was restored or copied does not know what its target went on to do."""
    seen, found, ring, mark = step.seen, step.found, step.ring, step.seen.answers.mark
    if not any(entry.target for entry in ring.resources.values()):
        return step
    marked = mark.keys if mark and mark.id != ring.mark else ()
    is_outdated = bool(marked) or seen.has_strays(ring) or seen.standing.is_doubted
    ids = set(marked)
    if ring.target != ring.active and seen.witnessed:  # else a read may be of a resource that it has already
        ids.update(key.id for key in ring.keys.values() if key.name in seen.witnessed.keys)
    if is_outdated or step.was_replaced:
        ids.update(key.id for key in ring.keys.values() if found.may_have_written(key))
    if is_outdated:  # other servers than these may have written
        ids.update(found.alive_keys)
    return step.with_ring(retention.with_written_target(ring, ids))


def adopt_configs(step: Step) -> Step:
    joined = adoption.adopt(step.ring, step.found, step.now)
    for ring in wildcards.arrangements(joined, step.found.run_by(step.found.working)):
        if _is_expressible(step, ring):
            return step.with_ring(ring)
    if _is_expressible(step, wildcards.pooled(joined, step.now)):
        return _pool(step, joined)
    # No config can hold all the keys. With no server at work, there is none that could lose one.
    last = None if step.found.working else step.found.last_after(step.before)
    if last and _is_expressible(step, ring := wildcards.as_running(joined, [last])):
        return step.with_ring(ring)
    message = (
        "A config that someone has put in use cannot be joined with the keyring's, as a KMS name, socket or "
        "sidecar would stand twice. If its pods stored nothing, take that config out of the workload and "
        "delete them"
    )
    raise Blocked(Reason.CONFIG_NOT_EXPRESSIBLE, message)


def _is_expressible(step: Step, ring: Keyring) -> bool:
    try:
        if ring.resources != step.ring.resources:
            step.seen.delivery.render(ring)
    except Blocked as refusal:
        if refusal.blocker.reason not in _CLASHES or step.takes_over:
            raise
        return False
    return True


def note_revocations(step: Step) -> Step:
    return step.with_ring(revocation.noted(step.ring, step.intent.revoked_keys, step.now))


def note_the_guest(step: Step) -> Step:
    """Which one it is, what it serves and has sealed, and what its pods had read when we first looked."""
    seen, standing, answers = step.seen, step.seen.standing, step.seen.answers
    ring = coverage.noted(
        step.ring, answers.served, answers.mark, step.intent.approvals, first_contact=step.is_first_contact
    )
    step = step.with_ring(sealing.noted(ring, answers.escrow))
    if not standing.unread:
        doubts = {each.approval: each.message for each in standing.doubts if each.approval}
        step = step.noting(guest=standing.guest, home=standing.home, doubts=doubts)
    if ring.witnessed is None and ring.phase is Phase.IDLE and seen.witnessed and seen.verdict.open:
        step = step.noting(witnessed=seen.witnessed.counts)
    return step.noting(names_serial=True) if seen.needs_serial and not seen.no_canary else step


def note_strays(step: Step) -> Step:
    """A sweep that is under way judges that for itself."""
    sweeping = step.seen.background.sweep and not step.used_sweep
    return step.noting(sweep_owed=True) if not sweeping and step.seen.has_strays(step.ring) else step


def put_back_needed_keys(step: Step) -> Step:
    seen, ring, wish = step.seen, step.ring, step.intent.key
    named = seen.stale_reads(ring) | step.intent.keep_keys | ({wish.name} if isinstance(wish, Key) else set())
    named |= {key.name for key in ring.keys.values() if ring.taken_back and key.id in ring.taken_back.keys}
    asks = seen.facts.request.attest
    wide = retention.covering(ring, step.intent) if seen.lacks_key else ring
    more = retention.put_back(wide, seen.earlier_mark, named, step.now, lacks_key=seen.lacks_key, asks=asks)
    after = step.reading_like(more)
    clashes = any(each.reason is Reason.CONFIG_NOT_EXPRESSIBLE for each in after.blockers)
    if clashes and seen.lacks_key:
        return step.unless_refused(lambda step: _pool(step, more))
    return after


def _pool(step: Step, needed: Keyring) -> Step:
    """One list of keys holds any KMS name, but gives some resources another write key. Raises `Blocked`."""
    seen, writer = step.seen, needed.keys[leading(needed.resources).write]
    doubts = {*step.ring.doubts, *(each.approval for each in seen.standing.doubts if each.approval)}
    token = f"Pool-{canary.digest(writer.id, step.ring.swept_at, *sorted(doubts))[:8]}"
    unseen = doubts or (seen.evidence.departures.may_serve and not seen.verdict.open)
    if token in step.intent.approvals or (step.found.all_read(writer.id, needed.resources) and not unseen):
        return step.with_ring(wildcards.pooled(needed, step.now))
    message = (
        "A wildcard and another resource both need one KMS key, so every resource has to write with "
        f"{writer.ref}. An apiserver may fail to read those writes until it has that config; approve to go on"
    )
    if doubts:  # which cannot be settled while the guest cannot be read
        message += ", but only once no other apiserver uses this etcd, as its owner is in doubt"
    raise Blocked(Reason.CONFIG_NOT_EXPRESSIBLE, message, token)


def refuse_a_revoked_wish(step: Step) -> Step:
    try:
        if isinstance(step.intent.key, Key):
            revocation.refuse(step.ring, step.intent.key, step.intent.revoked_keys)
    except Blocked as refusal:
        if step.is_first_contact:
            raise
        return replace(step, intent=step.intent.refused(refusal.blocker)).blocked_by(refusal.blocker)
    return step


def keep_wanted_keys(step: Step) -> Step:
    intent = step.intent
    if not intent.stands_still:
        kept = replace(step, blockers=()).reading_like(retention.retained(step.ring, intent, step.now))
        advice = "The spec keeps an earlier key that cannot be put back, so keep fewer"
        refusals = (replace(each, message=f"{advice}. {each.message}") for each in kept.blockers)
        step = step.with_ring(kept.ring).blocked_by(*refusals)
    for name in retention.missing(step.ring, intent):
        if name in (each.ref.name for each in step.ring.revoked):
            why = "has been revoked; take it out"
        else:
            why = "the keyring does not hold; import an export or a snapshot that has it"
        step = step.blocked_by(Blocker(Reason.KEY_NOT_FOUND, f"keepKeys names {name}, which {why}"))
    return step


def report_invalid_settings(step: Step) -> Step:
    settings = (step.intent.window, step.intent.datastore and step.intent.datastore.access)
    return step.blocked_by(*(each for each in settings if isinstance(each, Blocker)))
