"""Asks the controller's own code what it would do with a policy, through a client that cannot write."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from service import documents
from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import Json, Named
from service.api.policy import EncryptionPolicy, KmsKey, PolicySpec
from service.api.workloads import PodSpec, Workload
from service.census.stored import StoredKey
from service.keys.keyring import Keyring
from service.kube.client import Client, connect
from service.kube.errors import BAD_CERTIFICATE, ApiError, Fenced, KubeError
from service.kube.resources import CONFIG_MAPS, CRON_JOBS, SECRETS, WORKLOADS, Resource
from service.kube.transport import Options
from service.operations import kms_plugins
from service.operations.preflight import outlook, plugins
from service.operations.preflight.controller import (
    Account,
    check_controller,
    find_controllers,
    own_escrow_rights,
)
from service.operations.preflight.escrow import Rights, check_escrow, to_preview
from service.operations.preflight.forecast import Action, forecast
from service.operations.preflight.guest import check_guest
from service.operations.preflight.plan import Check, Plan
from service.operations.wording import counted
from service.reconcilers.encryption.cluster import Cluster
from service.reconcilers.encryption.outcome import Past, outcome_of
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.seals import Seals
from service.reconcilers.encryption.shell import decide
from service.reconcilers.encryptionpolicy.subject import subject_of
from service.rotation.decision import Decision
from service.rotation.facts import Facts, Intervals, Memory
from service.rotation.gate import Verdict
from service.rotation.judge import judge
from service.workloads import kubeadm, podspec, versions
from service.workloads.delivery import Delivery, Mode
from service.workloads.replicas import Replicas
from service.workloads.rollout import Rollout
from service.workloads.writes import PatchWorkload

# One look cannot tell a ghost from the Lease of a pod that has exited, and the rest are told elsewhere.
_NOT_WORTH_TELLING = {Reason.GHOST_APISERVER, Reason.ATTESTATION_FAILED, Reason.GUEST_UNREACHABLE}
_SHOWN_BLOCKERS = 3


def _refuse_writes() -> None:
    raise Fenced("`plan` never writes")


async def examine(plan: Plan, policy: EncryptionPolicy, client: Client, account: Account | None) -> None:
    """`client` is used for dry runs, access reviews, and to ask a static pod's agents for its keys."""
    controllers = await find_controllers(client, policy.metadata.namespace, account)
    subject, escrow = subject_of(policy), to_preview(policy.spec.escrow, controllers.recipients)
    subject = replace(subject, request=replace(subject.request, paused=False, previewing=True, escrow=escrow))
    read, rights = set[Resource](), None
    async with connect(client.transport.credentials, Options(fence=_refuse_writes)) as read_only:
        cluster = Cluster(
            Reader(
                read_only, policy.metadata.namespace, lambda resource, _: read.add(resource), Seals(client)
            )
        )
        facts, decision = await decide(subject, cluster, Memory(), Intervals())
        if facts.replicas and facts.delivery:
            _describe(plan, facts, facts.replicas, facts.delivery)
        try:
            rights = await _look_ahead(plan, policy.spec, cluster, facts, decision, client)
        except Blocked as blocked:
            plan.note("failed", f"{blocked.blocker.reason}: {blocked}")
        await _check_references(plan, policy.spec, cluster.reader)
    if plan.forecast:
        if not policy.spec.api_server.kubeconfig:
            rights = await own_escrow_rights(client, controllers)
        plan.note(*check_escrow(policy.spec.escrow, controllers.recipients, plan.forecast.last, rights))
    reload, replicas = policy.spec.delivery.reload, facts.replicas
    if reload and reload.host_path and replicas and facts.delivery and not _is_foreign(decision):
        await _check_kubeadm(plan, reload.host_path, replicas, client)
    plan.note(*await check_controller(client, policy, controllers, reads_config_maps=CONFIG_MAPS in read))


def _is_foreign(decision: Decision) -> bool:
    return any(each.reason is Reason.CONFIG_NOT_OURS for each in decision.status.blockers)


async def _check_kubeadm(plan: Plan, path: str, replicas: Replicas, client: Client) -> None:
    change = kubeadm.Change.of(path, kubeadm.first_to_change(replicas.hosts.present))
    if change.hazard:
        plan.note("warning", change.hazard)
    if change:
        version = versions.parse((await client.fetch("/version", Json)).get("gitVersion", ""))
        plan.change = change.text(kubeadm.api_for(version))


