"""A keyring as HyperShift would deploy it. Sockets and sidecar names follow each key's present role."""

from msgspec.structs import replace

from service.api.blockers import Blocked, Reason
from service.api.meta import Json
from service.api.workloads import PodSpec
from service.hypershift import sidecars
from service.hypershift.sources import Source, socket, source_of
from service.keys.key import PLAINTEXT, Key, Plugin
from service.keys.keyring import Keyring
from service.keys.revision import Revision, written
from service.workloads.template import Injected, Layout

CONFIG_SECRET = "kas-secret-encryption-config"
HASH_ANNOTATION = "kube-apiserver.hypershift.openshift.io/encryption-config-hash"


def layout_of(spec: PodSpec, apiserver: Json) -> Layout:
    """Upstream's sidecars and volumes are ours, but not a `/tmp` or a volume that serves something else."""
    others = [c for c in (*spec.containers, *spec.init_containers) if c["name"] not in sidecars.CONTAINERS]
    mounts = tuple(
        mount["mountPath"]
        for mount in apiserver.get("volumeMounts", [])
        if mount["name"] == sidecars.SOCKET_VOLUME
    )
    shared = {
        mount["name"]
        for container in others
        for mount in container.get("volumeMounts", [])
        if not (container["name"] == apiserver["name"] and mount["mountPath"] in mounts)
    }
    claimed = Injected(sidecars.CONTAINERS, tuple(v for v in sidecars.VOLUMES if v not in shared), mounts)
    return Layout(
        CONFIG_SECRET,
        "/etc/kubernetes/secret-encryption",
        claimed,
        HASH_ANNOTATION,
        finish=sidecars.with_read_only_root,
    )


def render(ring: Keyring) -> Revision:
    providers = ring.providers()
    writers = [keys[0] for keys in providers.values()]
    configured = [*writers, *(key for keys in providers.values() for key in keys)]
    kms_keys = {key.id: key for key in configured if key.kms}
    sources = {id_: _source(key) for id_, key in kms_keys.items()}

    placed: dict[str, Key] = {}
    plugins: dict[str, Plugin] = {}
    for cloud in dict.fromkeys(source.provider for source in sources.values()):
        ids = [id_ for id_, source in sources.items() if source.provider == cloud]
        # Only the newest key's record follows the spec, and a cloud's sidecars share one token minter.
        access = sources[next((id_ for id_ in (ring.target, ring.active) if id_ in ids), ids[0])].access
        for rank, id_ in enumerate(ids):
            key, source = kms_keys[id_], sources[id_]
            assert key.kms
            placed[id_] = replace(key, kms=replace(key.kms, endpoint=f"unix://{socket(cloud, rank)}"))
            source = replace(source, access=replace(access, region=source.access.region))
            plugins[key.name] = sidecars.plugin(source, rank)

    def in_roles(keys: tuple[Key, ...]) -> tuple[Key, ...]:
        last = () if any(key.id == PLAINTEXT.id for key in keys) else (PLAINTEXT,)
        return (*(placed.get(key.id, key) for key in keys), *last)

    return Revision(written(ring, {pattern: in_roles(keys) for pattern, keys in providers.items()}), plugins)


def _source(key: Key) -> Source:
    if source := source_of(key):
        return source
    raise Blocked(
        Reason.CONFIG_NOT_EXPRESSIBLE,
        f"The keyring's {key.ref} is not one of HyperShift's, so its sidecar is unknown; "
        "rotate away from it with an EncryptionPolicy first",
    )
