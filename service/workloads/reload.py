"""Reload delivery: one Secret that the user mounts is edited, and no pod is restarted."""

from collections.abc import Sequence
from dataclasses import dataclass

from service.api.blockers import Blocker, Reason
from service.api.meta import MANAGED_BY, Json, ManagedMetadata, Secret
from service.api.workloads import Pod, Workload
from service.keys import config
from service.keys.keyring import Keyring
from service.keys.revision import FoundConfig, Revision, for_reload, serial_in
from service.workloads import copies, owners, podspec, rollout
from service.workloads.attestation import Attestations, loaded_by
from service.workloads.delivery import Delivery, Refusal
from service.workloads.podspec import CONFIG_FLAG, RELOAD_FLAG, SecretFile
from service.workloads.replicas import Replicas
from service.workloads.template import CONFIG_KEY
from service.workloads.writes import AnnotatePods, Confirm, DeleteSecret, Write, WriteSecret

CONFIG_FOLDER = "/etc/kubernetes/encryption"  # where we suggest that it is mounted
SYNC_ANNOTATION = "planekeeper.io/delivered"  # no evidence: nothing reads it


@dataclass(frozen=True, slots=True)
class Leftovers:
    """What earlier deliveries have left behind."""

    ahead: Sequence[FoundConfig] = ()  # to adopt: the keyring may lack their keys, or a pod may run one
    unused: Sequence[Secret] = ()
    clearing: copies.Clearing = copies.NOTHING

    @classmethod
    def of(
        cls, replicas: Replicas, ring: Keyring | None, labelled: Sequence[Secret], clearing: copies.Clearing
    ) -> "Leftovers":
        """`labelled` are the Secrets with the label of Rollout's configs."""
        workload, mounted = replicas.workload, copies.mounted(replicas)
        prefix = copies.config_prefix(workload.kind, workload.name)
        ours = [each for each in labelled if each.name.startswith(prefix) and each.data.get(CONFIG_KEY)]
        ahead = [each for each in ours if ring is None or rollout.serial_of(each) > ring.serial]
        unused = [each for each in ours if each not in ahead and each.name not in mounted]
        lingering = copies.lingering(replicas)
        run = [each for each in ours if each not in ahead and each.name in lingering]
        found = [rollout.our_config(each, in_use=False) for each in (*ahead, *run)]
        found += copies.with_forgotten_keys(ring, (each.data[CONFIG_KEY] for each in unused)) if ring else ()
        return cls([*found, *clearing.returned], unused, clearing)


