"""Translates an EncryptionPolicy for the engine."""

from dataclasses import replace

from service.api.meta import Secret
from service.api.policy import EncryptionPolicy, KeySource, approvals
from service.kube.resources import ENCRYPTION_POLICIES
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.shell import Subject, config_secrets
from service.rotation.blockers import Blocked, Reason
from service.rotation.delivery import Delivery
from service.rotation.delivery.reload import Reload
from service.rotation.delivery.rollout import Rollout
from service.rotation.intent import Intent, Schedule
from service.rotation.keyring import Keyring, Owner, Phase
from service.rotation.keys import PLAINTEXT, Generated, Key, KeyRef, Kms, Plugin, checked_secret
from service.rotation.snapshot import Replicas, Request
from service.rotation.template import SecretFile


def subject_of(policy: EncryptionPolicy) -> Subject:
    spec, status, reload = policy.spec, policy.status, policy.spec.delivery.reload

    async def read(
        reader: Reader, replicas: Replicas, target: Secret | None, _: Keyring | None
    ) -> tuple[Delivery, Intent]:
        workload, container = replicas.workload, replicas.container
        if reload:
            file = SecretFile(reload.secret_name, reload.data_key)
            return Reload(workload, container, file, target), await _intent(reader, policy)
        secrets = await config_secrets(reader, replicas)
        return Rollout(workload, container, replicas.pods, secrets), await _intent(reader, policy)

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


async def _intent(reader: Reader, policy: EncryptionPolicy) -> Intent:
    spec, rotation = policy.spec, policy.spec.rotation
    intent = Intent(
        Owner(ENCRYPTION_POLICIES.kind, policy.name),
        None,
        resources=spec.resources,
        trigger=rotation.trigger,
        schedule=Schedule.parse(rotation.every, str(policy.key)) if rotation.every else None,
        hold_before=frozenset(map(Phase, rotation.hold_before)),
        approvals=approvals(policy),
        previous_keys_limit=spec.previous_keys_limit,
        keep_keys=frozenset(spec.keep_keys),
    )
    try:
        return replace(intent, key=await _key(reader, spec.key))
    except Blocked as blocked:
        return intent.refused(blocked.blocker)


async def _key(reader: Reader, source: KeySource) -> Key | Generated:
    if source.generated is not None:
        return Generated(source.generated.cipher)
    if ref := source.secret_ref:
        data = await reader.secret_value(ref.name, ref.data_key, "the encryption key")
        return Key(ref.cipher, secret=checked_secret(data, ref.cipher, f"Secret {ref.name}"))
    if kms := source.kms:
        plugin = Plugin(kms.sidecars, kms.volumes, kms.volume_mounts)
        return Key("kms", kms.name, kms=Kms(kms.endpoint, kms.timeout, plugin=plugin))
    if source.plaintext is not None:
        return PLAINTEXT
    # A newer CRD may have a kind of key that we cannot see. That must never read as plaintext.
    raise Blocked(Reason.INVALID_SPEC, "spec.key names no kind of key that this release knows")
