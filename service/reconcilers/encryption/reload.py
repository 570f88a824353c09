"""Reload delivery: one Secret that the user mounts is edited, and the workload is never touched."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import PurePosixPath

from service.api.meta import MANAGED_BY, Json, ManagedMetadata, Secret
from service.api.workloads import Pod, Workload
from service.kube.resources import SECRETS
from service.reconcilers.encryption.delivery import read_config
from service.reconcilers.encryption.reader import Reader
from service.rotation import config, template
from service.rotation.adoption import FoundConfig
from service.rotation.blockers import Blocked, Reason
from service.rotation.gate import Verdict
from service.rotation.keyring import Keyring
from service.rotation.revision import Revision, for_reload
from service.rotation.template import CONFIG_FLAG, RELOAD_FLAG, SecretFile


class NeedsBootstrap(Blocked):
    """As well as being reported, it asks for the Secret to be made, so that there is something to mount."""

    def __init__(self, message: str, create: Callable[[], Awaitable[None]]) -> None:
        super().__init__(Reason.NOT_MOUNTED, message)
        self.create = create


class Reload:
    annotations: Mapping[str, str] | None = None

    def __init__(
        self, reader: Reader, workload: Workload, container: Json, file: SecretFile, secret: Secret | None
    ) -> None:
        self._reader, self._workload, self._container, self._file = reader, workload, container, file
        self._immutable = bool(secret and secret.immutable)
        self._content = secret.data.get(file.key) if secret else None
        self.target: ManagedMetadata | None = secret.metadata if secret else None
        self.config_hash = "unknown" if self._content is None else config.digest(self._content)

    @classmethod
    async def read(cls, file: SecretFile, reader: Reader, workload: Workload, container: Json) -> "Reload":
        return cls(reader, workload, container, file, await reader.find(SECRETS, file.secret, Secret))

    async def find_configs(self, pods: Sequence[Pod], ring: Keyring | None) -> list[FoundConfig]:
        return (
            [] if self._content is None else [read_config(self._content, f"Secret {self._file.secret}", {})]
        )

    def render(self, ring: Keyring) -> Revision:
        return for_reload(ring)

    def carries(self, revision: Revision) -> bool:
        return self._content == revision.config

    def check(self, verdict: Verdict, ring: Keyring | None) -> None:
        for blocker in verdict.unanswered if ring is None else ():
            raise Blocked(blocker.reason, blocker.message)
        for pod in verdict.too_old:
            message = (
                f"{pod} is older than Kubernetes 1.34 and cannot say what it has loaded; use Rollout delivery"
            )
            raise Blocked(Reason.ATTESTATION_UNSUPPORTED, message)
        if self._content is None and not (ring and self._mounts()):
            self._bootstrap(verdict, ring)
        if self._immutable:
            raise Blocked(Reason.DELIVERY_REJECTED, f"Secret {self._file.secret} is immutable")
        if self._mounts() and all(
            mount.get("subPath") or mount.get("subPathExpr") for mount in self._mounts()
        ):
            message = f"{self._workload} mounts Secret {self._file.secret} with subPath, which never updates"
            raise Blocked(Reason.SUB_PATH_MOUNT, message)
        ignored = bool(verdict.loaded) and not any(verdict.loaded.values())
        if not self._mounts() or self._flags_point_elsewhere() or (ignored and ring is None):
            raise Blocked(Reason.NOT_MOUNTED, self._instructions())

    def prepare(self, revision: Revision) -> Callable[[], Awaitable[None]]:
        return lambda: self._write(revision.config)

    async def confirm_target(self) -> None:
        await self._reader.confirm(SECRETS, self._file.secret, self.target)

    async def nudge(self, pods: Sequence[Pod]) -> None:
        pass

    async def settle(self) -> None:
        pass

    def _bootstrap(self, verdict: Verdict, ring: Keyring | None) -> None:
        # A workload that mounts the missing Secret has pods that wait for it, and so no config in use.
        elsewhere = template.flag_value(self._container, CONFIG_FLAG) and not self._mounts()
        if ring is None and (elsewhere or any(verdict.loaded.values())):
            raise Blocked(
                Reason.CONFIG_UNREADABLE,
                f"{self._workload} uses a config, but Secret {self._file.secret} has no key "
                f"{self._file.key}; name the Secret that holds the config",
            )
        content = for_reload(ring).config if ring else config.write({})
        raise NeedsBootstrap(self._instructions(), lambda: self._write(content))

    def _mounts(self) -> list[Json]:
        return template.mounts_of(self._workload.spec.template.spec, self._container, self._file)

    def _flags_point_elsewhere(self) -> bool:
        """Only a container that runs kube-apiserver itself shows its flags."""
        if not template.runs_apiserver(self._container):
            return False
        path = PurePosixPath(template.flag_value(self._container, CONFIG_FLAG) or "")
        reloads = template.flag_value(self._container, RELOAD_FLAG) not in (None, "false")
        return not (reloads and any(path.is_relative_to(mount["mountPath"]) for mount in self._mounts()))

    def _instructions(self) -> str:
        directory = next((mount["mountPath"] for mount in self._mounts()), "/etc/kubernetes/encryption")
        volume = (
            f"the volume {{name: encryption, secret: {{secretName: {self._file.secret}}}}}, "
            f"the volumeMount {{name: encryption, mountPath: {directory}, readOnly: true}} and "
        )
        return (
            f"{self._workload} does not reload its config from Secret {self._file.secret}; add "
            f"{'' if self._mounts() else volume}the flags "
            f"{CONFIG_FLAG}={directory}/{self._file.key} {RELOAD_FLAG}=true"
        )

    async def _write(self, content: bytes) -> None:
        client, namespace, name = self._reader.client, self._reader.namespace, self._file.secret
        body = {"data": {self._file.key: content}}
        if self.target:
            await client.patch(SECRETS, namespace, name, body, if_version=self.target.resource_version)
        else:
            await client.create(
                SECRETS, namespace, {"metadata": {"name": name, "labels": MANAGED_BY}, **body}
            )
