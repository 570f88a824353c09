"""What an EncryptionPolicy asks for."""

from dataclasses import replace

from service.api.meta import Json
from service.api.policy import EncryptionPolicy, KeySource, approvals
from service.kube.resources import ENCRYPTION_POLICIES
from service.reconcilers.encryption.reader import Reader
from service.rotation.blockers import Blocked, Reason
from service.rotation.intent import Intent, Schedule
from service.rotation.keyring import Keyring, Owner, Phase
from service.rotation.keys import PLAINTEXT, Generated, Key, Kms, Plugin, checked_secret


async def intent_of(
    reader: Reader, policy: EncryptionPolicy, container: Json, ring: Keyring | None
) -> Intent:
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
