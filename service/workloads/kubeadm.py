"""The one-time change that makes kubeadm's apiservers reload a host file.

`kubeadm upgrade` and `kubeadm join` write the manifests anew, so it belongs in ClusterConfiguration. Under
Cluster API that is written anew too, from the KubeadmControlPlane.
"""

import itertools
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

import yaml

from service.api.arguments import flags_in, words_of
from service.api.meta import Json
from service.workloads import podspec
from service.workloads.hosts import Host
from service.workloads.installers import CLUSTER_API
from service.workloads.podspec import CONFIG_FLAG, RELOAD_FLAG
from service.workloads.versions import Version

HOST_PATH = "/etc/kubernetes/encryption/config.yaml"
Api = Literal["v1beta3", "v1beta4"]

# The agent may write to all of its folder, so the chart refuses these.
SHARED_FOLDERS = frozenset(
    [
        *("/etc", "/opt", "/root", "/run", "/srv", "/tmp", "/usr", "/var"),
        *("/var/lib", "/var/lib/etcd", "/var/lib/kubelet", "/etc/kubernetes"),
        *(f"/etc/kubernetes/{each}" for each in ("manifests", "pki", "pki/etcd", "ssl")),
    ]
)
_CERTIFICATES = ("/etc/ssl", "/etc/ssl/certs", "/etc/pki", "/etc/ca-certificates")
_USABLE_PATH = re.compile(r"(?=.{,512}$)(/[-_a-zA-Z0-9][-._a-zA-Z0-9]*){2,}")
_WAIT = (
    "Wait until the blocker NotMounted says that every node has the file. Without it, no apiserver starts."
)


def api_for(version: Version | None) -> Api:
    return "v1beta3" if version and version < (1, 31) else "v1beta4"


def path_for(host: Host) -> str:
    """The file that its apiserver reads, if that has a folder to itself. Else the usual place."""
    file = host.source
    if file is None or not _USABLE_PATH.fullmatch(str(file)):
        return HOST_PATH
    values = (flag.value or "" for flag in flags_in(words_of(host.container)))
    others = {host.on_node(value) for value in values if value.startswith("/")} - {file}
    shared = str(file.parent) in (*SHARED_FOLDERS, *_CERTIFICATES)
    return HOST_PATH if shared or any(each and file.parent in each.parents for each in others) else str(file)


