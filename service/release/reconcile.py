"""One reconcile of a policy that is being released. It takes the place of `rotation.reconcile`.

1. The protocol goes on until nothing is left to do, and a check of the guest passes.
2. The keyring notes that. From then on the protocol stands still, and a Rollout workload is handed over.
3. Once every pod is ready and the guest is as it was, all that is ours is deleted, and the policy last.

No step drops a key from a config. Anything unexpected in 2 or 3 leads back to 1, where it is repaired.
"""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import MANAGED_BY
from service.census.witness import Readings
from service.keys import canary
from service.keys.key import PLAINTEXT
from service.keys.keyring import Keyring, Phase
from service.release import handover
from service.release.request import KEYRING_KEPT, RELEASED, Release
from service.rotation import gate, ownership
from service.rotation import reconcile as protocol
from service.rotation.actions import Action, AskPods, Question, ReadAll, StoreKeyring
from service.rotation.decision import Decision, blocked, conclude, unable_to_verify
from service.rotation.facts import Facts
from service.rotation.judge import Judgement, judge
from service.rotation.status import Notice, Status
from service.rotation.sweep import Background
from service.workloads import copies
from service.workloads.hostfiles import HostFiles
from service.workloads.reload import SYNC_ANNOTATION
from service.workloads.rollout import Rollout
from service.workloads.writes import AnnotatePods, ClearGuest, DeletePolicy, DeleteSecret, WriteSecret

_UNREADY_SECONDS = 600  # then the pod may lack a key, as after a restore of etcd


def reconcile(facts: Facts, release: Release) -> Decision | Question:
    ring, replicas, delivery, intent = facts.ring, facts.replicas, facts.delivery, facts.intent
    if facts.problem or facts.request.paused or not (replicas and delivery and intent):
        return protocol.reconcile(facts)
    background = Background.of(facts.memory.sweep, facts.memory.voided, facts.background).stopped()
    if ring is None and _has_only_the_policy_left(facts, release):
        return _end(facts, background, release, [DeletePolicy(release.policy, release.version)])
    if not (ring and ring.releasing == release.token):
        return _come_to_rest(facts, release)
    try:
        return _let_go(
            replace(judge(facts, replicas, delivery, intent), background=background), ring, release
        )
    except Blocked as refusal:
        return blocked(facts, facts.memory, background, refusal.blocker)


def _has_only_the_policy_left(facts: Facts, release: Release) -> bool:
    """With no keyring: nothing has begun, or we have just deleted it. One that was lost is rebuilt first."""
    assert facts.delivery
    has_ours = any(each.serial for each in facts.delivery.configs)
    if not facts.request.active_key:
        return not has_ours
    return release.deletes_keyring and not (has_ours and isinstance(facts.delivery, Rollout))


def _come_to_rest(facts: Facts, release: Release) -> Decision | Question:
    assert facts.intent
    intent = replace(facts.intent, schedule=None, window=None)
    if intent.key == PLAINTEXT:  # only the protocol may drop a key, as it does so straight after a sweep
        intent = replace(intent, previous_keys_limit=0)
    facts = replace(facts, intent=intent)
    if facts.ring and facts.ring.phase is Phase.IDLE:
        facts = replace(facts, memory=replace(facts.memory, next_check=facts.now.clock))
    result = protocol.reconcile(facts)
    if not (isinstance(result, Decision) and result.status.settled):
        return result

    seen, ring, status, actions = result.seen, facts.ring, result.status, result.actions
    message = f"The release waits for a check of the guest. {status.message}"
    blockers, again = [Blocker(Reason.RELEASING, message)], False
    if seen and seen.standing.doubts:
        blockers = seen.standing.doubts
    elif status.ring != ring:
        again = True
    elif seen and ring and status.ready and seen.verdict.open and seen.reads_all:
        noted = msgspec.structs.replace(ring, releasing=release.token)
        actions, again = [*actions, StoreKeyring(noted, facts.ring_version)], True
        blockers = [Blocker(Reason.RELEASING, "The guest has passed its last check")]
    status = replace(status, settled=False, blockers=blockers)
    return replace(result, actions=actions, status=status, again=again)