async def _look_ahead(
    plan: Plan, spec: PolicySpec, cluster: Cluster, facts: Facts, decision: Decision, client: Client
) -> Rights | None:
    """What the guest's kubeconfig lacks for escrow, if the guest could be asked."""
    replicas, delivery, intent, seen = facts.replicas, facts.delivery, facts.intent, decision.seen
    if spec.key.kms and facts.ring:  # it can say more of changed settings than the refusal that they meet
        with suppress(documents.DocumentError):
            kms_plugins.check_shape(spec.key.kms.sidecars)
            plan.checks += plugins.check_settings(spec.key.kms, facts.ring)
    refusal = _refusal(decision)
    # Reload is set up in this order: first the policy, which makes the config, and then the mount.
    unmounted = bool(refusal and refusal.reason is Reason.NOT_MOUNTED and facts.ring is None)
    if refusal and unmounted and replicas and delivery and intent:
        plan.note("warning", f"Once applied, it waits for you with {refusal.reason}: {refusal.message}")
        seen = judge(facts, replicas, delivery, intent.unhindered())
    elif refusal:
        raise Blocked(refusal.reason, refusal.message)
    assert replicas and delivery and intent and seen  # noqa: PT018
    _describe_the_gate(plan, seen.verdict, facts.ring)
    plan.checks += outlook.check_owners(replicas.workload, delivery)
    for notice in outcome_of(facts, decision, Past()).status.notices:
        if notice.warning:
            plan.note("warning", notice.message)
    ahead = plan.forecast = forecast(intent, seen)
    plan.datastore = spec.datastore
    plan.checks += outlook.check_rules(spec, intent)
    revisions = [stage.revision for stage in ahead.stages if stage.action is Action.DELIVER]
    revisions.sort(key=lambda revision: len(revision.plugins))
    rehearsals = (each for revision in revisions for each in delivery.rehearse(revision))
    patches = [each.patch for each in rehearsals if isinstance(each, PatchWorkload)]
    if patches:
        await _rehearse(plan, replicas.workload, patches[-1], client)
        plan.checks += outlook.check_strategy(replicas.workload)
    if spec.key.kms:
        for result, message in _check_plugins(spec.key.kms, replicas, patches):
            # The change that mounts the config brings the plugin too.
            plan.note("warning" if unmounted and result == "failed" else result, message)
    if facts.ring:
        plan.checks += outlook.check_old_keys(spec, facts.ring, ahead)
    if spec.paused:
        plan.note("warning", "spec.paused is true, so none of this starts until it is false")
    if cluster.guest is None:  # only a birth gets this far with no kubeconfig
        try:
            await cluster.reach(spec.api_server, replicas.container)
        except Blocked as blocked:
            # An operator may make it once an apiserver runs. With no replica, none will.
            if not replicas.workload.spec.replicas:
                raise
            plan.note("warning", f"It gets its key, and then waits with {blocked.blocker.reason}: {blocked}")
        return None
    answered = [pod for pod in replicas.pods if pod.name in (*seen.verdict.loaded, *seen.verdict.too_old)]
    server = cluster.guest.url_of(answered[0]) if answered else cluster.guest.credentials.server
    swept = [p for stage in ahead.stages if stage.action is Action.SWEEP for p in stage.ring.swept_patterns()]
    etcd = intent.datastore.access if intent.datastore else None
    etcd = None if isinstance(etcd, Blocker) else etcd
    return await check_guest(plan, cluster.guest, server, spec, swept or ahead.last.swept_patterns(), etcd)


def _check_plugins(kms: KmsKey, replicas: Replicas, patches: Sequence[Json]) -> Iterator[Check]:
    try:
        kms_plugins.check_shape(kms.sidecars)
    except documents.DocumentError as error:
        raise Blocked(Reason.DELIVERY_REJECTED, f"spec.key.kms.sidecars: {error}") from None
    workload, pod = replicas.workload, replicas.workload.spec.template.spec
    if patches:  # the last has the most plugins
        given = patches[-1]["spec"]["template"]["spec"]
        pod = documents.convert({name: value for name, value in given.items() if value}, PodSpec)
    mounts = podspec.find_container(pod, replicas.container["name"], str(workload)).get("volumeMounts", [])
    apiserver = replicas.container | {"volumeMounts": mounts}
    yield from plugins.check_socket(kms, pod, apiserver)
    yield from plugins.check_ports(pod, apiserver, [each["name"] for each in kms.sidecars])


