"""The config file on each control-plane node, and what the controller and the nodes' agents tell each other.

An agent reports its file in one Secret. The controller takes the file's keys into the keyring, and only then
writes an order into another Secret: the config, and for each node the one file that it may replace.
"""

import hashlib
import hmac
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TypeVar

import msgspec

from service.api.blockers import Blocker, Reason
from service.api.meta import Json, Model, Secret
from service.api.workloads import Pod
from service.keys import config
from service.keys.revision import serial_in
from service.workloads import podspec

ORDER_SECRET, REPORTS_SECRET = "planekeeper-host-config", "planekeeper-host-reports"
MAX_FILE_BYTES = 64 << 10  # every node's has to fit into one Secret
PROOF_PATH = "/proof"
REWIRE = "make the change to kubeadm's ClusterConfiguration that `planekeeper plan` prints"
CONFIG, _REPLACES = "config.yaml", "replaces.json"  # the order's data keys

T = TypeVar("T")


def decoded(data: bytes, into: type[T]) -> T | None:
    """None if it is damaged: its writer then writes it again."""
    try:
        return msgspec.json.decode(data, type=into)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class Report(Model, frozen=True):
    path: str
    # Changes whenever the file is written or removed, even back to the same bytes. Empty if unreadable.
    stamp: str = ""
    content: bytes | None = None  # None if there is no file
    placed: bool = False  # the agent wrote it, and nothing has touched it since
    problem: str = ""  # why it cannot be read, or the order carried out
    address: str = ""  # the agent's
    port: int = 0
    sealed: bool = False  # it could not be opened, so it has no stamp: see `seals`

    def __repr__(self) -> str:
        return f"Report({self.path})"

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Report | None":
        return decoded(data, cls)


@dataclass(frozen=True, slots=True)
class Order:
    config: bytes | None = field(default=None, repr=False)
    replaces: Mapping[str, str] = field(default_factory=dict, repr=False)  # by node, a stamp

    @classmethod
    def of(cls, secret: Secret | None) -> "Order":
        data = secret.data if secret else {}
        return cls(data.get(CONFIG), decoded(data.get(_REPLACES, b""), dict[str, str]) or {})

    @property
    def data(self) -> dict[str, bytes]:
        return {CONFIG: self.config or b"", _REPLACES: msgspec.json.encode(self.replaces, order="sorted")}

    def applies_to(self, node: str, file: Report) -> bool:
        """The agent's rule. As a stamp never comes round again, an order is carried out at most once."""
        if not (self.config and file.stamp and self.replaces.get(node) == file.stamp):
            return False
        return file.content is None or serial_in(self.config) > serial_in(file.content)


def proof(stamp: str, challenge: str) -> str:
    """Shows that a file has this stamp now. It is of no use to whoever else asks, or hears the answer."""
    return hmac.new(stamp.encode(), challenge.encode(errors="replace"), hashlib.sha256).hexdigest()


@dataclass(frozen=True, slots=True)
class Host:
    """A control-plane node."""

    pod: Pod
    container: Json  # its apiserver's. Empty if there is no mirror to tell
    path: str  # where the policy says that the file is
    report: Report | None = None
    # A report stands however long ago its agent died, so the agent is asked. Empty if it has confirmed it.
    unconfirmed: str = "it was not asked"

    @property
    def node(self) -> str:
        return self.pod.spec.node_name

    @property
    def file(self) -> Report | None:
        """The report, if it says what is at our path."""
        return self.report if self.report and self.report.stamp and self.report.path == self.path else None

    @property
    def has_flag(self) -> bool:
        return bool(podspec.flag_value(self.container, podspec.CONFIG_FLAG))

    @property
    def reads_the_file(self) -> bool:
        return self.source == PurePosixPath(self.path)

    @property
    def miswired(self) -> str:
        """Why its apiserver would not load a new file, or not find it after a restart."""
        spec = self.pod.spec
        if not self.reads_the_file:
            return f"does not read {self.path}"
        if self.own_mount:
            return f"mounts {self.path} by itself, which never updates, and not its folder"
        if not podspec.reloads(self.container):
            return f"lacks {podspec.RELOAD_FLAG}=true"
        if user := (spec.security_context | self.container.get("securityContext", {})).get("runAsUser"):
            return f"runs as user {user}, and only root may read the file that the agent writes"
        return ""

    @property
    def source(self) -> PurePosixPath | None:
        """The node's file that the flag names."""
        path = podspec.flag_value(self.container, podspec.CONFIG_FLAG)
        return self.on_node(path) if path else None

    @property
    def own_mount(self) -> Json | None:
        """The mount of that file, if it is mounted by itself."""
        path = podspec.flag_value(self.container, podspec.CONFIG_FLAG)
        if path and (found := podspec.mount_of(self.container, path)):
            return found[0] if PurePosixPath(found[0]["mountPath"]) == PurePosixPath(path) else None
        return None

    def on_node(self, path: str) -> PurePosixPath | None:
        """Where a path in the container leads, if that is to the node."""
        mount, inside = podspec.mount_of(self.container, path) or ({}, "")
        for volume in self.pod.spec.volumes:
            if volume["name"] == mount.get("name") and "hostPath" in volume:
                return PurePosixPath(volume["hostPath"]["path"], inside)
        return None

    def in_container(self, file: PurePosixPath) -> str | None:
        """Where the container sees a file of the node's, through a folder that it mounts."""
        for mount in self.container.get("volumeMounts", []):
            if (folder := self.on_node(mount["mountPath"])) and folder in file.parents:
                path = str(mount["mountPath"] / file.relative_to(folder))
                if self.on_node(path) == file:  # no other mount lies over it
                    return path
        return None


