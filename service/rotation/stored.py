"""Tells from a value's bytes in etcd which key it is stored under, and from its path what it is."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from service.rotation.patterns import CANARY_GROUP

_PREFIX = re.compile(rb"k8s:enc:([a-z]+):v[0-9]:([^:]{0,256}):")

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


def key_of(value: bytes) -> StoredKey:
    if match := _PREFIX.match(value):
        return StoredKey(match[1].decode(), match[2].decode(errors="replace"))
    return StoredKey("unknown" if value.startswith(b"k8s:enc:") else "identity")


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
