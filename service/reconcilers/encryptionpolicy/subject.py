"""Translates an EncryptionPolicy for the engine."""

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import Secret
from service.api.policy import EncryptionPolicy, EscrowSpec, approvals
from service.api.workloads import Pod
from service.keys import patterns, sealing
from service.keys.key import PLAINTEXT, Key, KeyRef
from service.keys.keyring import Keyring, Phase
from service.keys.revision import serial_in
from service.kube.resources import ENCRYPTION_POLICIES, PODS
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.shell import Subject
from service.reconcilers.encryption.sources import clearing_of_copies, config_secrets, labelled_configs
from service.reconcilers.encryptionpolicy.intent import intent_of
from service.reconcilers.encryptionpolicy.status import last_check
from service.release import handover
from service.release.request import Release
from service.rotation.facts import OwnerRequest
from service.rotation.intent import Intent
from service.workloads import copies, installers
from service.workloads.delivery import Delivery
from service.workloads.hostfiles import HostFiles
from service.workloads.hosts import ORDER_SECRET
from service.workloads.podspec import SecretFile
from service.workloads.reload import Leftovers, Reload
from service.workloads.replicas import Replicas
from service.workloads.rollout import Rollout


def subject_of(policy: EncryptionPolicy, recipients: tuple[str, ...] = ()) -> Subject:
    """`recipients` are the controller's own, for escrow."""
    spec, status, reload = policy.spec, policy.status, policy.spec.delivery.reload
    release = Release.of(policy)

    async def read(
        reader: Reader, replicas: Replicas, target: Secret | None, ring: Keyring | None
    ) -> tuple[Delivery, Intent]:
        workload, container = replicas.workload, replicas.container
        intent = await intent_of(reader, policy, container, ring)
        clearing = await clearing_of_copies(reader, replicas, ring)
        if workload.is_static:
            intent = _unless_another_writes(intent, replicas, ring)
            return HostFiles(replicas.hosts, target, clearing), _guarding_the_key(intent)
        if reload:
            file = SecretFile(reload.secret_name, reload.data_key)
            # No key writes before this has been seen to, and it takes every pod of the namespace.
            begins = ring is None or ring.phase is Phase.READ_ONLY_DEPLOY
            if begins and (shared := copies.sharing(replicas, file.secret, await reader.list(PODS, Pod))):
                intent = intent.refused(shared)
            left = Leftovers.of(replicas, ring, await labelled_configs(reader, workload), clearing)
            return Reload(workload, container, file, target, replicas.pods, left), intent
        also = handover.inputs(workload, container, ring) if release and ring and ring.releasing else ()
        secrets = await config_secrets(reader, replicas, also)
        return Rollout(workload, container, replicas.pods, secrets, clearing), intent

    active = status.active_key and KeyRef(
        *(status.active_key.get(field, "") for field in KeyRef.__struct_fields__)
    )
    request = OwnerRequest(
        policy.metadata.generation,
        paused=spec.paused,
        attest=spec.api_server.attestation == "Auto",
        canary=spec.api_server.canary,
        escrow=EscrowSpec(spec.escrow.recipients or recipients, spec.escrow.mode),
        approvals=approvals(policy),
        is_new=not active,
        vanished=status.vanished_pods,
        active_key=active or None,
        verification=last_check(status),
        escrowed=status.condition(sealing.CONDITION),
    )
    edited, host_path = (reload.secret_name or ORDER_SECRET, reload.host_path) if reload else (None, "")
    return Subject(ENCRYPTION_POLICIES, policy, spec.api_server, request, edited, read, host_path, release)


def _unless_another_writes(intent: Intent, replicas: Replicas, ring: Keyring | None) -> Intent:
    """Raises `Blocked` if nothing is written yet. Later our keys stay in place, and one may still decrypt."""
    files = (host.file.content or b"" for host in replicas.hosts.present if host.file)
    managed = ring is not None or any(map(serial_in, files))
    refusal = installers.refusal(replicas.pods, managed=managed)
    if refusal and not managed:
        raise Blocked(refusal.reason, refusal.message)
    return intent.refused(refusal) if refusal and intent.key != PLAINTEXT else intent


def _guarding_the_key(intent: Intent) -> Intent:
    """A static pod's keyring is sealed, but the Secret that a key comes from is in that etcd too."""
    is_given = isinstance(intent.key, Key) and bool(intent.key.secret)
    if not (is_given and intent.resources) or set(intent.resources) & set(patterns.coverers("secrets")):
        return intent
    message = "The key would lie in plaintext beside what it encrypts; add secrets to spec.resources"
    return intent.refused(Blocker(Reason.INVALID_SPEC, message))
