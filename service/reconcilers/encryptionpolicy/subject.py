"""Translates an EncryptionPolicy for the engine."""

from collections.abc import Sequence
from functools import partial

from service.api.policy import EncryptionPolicy, KeySource
from service.kube.resources import ENCRYPTION_POLICIES
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.reload import Reload
from service.reconcilers.encryption.rollout import Rollout
from service.reconcilers.encryption.subject import Subject
from service.rotation.adoption import FoundConfig
from service.rotation.blockers import Blocked, Reason
from service.rotation.intent import Intent, Schedule
from service.rotation.keyring import Keyring, Owner, Phase
from service.rotation.keys import PLAINTEXT, Generated, Key, Kms, Plugin, checked_secret
from service.rotation.template import SecretFile


def subject_of(policy: EncryptionPolicy) -> Subject:
    spec, reload = policy.spec, policy.spec.delivery.reload

    async def intent(reader: Reader, _ring: Keyring | None, _configs: Sequence[FoundConfig]) -> Intent:
        rotation = spec.rotation
        return Intent(
            Owner(ENCRYPTION_POLICIES.kind, policy.name),
            await _key(reader, spec.key),
            resources=spec.resources,
            trigger=rotation.trigger,
            schedule=Schedule.parse(rotation.every, str(policy.key)) if rotation.every else None,
            hold_before=frozenset(map(Phase, rotation.hold_before)),
            previous_keys_limit=spec.previous_keys_limit,
        )

    return Subject(
        ENCRYPTION_POLICIES,
        policy,
        spec.api_server,
        partial(Reload.read, SecretFile(reload.secret_name, reload.data_key)) if reload else Rollout.read,
        intent,
        paused=spec.paused,
    )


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
