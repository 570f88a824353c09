"""Asks the controller's own code what it would do with a policy, through a client that cannot write."""

from dataclasses import replace

from service.api.policy import EncryptionPolicy
from service.cli.plan_guest import check_guest
from service.cli.plan_report import Plan
from service.cli.text import counted
from service.kube.client import Client, connect
from service.kube.errors import ApiError, Fenced
from service.kube.resources import WORKLOADS
from service.kube.transport import Options
from service.reconcilers.encryption.cluster import Cluster
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.shell import decide
from service.reconcilers.encryptionpolicy.subject import subject_of
from service.rotation.actions import PatchWorkload
from service.rotation.attestation import Attestation
from service.rotation.blockers import Blocked, Blocker, Reason
from service.rotation.decision import Decision
from service.rotation.delivery import Delivery
from service.rotation.forecast import Action, Forecast, forecast
from service.rotation.gate import Mode, Verdict
from service.rotation.keyring import Keyring
from service.rotation.memory import Memory
from service.rotation.snapshot import Intervals, Replicas, Snapshot
from service.rotation.stored import StoredKey

# One look cannot tell a ghost from the Lease of a pod that has exited, and the rest are told elsewhere.
_NOT_WORTH_TELLING = {Reason.GHOST_APISERVER, Reason.ATTESTATION_FAILED, Reason.GUEST_UNREACHABLE}
_SHOWN_BLOCKERS = 3


def _refuse_writes() -> None:
    raise Fenced("`plan` never writes")


async def examine(plan: Plan, policy: EncryptionPolicy, client: Client) -> None:
    """`client` is used for dry runs alone."""
    subject = subject_of(policy)
    subject = replace(subject, request=replace(subject.request, paused=False, previewing=True))
    async with connect(client.transport.credentials, Options(fence=_refuse_writes)) as read_only:
        cluster = Cluster(Reader(read_only, policy.metadata.namespace))
        snapshot, decision = await decide(subject, cluster, Memory(), Intervals())
    replicas, delivery, intent, seen = snapshot.replicas, snapshot.delivery, snapshot.intent, decision.seen
    if replicas and delivery:
        _describe(plan, snapshot, replicas, delivery)
    try:
        if refusal := _refusal(decision):
            raise Blocked(refusal.reason, refusal.message)
        assert replicas and delivery and intent and seen and cluster.guest  # noqa: PT018
        _describe_the_gate(plan, seen.verdict, snapshot.ring)
        for notice in decision.status.notices:
            if notice.warning:
                plan.note("warning", notice.message)
        ahead = plan.forecast = forecast(
            intent, snapshot.ring, seen, delivery.render, lone=plan.replicas == 1
        )
        await _rehearse(plan, replicas, delivery, ahead, client)
    except Blocked as blocked:
        plan.note("failed", f"{blocked.blocker.reason}: {blocked}")
        return
    if policy.spec.paused:
        plan.note("warning", "spec.paused is true, so none of this starts until it is false")
    answered = [pod for pod in replicas.pods if pod.name in (*seen.verdict.loaded, *seen.verdict.too_old)]
    server = cluster.guest.url_of(answered[0]) if answered else cluster.guest.credentials.server
    swept = [p for stage in ahead.stages if stage.action is Action.SWEEP for p in stage.ring.swept_patterns()]
    await check_guest(plan, cluster.guest, server, policy.spec, swept or ahead.last.swept_patterns())


def _refusal(decision: Decision) -> Blocker | None:
    """What keeps the controller from even trying, as opposed to what its gate would wait for."""
    if decision.seen is None:
        return decision.status.blockers[0]
    gate = decision.seen.verdict.blockers
    return next((each for each in decision.status.blockers if each.reason.stalls and each not in gate), None)


def _describe(plan: Plan, snapshot: Snapshot, replicas: Replicas, delivery: Delivery) -> None:
    workload, ring, configs = replicas.workload, snapshot.ring, delivery.configs
    plan.replicas, plan.restarts_pods = workload.spec.replicas, delivery.mode is Mode.ROLLOUT
    in_configs = (key.id for config in configs for keys in config.providers.values() for key in keys)
    plan.known_keys = frozenset([*in_configs, *(ring.keys if ring else ())])
    plan.note(
        "ok", f"{workload} has {workload.status.ready_replicas} of {counted(plan.replicas, 'replica')} ready"
    )
    delivered = next((config.providers for config in configs if config.hash == delivery.config_hash), {})
    writes = [
        f"{name} as {StoredKey(keys[0].provider, keys[0].name).label}" for name, keys in delivered.items()
    ]
    answers = snapshot.answers.attestations if snapshot.answers else {}
    broken = {
        pod: it.unreadable for pod, it in answers.items() if isinstance(it, Attestation) and it.unreadable
    }
    if writes:
        plan.note(
            "ok",
            f"The present config writes {', '.join(writes)}{'' if ring else '; its keys will be adopted'}",
        )
    elif plan.known_keys - {"identity"}:
        plan.note(
            "warning", f"{workload} has no encryption config, but there are keys for it, which it will get"
        )
    elif not broken:
        plan.note("ok", f"{workload} has no encryption config")
    for pod, why in list(broken.items())[:1]:
        plan.note("warning", f"{pod} cannot decrypt what is stored: {why}")


def _describe_the_gate(plan: Plan, verdict: Verdict, ring: Keyring | None) -> None:
    if verdict.unanswered:
        plan.note(
            "warning",
            f"{verdict.unanswered[0].message}. Pod IPs often cannot be reached from outside the cluster, "
            "but the controller must reach them",
        )
    elif verdict.loaded:
        plan.note("ok", f"{counted(len(verdict.loaded), 'pod')} answered at their own address")
    untold = _NOT_WORTH_TELLING | (set() if ring else {Reason.CONFIG_NOT_LOADED})
    for blocker in [each for each in verdict.blockers if each.reason not in untold][:_SHOWN_BLOCKERS]:
        plan.note(
            "failed" if blocker.reason.stalls else "warning", f"The gate is shut now: {blocker.message}"
        )


async def _rehearse(
    plan: Plan, replicas: Replicas, delivery: Delivery, ahead: Forecast, client: Client
) -> None:
    """The CRD takes any sidecar. Only the workload's own validation finds a mistake in one."""
    revisions = [stage.revision for stage in ahead.stages if stage.action is Action.DELIVER]
    revisions.sort(key=lambda revision: len(revision.plugins))
    rehearsals = [each for revision in revisions for each in delivery.rehearse(revision)]
    if not (rehearsals and isinstance(fullest := rehearsals[-1], PatchWorkload)):
        return
    workload, patch = replicas.workload, fullest.patch
    # Strictness is tried apart, as the apiserver's complaint then quotes the whole workload.
    for strict in (False, True):
        try:
            await client.patch(WORKLOADS[workload.kind], *workload.key, patch, dry_run=True, strict=strict)
        except ApiError as error:
            if error.code not in (400, 422):
                plan.note("warning", f"The change to {workload} could not be tried out: {error.cause}")
                return
            _, _, field = error.cause.rpartition("strict decoding error: ")
            unnamed = strict and field == error.cause
            cause = "a sidecar, volume or mount has an unknown field" if unnamed else field
            raise Blocked(Reason.DELIVERY_REJECTED, f"{workload} would refuse the change: {cause}") from None
    plan.note("ok", f"{workload} accepts the change in a dry run")