class Reload(Delivery):
    def __init__(
        self,
        workload: Workload,
        container: Json,
        file: SecretFile,
        secret: Secret | None,
        pods: Sequence[Pod] = (),
        left: Leftovers | None = None,
    ) -> None:
        self._left = left or Leftovers()
        self._workload, self._container, self._file, self._pods = workload, container, file, pods
        self._mounts = podspec.mounts_of(workload.spec.template.spec, container, file)
        self._immutable = bool(secret and secret.immutable)
        self._content = content = (secret.data.get(file.key) if secret else None) or None
        self.target: ManagedMetadata | None = secret.metadata if secret else None
        self.version = secret.metadata.resource_version if secret else "missing"
        self.configs: Sequence[FoundConfig] = []
        if content is not None:
            self.configs = [
                FoundConfig.parse(content, f"Secret {file.secret}", {}, serial=serial_in(content))
            ]
        self.config_hash = self.configs[0].hash if self.configs else "missing"
        self.configs = [*self.configs, *self._left.ahead]
        self.is_awaited = secret is None and self._is_reloaded() and all(map(self._waits_for_it, pods))

    def render(self, ring: Keyring) -> Revision:
        return for_reload(ring)

    def carries(self, revision: Revision) -> bool:
        return self._content == revision.config

    def reaches(self, pod: Pod) -> bool:
        containers = (each for each in pod.spec.containers if each["name"] == self._container["name"])
        return any(podspec.mounts_of(pod.spec, each, self._file) for each in containers)

    def refusal(self, answers: Attestations, ring: Keyring | None) -> Refusal | None:
        if self._content is None and not (ring and self._mounts):
            return self._bootstrap(answers, ring)
        if self._immutable:
            return Refusal(Blocker(Reason.DELIVERY_REJECTED, f"Secret {self._file.secret} is immutable"))
        in_use = self._mounts_in_use()
        if self._mounts and all(map(_is_sub_path, in_use or [mount for mount, _ in self._mounts])):
            message = f"{self._workload} mounts Secret {self._file.secret} with subPath, which never updates"
            return Refusal(Blocker(Reason.SUB_PATH_MOUNT, message))
        ignored = bool(loaded_by(answers)) and not any(loaded_by(answers).values())
        if not self._is_reloaded():
            return Refusal(self._not_mounted())
        if ignored and ring is None:
            blocker = self._not_mounted()
            return Refusal(Blocker(blocker.reason, f"{blocker.message}, or replace the pods that lack them"))
        return None

    def deliver(self, revision: Revision, serial: int, *, cleaned: bool) -> list[Write]:
        """A kubelet updates a pod's volumes every 60 to 90 s, but at once if the pod changes."""
        running = [pod.name for pod in self._pods if not (pod.terminating or pod.status.finished)]
        return [self._write(revision.config), AnnotatePods(running, {SYNC_ANNOTATION: revision.name})]

    def confirm(self) -> Confirm:
        return Confirm("Secret", self._file.secret, self.version if self.target else None)

    def clean_up(self) -> list[Write]:
        deletions = (DeleteSecret(secret.name, secret.metadata.uid) for secret in self._left.unused)
        return [*self._left.clearing.actions(), *deletions]

    def _bootstrap(self, answers: Attestations, ring: Keyring | None) -> Refusal:
        """Makes the Secret, so that there is something to mount."""
        # A workload that mounts the missing Secret has pods that wait for it, and so no config in use.
        elsewhere = podspec.flag_value(self._container, CONFIG_FLAG) and not self._mounts
        if ring is None and (elsewhere or any(loaded_by(answers).values())):
            message = (
                f"{self._workload} uses a config, but Secret {self._file.secret} has no key "
                f"{self._file.key}; name the Secret that holds the config, copy the config into this one, "
                "or import an export or a snapshot with its keys"
            )
            return Refusal(Blocker(Reason.CONFIG_UNREADABLE, message))
        return Refusal(
            self._not_mounted(), [self._write(for_reload(ring).config if ring else config.write({}))]
        )

    def _is_reloaded(self) -> bool:
        reloads = self._config_path() is None or podspec.reloads(self._container)
        return reloads and not all(map(_is_sub_path, self._mounts_in_use()))

    def _waits_for_it(self, pod: Pod) -> bool:
        return self.reaches(pod) and not pod.has_started(self._container["name"])

    def _config_path(self) -> str | None:
        """Empty if the apiserver has no config, None if its flags cannot be told from the pod spec."""
        path = podspec.flag_value(self._container, CONFIG_FLAG) or ""
        return path if podspec.shows_its_flags(self._container) and podspec.UNKNOWN not in path else None

    def _mounts_in_use(self) -> list[Json]:
        """Those through which the apiserver reads the file or, if its flags are not known, may read it."""
        if (path := self._config_path()) is None:
            return [mount for mount, _ in self._mounts]
        found = podspec.mount_of(self._container, path) if path else None
        return [found[0]] if found and found in self._mounts else []

    def _not_mounted(self) -> Blocker:
        whole = [(mount, path) for mount, path in self._mounts if not _is_sub_path(mount)]
        mount, path = next(iter(whole), ({"mountPath": CONFIG_FOLDER}, self._file.key))
        volume = (
            f"the volume {{name: encryption, secret: {{secretName: {self._file.secret}}}}}, "
            f"the volumeMount {{name: encryption, mountPath: {CONFIG_FOLDER}, readOnly: true}} and "
        )
        flags = f"flags {CONFIG_FLAG}={mount['mountPath'].rstrip('/')}/{path}"
        if self._config_path() and self._mounts_in_use() and not podspec.reloads(self._container):
            flags = "flag"
        owner = owners.owner_of(self._workload.metadata)
        where = f", through {owner} or its owner, as `planekeeper init --snippet` shows" if owner else ""
        if self._config_path() and not self._mounts_in_use():
            where += ". They take the place of the flag and the config that it has now"
        return Blocker(
            Reason.NOT_MOUNTED,
            f"{self._workload} does not reload its config from Secret {self._file.secret}; add "
            f"{'' if whole else volume}the {flags} {RELOAD_FLAG}=true{where}",
        )

    def _write(self, content: bytes) -> WriteSecret:
        if self.target:  # it may be another tool's, and say so in the same label
            return WriteSecret(self._file.secret, {self._file.key: content}, self.version)
        return WriteSecret(self._file.secret, {self._file.key: content}, None, {"labels": MANAGED_BY})


def _is_sub_path(mount: Json) -> bool:
    return bool(mount.get("subPath") or mount.get("subPathExpr"))
