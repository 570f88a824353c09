"""While nothing has changed, a check asks one pod in turn.

Its answer can only renew the verdict of a check of all the pods, by being the same as it was then. It never
reaches the gate. Anything else, silence included, has all the pods asked at once.
"""

from dataclasses import replace

from service.census.witness import Witnessed
from service.keys.canary import digest
from service.rotation import checks
from service.rotation.actions import AskPods
from service.rotation.decision import Decision
from service.rotation.facts import Answers, Facts, Memory
from service.workloads.attestation import Attestation

# For the one pod. A check of all may need the rest of the reconcile's time to find that they are silent.
SECONDS = 5


def question(facts: Facts, asked: AskPods) -> AskPods | None:
    """What may be asked in place of `asked`."""
    memory = facts.memory
    if not (memory.heard and asked.pods and memory.verification and memory.verification.passed):
        return None
    if facts.answers or facts.now.clock < (memory.next_check or 0):
        return None
    return replace(asked, pods=[asked.pods[memory.turn % len(asked.pods)]])


def after_one(facts: Facts, asked: AskPods, answers: Answers) -> Memory:
    """The check is still due unless the answer is as before."""
    memory = facts.memory
    assert memory.verification
    if _gist(facts, answers, asked.pods[0].name) not in memory.heard:
        return replace(memory, heard=())
    return replace(
        memory,
        verification=replace(memory.verification, time=facts.now.wall),
        next_check=facts.now.clock + checks.interval(facts),
        turn=memory.turn + 1,
    )


def noting(facts: Facts, decision: Decision) -> Decision:
    """Remembers what each pod has said, if that was all well and left nothing to do or to tell."""
    if (answers := facts.answers) is None:
        return decision
    status, check = decision.status, decision.memory.verification
    acted = decision.actions or facts.sealed  # a write of the copy that failed leaves the same answers
    quiet = status.settled and check and check.passed and not (acted or status.notices)
    pods = answers.attestations if quiet and answers.thorough and _are_alike(facts) else ()
    heard = tuple(filter(None, (_gist(facts, answers, pod) for pod in pods)))
    return replace(decision, memory=replace(decision.memory, heard=heard))


def _are_alike(facts: Facts) -> bool:
    """Whether one pod speaks for all. It does not if each has its own KMS plugin, or its own host's file."""
    ring, replicas = facts.ring, facts.replicas
    return bool(
        ring and replicas and not (replicas.workload.is_static or any(key.kms for key in ring.keys.values()))
    )


def _gist(facts: Facts, answers: Answers, pod: str) -> str:
    """A digest of what a verdict on this pod rests on, less what moves while all is well."""
    ring, replicas, delivery, said = facts.ring, facts.replicas, facts.delivery, answers.attestations.get(pod)
    if not (ring and replicas and delivery and isinstance(said, Attestation)):
        return ""
    if isinstance(answers.leases, str):
        return ""
    read = (
        [each.metadata.resource_version for each in (replicas.workload, *replicas.pods)],
        (facts.request.generation, facts.request.approvals, facts.ring_version, facts.access),
        (delivery.config_hash, delivery.version),
    )
    # A Lease with no pod may be a ghost's, so it must not have been renewed.
    leases = {
        lease.name: "" if any(lease.is_named_after(p.hostname) for p in replicas.pods) else lease.renew_time
        for lease in answers.leases
    }
    found = replace(answers.whereabouts, home=None)  # which is no answer of the guest's
    return digest(
        read,
        (pod, replace(said, reads=None), bool(said.reads), Witnessed.of(ring, {pod: said}).counts),
        replace(answers, attestations={}, leases=(), leases_at=0, pods_after=None, whereabouts=found),
        leases,
    )
