"""The life of a check: when a guest is due for one, what it is asked, the verdict, and its withdrawal.

A guest passes if its pods run our config and can read, and its etcd is as the last sweep left it.
"""

from dataclasses import replace

from service.api.blockers import Reason
from service.api.workloads import Pod
from service.census import coverage, witness
from service.keys import canary, plugins, revocation, sealing
from service.keys.key import Key
from service.keys.keyring import Keyring, Phase
from service.keys.revision import short
from service.rotation import gate
from service.rotation.actions import AskPods, ReadAll, Seal
from service.rotation.facts import Facts, Memory
from service.rotation.judge import Judgement
from service.rotation.status import NOT_CHECKED, UNASKED, Notice, Verification, unconfirmed
from service.workloads.attestation import Attestation
from service.workloads.delivery import Mode

_FAILURES = (Reason.KMS_UNHEALTHY, Reason.KEY_ID_MISMATCH, Reason.CONFIG_NOT_LOADED)
_SILENT = (Reason.ATTESTATION_FAILED, Reason.GUEST_UNREACHABLE)
_RECHECK_SECONDS = 30  # after a check that did not pass


# When one is due.


def scheduled(facts: Facts) -> Memory:
    """For an owner that is new to this process.

    Its check is due when it would have been, or restarts could put it off for ever. Checks that were missed
    are spread over as long as they are late, so that a fleet is not asked at once. A fault goes first,
    and so does an owner that was made anew over its keyring, as nothing says when that was last checked.
    """
    last, ring, every = facts.request.verification, facts.ring, interval(facts)
    faulted = (last and not last.passed and last.reason != NOT_CHECKED) or (ring and ring.doubts)
    left = every - (facts.now.wall - last.time).total_seconds() if last else -every
    share = 1 if left > 0 else (int.from_bytes(facts.entropy(2)) + 1) / 65536
    wait = 0 if faulted or facts.request.is_new else share * min(abs(left), every)
    checked = (last and last.state) or (_state(facts, ring) if ring and ring.phase is Phase.IDLE else "")
    memory = replace(facts.memory, next_check=facts.now.clock + wait, checked=checked)
    return replace(memory, verification=last, unconfirmed=unconfirmed(last))


def interval(facts: Facts) -> float:
    return min(facts.intervals) if facts.ring and facts.ring.kms_names() else facts.intervals.verify


def is_due(seen: Judgement) -> bool:
    """A restore of etcd restarts every apiserver, so new ones are checked as soon as they are Ready."""
    if seen.ring is None:
        return False
    if seen.facts.now.clock >= (seen.memory.next_check or 0):
        return True
    return seen.at_rest and seen.memory.checked != _state(seen.facts, seen.ring) and _may_open(seen)


def _state(facts: Facts, ring: Keyring | None) -> str:
    """A digest of what a check is about."""
    assert facts.replicas and facts.delivery  # noqa: PT018
    pods = sorted((witness.process(p), p.ready) for p in facts.replicas.pods if not p.status.finished)
    keys = ring and (ring.serial, ring.phase, ring.swept_at, ring.settled)
    spec = (facts.request.generation, facts.request.escrow)
    return canary.digest(spec, pods, facts.delivery.config_hash, keys)


# What is asked.


def question(seen: Judgement, *, thorough: bool, decrypts: bool = False) -> AskPods:
    ring, request, may_open = seen.ring, seen.facts.request, _may_open(seen)
    container, asks = seen.replicas.container["name"], may_open or thorough or bool(ring and ring.doubts)
    running = [pod for pod in seen.evidence.active if pod.status.pod_ip and pod.runs(container)]
    uses_canary = request.canary != "Disabled"
    writes = uses_canary and not (request.previewing or request.paused) and ring is not None
    sweeps_next = ring and ring.phase is Phase.MIGRATING and ring.sweep_owed and not seen.background.report
    discovers = thorough and may_open and bool(sweeps_next or is_due(seen))
    return AskPods(
        running if request.attest and asks else [],
        gate=may_open or seen.is_unborn,
        thorough=thorough,
        version=thorough and not request.attest,
        kms_health=asks and _health_matters(seen),
        resources=[
            *((seen.intent.resources or ()) if decrypts else ()),
            *(coverage.switchable(ring) if ring and discovers else ()),
        ],
        wake=discovers and seen.at_rest,
        whereabouts=asks,
        canary=uses_canary,
        mark=uses_canary,
        escrow=asks and _escrow_matters(seen),
        serial=writes and bool(ring and ring.names_serial) and seen.delivery.mode is Mode.RELOAD,
        write=writes and counts_matter(seen) and bool(seen.evidence.expected.secrets_kms),
    )


