"""The user and the limits that a KMS plugin runs with. No I/O.

No plugin changes the mode of its socket. So only its own user can connect, or root with CAP_DAC_OVERRIDE.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from service.api.meta import Json
from service.api.workloads import Pod, PodSpec
from service.operations.drafting.planes import Plane, Vendor

RESOURCES = {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}
_NOBODY = 65532
# k0s starts as root, and runs the apiserver as its image's second system user. Before 1.30 it stayed root.
_K0S_APISERVER = 101


@dataclass(frozen=True, slots=True)
class Confinement:
    user: int | None = _NOBODY  # None leaves it to the pod's admission
    note: str = ""

    @classmethod
    def beside(cls, plane: Plane, pods: Sequence[Pod]) -> "Confinement":
        if plane.vendor is Vendor.KUBEADM:
            return cls(0)  # only root may make a socket in a folder that the kubelet has made
        theirs = _context(plane.workload.spec.template.spec, plane.container)
        if user := theirs.get("runAsUser"):
            return cls(user)
        if user is None and any(_context(pod.spec, plane.container).get("runAsUser") for pod in pods):
            return cls(None)  # as in OpenShift, which gives all containers one user, and refuses any other
        if user is None and theirs.get("runAsNonRoot"):
            note = "Set the plugin's runAsUser to the user of the apiserver's image, or it cannot connect."
            return cls(None, note)
        if plane.vendor is Vendor.K0SMOTRON:
            return cls(
                _K0S_APISERVER,
                f"The plugin must run as the apiserver's user, which is {_K0S_APISERVER} in k0s's own image. "
                f"Check that with `id -u kube-apiserver` in container {plane.container}.",
            )
        capabilities = theirs.get("capabilities") or {}
        dropped, added = (
            {name.upper().removeprefix("CAP_") for name in capabilities.get(verb) or ()}
            & {"ALL", "DAC_OVERRIDE"}
            for verb in ("drop", "add")
        )
        return cls(0 if dropped and not added else _NOBODY)

    @property
    def security_context(self) -> Json:
        """Pod Security's `restricted`, unless it has to be root."""
        return {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "seccompProfile": {"type": "RuntimeDefault"},
            "runAsNonRoot": self.user != 0,
            **({} if self.user is None else {"runAsUser": self.user}),
        }


def _context(pod: PodSpec, container: str) -> Json:
    own = next((each.get("securityContext") for each in pod.containers if each["name"] == container), None)
    return pod.security_context | (own or {})