async def _check_references(plan: Plan, spec: PolicySpec, reader: Reader) -> None:
    """Objects that the controller would miss only in the middle of a rotation."""
    needed = [(CRON_JOBS, hook.cron_job, f"the hook before {hook.before}") for hook in spec.rotation.hooks]
    with suppress(documents.DocumentError):
        if kms := spec.key.kms:
            kms_plugins.check_shape(kms.sidecars)
            needed += [
                (SECRETS, name, f"the plugin of key {kms.name}")
                for name in sorted(plugins.secrets_needed(kms))
            ]
    for resource, name, purpose in needed:
        try:
            if await reader.find(resource, name, Named) is None:
                plan.note("failed", f"{resource.kind} {name}, for {purpose}, does not exist")
        except KubeError as error:
            plan.note("warning", f"{resource.kind} {name}, for {purpose}, cannot be read: {error}")


def _refusal(decision: Decision) -> Blocker | None:
    """What keeps the controller from even trying, as opposed to what its gate would wait for."""
    if decision.seen is None:
        return decision.status.blockers[0]
    gate = decision.seen.verdict.blockers
    return next((each for each in decision.status.blockers if each.reason.stalls and each not in gate), None)


def _describe(plan: Plan, facts: Facts, replicas: Replicas, delivery: Delivery) -> None:
    workload, ring, configs = replicas.workload, facts.ring, delivery.configs
    plan.replicas, plan.restarts_pods = workload.spec.replicas, delivery.mode is Mode.ROLLOUT
    in_configs = (key.id for config in configs for key in config.all_keys)
    plan.known_keys = frozenset([*in_configs, *(ring.keys if ring else ())])
    plan.note(
        "ok", f"{workload} has {workload.status.ready_replicas} of {counted(plan.replicas, 'replica')} ready"
    )
    delivered = next((config.providers for config in configs if config.hash == delivery.config_hash), {})
    writes = [
        f"{name} as {StoredKey(keys[0].provider, keys[0].name).label}" for name, keys in delivered.items()
    ]
    answers = facts.answers.attestations if facts.answers else {}
    broken = {pod: it.unreadable for pod, it in (facts.readings or {}).items() if it.unreadable}
    if writes:
        plan.note(
            "ok",
            f"The present config writes {', '.join(writes)}{'' if ring else '; its keys will be adopted'}",
        )
    elif plan.known_keys - {"identity"}:
        plan.note(
            "warning", f"This delivery has no config for {workload} yet. There are keys, which it will get"
        )
    elif source := next(filter(None, (host.source for host in replicas.hosts.present)), None):
        plan.note("ok", f"{workload} reads its encryption config from {source}")
    elif not (broken or podspec.flag_value(replicas.container, podspec.CONFIG_FLAG)):
        plan.note("ok", f"{workload} has no encryption config")
    for pod, why in list(broken.items())[:1]:
        plan.note("warning", f"{pod} cannot decrypt what is stored: {why}")
    for pod, why in [(p, it) for p, it in answers.items() if isinstance(it, str) and BAD_CERTIFICATE in it][
        :1
    ]:
        advice = "check the kubeconfig's CA and certificate, and kubeconfig.tlsServerName"
        plan.note("failed", f"{pod} is reached, but TLS fails ({why}); {advice}")
    if (
        isinstance(delivery, Rollout)
        and delivery.file
        and delivery.file.secret.startswith(podspec.CONFIG_MAP)
    ):
        holder = podspec.describe(delivery.file.secret)
        plan.note("warning", f"The config moves into a Secret. {holder} keeps its keys until you remove them")


def _describe_the_gate(plan: Plan, verdict: Verdict, ring: Keyring | None) -> None:
    if unreached := [each for each in verdict.unanswered if BAD_CERTIFICATE not in each.message]:
        plan.note(
            "warning",
            f"{unreached[0].message}. Pod IPs often cannot be reached from outside the cluster, "
            "but the controller must reach them",
        )
    elif verdict.loaded:
        plan.note("ok", f"{counted(len(verdict.loaded), 'pod')} answered at their own address")
    untold = _NOT_WORTH_TELLING | (set() if ring else {Reason.CONFIG_NOT_LOADED, Reason.NOT_MOUNTED})
    for blocker in [each for each in verdict.blockers if each.reason not in untold][:_SHOWN_BLOCKERS]:
        plan.note(
            "failed" if blocker.reason.stalls else "warning", f"The gate is shut now: {blocker.message}"
        )


async def _rehearse(plan: Plan, workload: Workload, patch: Json, client: Client) -> None:
    """The CRD takes any sidecar. Only the workload's own validation finds a mistake in one."""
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