def _let_go(seen: Judgement, ring: Keyring, release: Release) -> Decision | Question:
    facts, delivery, replicas = seen.facts, seen.delivery, seen.replicas
    if why := _why_go_back(seen, ring):
        unnoted = StoreKeyring(msgspec.structs.replace(ring, releasing=""), facts.ring_version)
        return _wait(seen, f"The release starts again, as {why}", [unnoted])
    if isinstance(delivery, Rollout) and seen.is_delivered:
        decision = _wait(seen, f"{replicas.workload} is being handed over", handover.writes(delivery, ring))
        return replace(decision, revision=seen.stored)

    prefix = copies.config_prefix(replicas.workload.kind, replicas.workload.name)
    in_use = isinstance(delivery, Rollout) and any(n.startswith(prefix) for n in copies.mounted(replicas))
    if (waits := gate.judge_objects(seen.evidence)) or in_use:
        return _wait(seen, f"Waiting for the pods of {replicas.workload}", besides=waits)

    pods = seen.evidence.active[:1] if facts.request.attest else []
    if facts.answers is None:
        return AskPods(pods, gate=True, thorough=False, whereabouts=True, canary=True, mark=True)
    found = seen.answers.whereabouts
    unread = None in (found.guest, found.home) or not (found.claim or seen.answers.rights_missing)
    if unread or seen.standing.doubts:
        why_not = seen.standing.doubts or seen.verdict.unanswered or [ownership.UNREAD]
        return _wait(seen, "Waiting for the guest to show that it is ours", besides=why_not)
    if pods and not (seen.answers.mark and ring.mark and seen.answers.mark.id == ring.mark):
        if facts.readings is None:  # nothing else shows that etcd has not gone back since the check
            return ReadAll(pods, list(ring.resources) or ["secrets"])
        if unknown := Readings(facts.readings).unread:
            return _wait(seen, "Waiting for a pod to read what is stored", besides=unknown)

    keyring = facts.ring_version if release.deletes_keyring else None
    actions: list[Action] = [ClearGuest(next(iter(pods), None), found.claim.version if found.claim else None)]
    actions += [*delivery.clean_up(), *_traces(seen), DeletePolicy(release.policy, release.version, keyring)]
    return _end(facts, seen.background, release, actions)


def _why_go_back(seen: Judgement, ring: Keyring) -> str:
    delivery, mark = seen.delivery, seen.answers.mark
    at_rest = ring.phase is Phase.IDLE and seen.stored and ring.settled == seen.stored.name
    if not at_rest or ring.imported or any(each.serial > ring.serial for each in delivery.configs):
        return "the keyring has changed"
    if not (seen.is_delivered or (isinstance(delivery, Rollout) and handover.is_done(delivery, ring))):
        return "the config has changed"
    # One that is missing may be one that we have deleted.
    restored = mark and mark.sweep and not seen.no_canary and canary.is_restored(ring, mark)
    if restored or Readings(seen.facts.readings or {}).unreadable:
        return "etcd is not as it was"
    if any(seen.facts.now.clock - since > _UNREADY_SECONDS for _, since in seen.memory.unready):
        return "a pod does not get ready"
    return ""


def _traces(seen: Judgement) -> list[Action]:
    """What a delivery in place has left beside the config, which stays."""
    delivery, target, actions = seen.delivery, seen.delivery.target, list[Action]()
    if isinstance(delivery, Rollout) or target is None:
        return actions
    if isinstance(delivery, HostFiles):
        return [DeleteSecret(target.name, target.uid)]
    if MANAGED_BY.items() <= target.labels.items():
        actions.append(WriteSecret(target.name, {}, delivery.version, {"labels": dict.fromkeys(MANAGED_BY)}))
    pods = [pod.name for pod in seen.replicas.pods if SYNC_ANNOTATION in pod.metadata.annotations]
    return [*actions, AnnotatePods(pods, {SYNC_ANNOTATION: None})]


def _wait(
    seen: Judgement, message: str, actions: Sequence[Action] = (), besides: Sequence[Blocker] = ()
) -> Decision:
    why, facts, background = Blocker(Reason.RELEASING, message), seen.facts, seen.background
    memory = unable_to_verify(seen.memory, why, facts.now)
    status = Status(facts.ring, blockers=[why, *besides])
    return conclude(facts, memory, background, [*background.actions, *actions], status)


def _end(facts: Facts, background: Background, release: Release, actions: Sequence[Action]) -> Decision:
    """There is no policy left to take its status."""
    assert facts.replicas
    kept = KEYRING_KEPT if facts.ring and not release.deletes_keyring else ""
    notice = Notice(RELEASED, f"{facts.replicas.workload} is no longer managed{kept}")
    memory = unable_to_verify(facts.memory, Blocker(Reason.RELEASING, "The release is ending"), facts.now)
    status = Status(facts.ring, notices=[notice])
    return replace(conclude(facts, memory, background, [*background.actions, *actions], status), stale=True)
