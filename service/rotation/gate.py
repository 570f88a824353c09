"""The gate: is every apiserver that may be serving on this revision?

`judge` opens it only on evidence for every rule. Evidence that is missing keeps it shut.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from service.api.blockers import Blocker, Reason
from service.api.workloads import Pod, Workload
from service.keys.canary import TRIAL_SUFFIX
from service.keys.revision import short
from service.rotation import ghosts
from service.rotation.ghosts import Departures, IdentityLease
from service.workloads.attestation import Attestation, loaded_by, too_old
from service.workloads.delivery import Mode
from service.workloads.replicas import is_outdated


@dataclass(frozen=True, slots=True)
class Expectation:
    """What a pod on the delivered revision looks like."""

    config_hash: str
    annotations: Mapping[str, str] = field(default_factory=dict)
    kms_names: frozenset[str] = frozenset()
    attest: bool = True
    mode: Mode = Mode.ROLLOUT
    secrets_kms: str = ""  # the KMS name that writes Secrets
    reads_other_kms: bool = False  # a plugin that only reads may be dead, and on its way out


@dataclass(frozen=True, slots=True)
class Evidence:
    workload: Workload
    pods: Sequence[Pod]
    expected: Expectation
    departures: Departures = field(default_factory=Departures)
    # The rest is worth gathering only when `judge_objects` has no objection. A string says why it failed.
    attestations: Mapping[str, Attestation | str] = field(default_factory=dict)
    leases: Sequence[IdentityLease] | str = "they were not asked for"
    pods_after: Sequence[Pod] | None = None
    undelivered: Sequence[Blocker] = ()  # why a pod that restarted would not load the delivered config

    @property
    def active(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.status.finished]

    @property
    def answers(self) -> dict[str, Attestation]:
        return {pod: answer for pod, answer in self.attestations.items() if isinstance(answer, Attestation)}

    @property
    def counted(self) -> list[tuple[Pod, Attestation]]:
        """The pods that gave their counts of what they have read."""
        answers = self.answers
        return [(p, it) for p in self.active if (it := answers.get(p.name)) and it.reads is not None]

    @property
    def key_ids(self) -> dict[str, list[str]]:
        """By KMS name, each that a pod reports."""
        answers = self.answers.values()
        return {
            name: sorted({answer.key_ids[name] for answer in answers if name in answer.key_ids})
            for name in sorted(self.expected.kms_names)
        }


@dataclass(frozen=True, slots=True)
class Verdict:
    open: bool = False
    blockers: tuple[Blocker, ...] = ()
    config_hash: str = ""  # what it was judged against
    key_ids: Mapping[str, str] = field(default_factory=dict)
    loaded: Mapping[str, str] = field(default_factory=dict)  # by pod, for those that can and did say
    unanswered: tuple[Blocker, ...] = ()
    too_old: tuple[str, ...] = ()  # pods that predate attestation


def judge(evidence: Evidence) -> Verdict:
    blockers = judge_objects(evidence) or [
        *evidence.undelivered,
        *check_attestations(evidence),
        *check_kms(evidence),
        *check_leases(evidence),
        *check_cluster(evidence),
        *check_same_pods(evidence),
    ]
    answers = evidence.answers
    if any(blocker.reason is Reason.POD_NOT_READY for blocker in blockers):
        blockers += _why_unready(evidence)
    return Verdict(
        open=not blockers,
        blockers=tuple(blockers),
        config_hash=evidence.expected.config_hash,
        key_ids={} if blockers else {name: ids[0] for name, ids in evidence.key_ids.items() if ids},
        loaded=loaded_by(answers),
        too_old=tuple(too_old(answers)),
        unanswered=tuple(
            _no_answer(pod, why) for pod, why in evidence.attestations.items() if pod not in answers
        ),
    )


def judge_objects(evidence: Evidence) -> list[Blocker]:
    """The rules that need only the management cluster. What is most worth reading comes first."""
    return [
        *check_update_strategy(evidence),
        *check_termination(evidence),
        *check_departures(evidence),
        *check_pods(evidence),
        *check_counters(evidence),
    ]


def check_counters(evidence: Evidence) -> Iterator[Blocker]:
    workload = evidence.workload
    status, wanted = workload.status, workload.spec.replicas
    counters = (status.replicas, status.updated_replicas, status.ready_replicas, status.available_replicas)
    if wanted == 0:
        yield Blocker(Reason.SCALED_TO_ZERO, f"{workload} wants no replicas")
    elif status.observed_generation != workload.metadata.generation:
        yield Blocker(Reason.ROLLOUT_IN_PROGRESS, f"{workload} has not observed its generation")
    elif set(counters) != {wanted} or len(evidence.active) < wanted:
        yield Blocker(
            Reason.ROLLOUT_IN_PROGRESS, f"{workload} does not have exactly {wanted} up-to-date replicas"
        )


def check_termination(evidence: Evidence) -> Iterator[Blocker]:
    """A Deployment's counters leave these pods out, yet they still read and write."""
    for pod in evidence.pods:
        if pod.terminating:
            yield Blocker(Reason.POD_TERMINATING, f"{pod.name} is terminating")


