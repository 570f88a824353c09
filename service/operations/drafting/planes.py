"""Recognises the control planes in a namespace, and what a policy has to say about each. No I/O."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum

from cryptography import x509
from cryptography.x509.oid import NameOID

from service import documents
from service.api.meta import Json, Secret
from service.api.workloads import Workload
from service.keys import config
from service.kube.errors import CredentialsError
from service.kube.guest_credentials import guest_credentials
from service.operations.errors import BadInput, Impossible
from service.workloads import podspec
from service.workloads.podspec import SecretFile

_ADMINS = {"system:masters", "kubeadm:cluster-admins"}


class Vendor(StrEnum):
    PLAIN = "plain"
    KAMAJI = "Kamaji"
    K0SMOTRON = "k0smotron"
    VCLUSTER = "vcluster"
    KUBEADM = "kubeadm"


@dataclass(frozen=True, slots=True)
class Plane:
    vendor: Vendor
    workload: Workload
    container: str
    name: str  # of the vendor's own object
    kubeconfig: Json = field(default_factory=dict)  # where the vendor keeps it
    port: int | None = None


def recognise(workload: Workload) -> Plane | None:
    """By the labels of its selector, which no user can change."""
    labels, namespace = workload.spec.selector.match_labels, workload.metadata.namespace
    containers = workload.spec.template.spec.containers
    names = {each["name"] for each in containers}

    def of(vendor: Vendor, container: str, name: str, port: int | None = None) -> Plane:
        return Plane(vendor, workload, container, name, kubeconfig_of(vendor, name, namespace), port)

    if (name := labels.get("kamaji.clastix.io/name")) and "kube-apiserver" in names:
        return of(Vendor.KAMAJI, "kube-apiserver", name)
    if labels.get("app") == "k0smotron" and "controller" in names:
        return of(Vendor.K0SMOTRON, "controller", labels.get("cluster") or workload.name.removeprefix("kmc-"))
    if labels.get("app") == "vcluster" and "syncer" in names:
        return of(Vendor.VCLUSTER, "syncer", workload.name, port=8443)
    vendor = Vendor.KUBEADM if workload.is_static else Vendor.PLAIN
    running = [each for each in containers if podspec.runs_apiserver(podspec.resolved(each, workload, {}))]
    named = [each for each in containers if each["name"] == "kube-apiserver"]
    return next((Plane(vendor, workload, each["name"], workload.name) for each in running + named), None)


def kubeconfig_of(vendor: Vendor, name: str, namespace: str) -> Json:
    """Where the vendor keeps it."""
    return {
        Vendor.KAMAJI: {"secretName": f"{name}-admin-kubeconfig", "dataKey": "admin.svc"},
        Vendor.K0SMOTRON: {"secretName": f"{name}-kubeconfig", "dataKey": "value"},
        Vendor.VCLUSTER: {
            "secretName": f"vc-{name}",
            "dataKey": "config",
            "server": f"https://{name}.{namespace}.svc",
            "tlsServerName": f"{name}.{namespace}",
        },
    }.get(vendor, {})


def mounted_config(plane: Plane, secrets: Mapping[str, Secret]) -> SecretFile | None:
    """For a container whose flags are not in its spec."""
    for file, content in _mounted(plane, secrets):
        with suppress(documents.DocumentError):
            if b"EncryptionConfiguration" in content and config.parse(content) is not None:
                return file
    return None


def best_kubeconfig(
    plane: Plane, secrets: Mapping[str, Secret], named: str | None, tls_secret: str | None, *, alone: bool
) -> Json:
    """An admin's, with this workload's CA. `named` is NAME[/KEY]; `alone` means no other plane is there."""
    namespace, (name, _, key) = plane.workload.metadata.namespace, (named or "").partition("/")
    if tls_secret and tls_secret not in secrets:
        raise BadInput(f"there is no Secret {tls_secret} in namespace {namespace}")
    extra = {"tlsSecretName": tls_secret} if tls_secret else {}
    if plane.kubeconfig and not named:
        return plane.kubeconfig | extra
    files = secrets[tls_secret].data if tls_secret else None
    mounted = b"".join(b"".join(content.split()) for _, content in _mounted(plane, secrets))
    ranked, refused = {}, []
    for file, content in _files(secrets):
        if b"clusters" not in content or name not in ("", file.secret) or key not in ("", file.key):
            continue
        try:
            credentials = guest_credentials(content, namespace, tls_secret=files)
        except CredentialsError as error:
            refused.append(f"The kubeconfig in {file} cannot be used: {error}")
            continue
        given, label = credentials.pems(), f"{file.secret}/{file.key}"
        related = any(each in mounted for each in _certificates(given.ca or b""))
        component = re.search("scheduler|controller-manager|kubelet|konnectivity|bootstrap", label)
        if named or ((related or alone) and not component):
            ranked[file] = (
                related,
                _is_admin(given.cert),
                "admin" in label,
                ".svc" in credentials.server,
            )
    if not ranked:
        where = f"Secret {named}" if named else f"namespace {namespace}"
        advice = "name one with --kubeconfig-secret NAME[/KEY]"
        raise Impossible(
            "\n  ".join([f"{where} holds no kubeconfig for {plane.workload}; {advice}", *refused[:3]]),
        )
    best = max(ranked, key=ranked.__getitem__)
    overrides = {
        name: value for name, value in plane.kubeconfig.items() if name in ("server", "tlsServerName")
    }
    return {"secretName": best.secret, "dataKey": best.key} | extra | overrides


def _files(secrets: Mapping[str, Secret]) -> Iterator[tuple[SecretFile, bytes]]:
    for name in sorted(secrets):
        for key, content in sorted(secrets[name].data.items()):
            yield SecretFile(name, key), content


def _mounted(plane: Plane, secrets: Mapping[str, Secret]) -> Iterator[tuple[SecretFile, bytes]]:
    spec = plane.workload.spec.template.spec
    container = podspec.find_container(spec, plane.container, str(plane.workload))
    return ((file, content) for file, content in _files(secrets) if podspec.mounts_of(spec, container, file))


def _certificates(pem: bytes) -> Sequence[bytes]:
    """Their text, less the line breaks."""
    return re.findall(rb"BEGINCERTIFICATE-+([^-]+)", b"".join(pem.split()))


def _is_admin(pem: bytes | None) -> bool:
    with suppress(ValueError):
        for text in _certificates(pem or b"")[:1]:
            subject = x509.load_der_x509_certificate(base64.b64decode(text)).subject
            return any(
                each.value in _ADMINS for each in subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
            )
    return False
