"""What the facts say of the apiservers, the guest and the sweep, before anything is decided."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from service.api.blockers import Blocker, Reason
from service.api.workloads import Pod
from service.census import witness
from service.census.witness import Reading, Readings, Witnessed
from service.keys import canary, sealing
from service.keys.canary import Mark, Proof
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Keyring, Phase
from service.keys.plugins import Plugins
from service.keys.revision import Revision, short
from service.rotation import gate, ghosts, ownership, sweep
from service.rotation.adoption import Server
from service.rotation.facts import Answers, Facts, LastTrial, Memory, OwnerRequest
from service.rotation.gate import Evidence, Expectation, Verdict
from service.rotation.intent import Intent
from service.rotation.ownership import Standing
from service.rotation.sweep import Background, Basis
from service.workloads import health, versions
from service.workloads.attestation import Attestation
from service.workloads.delivery import Delivery, Mode
from service.workloads.replicas import Replicas

_START_UP_SECONDS = 30  # an apiserver that is unready for longer is asked why
_RETRIAL_SECONDS = 15  # after a trial that failed
_SHOWN_RIGHTS = 14


@dataclass(frozen=True, slots=True)
class Judgement:
    facts: Facts
    replicas: Replicas
    delivery: Delivery
    intent: Intent  # refused, if this guest cannot carry it out
    answers: Answers  # empty if the guest was not asked
    memory: Memory  # with what this look adds to it
    stored: Revision | None  # the keyring's
    is_delivered: bool  # that revision
    evidence: Evidence
    verdict: Verdict  # shut if the guest was not asked
    standing: Standing
    servers: Sequence[Server]
    stuck: Sequence[Pod]  # unready for long
    no_canary: str  # why it is not used, or nothing if it is
    readings: Readings
    witnessed: Witnessed | None  # None if the pods were not asked for their counts
    plugins: Plugins
    proof: Proof | None  # of the key on trial, by the pods that the verdict is on
    background: Background

    @property
    def ring(self) -> Keyring | None:
        return self.facts.ring

    @property
    def at_rest(self) -> bool:
        ring, stored = self.ring, self.stored
        return bool(
            ring and stored and self.is_delivered and ring.phase is Phase.IDLE and ring.settled == stored.name
        )

    @property
    def is_unborn(self) -> bool:
        """No apiserver is known to have run, none can start but on our config, and no other one answers."""
        silent = isinstance(self.answers.leases, str) and not self.evidence.departures.may_serve
        return self.delivery.is_awaited and silent and not self.intent.fixed_layout

    @property
    def needs_its_owner(self) -> bool:
        """Whether a doubt of whose guest it is matters even at rest: it keeps a key from being sealed."""
        unsealed = self.memory.escrowed and self.memory.escrowed.reason == sealing.NOT_SEALED
        return self.standing.stalls or bool(unsealed and self.standing.is_doubted)

    @property
    def can_try(self) -> bool:
        """Whether a KMS key can be put on trial."""
        return self.facts.request.attest and not self.no_canary

    @property
    def needs_serial(self) -> bool:
        """Whether a pod can show which config it has loaded only through the canary."""
        return self.delivery.mode is Mode.RELOAD and bool(self.verdict.too_old)

    @property
    def unserved(self) -> Sequence[str] | None:
        """The names in the spec that this look has found the guest not to serve. None if it would not say."""
        found = self.answers.unserved if self.facts.answers else ()
        return found and [name for name in found if name in (self.intent.resources or ())]

    @property
    def earlier_mark(self) -> Mark | None:
        """The guest's, unless the present sweep has left it: the keyring learns of that only at its end."""
        mark, running = self.answers.mark, self.background.sweep
        return None if mark and running and mark.sweep in running.tokens else mark

    @property
    def lacks_key(self) -> bool:
        """Whether the delivered config cannot read something that is stored."""
        return self.readings.lacks_key or bool(self.background.report and self.background.report.lacks_key)

    @property
    def unreadable(self) -> Blocker | None:
        """Only a pod can show that what looked like a new control plane was a rebuild."""
        ring, readings = self.ring, self.readings
        is_new = ring and (ring.newborn or (ring.active == PLAINTEXT.id and not ring.swept_at))
        return readings.lost_keyring if is_new and readings.lacks_key else readings.unreadable

    @property
    def reads_all(self) -> bool:
        """Whether this look has shown that the config reads all that is stored."""
        asked = self.readings.reads_all if self.facts.request.attest else self.answers.thorough
        unmarked = self.can_try and self.ring and self.ring.mark and self.answers.mark is None
        return asked and not (unmarked or self.lacks_key)

    def has_strays(self, ring: Keyring) -> bool:
        """Whether etcd is not as the last sweep left it. In Idle, an open gate may yet show a new key_id."""
        stale = (self.verdict.open or ring.phase is not Phase.IDLE) and self.stale_reads(ring)
        return bool(stale) or canary.is_restored(ring, self.answers.mark)

    def stale_reads(self, ring: Keyring) -> set[str]:
        """The keys that do not write, and that a pod has read with since the last sweep."""
        return self.witnessed.since(ring) if self.witnessed else set()


