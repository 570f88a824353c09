"""Works out which keys a config holds. It has only their names, which are hashes of what they stand for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace as changed

from msgspec.structs import replace

from service.api.blockers import Blocked, Reason
from service.api.hypershift import AWS, AZURE, HostedControlPlane, KeyStatus
from service.hypershift import names, running
from service.hypershift.sources import Source, aescbc_key, kms_key
from service.hypershift.wishes import Images, kms_wish
from service.keys.key import Key
from service.keys.keyring import Keyring
from service.keys.revision import FoundConfig


def described(
    configs: Sequence[FoundConfig],
    ring: Keyring | None,
    plane: HostedControlPlane,
    sidecars: Sequence[Source],
    secret_names: Mapping[str, str],
    images: Images,
) -> list[FoundConfig]:
    """`secret_names` gives, by the SHA-256 of an AES key, the Secret that it came from."""
    keys = [key for config in configs for key in config.all_keys]
    noted = [s for key in keys if key.kms for s in running.sources_in(key.kms.plugin.sidecars).values()]
    witnesses = [*sidecars, *noted, *_asked_for(plane, images)]
    # A key that no sidecar serves now is reached as another of its cloud's is.
    access = {source.provider: source.access for source in reversed(witnesses)}
    witnesses += [
        Source(key, access[key.provider], managed_hsm)
        for key in _named_by(plane)
        for managed_hsm in (False, True)
        if key.provider in access
    ]
    by_name = {source.kms_name: source for source in reversed(witnesses)}

    def describe(key: Key) -> Key:
        if ring and key.id in ring.keys:
            return ring.keys[key.id]
        if key.kms:
            if key.name not in by_name:
                raise Blocked(
                    Reason.UNKNOWN_CONFIG,
                    f"A config holds {key.ref}, which matches no sidecar and no key in the spec or status; "
                    "name that key as backupKey, or put its sidecar back",
                )
            return replace(kms_key(by_name[key.name], key.kms.api_version), name=key.name)
        if key.provider == "aescbc" and (secret := secret_names.get(names.sha256(key.secret))):
            return replace(aescbc_key(secret, key.secret), name=key.name)
        return key

    return [
        changed(config, providers={p: tuple(map(describe, keys)) for p, keys in config.providers.items()})
        for config in configs
    ]


def _asked_for(plane: HostedControlPlane, images: Images) -> list[Source]:
    if spec := plane.spec.secret_encryption:
        with suppress(Blocked):  # the intent reports it
            return [kms_wish(plane, spec.kms, images).active]
    return []


def _named_by(plane: HostedControlPlane) -> Iterator[KeyStatus]:
    status, spec = plane.status.secret_encryption, plane.spec.secret_encryption
    yield from (key for key in (status.active_key, status.target_key) if key and (key.aws or key.azure))
    if spec:
        aws, azure = spec.kms.aws, spec.kms.azure
        yield from (KeyStatus(AWS, aws=key) for key in (aws.active_key, aws.backup_key) if key)
        yield from (KeyStatus(AZURE, azure=key) for key in (azure.active_key, azure.backup_key) if key)
