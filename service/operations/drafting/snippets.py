"""What Reload delivery needs of the workload, in the terms of whoever owns it. No I/O."""

from dataclasses import dataclass
from typing import Any, assert_never

import yaml

from service.api.meta import Json
from service.keys.key import Plugin
from service.operations.drafting.ownership import Owner
from service.operations.drafting.planes import Plane, Vendor
from service.workloads import kubeadm
from service.workloads.hosts import Host
from service.workloads.installers import CLUSTER_API
from service.workloads.podspec import CONFIG_FLAG, RELOAD_FLAG, SecretFile
from service.workloads.reload import CONFIG_FOLDER
from service.workloads.versions import Version


@dataclass(frozen=True, slots=True)
class Snippet:
    how: str
    text: str


class _SnippetDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_SnippetDumper.add_representer(str, _SnippetDumper.represent_str)


def dump(document: Json) -> str:
    return yaml.dump(document, Dumper=_SnippetDumper, sort_keys=False, width=1000)


def for_workload(
    plane: Plane, owner: Owner, file: SecretFile | None, plugin: Plugin, *, mounted: bool
) -> Snippet:
    """`file` is the config, unless it is reloaded already. With `mounted`, only a flag is missing."""
    volumes, mounts, flags = list(plugin.volumes), list(plugin.volume_mounts), dict[str, str]()
    sidecars = [each | {"restartPolicy": "Always"} for each in plugin.sidecars]
    config_volume = {"secret": {"secretName": file.secret}} if file and not mounted else {}
    if file and not mounted:
        flags[CONFIG_FLAG] = f"{CONFIG_FOLDER}/{file.key}"
        if plane.vendor is not Vendor.K0SMOTRON:
            volumes.insert(0, {"name": "encryption"} | config_volume)
            mounts.insert(0, {"name": "encryption", "mountPath": CONFIG_FOLDER, "readOnly": True})
    if file:
        flags[RELOAD_FLAG] = "true"
    words = [f"{flag}={value}" for flag, value in flags.items()]
    pod = {"initContainers": sidecars, "containers": [{"name": plane.container, "volumeMounts": mounts}]}
    patch = _pruned({"spec": {"template": {"spec": pod | {"volumes": volumes}}}}) if volumes else {}
    keeping = "keeping what its lists hold already"
    how = f"Add this to {owner.title}, {keeping}."
    body: Json
    match plane.vendor:
        case Vendor.KAMAJI if owner.is_cluster_api:
            body = {
                "spec": {
                    "apiServer": {"extraArgs": words, "extraVolumeMounts": mounts},
                    "deployment": {"extraInitContainers": sidecars, "extraVolumes": volumes},
                }
            }
        case Vendor.KAMAJI:
            deployment = {
                "additionalInitContainers": sidecars,
                "additionalVolumes": volumes,
                "additionalVolumeMounts": {"apiServer": mounts},
                "extraArgs": {"apiServer": words},
            }
            body = {"spec": {"controlPlane": {"deployment": deployment}}}
        case Vendor.K0SMOTRON:
            if patch:  # earlier versions have no patches
                group = f"controlplane.{CLUSTER_API}" if owner.is_cluster_api else "k0smotron.io"
                how = f"Add this to {owner.title} as {group}/v1beta2, {keeping}."
            api = {"extraArgs": {flag.removeprefix("--"): value for flag, value in flags.items()}}
            k0s = {"apiVersion": "k0s.k0sproject.io/v1beta1", "kind": "ClusterConfig", "spec": {"api": api}}
            target = {"kind": "StatefulSet", "component": "control-plane"}
            body = {
                "spec": {
                    "mounts": config_volume and [{"path": CONFIG_FOLDER} | config_volume],
                    "k0sConfig": flags and k0s,
                    "patches": patch
                    and [{"target": target, "patch": {"type": "strategic", "content": dump(patch)}}],
                }
            }
        case Vendor.VCLUSTER:
            if owner.is_cluster_api:
                how = f"Add this to spec.helmRelease.values of {owner.title}, {keeping}."
            persistence = {"addVolumes": volumes, "addVolumeMounts": mounts}
            body = {
                "controlPlane": {
                    "statefulSet": {"initContainers": sidecars, "persistence": persistence},
                    "distro": {"k8s": {"apiServer": {"extraArgs": words}}},
                }
            }
        case Vendor.PLAIN | Vendor.KUBEADM:
            steps = []
            if patch and owner.title:
                steps.append(f"add this to {plane.workload}")
            elif patch:
                steps.append(f"apply this to {plane.workload} with `kubectl patch --patch-file`")
            if words:
                steps.append(f"make container {plane.container} give kube-apiserver {' '.join(words)}")
            start = f"{owner.title} would undo an edit, so have it" if owner.title else "Now"
            how, body = f"{start} {', then '.join(steps)}.", patch
        case _:
            assert_never(plane.vendor)
    return Snippet(f"{how} {owner.caveat}".rstrip(), dump(_pruned(body)) if body else "")


def for_kubeadm(path: str, host: Host | None, version: Version | None, plugin: Plugin) -> list[Snippet]:
    """A plugin is a static pod of its own, since the apiserver needs it before anything else can start."""
    api = kubeadm.api_for(version)
    if not plugin.sidecars:
        change = kubeadm.Change.of(path, host)
        return [Snippet("Change kubeadm's configuration once.", change.text(api))] if change else []
    (sidecar,), (mount,) = plugin.sidecars, plugin.volume_mounts
    folder = mount["mountPath"]
    socket = {"name": mount["name"], "hostPath": folder, "mountPath": folder, "pathType": "DirectoryOrCreate"}
    change = kubeadm.Change.of(path, host, [socket])

    # A static pod can use no Secret.
    volumes, logins = [], []
    for each in plugin.volumes:
        source = each.get("hostPath") or {"path": folder, "type": "DirectoryOrCreate"}
        if "secret" in each:
            source = {"path": f"/etc/kubernetes/{each['secret']['secretName']}"}
            logins.append(source["path"])
        volumes.append({"name": each["name"], "hostPath": source})
    container = {field: value for field, value in sidecar.items() if field != "envFrom"}
    if any(word.startswith("--vault-address") for word in container["args"]):
        certificate = "/etc/kubernetes/vault-kms"
        container["args"] = [
            *container["args"],
            *("--auth-method=cert", "--cert-role=kms"),
            *(f"--cert-file={certificate}/tls.crt", f"--cert-key={certificate}/tls.key"),
        ]
        login = {"name": "login", "mountPath": certificate, "readOnly": True}
        container["volumeMounts"] = [*container["volumeMounts"], login]
        volumes.append({"name": "login", "hostPath": {"path": certificate}})
        logins.append(certificate)
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": sidecar["name"], "namespace": "kube-system"},
        "spec": {
            "hostNetwork": True,
            "priorityClassName": "system-node-critical",
            "containers": [container],
            "volumes": volumes,
        },
    }
    where = "on every control-plane node"
    if change.control_plane:
        where = "through the KubeadmControlPlane's kubeadmConfigSpec.files"
    credentials = f", with its credentials in {logins[0]}" if logins else ""
    manifest = Snippet(f"Put this in /etc/kubernetes/manifests {where}{credentials}.", dump(pod))
    return (
        [manifest, Snippet("Then change kubeadm's configuration.", change.text(api))]
        if change
        else [manifest]
    )


def _pruned(document: Json) -> Json:
    """Without empty lists and maps, which would wipe what is there."""
    kept = {name: _pruned(each) if isinstance(each, dict) else each for name, each in document.items()}
    return {name: each for name, each in kept.items() if each}