def counts_matter(seen: Judgement) -> bool:
    """From the sweep on, what the pods have read bears on what happens when the gate opens."""
    before = (Phase.READ_ONLY_DEPLOY, Phase.WRITE_PROMOTE)
    return seen.ring is not None and seen.ring.phase not in before and _may_open(seen)


def suspects(seen: Judgement) -> ReadAll | None:
    """For the pods that may be unable to read something. One with no config counts nothing."""
    ring, memory = seen.ring, seen.memory
    mark = seen.facts.answers.mark if seen.facts.answers else None  # whoever has claimed it
    stale = ring and seen.at_rest and seen.stale_reads(ring) and is_due(seen)
    unread = seen.standing.unread  # its namespace or its mark, perhaps for want of a key
    uncounted = ring and seen.at_rest and not witness.sees_all(ring, mark)
    pods = [
        pod
        for pod, answer in seen.evidence.counted
        if stale
        or unread
        or memory.unreadable
        or pod in seen.stuck
        or (
            (answer.failed_reads or not answer.reads or uncounted)
            and _reader(seen, pod, answer) not in memory.read_all
        )
    ]
    configured = (pattern for each in seen.delivery.configs for pattern in each.providers)
    patterns = [*(ring.resources if ring else configured), *coverage.unknown(ring, mark)]
    patterns += seen.intent.resources or ["secrets"]
    return ReadAll(pods, list(dict.fromkeys(patterns))) if pods else None


def _reader(seen: Judgement, pod: Pod, answer: Attestation) -> str:
    """What a list that has ended well speaks for. In Reload, a process may go on to another config."""
    config = next((each.config for each in seen.servers if each.name == pod.name), None)
    return f"{witness.process(pod)}/{config}/{answer.failed_reads}"


def repair_of_escrow(seen: Judgement) -> Seal | None:
    """The sealed copy is written only into a guest that is known, through a pod on the keyring's config."""
    ring, request, found = seen.ring, seen.facts.request, seen.answers.escrow
    if not (ring and found and found.copy is not None) or request.paused or request.previewing:
        return None
    current = {each.name for each in seen.servers if each.config == short(seen.delivery.config_hash)}
    pods = [pod for pod in seen.evidence.active if pod.ready and (seen.verdict.open or pod.name in current)]
    known = seen.verdict.open or (ring.guest and ring.guest == seen.answers.whereabouts.guest)
    if not (pods and known and seen.is_delivered and sealing.is_stored_in_the_clear(ring)):
        return None
    is_noted = ring.guest in ("", seen.standing.guest)  # not in the reconcile that approves another guest
    if seen.standing.doubts or not is_noted or sealing.refusal(request.escrow, None):
        return None
    copy = sealing.wanted(ring, request.escrow, found.copy, prunes=_needs_only_its_config(seen, ring))
    return None if copy is found.copy else Seal(pods[0] if request.attest else None, copy, found.version)


def _needs_only_its_config(seen: Judgement, ring: Keyring) -> bool:
    """Unless both the pods and the mark can tell of a restore, only a sweep shows that."""
    if not (seen.can_try or revocation.forgettable(ring)):
        return seen.verdict.open and bool(seen.background.whole(None))
    owed = ring.sweep_owed or ring.imported or seen.has_strays(ring)
    return seen.at_rest and seen.verdict.open and seen.reads_all and not owed


def _escrow_matters(seen: Judgement) -> bool:
    """A revoked key has to leave the copy even if escrow has been turned off since."""
    return sealing.is_on(seen.facts.request.escrow) or bool(seen.ring and seen.ring.revoked)


def _may_open(seen: Judgement) -> bool:
    return not gate.judge_objects(seen.evidence)


def _health_matters(seen: Judgement) -> bool:
    """A dead plugin makes the answer slow, and one that only reads may be on its way out."""
    ring, wish = seen.ring, seen.intent.key
    if seen.evidence.expected.kms_names or (
        ring and isinstance(wish, Key) and plugins.redirected(ring, wish)
    ):
        return True
    keys = (key for each in seen.delivery.configs for key in each.all_keys)
    return any(key.kms for key in keys) and bool(seen.stuck or not seen.is_delivered)


# The verdict.


