"""Translates an EncryptionPolicy for the engine."""

from service.api.meta import Secret
from service.api.policy import EncryptionPolicy, approvals
from service.kube.resources import ENCRYPTION_POLICIES
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.shell import Subject
from service.reconcilers.encryption.sources import config_secrets
from service.reconcilers.encryptionpolicy.intent import intent_of
from service.rotation.delivery import Delivery
from service.rotation.delivery.reload import Reload
from service.rotation.delivery.rollout import Rollout
from service.rotation.intent import Intent
from service.rotation.keyring import Keyring
from service.rotation.keys import KeyRef
from service.rotation.snapshot import Replicas, Request
from service.rotation.template import SecretFile


def subject_of(policy: EncryptionPolicy) -> Subject:
    spec, status, reload = policy.spec, policy.status, policy.spec.delivery.reload

    async def read(
        reader: Reader, replicas: Replicas, target: Secret | None, ring: Keyring | None
    ) -> tuple[Delivery, Intent]:
        workload, container = replicas.workload, replicas.container
        intent = await intent_of(reader, policy, container, ring)
        if reload:
            file = SecretFile(reload.secret_name, reload.data_key)
            return Reload(workload, container, file, target), intent
        secrets = await config_secrets(reader, replicas)
        return Rollout(workload, container, replicas.pods, secrets), intent

    active = status.active_key and KeyRef(
        *(status.active_key.get(field, "") for field in KeyRef.__struct_fields__)
    )
    request = Request(
        policy.metadata.generation,
        paused=spec.paused,
        attest=spec.api_server.attestation == "Auto",
        canary=spec.api_server.canary,
        approvals=approvals(policy),
        vanished=status.vanished_pods,
        active_key=active or None,
    )
    edited = reload.secret_name if reload else None
    return Subject(ENCRYPTION_POLICIES, policy, spec.api_server, request, edited, read)