def judge(facts: Facts, replicas: Replicas, delivery: Delivery, intent: Intent) -> Judgement:
    """`replicas`, `delivery` and `intent` are those of `facts`, and are not None. Raises `Blocked`."""
    ring, request, clock = facts.ring, facts.request, facts.now.clock
    stored = delivery.render(ring) if ring else None
    is_delivered = bool(stored and delivery.carries(stored))
    evidence, memory = _evidence(facts, replicas, delivery, stored)
    answers, verdict, standing = _whose_guest(facts, evidence)
    no_canary = _why_no_canary(request, answers)

    servers = list(_servers(facts, replicas, delivery, evidence, verdict))
    proven = _proven(delivery, evidence, verdict)
    wrong = _wrong(delivery, servers, verdict.too_old if not no_canary else ())
    readings = _readings(facts, delivery, evidence, wrong) if is_delivered else Readings()
    counts = {witness.process(pod): answer for pod, answer in evidence.counted}
    has_counts = answers.thorough and request.attest

    memory = _with_unready(memory, replicas.pods, clock)
    stuck = [
        pod
        for pod in replicas.pods
        if clock - dict(memory.unready).get(pod.metadata.uid, clock) >= _START_UP_SECONDS
    ]
    plugins = Plugins(template=replicas.workload.metadata.generation)
    if ring and facts.answers:
        failing = {pod for pod, it in (facts.readings or {}).items() if it.unreadable and not it.lacks_key}
        signs = health.Signs(ring, evidence.active, evidence.answers, proven, stuck, failing, is_delivered)
        plugins = signs.completing(replace(plugins, key_ids=verdict.key_ids))
    proof, tried = _proof(facts, replicas, delivery, verdict)
    if stored and not request.paused:
        reverts = memory.reverts.seeing(delivery, stored, clock, is_delivered=is_delivered)
        memory = replace(memory, reverts=reverts)

    background = Background.of(memory.sweep, memory.voided, facts.background)
    if background.erasure and ring and background.erasure.token != intent.erasure_token(ring):
        background = background.without_erasure()
    if background.sweep:
        access = sweep.access_of(facts.access, ring, intent.census(ring) if ring else None)
        basis = Basis.of(replicas, delivery, verdict)
        background = background.judged(basis, replicas, access, clock, proven=proven, wrong=wrong)

    seen = Judgement(
        facts=facts,
        replicas=replicas,
        delivery=delivery,
        intent=intent,
        answers=answers,
        memory=replace(memory, tried=tried),
        stored=stored,
        is_delivered=is_delivered,
        evidence=evidence,
        verdict=verdict,
        standing=standing,
        servers=servers,
        stuck=stuck,
        no_canary=no_canary,
        readings=readings,
        witnessed=(Witnessed.of(ring, counts) if ring else Witnessed()) if has_counts else None,
        plugins=plugins,
        proof=proof,
        background=background,
    )
    refusal = _beyond_the_guest(seen)
    return replace(seen, intent=intent.refused(refusal)) if refusal else seen


