"""Reload delivery: one Secret that the user mounts is edited, and the workload is never touched."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import PurePosixPath

from service.api.meta import MANAGED_BY, Json, ManagedMetadata, Secret
from service.api.workloads import Pod, Workload
from service.rotation import config, template
from service.rotation.actions import Action, Confirm, WriteSecret
from service.rotation.adoption import FoundConfig
from service.rotation.blockers import Blocker, Reason
from service.rotation.delivery import Refusal
from service.rotation.gate import Mode, Verdict
from service.rotation.keyring import Keyring
from service.rotation.revision import Revision, for_reload, serial_in
from service.rotation.template import CONFIG_FLAG, RELOAD_FLAG, SecretFile


class Reload:
    mode = Mode.RELOAD
    annotations: Mapping[str, str] = {}

    def __init__(self, workload: Workload, container: Json, file: SecretFile, secret: Secret | None) -> None:
        self._workload, self._container, self._file = workload, container, file
        self._mounts = template.mounts_of(workload.spec.template.spec, container, file)
        self._immutable = bool(secret and secret.immutable)
        self._content = content = secret.data.get(file.key) if secret else None
        self.target: ManagedMetadata | None = secret.metadata if secret else None
        self.version = secret.metadata.resource_version if secret else "missing"
        self.configs: Sequence[FoundConfig] = []
        if content is not None:
            self.configs = [
                FoundConfig.parse(content, f"Secret {file.secret}", {}, serial=serial_in(content))
            ]
        self.config_hash = self.configs[0].hash if self.configs else "missing"

    def config_of(self, pod: Pod) -> tuple[str | None, Blocker | None]:
        return None, None

    def render(self, ring: Keyring) -> Revision:
        return for_reload(ring)

    def carries(self, revision: Revision) -> bool:
        return self._content == revision.config

    def refusal(self, verdict: Verdict, ring: Keyring | None) -> Refusal | None:
        if self._content is None and not (ring and self._mounts):
            return self._bootstrap(verdict, ring)
        if self._immutable:
            return Refusal(Blocker(Reason.DELIVERY_REJECTED, f"Secret {self._file.secret} is immutable"))
        if self._mounts and all(mount.get("subPath") or mount.get("subPathExpr") for mount in self._mounts):
            message = f"{self._workload} mounts Secret {self._file.secret} with subPath, which never updates"
            return Refusal(Blocker(Reason.SUB_PATH_MOUNT, message))
        ignored = bool(verdict.loaded) and not any(verdict.loaded.values())
        if not self._mounts or self._flags_point_elsewhere() or (ignored and ring is None):
            return Refusal(self._not_mounted())
        return None

    def rehearse(self, revision: Revision) -> list[Action]:
        return []

    def deliver(self, revision: Revision, serial: int, *, settled: bool) -> list[Action]:
        return [self._write(revision.config)]

    def confirm(self) -> Confirm:
        return Confirm("Secret", self._file.secret, self.version if self.target else None)

    def nudge(self, now: datetime) -> list[Action]:
        return []

    def settle(self) -> list[Action]:
        return []

    def _bootstrap(self, verdict: Verdict, ring: Keyring | None) -> Refusal:
        """Makes the Secret, so that there is something to mount."""
        # A workload that mounts the missing Secret has pods that wait for it, and so no config in use.
        elsewhere = template.flag_value(self._container, CONFIG_FLAG) and not self._mounts
        if ring is None and (elsewhere or any(verdict.loaded.values())):
            message = (
                f"{self._workload} uses a config, but Secret {self._file.secret} has no key "
                f"{self._file.key}; name the Secret that holds the config, or import an export with its keys"
            )
            return Refusal(Blocker(Reason.CONFIG_UNREADABLE, message))
        return Refusal(
            self._not_mounted(), [self._write(for_reload(ring).config if ring else config.write({}))]
        )

    def _flags_point_elsewhere(self) -> bool:
        """Only a container that runs kube-apiserver itself shows its flags."""
        if not template.runs_apiserver(self._container):
            return False
        path = PurePosixPath(template.flag_value(self._container, CONFIG_FLAG) or "")
        mounted = any(path.is_relative_to(mount["mountPath"]) for mount in self._mounts)
        return not (mounted and template.reloads(self._container))

    def _not_mounted(self) -> Blocker:
        directory = next((mount["mountPath"] for mount in self._mounts), "/etc/kubernetes/encryption")
        volume = (
            f"the volume {{name: encryption, secret: {{secretName: {self._file.secret}}}}}, "
            f"the volumeMount {{name: encryption, mountPath: {directory}, readOnly: true}} and "
        )
        return Blocker(
            Reason.NOT_MOUNTED,
            f"{self._workload} does not reload its config from Secret {self._file.secret}; add "
            f"{'' if self._mounts else volume}the flags "
            f"{CONFIG_FLAG}={directory}/{self._file.key} {RELOAD_FLAG}=true",
        )

    def _write(self, content: bytes) -> WriteSecret:
        version = self.version if self.target else None
        return WriteSecret(self._file.secret, {self._file.key: content}, version, {"labels": MANAGED_BY})
