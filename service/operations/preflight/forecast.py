"""Runs the state machine forward in a world where every gate opens and every approval is given."""

from dataclasses import dataclass, replace
from enum import StrEnum

import msgspec

from service.api.blockers import Blocked, Reason
from service.census.witness import Witnessed
from service.keys.canary import Proof
from service.keys.keyring import Keyring, Phase
from service.keys.revision import FoundConfig, Renderer, Revision
from service.rotation import hooks
from service.rotation.gate import Verdict
from service.rotation.intent import Intent
from service.rotation.machine import Observed, Step, decide

_MAX_TURNS = 100


class Action(StrEnum):
    DELIVER = "Deliver"
    AWAIT = "Await"  # a revision that has been delivered already
    HOLD = "Hold"
    SWEEP = "Sweep"


@dataclass(frozen=True, slots=True)
class Stage:
    action: Action
    ring: Keyring
    revision: Revision


@dataclass(frozen=True, slots=True)
class Forecast:
    stages: tuple[Stage, ...]
    last: Keyring

    def count(self, action: Action) -> int:
        return sum(stage.action is action for stage in self.stages)


def forecast(
    intent: Intent, stored: Keyring | None, seen: Observed, render: Renderer, *, lone: bool = False
) -> Forecast:
    """Raises `Blocked` as `decide` would. The keys that it generates are thrown away."""
    holds_start, intent = Phase.READ_ONLY_DEPLOY in intent.hold_before, intent.unhindered()
    key_ids = seen.verdict.key_ids or (stored.key_ids if stored else {})
    was_open = seen.verdict.open
    seen = replace(seen, verdict=replace(seen.verdict, open=False), swept=False, may_start=True)
    step = decide(intent, stored, seen, render)
    stages: list[Stage] = []
    refusals = {reason for reason in Reason if reason.stalls} - {
        each.reason for each in seen.verdict.blockers
    }
    if step.awaits_gate and not (step.deliver or was_open or step.ring.settled == step.revision.name):
        stages.append(Stage(Action.AWAIT, step.ring, step.revision))

    before = stored
    for turn in range(_MAX_TURNS):
        begins = step.ring.phase is Phase.READ_ONLY_DEPLOY and not (
            before and before.phase is step.ring.phase
        )
        if holds_start and (begins or before is None):
            stages.append(Stage(Action.HOLD, step.ring.entering(Phase.IDLE, seen.now), step.revision))
        before = step.ring
        for refusal in (blocker for blocker in step.blockers if blocker.reason in refusals):
            raise Blocked(refusal.reason, refusal.message)
        if turn and step.settled:
            return Forecast(tuple(stages), step.ring)
        tokens = {blocker.approval for blocker in step.blockers if blocker.reason is Reason.AWAITING_APPROVAL}
        for action, applies in (
            (Action.HOLD, tokens),
            (Action.SWEEP, step.sweep),
            (Action.DELIVER, step.deliver),
        ):
            if applies:
                stages.append(Stage(action, step.ring, step.revision))
        intent = replace(intent, approvals=intent.approvals | tokens)
        verdict = Verdict(open=True, config_hash=step.revision.config_hash, key_ids=key_ids)
        trial = step.ring.trial
        proof = Proof(sampled=bool(trial and (lone or trial.against) and not trial.reading))
        ring = msgspec.structs.replace(step.ring, mark="")  # there is no guest to hold it against
        step = decide(intent, ring, replace(_after(step, seen), verdict=verdict, proof=proof), render)
    raise Blocked(Reason.INVALID_SPEC, f"The rotation would not end within {_MAX_TURNS} steps")


def _after(step: Step, seen: Observed) -> Observed:
    delivered = step.revision
    key_ids = (
        seen.verdict.key_ids if step.ring.phase is Phase.MIGRATING else {}
    )  # a target's is not known yet
    return replace(
        seen,
        configs=[FoundConfig(delivered.config_hash, step.ring.providers())],
        carries=lambda revision: revision == delivered,
        servers=(),
        mark=None,
        new_mark="",
        lacks_key=False,
        witnessed=Witnessed(step.ring.witnessed or {}),
        plugins=replace(seen.plugins, refused="", key_ids=key_ids, same_key_id=True),
        target_version=step.ring.replaces,
        swept=step.sweep,
        reads_all=True,
    )


def held_phase(stage: Stage) -> Phase:
    return hooks.NEXT[stage.ring.phase][0]