# The gate, and whose guest it is.


def _evidence(
    facts: Facts, replicas: Replicas, delivery: Delivery, stored: Revision | None
) -> tuple[Evidence, Memory]:
    answers, memory = facts.answers or Answers(), facts.memory
    evidence = Evidence(
        replicas.workload,
        replicas.pods,
        _expectation(facts.request, facts.ring, delivery),
        facts.departures(memory.leaseless),
        _by_serial(answers.attestations, facts.ring, stored),
        answers.leases,
        answers.pods_after,
        delivery.undelivered(),
    )
    if isinstance(answers.leases, str):
        return evidence, memory
    leases, orphans = ghosts.timed(answers.leases, evidence.active, memory.orphans, answers.leases_at)
    leaseless = next(
        iter(ghosts.leaseless(leases, evidence.active, evidence.answers, evidence.departures)), ""
    )
    evidence = replace(evidence, leases=leases, departures=facts.departures(leaseless))
    return evidence, replace(memory, orphans=orphans, leaseless=leaseless)


def _expectation(request: OwnerRequest, ring: Keyring | None, delivery: Delivery) -> Expectation:
    expected = Expectation(
        delivery.config_hash, delivery.annotations, attest=request.attest, mode=delivery.mode
    )
    if ring is None:
        return expected
    names = ring.kms_names()
    secrets = ring.keys[ring.entry("secrets").write]
    others = any(key.kms and key.name not in names for keys in ring.providers().values() for key in keys)
    secrets_kms = secrets.name if secrets.kms and secrets.name in names else ""
    return replace(expected, kms_names=names, secrets_kms=secrets_kms, reads_other_kms=others)


def _by_serial(
    answers: Mapping[str, Attestation | str], ring: Keyring | None, stored: Revision | None
) -> Mapping[str, Attestation | str]:
    """A pod that wrote with the keyring's throwaway key has as good as reported that config's hash."""
    if not (ring and stored and ring.names_serial):
        return answers
    name = canary.serial_name(ring)
    return {
        pod: replace(it, config_hash=stored.config_hash)
        if isinstance(it, Attestation) and it.serial == name
        else it
        for pod, it in answers.items()
    }


def _whose_guest(facts: Facts, evidence: Evidence) -> tuple[Answers, Verdict, Standing]:
    """The gate opens only for a guest that is known, and what another's guest says of its etcd is ignored."""
    if (answers := facts.answers) is None:
        return Answers(), Verdict(), Standing(unread=True)
    verdict, uses_canary = gate.judge(evidence), not _why_no_canary(facts.request, answers)
    standing = ownership.judge(
        facts.ring,
        answers.whereabouts,
        evidence.workload,
        verdict,
        facts.request.approvals,
        uses_canary=uses_canary,
    )
    if standing.unread and verdict.open:
        verdict = replace(verdict, open=False, blockers=tuple(standing.doubts), key_ids={})
    answers = replace(answers, escrow=facts.sealed or answers.escrow)
    ours = replace(answers, mark=None, served=(), escrow=None) if standing.stalls else answers
    return ours, verdict, standing


# Who is on which config, and what they can read.


def _servers(
    facts: Facts, replicas: Replicas, delivery: Delivery, evidence: Evidence, verdict: Verdict
) -> Iterator[Server]:
    ring, readings = facts.ring, facts.readings or {}
    latest = max((ring.serial if ring else 0, *(each.serial for each in delivery.configs)))
    for pod in replicas.pods:
        if pod.status.exited or not pod.has_started(replicas.container["name"]):
            continue
        (config, lost), answer = delivery.config_of(pod), evidence.answers.get(pod.name, Attestation())
        if pod.name in verdict.loaded:
            config = short(verdict.loaded[pod.name])
        elif answer.serial and int(answer.serial.split("-")[1]) > latest:
            config = answer.serial  # from a keyring that is gone, so its keys are not known
        working = (pod.ready or pod.terminating) and not readings.get(pod.name, Reading()).unreadable
        healthy = frozenset(() if answer.unhealthy else answer.key_ids)
        yield Server(pod.name, config, working, lost, None if pod.ready else healthy)


