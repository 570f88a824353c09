"""Tells from a value's bytes in etcd which key it is stored under, and from its path what it is."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from service.keys.key import Key
from service.keys.patterns import CANARY_GROUP

_ENCRYPTED = b"k8s:enc:"
_PREFIX = re.compile(rb"k8s:enc:([a-z]+):v([0-9]):([^:]*):")
# Nothing marks the end of a name that has colons in it, but the random bytes after it are seldom text.
_MORE_NAME = re.compile(rb"(?:[ -9;-~]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2,3}){0,1024}:")
_MAX_COLONS = 64
_AES_BLOCK = 16

# A built-in resource's folder does not name its group.
_BUILT_IN = {
    "": "configmaps events limitranges namespaces persistentvolumeclaims persistentvolumes pods podtemplates "
    "resourcequotas secrets serviceaccounts",
    "admissionregistration.k8s.io": "mutatingadmissionpolicies mutatingadmissionpolicybindings "
    "mutatingwebhookconfigurations validatingadmissionpolicies validatingadmissionpolicybindings "
    "validatingwebhookconfigurations",
    "apps": "controllerrevisions daemonsets deployments replicasets statefulsets",
    "autoscaling": "horizontalpodautoscalers",
    "batch": "cronjobs jobs",
    "certificates.k8s.io": "certificatesigningrequests clustertrustbundles podcertificaterequests",
    "coordination.k8s.io": "leasecandidates leases",
    "discovery.k8s.io": "endpointslices",
    "flowcontrol.apiserver.k8s.io": "flowschemas prioritylevelconfigurations",
    "internal.apiserver.k8s.io": "storageversions",
    "networking.k8s.io": "ingressclasses ipaddresses networkpolicies servicecidrs",
    "node.k8s.io": "runtimeclasses",
    "policy": "poddisruptionbudgets",
    "rbac.authorization.k8s.io": "clusterrolebindings clusterroles rolebindings roles",
    "resource.k8s.io": "deviceclasses devicetaintrules resourceclaims resourceclaimtemplates resourceslices",
    "scheduling.k8s.io": "priorityclasses",
    "storage.k8s.io": "csidrivers csinodes csistoragecapacities storageclasses volumeattachments "
    "volumeattributesclasses",
    "storagemigration.k8s.io": "storageversionmigrations",
}
_FOLDERS = {
    **{name: f"{name}.{group}".rstrip(".") for group, names in _BUILT_IN.items() for name in names.split()},
    "controllers": "replicationcontrollers",
    "ingress": "ingresses.networking.k8s.io",
    "minions": "nodes",
    "services/endpoints": "endpoints",
    "services/specs": "services",
}
# The apiserver's own bookkeeping. No EncryptionConfiguration applies to it.
_NOT_RESOURCES = frozenset({"health", "masterleases", "peerserverleases", "ranges"})
_UNKNOWN_GROUP = "?"


class StoredKey(NamedTuple):
    provider: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.provider}:{self.name}" if self.name else self.provider

    @property
    def label(self) -> str:
        return "plaintext" if self.provider == "identity" else str(self)


class KeyMatcher:
    """Tells which of some known keys a value is under, whatever their names hold."""

    def __init__(self, keys: Iterable[Key]) -> None:
        by_prefix: dict[bytes, tuple[Key, ...]] = {}
        for key in keys:
            version = key.kms.api_version if key.kms else "v1"
            prefix = (
                b""
                if key.provider == "identity"
                else f"k8s:enc:{key.provider}:{version}:{key.name}:".encode()
            )
            by_prefix[prefix] = (*by_prefix.get(prefix, ()), key)
        self._plaintext = by_prefix.pop(b"", ())
        self._longest_first = sorted(by_prefix.items(), key=lambda item: -len(item[0]))

    def match(self, value: bytes) -> tuple[Key, ...]:
        """Several if they share a name, and none if its key is not among them.

        A value under `a:b` begins as one under `a` does, so pass every key that may have written.
        """
        if not value.startswith(_ENCRYPTED):
            return self._plaintext
        found = [(prefix, keys) for prefix, keys in self._longest_first if value.startswith(prefix)]
        fitting = (keys for prefix, keys in found if _fits(keys[0].provider, len(value) - len(prefix)))
        return next(fitting, found[0][1] if found else ())


def key_of(value: bytes) -> StoredKey:
    """With no key to compare it to, a name is taken to end at its first colon that it can end at."""
    return readings(value)[0]


def readings(value: bytes) -> list[StoredKey]:
    """Each key that the value could be under, shortest name first."""
    match = _PREFIX.match(value)
    if not match:
        return [StoredKey("unknown" if value.startswith(_ENCRYPTED) else "identity")]
    provider, ends = match[1].decode(), [match.end()]
    # An apiserver allows no colon in the name of a KMS v2 provider.
    while match[2] == b"1" and len(ends) < _MAX_COLONS and (more := _MORE_NAME.match(value, ends[-1])):
        ends.append(more.end())
    if provider == "kms":  # in v1 a length follows the name, and that is never text
        ends = ends[-1:]
    ends = [end for end in ends if _fits(provider, len(value) - end)] or ends
    return [StoredKey(provider, value[match.start(3) : end - 1].decode(errors="replace")) for end in ends]


def is_other_key_id(key_ids: Mapping[str, str], name: str, key_id: str | None) -> bool:
    """Whether a KMS v2 value's key_id is not the one that a sweep wrote with under that name.

    An apiserver reports only the hash of a key_id, so that is what `key_ids` holds.
    """
    if not key_id or name not in key_ids:
        return False
    return key_ids[name] != f"sha256:{hashlib.sha256(key_id.encode()).hexdigest()}"


def _fits(provider: str, ciphertext_size: int) -> bool:
    return provider != "aescbc" or ciphertext_size % _AES_BLOCK == 0


def resource_of(path: str, named: Iterable[str] = ()) -> str | None:
    """The resource stored at `path`, which follows the prefix and its slash. None if it is no resource.

    A folder from a later Kubernetes is taken for the resource of that name in `named`, if there is one.
    """
    folder, below, *_ = *path.split("/", 2), ""
    if folder in (*_NOT_RESOURCES, CANARY_GROUP) or not below:
        return None
    if "." in folder:  # a group: custom resources, CRDs and APIServices
        return f"{below}.{folder}"
    if known := _FOLDERS.get(folder) or _FOLDERS.get(f"{folder}/{below}"):
        return known
    return next((name for name in named if name.partition(".")[0] == folder), f"{folder}.{_UNKNOWN_GROUP}")
