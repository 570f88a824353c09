"""What Reload delivery needs of the workload, in the terms of whoever owns it. No I/O."""

from dataclasses import dataclass
from typing import Any, assert_never

import yaml

from service.api.meta import Json
from service.keys.key import Plugin
from service.operations.drafting.planes import Plane, Vendor
from service.workloads import kubeadm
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


def for_workload(plane: Plane, file: SecretFile | None, plugin: Plugin, *, mounted: bool) -> Snippet:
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
    body: Json
    match plane.vendor:
        case Vendor.KAMAJI:
            how = f"Add this to TenantControlPlane {plane.name}, {keeping}."
            deployment = {
                "additionalInitContainers": sidecars,
                "additionalVolumes": volumes,
                "additionalVolumeMounts": {"apiServer": mounts},
                "extraArgs": {"apiServer": words},
            }
            body = {"spec": {"controlPlane": {"deployment": deployment}}}
        case Vendor.K0SMOTRON:
            version = " as k0smotron.io/v1beta2" if patch else ""
            how = f"Add this to Cluster {plane.name}{version}, {keeping}."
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
            how = f"Add this to the values of release {plane.name}, {keeping}."
            persistence = {"addVolumes": volumes, "addVolumeMounts": mounts}
            body = {
                "controlPlane": {
                    "statefulSet": {"initContainers": sidecars, "persistence": persistence},
                    "distro": {"k8s": {"apiServer": {"extraArgs": words}}},
                }
            }
        case Vendor.PLAIN | Vendor.KUBEADM:
            steps = []
            if patch:
                steps.append(f"apply this to {plane.workload} with `kubectl patch --patch-file`")
            if words:
                steps.append(f"make container {plane.container} give kube-apiserver {' '.join(words)}")
            how, body = f"Now {', then '.join(steps)}.", patch
        case _:
            assert_never(plane.vendor)
    return Snippet(how, dump(_pruned(body)) if body else "")


def for_kubeadm(host_path: str, version: Version | None, plugin: Plugin, *, reloads: bool) -> list[Snippet]:
    """A plugin is a static pod of its own, since the apiserver needs it before anything else can start."""
    change = kubeadm.cluster_configuration(host_path, kubeadm.api_for(version))
    if not plugin.sidecars:
        return [] if reloads else [Snippet("Change kubeadm's configuration once.", change)]
    (sidecar,), (mount,) = plugin.sidecars, plugin.volume_mounts
    folder, document = mount["mountPath"], yaml.safe_load(change)
    socket = {"name": mount["name"], "hostPath": folder, "mountPath": folder, "pathType": "DirectoryOrCreate"}
    if reloads:
        document["apiServer"] = {"extraVolumes": []}
    document["apiServer"]["extraVolumes"].append(socket)
    steps = "".join(f"# {step}\n" for step in kubeadm.STEPS[reloads:])

    # A static pod can use no Secret, and only root may make a socket in the kubelet's folder.
    volumes = [
        {"name": each["name"], "hostPath": {"path": f"/etc/kubernetes/{each['secret']['secretName']}"}}
        if "secret" in each
        else {"name": each["name"], "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
        for each in plugin.volumes
    ]
    container = {field: value for field, value in sidecar.items() if field != "envFrom"}
    container["securityContext"] = container["securityContext"] | {"runAsUser": 0}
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
    logins = [each["hostPath"]["path"] for each in volumes[1:]]
    credentials = f", with its credentials in {logins[0]}" if logins else ""
    return [
        Snippet(
            f"Put this in /etc/kubernetes/manifests on every control-plane node{credentials}.", dump(pod)
        ),
        Snippet("Then change kubeadm's configuration.", steps + dump(document)),
    ]


def _pruned(document: Json) -> Json:
    """Without empty lists and maps, which would wipe what is there."""
    kept = {name: _pruned(each) if isinstance(each, dict) else each for name, each in document.items()}
    return {name: each for name, each in kept.items() if each}
