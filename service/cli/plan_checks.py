"""Asks the controller's own code what it would do with a policy, through a client that cannot write."""

from dataclasses import replace
from datetime import UTC, datetime

from service.api.policy import EncryptionPolicy
from service.cli.plan_guest import check_guest
from service.cli.plan_report import Plan
from service.cli.text import counted
from service.kube.client import Client, connect
from service.kube.errors import ApiError, Fenced
from service.kube.resources import WORKLOADS
from service.kube.transport import Options
from service.reconcilers.encryption.gate import Gate
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.rollout import Rollout
from service.reconcilers.encryption.survey import Survey, survey
from service.reconcilers.encryptionpolicy.subject import subject_of
from service.rotation import template
from service.rotation.blockers import Blocked, Reason
from service.rotation.forecast import Action, Forecast, forecast
from service.rotation.gate import Departures, Evidence, Verdict
from service.rotation.machine import Observed
from service.rotation.stored import StoredKey

# One look cannot tell a ghost from the Lease of a pod that has exited, and the rest are told elsewhere.
_NOT_WORTH_TELLING = {Reason.GHOST_APISERVER, Reason.ATTESTATION_FAILED, Reason.GUEST_UNREACHABLE}
_SHOWN_BLOCKERS = 3


def _refuse_writes() -> None:
    raise Fenced("`plan` never writes")


async def examine(plan: Plan, policy: EncryptionPolicy, client: Client) -> None:
    """`client` is used for dry runs alone."""
    try:
        async with connect(client.transport.credentials, Options(fence=_refuse_writes)) as read_only:
            found = await survey(Reader(read_only, policy.metadata.namespace), subject_of(policy))
            if found.problem:
                raise Blocked(found.problem.reason, found.problem.message)
            _describe(plan, found)
            verdict = await _ask_the_gate(plan, found, read_only)
        found.delivery.check(verdict, found.store.ring)
        ahead = plan.forecast = forecast(
            found.intent, found.store.ring, _observed(found, verdict), found.delivery.render
        )
        await _rehearse(plan, found, ahead, client)
    except Blocked as blocked:
        plan.note("failed", f"{blocked.blocker.reason}: {blocked}")
        return
    if policy.spec.paused:
        plan.note("warning", "spec.paused is true, so none of this starts until it is false")
    assert found.guest  # or there would have been a problem
    answered = [pod for pod in found.pods if pod.name in (*verdict.loaded, *verdict.too_old)]
    server = found.guest.url_of(answered[0]) if answered else found.guest.credentials.server
    swept = [p for stage in ahead.stages if stage.action is Action.SWEEP for p in stage.ring.swept_patterns()]
    await check_guest(plan, found.guest, server, policy.spec, swept or ahead.last.swept_patterns())


def _describe(plan: Plan, found: Survey) -> None:
    workload, ring = found.workload, found.store.ring
    plan.replicas, plan.restarts_pods = workload.spec.replicas, found.expected.annotations is not None
    in_configs = (key.id for config in found.configs for keys in config.providers.values() for key in keys)
    plan.known_keys = frozenset([*in_configs, *(ring.keys if ring else ())])
    plan.note(
        "ok", f"{workload} has {workload.status.ready_replicas} of {counted(plan.replicas, 'replica')} ready"
    )
    providers = found.configs[0].providers if found.configs else {}
    writes = [
        f"{name} as {StoredKey(keys[0].provider, keys[0].name).label}" for name, keys in providers.items()
    ]
    adopted = "" if ring else "; its keys will be adopted"
    plan.note(
        "ok",
        f"The present config writes {', '.join(writes)}{adopted}" if writes else "Nothing is encrypted now",
    )


async def _ask_the_gate(plan: Plan, found: Survey, client: Client) -> Verdict:
    ring = found.store.ring
    vanished = tuple(pod for pod in (ring.vanished if ring else ()) if pod.uid not in found.intent.approvals)
    evidence = Evidence(found.workload, found.pods, found.expected, Departures(untraceable=vanished))
    verdict = await Gate(client).check(evidence, found.guest, found.container["name"], thorough=True)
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
    return replace(verdict, unanswered=())  # that we cannot reach a pod says nothing of the controller


def _observed(found: Survey, verdict: Verdict) -> Observed:
    return Observed(
        now=datetime.now(UTC).replace(microsecond=0),
        configs=found.configs,
        carries=found.delivery.carries,
        verdict=verdict,
        scaled_to_zero=found.workload.spec.replicas == 0,
        opaque_pods=found.expected.annotations is None,
    )


async def _rehearse(plan: Plan, found: Survey, ahead: Forecast, client: Client) -> None:
    """The CRD takes any sidecar. Only the workload's own validation finds a mistake in one."""
    revisions = [stage.revision for stage in ahead.stages if stage.action is Action.DELIVER]
    for revision in revisions:
        found.delivery.prepare(revision)
    if not (revisions and isinstance(found.delivery, Rollout)):
        return
    workload, fullest = found.workload, max(revisions, key=lambda revision: len(revision.plugins))
    patch = template.rollout_patch(workload, found.container, found.delivery.layout, fullest, "planned")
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
