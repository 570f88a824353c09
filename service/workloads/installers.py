"""Whether anything else writes the config file of a static pod.

A distribution that does puts its own file back at a restart, and then no key that we added can be read with.
So we go on only with evidence: kubeadm never writes that file, and a person may vouch for their own manifest.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from service.api.blockers import Blocker, Reason
from service.api.workloads import ControlPlaneNode, Pod
from service.workloads import podspec

BY_KUBEADM = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"
VOUCHED = "planekeeper.io/sole-writer"
CLUSTER_API = "cluster.x-k8s.io"
_DISTRIBUTION = "planekeeper.io/distribution"  # only on the pods that `staticpods` makes up


@dataclass(frozen=True, slots=True)
class _Distribution:
    name: str
    domain: str | None = None  # of its Nodes' labels and annotations
    build: str | None = None  # in a Node's kubelet version or OS image
    file: str | None = None  # how the path of its config ends

    def runs(self, node: ControlPlaneNode) -> bool:
        info, keys = node.status.node_info, (*node.metadata.labels, *node.metadata.annotations)
        if self.build and self.build in f"{info.kubelet_version} {info.os_image}":
            return True
        return any(f".{key}".partition("/")[0].endswith(f".{self.domain}") for key in keys if self.domain)


_DISTRIBUTIONS = (
    _Distribution("RKE2", "rke2.io", "+rke2", "/server/cred/encryption-config.json"),
    _Distribution("k3s", "k3s.io", "+k3s"),
    _Distribution("Talos", "talos.dev", "Talos"),
    _Distribution("kOps", "kops.k8s.io"),
    _Distribution("OpenShift", "node.openshift.io"),
    _Distribution("Kubespray", file="/ssl/secrets_encryption.yaml"),  # it runs kubeadm
)


def marks_of(node: ControlPlaneNode | None) -> dict[str, str]:
    """What a Node says of who set it up, as annotations for its pod."""
    if node is None:
        return {}
    marks = {k: v for k, v in node.metadata.annotations.items() if k.startswith(f"{CLUSTER_API}/")}
    return marks | {_DISTRIBUTION: next((each.name for each in _DISTRIBUTIONS if each.runs(node)), "")}


def refusal(pods: Iterable[Pod], *, managed: bool) -> Blocker | None:
    """`managed` if the cluster has our keys already. Then only a writer that can be named counts."""
    unknown = None
    for pod in pods:
        if name := _writer(pod):
            remedy = (
                "set spec.key to `plaintext: {}`, wait for Ready, and delete the policy"
                if managed
                else f"rotate keys with {name} instead"
            )
            return Blocker(
                Reason.CONFIG_NOT_OURS,
                f"{name} writes the encryption config on node {pod.spec.node_name} itself, and would put its "
                f"own back, which reads nothing stored under our keys; {remedy}",
            )
        annotations = pod.metadata.annotations
        if pod.spec.containers and BY_KUBEADM not in annotations and annotations.get(VOUCHED) != "true":
            unknown = unknown or pod
    if managed or not unknown:
        return None
    return Blocker(
        Reason.CONFIG_NOT_OURS,
        f"kubeadm did not write the manifest of {unknown.name}, and whatever did may write its encryption "
        f'config too; if nothing does, add the annotation {VOUCHED}: "true" to that manifest',
    )


def _writer(pod: Pod) -> str:
    for container in pod.spec.containers:
        path = podspec.flag_value(podspec.resolved(container, pod, {}), podspec.CONFIG_FLAG) or ""
        for each in _DISTRIBUTIONS:
            if each.file and path.endswith(each.file):
                return each.name
    # A Node keeps its labels when its cluster is moved to kubeadm.
    return "" if BY_KUBEADM in pod.metadata.annotations else pod.metadata.annotations.get(_DISTRIBUTION, "")
