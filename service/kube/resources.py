"""Where each kind of object lives in the API."""

import functools
from dataclasses import dataclass
from urllib.parse import quote

from service.kube.errors import KubeError


@dataclass(frozen=True, slots=True)
class Resource:
    group: str
    version: str
    plural: str
    kind: str
    namespaced: bool = True

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    def path(self, namespace: str | None = None, name: str | None = None, subresource: str = "") -> str:
        """A collection's path without `name`; across all namespaces without `namespace`."""
        segments = ["apis", self.group, self.version] if self.group else ["api", self.version]
        if self.namespaced and (namespace or name is not None):
            segments += ["namespaces", namespace or ""]
        segments.append(self.plural)
        if name is not None:
            segments += [name, subresource] if subresource else [name]
        return join(*segments)


def join(*segments: str) -> str:
    return "/" + "/".join(map(_escaped, segments))


@functools.lru_cache(maxsize=64)  # in a sweep, all but the last are the same for each object
def _escaped(segment: str) -> str:
    if segment in ("", ".", "..") or "/" in segment:
        raise KubeError(f"{segment[:80]!r} cannot be the name of a Kubernetes object")
    return quote(segment, safe="")


EVENTS = Resource("", "v1", "events", "Event")
NAMESPACES = Resource("", "v1", "namespaces", "Namespace", namespaced=False)
NODES = Resource("", "v1", "nodes", "Node", namespaced=False)
PODS = Resource("", "v1", "pods", "Pod")
SECRETS = Resource("", "v1", "secrets", "Secret")
CONFIG_MAPS = Resource("", "v1", "configmaps", "ConfigMap")
DEPLOYMENTS = Resource("apps", "v1", "deployments", "Deployment")
STATEFUL_SETS = Resource("apps", "v1", "statefulsets", "StatefulSet")
JOBS = Resource("batch", "v1", "jobs", "Job")
CRON_JOBS = Resource("batch", "v1", "cronjobs", "CronJob")
LEASES = Resource("coordination.k8s.io", "v1", "leases", "Lease")
API_SERVICES = Resource("apiregistration.k8s.io", "v1", "apiservices", "APIService", namespaced=False)
CRDS = Resource(
    "apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition", namespaced=False
)
ENCRYPTION_POLICIES = Resource("planekeeper.io", "v1alpha1", "encryptionpolicies", "EncryptionPolicy")
ENCRYPTION_POLICY_SETS = Resource(
    "planekeeper.io", "v1alpha1", "encryptionpolicysets", "EncryptionPolicySet", namespaced=False
)
HOSTED_CONTROL_PLANES = Resource(
    "hypershift.openshift.io", "v1beta1", "hostedcontrolplanes", "HostedControlPlane"
)
SECRET_PROVIDER_CLASSES = Resource(
    "secrets-store.csi.x-k8s.io", "v1", "secretproviderclasses", "SecretProviderClass"
)
KUBEVIRTS = Resource("kubevirt.io", "v1", "kubevirts", "KubeVirt")

WORKLOADS = {resource.kind: resource for resource in (DEPLOYMENTS, STATEFUL_SETS)}
