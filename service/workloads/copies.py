"""Where a revoked key may still lie, once the keyring and the delivered config are rid of it.

A Secret that Reload edited outlives a change of delivery, of its name or of its data key, and kubectl keeps
a Secret's data in an annotation. Nothing records these, so they are searched for.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import FIELD_MANAGER, Json, Model, Secret
from service.api.workloads import Pod
from service.documents import DocumentError
from service.keys import config, keyring_format, revocation
from service.keys.keyring import Keyring, Phase, workload_slug
from service.keys.revision import SOME_SERIAL, FoundConfig, for_reload, serial_in
from service.workloads.replicas import Replicas
from service.workloads.template import CONFIG_KEY
from service.workloads.writes import Write, WriteSecret

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
WITHOUT_LAST_APPLIED: Json = {"annotations": {LAST_APPLIED: None}}
_OURS = ("planekeeper-config-", "planekeeper-keyring-")


def config_prefix(kind: str, workload: str) -> str:
    """Of the names of Rollout's Secrets. A user's copy of one may have kept its label."""
    return f"planekeeper-config-{workload_slug(kind, workload)}-"


def leaving(ring: Keyring) -> list[bytes]:
    """The keys that are about to be forgotten, as a config spells them."""
    keys = (ring.keys[id_] for id_ in revocation.forgettable(ring))
    return [base64.b64encode(key.secret) for key in keys if key.secret]


def may_have_returned(ring: Keyring) -> bool:
    """Whether it has forgotten a key that a restore could bring back."""
    return any(each.ref.provider != "kms" for each in ring.revoked if each.id not in ring.keys)


def with_forgotten_keys(ring: Keyring, files: Iterable[bytes]) -> Iterator[FoundConfig]:
    """Those keys alone, to adopt and revoke again: etcd may have come back with them."""
    for content in files if ring.revoked else ():
        with suppress(DocumentError):  # it is cleared unread
            for pattern, keys in config.parse(content).items():
                for key in (key for key in keys if key.secret and key.id not in ring.keys):
                    if ring.is_revoked(key):
                        name = config.digest(f"{pattern} {key.id}".encode())
                        yield FoundConfig(name, {pattern: (key,)}, in_use=False, serial=SOME_SERIAL)


class _Applied(Model, frozen=True):
    data: dict[str, bytes] = {}
    string_data: dict[str, str] = {}


def _contents(secret: Secret) -> Iterator[bytes]:
    yield from secret.data.values()
    with suppress(msgspec.DecodeError):
        applied = msgspec.json.decode(secret.metadata.annotations.get(LAST_APPLIED, "{}"), type=_Applied)
        yield from (*applied.data.values(), *map(str.encode, applied.string_data.values()))


def _has_revoked(secret: Secret, keys: Sequence[bytes]) -> bool:
    """Whether it is a keyring that is about to forget them too. The two would wait for each other."""
    with suppress(keyring_format.UnreadableKeyring):
        ring = keyring_format.decode(next(iter(secret.data.values())))
        held = (key for key in ring.keys.values() if base64.b64encode(key.secret) in keys)
        return all(map(ring.is_revoked, held))
    return False


def sharing(replicas: Replicas, secret: str, pods: Iterable[Pod]) -> Blocker | None:
    """Another apiserver that mounts the Secret takes up each new key, and no sweep reaches its etcd."""
    for pod in pods:
        ours = replicas.workload.spec.selector.matches(pod.metadata.labels)
        is_apiserver = any(each["name"] == replicas.container["name"] for each in pod.spec.containers)
        if is_apiserver and not ours and secret in _mounted_by([pod]):
            message = f"{pod.name} mounts Secret {secret} too; give each control plane a Secret of its own"
            return Blocker(Reason.WORKLOAD_CLAIMED, message)
    return None


def mounted(replicas: Replicas) -> set[str]:
    """The Secrets that the workload's template or one of its pods has as a volume."""
    return _secrets_in(replicas.workload.spec.template.spec.volumes) | _mounted_by(replicas.pods)


def lingering(replicas: Replicas) -> set[str]:
    """Those that only pods from an earlier template have."""
    return _mounted_by(replicas.pods) - _secrets_in(replicas.workload.spec.template.spec.volumes)


@dataclass(frozen=True, slots=True)
class Clearing:
    writes: Sequence[Write] = ()
    stuck: Sequence[str] = ()  # Secrets that hold such a key, and have to be left as they are
    returned: Sequence[FoundConfig] = ()  # to adopt: see `with_forgotten_keys`

    @classmethod
    def of(
        cls, ring: Keyring, replicas: Replicas, secrets: Sequence[Secret], pods: Sequence[Pod], mirror: str
    ) -> "Clearing":
        """`secrets` and `pods` are the namespace's. A copy that we never wrote to is the user's own."""
        keys, workload, writes, stuck = leaving(ring), replicas.workload, list[Write](), list[str]()
        ours, returned = {*mounted(replicas), mirror}, list[FoundConfig]()
        # Another apiserver may have taken the file over, and have objects under the key.
        theirs = _mounted_by(pod for pod in pods if not workload.spec.selector.matches(pod.metadata.labels))
        for secret in secrets:
            name, metadata = secret.name, secret.metadata
            files = {file: data for file, data in secret.data.items() if any(key in data for key in keys)}
            if name.startswith(config_prefix(workload.kind, workload.name)):
                if files and name in ours | theirs:  # else the delivery deletes it
                    stuck.append(name)
            elif name.startswith(_OURS) and files and not _has_revoked(secret, keys):
                stuck.append(name)  # another workload's, such as this one's under an earlier name
                continue
            elif all(each.manager != FIELD_MANAGER for each in metadata.managed_fields):
                continue
            if name not in theirs:
                returned += with_forgotten_keys(ring, filter(serial_in, _contents(secret)))
            edited = [f for f in files if serial_in(files[f]) or (name, f) == (mirror, CONFIG_KEY)]
            # One with a later serial may hold keys that are nowhere else.
            if edited and (
                name in theirs or secret.immutable or max(map(serial_in, files.values())) > ring.serial
            ):
                stuck.append(name)
            elif edited or LAST_APPLIED in metadata.annotations:
                data = {file: for_reload(ring).config if name in ours else b"" for file in edited}
                writes.append(WriteSecret(name, data, metadata.resource_version, WITHOUT_LAST_APPLIED))
        # In any other phase no key is forgotten, and a rotation must not wait for this.
        return cls(writes, stuck if ring.phase is Phase.IDLE else (), returned)

    def actions(self, delivered: str = "") -> list[Write]:
        """Raises `Blocked`, so that a key is not called gone while a copy of ours has it."""
        if delivered in self.stuck:  # someone has put the key back in use, so it is not forgotten now
            return []
        for name in self.stuck:
            message = f"Secret {name} still holds a revoked key; see that no pod mounts it, then delete it"
            raise Blocked(Reason.KEY_STILL_IN_USE, message)
        return list(self.writes)


NOTHING = Clearing()


def _mounted_by(pods: Iterable[Pod]) -> set[str]:
    return _secrets_in(volume for pod in pods if not pod.status.exited for volume in pod.spec.volumes)


def _secrets_in(volumes: Iterable[Json]) -> set[str]:
    sources = (each for volume in volumes for each in volume.get("projected", {}).get("sources") or [volume])
    secrets = (source["secret"] for source in sources if source.get("secret"))
    return {secret.get("secretName") or secret.get("name", "") for secret in secrets}
