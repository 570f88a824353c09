"""The flags and objects of a guest control plane."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from service.sandbox.binaries import LATEST, release_of
from service.sandbox.pki import encode

NAME = "kube-apiserver"
PKI_SECRET = "kube-apiserver-pki"
PKI_PATH = "/etc/kubernetes/pki"

# Each group costs start-up time for its watch caches and schemas, and no rotation needs these.
UNUSED_GROUPS = (
    "autoscaling/v1",
    "autoscaling/v2",
    "batch/v1",
    "certificates.k8s.io/v1",
    "policy/v1",
    "storage.k8s.io/v1",
    "node.k8s.io/v1",
)


@dataclass(frozen=True)
class MountedConfig:
    """An EncryptionConfiguration that a guest starts with. With no `content`, the Secret is yours to make."""

    content: bytes | str | None = None
    secret_name: str = "encryption-config"
    data_key: str = "config.yaml"
    volume_name: str = "encryption-config"
    mount_path: str = "/etc/kubernetes/encryption"
    reload: bool = False


def apiserver_flags(etcd_url: str, etcd_prefix: str, pki: str, port: int) -> list[str]:
    return [
        f"--secure-port={port}",
        f"--etcd-servers={etcd_url}",
        f"--etcd-prefix={etcd_prefix}",
        f"--client-ca-file={pki}/ca.crt",
        f"--tls-cert-file={pki}/tls.crt",
        f"--tls-private-key-file={pki}/tls.key",
        f"--service-account-key-file={pki}/service-account.key",
        f"--service-account-signing-key-file={pki}/service-account.key",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--authorization-mode=RBAC",
        # Endpoints may not hold a loopback address.
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        # Compaction covers a whole etcd, which several clusters share; tests ask for it when they want it.
        "--etcd-compaction-interval=0",
        # A webhook's or APIService's Service then fails for want of endpoints; no cluster IP is ever dialled.
        "--enable-aggregator-routing=true",
        "--profiling=false",
        "--permit-address-sharing",
    ]


def image(version: str) -> str:
    return f"kube-apiserver:v{release_of(version)}"


def guest_flags(grace: float, version: str = LATEST) -> list[str]:
    # An apiserver refuses to turn off a version that it has never heard of.
    unused = [*UNUSED_GROUPS, "resource.k8s.io/v1"] if version >= "1.34" else UNUSED_GROUPS
    return [
        f"--shutdown-delay-duration={grace:g}s",
        f"--runtime-config={','.join(f'{group}=false' for group in unused)}",
        "--disable-admission-plugins=ServiceAccount,DefaultStorageClass,PersistentVolumeClaimResize,RuntimeClass",
    ]


def secret(namespace: str, name: str, data: Mapping[str, bytes]) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": namespace},
        "data": {key: encode(value) for key, value in data.items()},
    }


def workload(
    namespace: str,
    *,
    kind: str,
    replicas: int,
    grace: float,
    port: int,
    flags: Sequence[str],
    config: MountedConfig | None,
    host_network: bool,
    version: str = LATEST,
    node_selector: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    arguments = list(flags)
    volumes = [{"name": "pki", "secret": {"secretName": PKI_SECRET}}]
    mounts = [{"name": "pki", "mountPath": PKI_PATH, "readOnly": True}]
    if config:
        volumes.append({"name": config.volume_name, "secret": {"secretName": config.secret_name}})
        mounts.append({"name": config.volume_name, "mountPath": config.mount_path, "readOnly": True})
        arguments.append(f"--encryption-provider-config={config.mount_path}/{config.data_key}")
        if config.reload:
            arguments.append("--encryption-provider-config-automatic-reload=true")
    container = {
        "name": NAME,
        "image": image(version),
        "command": ["kube-apiserver"],
        "args": arguments,
        "ports": [{"name": "https", "containerPort": port}],
        "volumeMounts": mounts,
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": port, "scheme": "HTTPS"}},
    }
    pod = {
        "automountServiceAccountToken": False,
        "hostNetwork": host_network,
        # Zero would make every deletion a forced one.
        "terminationGracePeriodSeconds": math.ceil(grace) + 30,
        "containers": [container],
        "volumes": volumes,
    }
    if node_selector:
        pod["nodeSelector"] = dict(node_selector)
    spec: dict[str, Any] = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": NAME}},
        "template": {"metadata": {"labels": {"app": NAME}}, "spec": pod},
    }
    if kind == "Deployment":
        spec["strategy"] = {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}}
    else:
        spec["serviceName"] = NAME
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": NAME, "namespace": namespace},
        "spec": spec,
    }
