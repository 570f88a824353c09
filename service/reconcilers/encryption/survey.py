"""Everything that one reconcile reads from the management cluster, in the order that makes it safe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from service.api.meta import Json
from service.api.policy import approvals
from service.api.workloads import Pod, Workload
from service.kube.resources import WORKLOADS
from service.reconcilers.encryption.delivery import Delivery
from service.reconcilers.encryption.guest import Guest
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import KeyringStore, still_claims
from service.reconcilers.encryption.subject import Subject
from service.reconcilers.encryption.termination import list_pods
from service.rotation import template
from service.rotation.adoption import FoundConfig
from service.rotation.blockers import Blocked, Blocker, Reason
from service.rotation.gate import Expectation
from service.rotation.intent import Intent


@dataclass(frozen=True, slots=True)
class Survey:
    workload: Workload
    container: Json
    delivery: Delivery
    store: KeyringStore
    pods: Sequence[Pod]
    configs: Sequence[FoundConfig]
    expected: Expectation
    guest: Guest | None
    intent: Intent
    problem: Blocker | None  # why the intent asks for nothing but repairs

    @property
    def target_version(self) -> str:
        """Empty in Rollout, whose target is the workload: that one's version moves with its status."""
        target = self.delivery.target
        return target.resource_version if target and self.delivery.annotations is None else ""


async def survey(
    reader: Reader,
    subject: Subject,
    *,
    on_workload: Callable[[Workload], None] = lambda workload: None,
    on_keyring: Callable[[KeyringStore], None] = lambda store: None,
) -> Survey:
    """Raises `Blocked`. The callbacks pass on what was learnt before that."""
    spec = subject.api_server
    # The target comes before the keyring. Whoever changes the keyring after our read then changes the
    # target after it too, and our conditional write to the target fails.
    try:
        workload = await reader.find(WORKLOADS[spec.kind], spec.name, Workload)
        if workload is None:
            raise Blocked(Reason.WORKLOAD_NOT_FOUND, f"{spec.kind} {spec.name} does not exist")
        container = template.find_container(workload.spec.template.spec, spec.container, str(workload))
        delivery = await subject.delivery(reader, workload, container)
    except Blocked:
        on_keyring(await _own_keyring(reader, subject))
        raise
    store = await _own_keyring(reader, subject)
    on_keyring(store)
    on_workload(workload)
    pods = await list_pods(reader.client, workload)
    configs = await delivery.find_configs(pods, store.ring)

    guest, problem = None, None
    try:
        guest = await Guest.read(reader, spec, container, reader.client.transport.options.fence)
        intent = await subject.intent(reader, store.ring, configs)
    except Blocked as blocked:
        if store.ring is None:
            raise
        intent, problem = Intent(subject.owner, key=None), blocked.blocker
    kms_names = store.ring.kms_names() if store.ring else frozenset()
    expected = Expectation(delivery.config_hash, delivery.annotations, kms_names, spec.attestation == "Auto")
    intent = replace(intent, approvals=approvals(subject.object))
    return Survey(workload, container, delivery, store, pods, configs, expected, guest, intent, problem)


async def _own_keyring(reader: Reader, subject: Subject) -> KeyringStore:
    spec = subject.api_server
    store = await KeyringStore.read(reader, spec.kind, spec.name)
    owner = store.ring.owner if store.ring else subject.owner
    if owner != subject.owner and await still_claims(reader, owner, spec.kind, spec.name):
        raise Blocked(
            Reason.WORKLOAD_CLAIMED, f"{spec.kind} {spec.name} belongs to {owner.kind} {owner.name}"
        )
    return store
