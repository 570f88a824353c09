"""The one-time change that makes kubeadm's apiservers reload a host file.

`kubeadm upgrade` and `kubeadm join` write the manifests anew, so it belongs in ClusterConfiguration.
"""

from pathlib import PurePosixPath
from typing import Literal

import yaml

from service.workloads.podspec import CONFIG_FLAG, RELOAD_FLAG
from service.workloads.versions import Version

HOST_PATH = "/etc/kubernetes/encryption/config.yaml"
Api = Literal["v1beta3", "v1beta4"]

STEPS = (
    "Wait until the blocker NotMounted says that every node has the file. Without it, no apiserver starts.",
    "Merge this into ClusterConfiguration: kubectl -n kube-system edit configmap kubeadm-config",
    "On one control-plane node at a time, run: kubeadm upgrade node phase control-plane",
)


def api_for(version: Version | None) -> Api:
    return "v1beta3" if version and version < (1, 31) else "v1beta4"


def cluster_configuration(host_path: str = HOST_PATH, api: Api = "v1beta4") -> str:
    """A YAML document, with `STEPS` as its comments."""
    # The folder, not the file: a file that is mounted by itself stays the old one when it is replaced.
    folder = str(PurePosixPath(host_path).parent)
    flags = {CONFIG_FLAG.removeprefix("--"): host_path, RELOAD_FLAG.removeprefix("--"): "true"}
    listed = [{"name": name, "value": value} for name, value in flags.items()]
    volume = {
        "name": "encryption",
        "hostPath": folder,
        "mountPath": folder,
        "readOnly": True,
        "pathType": "DirectoryOrCreate",
    }
    document = {
        "apiVersion": f"kubeadm.k8s.io/{api}",
        "kind": "ClusterConfiguration",
        "apiServer": {"extraArgs": flags if api == "v1beta3" else listed, "extraVolumes": [volume]},
    }
    comments = "".join(f"# {number}. {step}\n" for number, step in enumerate(STEPS, 1))
    return comments + yaml.safe_dump(document, sort_keys=False)