def _proven(delivery: Delivery, evidence: Evidence, verdict: Verdict) -> set[str]:
    """The uids of pods that have never served with another config than the delivered one."""

    def config_of(pod: Pod) -> str | None:
        return short(verdict.loaded[pod.name]) if pod.name in verdict.loaded else delivery.config_of(pod)[0]

    return {pod.metadata.uid for pod in evidence.pods if config_of(pod) == short(delivery.config_hash)}


def _wrong(delivery: Delivery, servers: Sequence[Server], unnamed: Collection[str]) -> list[str]:
    """The servers that are known to be on another. In Reload, so are those that the canary has not named."""
    unnamed = unnamed if delivery.mode is Mode.RELOAD else ()
    return [
        s.name for s in servers if s.config not in (None, short(delivery.config_hash)) or s.name in unnamed
    ]


def _readings(facts: Facts, delivery: Delivery, evidence: Evidence, wrong: Collection[str]) -> Readings:
    """A pod on another config that cannot read is only in need of a repair, so it is left out."""
    reloads, listed = delivery.mode is Mode.RELOAD, facts.readings or {}
    return Readings(
        {
            pod.name: listed.get(pod.name, Reading())
            for pod, answer in evidence.counted
            if delivery.reaches(pod)
            and (pod.name not in wrong or (reloads and answer.too_old and not answer.serial))
        }
    )


def _with_unready(memory: Memory, pods: Sequence[Pod], clock: float) -> Memory:
    since = dict(memory.unready)
    uids = (pod.metadata.uid for pod in pods if not (pod.ready or pod.terminating or pod.status.finished))
    return replace(memory, unready=tuple((uid, since.get(uid, clock)) for uid in uids))


# What the guest can do.


def _why_no_canary(request: OwnerRequest, answers: Answers) -> str:
    if request.canary == "Disabled":
        return "the canary is off"
    missing = ", ".join(answers.rights_missing[:_SHOWN_RIGHTS])
    return missing and f"the guest's kubeconfig may not {missing}"


def _proof(
    facts: Facts, replicas: Replicas, delivery: Delivery, verdict: Verdict
) -> tuple[Proof | None, LastTrial | None]:
    """The outcome of this trial, or else of the last one while that stands. Also what to remember."""
    occasion = (delivery.config_hash, sweep.servers(replicas), facts.request.approvals)
    key_ids, last, clock = tuple(verdict.key_ids.values()), facts.memory.tried, facts.now.clock
    if (proof := facts.proof) is not None:
        return proof, None if proof.sampled else LastTrial(occasion, proof, clock, key_ids)
    if last is None or last.occasion != occasion or key_ids not in ((), last.key_ids):
        return None, None
    return None if last.proof.failure and clock - last.at >= _RETRIAL_SECONDS else last.proof, last


def _beyond_the_guest(seen: Judgement) -> Blocker | None:
    """Why this guest cannot do what is wanted."""
    if seen.facts.request.canary == "Required" and not seen.can_try:
        why = seen.no_canary or "attestation is Disabled"
        return Blocker(Reason.CANARY_UNAVAILABLE, f"The canary is Required, but {why}")
    if refusal := sealing.refusal(seen.facts.request.escrow, seen.answers.escrow):
        return refusal
    if seen.needs_serial and seen.no_canary:
        message = f"{seen.verdict.too_old[0]} is older than Kubernetes 1.34, so Reload needs the canary"
        return Blocker(Reason.ATTESTATION_UNSUPPORTED, f"{message}, but {seen.no_canary}")
    reported = (seen.answers.version, *(answer.version for answer in seen.evidence.answers.values()))
    oldest, key = min(filter(None, reported), default=None), seen.intent.key
    if seen.answers.refusal or oldest is None:
        return seen.answers.refusal
    kms_v2 = bool(isinstance(key, Key) and key.kms and key.kms.api_version == "v2")
    return versions.refusal(oldest, kms_v2=kms_v2, resources=seen.intent.resources)
