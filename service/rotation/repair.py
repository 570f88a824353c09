"""The rules that apply in any phase: they make the keyring account for all that is out there.

They wait for nothing, and go on while the wanted key is refused. `machine.RULES` has their order.
"""

from dataclasses import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.census import coverage
from service.keys import retention, revocation
from service.keys.key import Key
from service.keys.keyring import Phase
from service.rotation import adoption
from service.rotation.turn import Turn


def note_finished_hooks(turn: Turn) -> Turn:
    """So that a Job which is cleaned away is not made again. In Idle the Job itself is the only record."""
    ring, intent = turn.ring, turn.intent
    if ring.phase is Phase.IDLE:
        return turn
    runs = filter(None, (intent.hook_runs.get(intent.job_name(hook, ring)) for hook in intent.hooks))
    done = [str(run.hook) for run in runs if not run.blocker and str(run.hook) not in ring.hooks_done]
    return turn.noting(hooks_done=(*ring.hooks_done, *done)) if done else turn


def distrust_the_past(turn: Turn) -> Turn:
    """If the stored revision was reverted or never delivered, an earlier gate or sweep proves nothing."""
    if turn.is_first_contact or turn.carried:
        return turn
    ring = turn.ring.unretired(turn.now)
    gate_stands = turn.seen.verdict.open and not ring.imported
    if waiting := turn.found.not_yet_promoted(ring, gate_stands=gate_stands, delivered=turn.was_overwritten):
        ring = ring.unpromoted(waiting, turn.now)
    if not turn.found.working and turn.seen.delivery.config_hash not in ring.issued:
        # The keyring may be older than that config, and no pod can show what its target went on to do.
        ring = retention.with_written_target(ring, {key.name for key in ring.keys.values()})
    turn = turn.with_ring(ring)
    return turn.noting(sweep_owed=True, settled="") if ring.settled == turn.revision_before.name else turn


def adopt_configs(turn: Turn) -> Turn:
    return turn.with_ring(adoption.adopt(turn.ring, turn.found, turn.now))


def note_revocations(turn: Turn) -> Turn:
    return turn.with_ring(revocation.noted(turn.ring, turn.intent.revoked_keys, turn.now))


def note_the_guest(turn: Turn) -> Turn:
    """Which one it is, what it serves, and what its pods had read when we first looked."""
    seen, standing, answers = turn.seen, turn.seen.standing, turn.seen.answers
    ring = coverage.noted(
        turn.ring, answers.served, answers.mark, turn.intent.approvals, first_contact=turn.is_first_contact
    )
    turn = turn.with_ring(ring)
    if not standing.unread:
        doubts = {each.approval: each.message for each in standing.doubts if each.approval}
        turn = turn.noting(guest=standing.guest, home=standing.home, doubts=doubts)
    if ring.witnessed is None and ring.phase is Phase.IDLE and seen.witnessed and seen.verdict.open:
        turn = turn.noting(witnessed=seen.witnessed.counts)
    return turn.noting(names_serial=True) if seen.needs_serial and not seen.no_canary else turn


def put_back_needed_keys(turn: Turn) -> Turn:
    seen, mark, wish = turn.seen, turn.seen.answers.mark, turn.intent.key
    ring = retention.with_written_target(turn.ring, seen.witnessed.keys if seen.witnessed else (), mark)
    named = seen.stale_reads(ring) | ({wish.name} if isinstance(wish, Key) else set())
    restored = None if seen.background.has_left(mark) else mark
    more = retention.put_back(ring, restored, named, turn.now, lacks_key=seen.lacks_key)
    return turn.with_ring(ring).unless_refused(lambda turn: turn.with_ring(more))


def refuse_a_revoked_wish(turn: Turn) -> Turn:
    try:
        if isinstance(turn.intent.key, Key):
            revocation.refuse(turn.ring, turn.intent.key, turn.intent.revoked_keys)
    except Blocked as refusal:
        if turn.is_first_contact:
            raise
        return replace(turn, intent=turn.intent.refused(refusal.blocker)).blocked_by(refusal.blocker)
    return turn


def keep_wanted_keys(turn: Turn) -> Turn:
    intent = turn.intent
    if not intent.stands_still:
        turn = turn.unless_refused(lambda it: it.with_ring(retention.retained(it.ring, intent, it.now)))
    for name in retention.missing(turn.ring, intent):
        if name in (each.ref.name for each in turn.ring.revoked):
            why = "has been revoked; take it out"
        else:
            why = "the keyring does not hold; import an export that has it"
        turn = turn.blocked_by(Blocker(Reason.KEY_NOT_FOUND, f"keepKeys names {name}, which {why}"))
    return turn


def report_invalid_settings(turn: Turn) -> Turn:
    settings = (turn.intent.window, turn.intent.datastore and turn.intent.datastore.access)
    return turn.blocked_by(*(each for each in settings if isinstance(each, Blocker)))