@dataclass(frozen=True, slots=True)
class Hosts:
    present: Sequence[Host] = ()
    departed: Mapping[str, Report | None] = field(default_factory=dict)  # what nodes that are gone reported
    version: str | None = None  # of the reports' Secret. None if there is none

    @classmethod
    def of(cls, pods: Sequence[Pod], container: str, path: str, secret: Secret | None) -> "Hosts":
        reports = {
            node: Report.decode(data) for node, data in (secret.data if secret else {}).items() if data
        }
        present = [
            Host(
                pod,
                next(
                    (podspec.resolved(c, pod, {}) for c in pod.spec.containers if c["name"] == container), {}
                ),
                path,
                reports.pop(pod.spec.node_name, None),
            )
            for pod in pods
        ]
        return cls(present, reports, secret.metadata.resource_version if secret else None)


def check_files(hosts: Sequence[Host], config_hash: str) -> Iterator[Blocker]:
    """The gate's rule for static pods: at its next restart, each loads whatever its node's file holds."""
    for host in hosts:
        file = host.file
        if blocker := unreported(host) or unconfirmed(host):
            yield blocker
        elif not (file and file.placed and config.digest(file.content or b"") == config_hash):
            yield Blocker(Reason.CONFIG_NOT_LOADED, f"{host.path} on node {host.node} is yet to be replaced")
        elif host.miswired:
            elsewhere = host.has_flag and not host.reads_the_file
            first = (
                "copy the file that it does read there, so that its keys are adopted, then "
                if elsewhere
                else ""
            )
            yield Blocker(Reason.NOT_MOUNTED, f"{host.pod.name} {host.miswired}; {first}{REWIRE}")


def unreported(host: Host) -> Blocker | None:
    """Why the node's file is not known, or cannot be replaced."""
    report = host.report
    if report is None:
        message = f"No agent has reported from node {host.node}; look at the agent's pod there"
        return Blocker(Reason.ATTESTATION_FAILED, message)
    if report.path != host.path:
        message = f"The agent on node {host.node} keeps {report.path[:512]}, not {host.path}"
        return Blocker(
            Reason.INVALID_SPEC, f"{message}; the chart's staticPods.hostPath must be the policy's"
        )
    if report.sealed and not report.problem:
        message = (
            f"The agent on node {host.node} has yet to share the identities that its report is sealed with; "
            f"the controller must reach its pod at {report.address[:64]}, port {report.port}"
        )
        return Blocker(Reason.ATTESTATION_FAILED, message)
    if report.problem or not report.stamp:
        reason = Reason.DELIVERY_REJECTED if report.stamp else Reason.CONFIG_UNREADABLE
        return Blocker(reason, f"{host.path} on node {host.node}: {report.problem[:400]}")
    return None


def unconfirmed(host: Host) -> Blocker | None:
    message = f"The agent on node {host.node} did not confirm its file: {host.unconfirmed}"
    return Blocker(Reason.ATTESTATION_FAILED, message) if host.unconfirmed else None