def check_pods(evidence: Evidence) -> Iterator[Blocker]:
    for pod in evidence.active:
        if pod.terminating:
            continue
        if is_outdated(pod, evidence.expected.annotations):
            yield Blocker(Reason.POD_OUTDATED, f"{pod.name} is on another revision")
        elif not pod.ready:
            why = pod.trouble and f": {pod.trouble}"
            yield Blocker(Reason.POD_NOT_READY, f"{pod.name} is not ready{why}")


def check_update_strategy(evidence: Evidence) -> Iterator[Blocker]:
    spec = evidence.workload.spec
    for applies, cause in (
        (spec.paused, "is paused"),
        (spec.update_strategy.type == "OnDelete", "has updateStrategy OnDelete"),
        (spec.update_strategy.rolling_update.partition, "has a partition"),
    ):
        if applies and any(is_outdated(pod, evidence.expected.annotations) for pod in evidence.active):
            yield Blocker(Reason.UPDATE_STRATEGY, f"{evidence.workload} {cause}, so its old pods stay")


def check_departures(evidence: Evidence) -> Iterator[Blocker]:
    departures = evidence.departures
    for pod in departures.untraceable:
        message = f"{pod.name} vanished from node {pod.node} and may still run; approve once it does not"
        yield Blocker(Reason.POD_VANISHED, message, approval=pod.uid)
    for pod in departures.just_vanished:
        yield Blocker(Reason.GHOST_APISERVER, f"{pod.name} was not seen to exit and may still be serving")
    for name in departures.unseen:
        yield Blocker(Reason.PODS_CHANGED, f"{name} has just gone")


def check_attestations(evidence: Evidence) -> Iterator[Blocker]:
    expected = evidence.expected
    for pod in evidence.active if expected.attest else ():
        answer = evidence.attestations.get(pod.name, "it is not running")
        if isinstance(answer, str):
            yield _no_answer(pod.name, answer)
        elif answer.too_old:
            if expected.mode is Mode.RELOAD:  # had the canary shown its config, it would not count as old
                yield _not_loaded(pod.name, answer, answer.serial)
        elif not answer.config_hash:
            yield Blocker(Reason.CONFIG_NOT_LOADED, f"{pod.name} reports no encryption config")
        elif answer.config_hash != expected.config_hash:
            yield _not_loaded(pod.name, answer, short(answer.config_hash))
        else:
            for name in sorted(expected.kms_names - answer.key_ids.keys()):
                yield Blocker(Reason.KEY_ID_MISMATCH, f"{pod.name} has no key_id from KMS plugin {name} yet")
    for name, ids in evidence.key_ids.items():
        if len(ids) > 1:
            pods = ", ".join(evidence.answers)
            yield Blocker(Reason.KEY_ID_MISMATCH, f"{pods} do not all have the same key_id for {name}")