@dataclass(frozen=True, slots=True)
class Change:
    """Only what an apiserver lacks: kubeadm would pass a flag twice, and mount one path twice."""

    path: str
    flags: dict[str, str]
    volumes: Sequence[Json]
    old_file: PurePosixPath | None = None  # which it reads now, if that is another
    replaces: bool = False  # some of it takes the place of what is there
    control_plane: tuple[str, str] | None = None  # the KubeadmControlPlane's namespace and name

    @classmethod
    def of(cls, path: str, host: Host | None = None, sockets: Sequence[Json] = ()) -> "Change":
        """`sockets` are further entries of `extraVolumes`."""
        mounts = host.container.get("volumeMounts", []) if host else []
        file, flags, volumes = PurePosixPath(path), dict[str, str](), list[Json]()
        reads, alone = bool(host and host.source == file), host and host.own_mount
        if not reads or alone:
            # A file that is mounted by itself stays the old one when it is replaced, so its mount has to go.
            if alone or not (inside := host and host.in_container(file)):
                others = [each for each in mounts if each is not alone]
                name = alone["name"] if alone else _free("encryption", [each["name"] for each in others])
                at = _free(str(file.parent), [each["mountPath"].rstrip("/") for each in others])
                folder = {"name": name, "hostPath": str(file.parent), "mountPath": at}
                volumes.append(folder | {"readOnly": True, "pathType": "DirectoryOrCreate"})
                inside = f"{at}/{file.name}"
            flags[CONFIG_FLAG] = inside
        if not (host and podspec.reloads(host.container)):
            flags[RELOAD_FLAG] = "true"
        volumes += [each for each in sockets if each["mountPath"] not in (m["mountPath"] for m in mounts)]
        if host is None:
            return cls(path, flags, volumes)
        replaces = any(podspec.flag_value(host.container, flag) is not None for flag in flags)
        return cls(path, flags, volumes, None if reads else host.source, replaces, _control_plane(host))

    def __bool__(self) -> bool:
        return bool(self.flags or self.volumes)

    @property
    def copy_step(self) -> str:
        """It comes before the policy. Empty if the file stays where it is."""
        if not self.old_file:
            return ""
        command = shlex.join(["install", "-D", "-m", "600", str(self.old_file), self.path])
        return f"On every control-plane node, copy the config to a folder of its own: {command}"

    @property
    def hazard(self) -> str:
        """What stays to be done for as long as the cluster is managed."""
        if not self.control_plane:
            return (
                f"A control-plane node cannot join without {self.path}. Each time: pause the policy while "
                "it is Ready, copy that file there from another node, run kubeadm join, and unpause"
            )
        return (
            f"KubeadmControlPlane {'/'.join(self.control_plane)} gives each new machine its first config. "
            "After each rotation, copy a node's file to where kubeadmConfigSpec.files takes it from, or no "
            "machine can join"
        )

    def text(self, api: Api) -> str:
        """A YAML document, with the steps as its comments."""
        flags = {flag.removeprefix("--"): value for flag, value in self.flags.items()}
        listed = [{"name": name, "value": value} for name, value in flags.items()]
        mapped = api == "v1beta3" and not self.control_plane
        parts = {"extraArgs": flags if mapped else listed, "extraVolumes": list(self.volumes)}
        api_server = {"apiServer": {name: part for name, part in parts.items() if part}}
        how = ", in place of any entry of the same name" if self.replaces else ""
        steps = [self.copy_step, _WAIT if self.flags else ""]
        document: Json
        if self.control_plane:
            namespace, name = self.control_plane
            secret = {"name": f"{name}-encryption", "key": "config.yaml"}
            file = {"path": self.path, "permissions": "0600", "contentFrom": {"secret": secret}}
            spec = {"clusterConfiguration": api_server} | ({"files": [file]} if self.flags else {})
            document = {"apiVersion": f"controlplane.{CLUSTER_API}/v1beta2", "kind": "KubeadmControlPlane"}
            document["spec"] = {"kubeadmConfigSpec": spec}
            steps += [
                f"In the management cluster, copy a node's {self.path} into Secret {namespace}/"
                f"{secret['name']}, as config.yaml. Do so again after each rotation: a new machine starts "
                "from that copy, and cannot join with an old one.",
                f"Merge this into KubeadmControlPlane {namespace}/{name}, or its ClusterClass{how}. That "
                "replaces the machines. Keep one entry of files for each path. "
                "In v1beta1, extraArgs is a map.",
            ]
        else:
            document = {"apiVersion": f"kubeadm.k8s.io/{api}", "kind": "ClusterConfiguration"} | api_server
            steps += [
                f"Merge this into ClusterConfiguration{how}: "
                "kubectl -n kube-system edit configmap kubeadm-config",
                "On one control-plane node at a time, run: kubeadm upgrade node phase control-plane",
                f"{self.hazard}." if self.flags else "",
            ]
        if self.old_file:
            steps.append(f"Once the policy is Ready, delete {self.old_file}, which holds the earlier keys.")
        # A path may hold a line break, which would end its comment.
        lines = ("".join(c if c.isprintable() else "?" for c in step) for step in steps if step)
        comments = "".join(f"# {number}. {line}\n" for number, line in enumerate(lines, 1))
        return comments + yaml.safe_dump(document, sort_keys=False)


def first_to_change(hosts: Sequence[Host]) -> Host | None:
    """Nodes are changed one at a time, so the first of them may need nothing more."""
    shown = [host for host in hosts if host.container]
    return next(iter([host for host in shown if host.miswired] or shown), None)


def _free(wanted: str, taken: Collection[str]) -> str:
    names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _control_plane(host: Host) -> tuple[str, str] | None:
    def mark(name: str) -> str:
        return host.pod.metadata.annotations.get(f"{CLUSTER_API}/{name}", "")

    owned = mark("owner-kind") == "KubeadmControlPlane"
    return (mark("cluster-namespace"), mark("owner-name")) if owned else None