def after_answers(seen: Judgement) -> Memory:
    facts, ring, clock = seen.facts, seen.ring, seen.facts.now.clock
    memory, readings = seen.memory, seen.readings
    silent = seen.verdict.unanswered or any(each.reason in _SILENT for each in seen.verdict.blockers)
    since = clock if memory.silent_since is None else memory.silent_since
    memory = replace(memory, silent_since=since if silent else None)
    if ring and (seen.answers.escrow or seen.answers.thorough):
        found, spec = seen.answers.escrow, facts.request.escrow
        memory = replace(
            memory, escrowed=sealing.verdict(ring, spec, found) if found else sealing.NOT_CHECKED
        )
    if not seen.answers.thorough:
        return memory

    passed = {name for name, reading in (facts.readings or {}).items() if reading == witness.Reading()}
    counts = {pod.name: _reader(seen, pod, answer) for pod, answer in seen.evidence.counted}
    read_all = frozenset(each for name, each in counts.items() if name in passed or each in memory.read_all)
    memory = replace(memory, read_all=read_all)
    if readings.unreadable or readings.reads_all or not (seen.is_delivered and facts.request.attest):
        memory = replace(memory, unreadable=seen.unreadable)
    if ring is None:
        return memory

    result = Verification(*_verdict(seen, ring), facts.now.wall, _state(facts, ring))
    well = seen.verdict.open and result.passed is not False and not readings.unread
    if (found := seen.answers.escrow) and found.failure and not found.forbidden:
        well = False
    wait = interval(facts) if well else min(interval(facts), max(_RECHECK_SECONDS, memory.back_off(clock)))
    memory = replace(memory, next_check=clock + wait, checked=result.state if seen.at_rest else "")
    return replace(memory, verification=result, unconfirmed=unconfirmed(result))


def was_checked(seen: Judgement) -> bool:
    """In this very reconcile."""
    return seen.answers.thorough and seen.ring is not None


def warnings(seen: Judgement) -> list[Notice]:
    result = seen.memory.verification
    if result and was_checked(seen) and (result.passed is False or result.reason in _SILENT):
        return [Notice(result.reason, result.message, warning=True)]
    return []


def withdrawn(seen: Judgement, memory: Memory, ring: Keyring | None) -> Memory:
    """A verdict lasts only while what it was about is unchanged. `ring` is the keyring as we leave it."""
    last = memory.verification
    if not (last and last.state) or (was_checked(seen) and not last.passed):
        return memory
    if last.state == _state(seen.facts, ring):
        return memory
    message = "The guest is checked once it is idle, and its pods are ready"
    return replace(memory, verification=Verification(None, NOT_CHECKED, message, seen.facts.now.wall))


def _verdict(seen: Judgement, ring: Keyring) -> tuple[bool | None, str, str]:
    """Whether it passed, with a reason and a message. None if that could not be told."""
    evidence, verdict = seen.evidence, seen.verdict
    if unreadable := seen.unreadable:
        return False, unreadable.reason, unreadable.message
    restored = canary.is_restored(ring, seen.earlier_mark)
    if not seen.at_rest and (ring.sweep_owed or not restored):  # a rotation may be paused after its sweep
        for pod in seen.stuck:  # as after a restore of etcd
            return None, Reason.POD_NOT_READY, f"{pod.name} is not ready"
        for blocker in verdict.blockers:
            if blocker.reason is Reason.SCALED_TO_ZERO or (blocker.reason in _SILENT and _may_open(seen)):
                return None, blocker.reason, blocker.message
        return None, NOT_CHECKED, "The guest is checked once it is idle"
    for doubt in seen.standing.doubts:
        if doubt.reason is not Reason.KEYRING_MOVED:
            return None, doubt.reason, doubt.message
    if restored:
        message = "The guest's etcd is not as the last sweep left it, as after a restore; it is swept again"
        return False, "EtcdRestored", message
    untold = seen.facts.request.paused and seen.needs_serial  # so the gate stays shut, whatever the pods run
    if (untold or (verdict.open and verdict.key_ids == ring.key_ids)) and seen.stale_reads(ring):
        message = "A pod has read objects under a key that does not write; they are swept again"
        return False, "StaleObjects", message
    if untold:
        return None, Reason.PAUSED, "Before Kubernetes 1.34, a pod's config cannot be told without a write"
    for blocker in verdict.blockers:
        if blocker.reason in _FAILURES:
            return False, blocker.reason, blocker.message
    if evidence.workload.spec.replicas and not any(pod.ready for pod in evidence.active):
        return False, "NoAPIServer", f"{evidence.workload} has no Ready pod"
    for blocker in (*verdict.blockers, *seen.readings.unread):
        return None, blocker.reason, blocker.message
    if not evidence.expected.attest:
        return None, UNASKED, "The pods are not asked, as attestation is Disabled"
    if verdict.key_ids != ring.key_ids:
        return None, NOT_CHECKED, "The KMS has a new key_id, which the objects are not under yet"

    said = "Every pod is on the config" if not verdict.too_old else "Every pod's spec names the config"
    said += ", and none has met an object that it cannot read, or that is under another key"
    if seen.no_canary or not ring.mark:
        why = seen.no_canary or "no sweep has left a mark yet"
        return True, "Verified", f"{said}. A restore of etcd was not checked for, as {why}"
    return True, "Verified", f"{said}. etcd has not gone back"