def check_kms(evidence: Evidence) -> Iterator[Blocker]:
    """A plugin can report a new key_id while Encrypt fails. The pod then goes on writing with the old one."""
    expected = evidence.expected
    unready = {p.name for p in evidence.active if not (p.ready or is_outdated(p, expected.annotations))}
    for pod, answer in evidence.answers.items():
        is_kept_out = pod in unready and answer.config_hash in ("", expected.config_hash)  # by any plugin
        for full_name, why in answer.unhealthy.items():
            name = full_name.removesuffix(TRIAL_SUFFIX)
            if is_kept_out or name in expected.kms_names or not (name or expected.reads_other_kms):
                plugin = f"KMS plugin {name}" if name else "a KMS plugin"
                yield Blocker(Reason.KMS_UNHEALTHY, f"{pod} finds {plugin} unhealthy: {why}")
                break
        name, written = expected.secrets_kms, answer.written_with
        if name and written is not None and written.get(name) != answer.key_ids.get(name):
            yield Blocker(Reason.KEY_ID_MISMATCH, f"{pod} does not write with the key_id that {name} reports")


def check_leases(evidence: Evidence) -> Iterator[Blocker]:
    """A force-deleted pod leaves the list, but its process goes on renewing its Lease."""
    if isinstance(evidence.leases, str):
        yield Blocker(Reason.GUEST_UNREACHABLE, f"Cannot list the guest's identity Leases: {evidence.leases}")
        return
    for lease in ghosts.haunted(evidence.leases, evidence.active, evidence.answers, evidence.departures):
        message = f"{lease.hostname or lease.name} has an identity Lease but no pod, and may still be serving"
        yield Blocker(Reason.GHOST_APISERVER, message)


def check_cluster(evidence: Evidence) -> Iterator[Blocker]:
    """Without attestation the sweep goes to the kubeconfig's server, which has to be these pods."""
    if evidence.expected.attest or isinstance(evidence.leases, str):
        return
    for pod in evidence.active:
        if not any(lease.is_named_after(pod.hostname) for lease in evidence.leases):
            yield Blocker(
                Reason.WRONG_CLUSTER, f"The kubeconfig's server has no identity Lease of {pod.name}"
            )


def check_same_pods(evidence: Evidence) -> Iterator[Blocker]:
    def state(pods: Sequence[Pod]) -> set[tuple[object, ...]]:
        return {(p.metadata.uid, p.restarts, p.terminating, p.ready, p.status.pod_ip) for p in pods}

    if evidence.pods_after is None or state(evidence.pods_after) != state(evidence.pods):
        yield Blocker(Reason.PODS_CHANGED, "The pods changed while they were being checked")


def _why_unready(evidence: Evidence) -> Iterator[Blocker]:
    """What may be the cause. A pod that runs with no config has no KMS plugin to blame."""
    answers, expected = evidence.answers, evidence.expected
    elsewhere = {
        pod.name: it.config_hash
        for pod in evidence.active
        if not pod.ready
        and (it := answers.get(pod.name))
        and not it.too_old
        and it.config_hash != expected.config_hash
    }
    for name, config_hash in elsewhere.items() if expected.mode is Mode.RELOAD else ():
        yield _not_loaded(name, answers[name], short(config_hash))
    yield from check_kms(
        replace(evidence, attestations={p: it for p, it in answers.items() if elsewhere.get(p) != ""})
    )
    yield from (each for each in evidence.undelivered if each.reason.stalls)


def _not_loaded(pod: str, answer: Attestation, config: str) -> Blocker:
    failed = "; it failed to reload the new one, and its log says why" if answer.reload_failed else ""
    where = f"config {config}" if config else "a config that is not ours"
    return Blocker(Reason.CONFIG_NOT_LOADED, f"{pod} is still on {where}{failed}")


def _no_answer(pod: str, why: object) -> Blocker:
    return Blocker(Reason.ATTESTATION_FAILED, f"{pod} did not say which config it has loaded: {why}")
