"""Rollout delivery: each config is an immutable Secret, and one patch points the pod template at it."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import msgspec

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import MANAGED_BY, Json, ManagedMetadata, Secret
from service.api.workloads import Pod, PodSpec, Workload
from service.keys.key import Plugin
from service.keys.keyring import Keyring, workload_slug
from service.keys.revision import NO_CONFIG, SOME_SERIAL, FoundConfig, Revision, for_rollout, short
from service.workloads import copies, podspec, template
from service.workloads.attestation import Attestations
from service.workloads.delivery import Delivery, Mode, Refusal
from service.workloads.podspec import Holders, SecretFile
from service.workloads.replicas import is_outdated
from service.workloads.template import CONFIG_KEY, REVISION_ANNOTATION, Layout
from service.workloads.writes import Confirm, DeletePod, DeleteSecret, PatchWorkload, Write, WriteSecret

CONFIG_LABEL = "planekeeper.io/config-of"
SERIAL_ANNOTATION = "planekeeper.io/serial"  # tells a config that is newer than the keyring from an older one
PLUGINS_KEY = "plugins.json"  # lets a lost keyring get each KMS key's sidecars back
REPLICAS_ANNOTATION = "planekeeper.io/replicas"  # what a workload that we hold at zero is to go back to
_START_UP = timedelta(minutes=2)
_MISSING = "missing"


def readers(
    workload: Workload, container: Json, pods: Sequence[Pod], holders: Holders
) -> dict[str, tuple[PodSpec, Json, str]]:
    """What may read a config, as `podspec` takes it: each pod by name, and the template under no name."""
    return {"": (workload.spec.template.spec, container, str(workload))} | {
        pod.name: (pod.spec, podspec.resolved(each, pod, holders), pod.name)
        for pod in pods
        for each in pod.spec.containers
        if each["name"] == container["name"] and not pod.status.exited
    }


def serial_of(secret: Secret) -> int:
    noted = secret.metadata.annotations.get(SERIAL_ANNOTATION, "")
    return int(noted) if noted.isdecimal() and len(noted) < 16 else SOME_SERIAL


def our_config(secret: Secret, key: str = CONFIG_KEY, *, in_use: bool) -> FoundConfig:
    try:
        plugins = msgspec.json.decode(secret.data.get(PLUGINS_KEY, b"{}"), type=dict[str, Plugin])
    except msgspec.DecodeError:
        message = f"{PLUGINS_KEY} in Secret {secret.name} is malformed"
        raise Blocked(Reason.CONFIG_UNREADABLE, message) from None
    where = podspec.describe(secret.name)
    return FoundConfig.parse(secret.data[key], where, plugins, in_use=in_use, serial=serial_of(secret))


class Rollout(Delivery):
    mode = Mode.ROLLOUT
    version = ""  # the workload's own moves with its status
    layout = Layout()

    def __init__(
        self,
        workload: Workload,
        container: Json,
        pods: Sequence[Pod],
        secrets: Holders,
        clearing: copies.Clearing = copies.NOTHING,
    ) -> None:
        """`secrets` has those that the template and the pods name, and those with our label."""
        self.workload, self.container, self.pods, self.secrets = workload, container, pods, secrets
        self._clearing = clearing
        self.target: ManagedMetadata | None = workload.metadata
        delivered = workload.spec.template.metadata.annotations
        names = (REVISION_ANNOTATION, self.layout.hash_annotation)
        self.annotations: Mapping[str, str] = {name: delivered[name] for name in names if name in delivered}
        self._slug = workload_slug(workload.kind, workload.name)
        self._prefix = copies.config_prefix(workload.kind, workload.name)
        template.with_config_flag(workload, container, self.layout)
        self._files = {
            name: podspec.config_file(*reader, secrets)
            for name, reader in readers(workload, container, pods, secrets).items()
        }
        self.file = self._files[""]

        # Newest first, which is all that orders the configs of a release that noted no serial.
        by_age = sorted(secrets.values(), key=lambda secret: secret.metadata.creation_timestamp, reverse=True)
        self._ours = [secret for secret in by_age if secret.name.startswith(self._prefix)]
        self._found = {file: self._parse(file, in_use=True) for file in dict.fromkeys(self._files.values())}
        unused = (file for s in self._ours if (file := SecretFile(s.name, CONFIG_KEY)) not in self._found)
        found = (*self._found.values(), *(self._parse(file, in_use=False) for file in unused))
        self.configs: Sequence[FoundConfig] = [*filter(None, found), *clearing.returned]
        self.config_hash = each.hash if (each := self._found[self.file]) else _MISSING
        started = any(pod.has_started(container["name"]) for pod in pods)
        keeps_old_template = workload.spec.paused or workload.spec.update_strategy.rolling_update.partition
        self.is_awaited = not (any(self._files.values()) or started or keeps_old_template)

    def config_of(self, pod: Pod) -> tuple[str | None, Blocker | None]:
        file = self._files.get(pod.name)
        found = self._found.get(file, NO_CONFIG)
        if found or file is None:
            return short(found.hash if found else ""), None
        named = file.secret.removeprefix(self._prefix).partition("-")[0]
        return (named if file.secret.startswith(self._prefix) else _MISSING), self._lost(pod.name, file)

    def was_started_on(self, pod: Pod, revision: Revision) -> bool:
        return pod.metadata.annotations.get(REVISION_ANNOTATION) == revision.name

    def render(self, ring: Keyring) -> Revision:
        return for_rollout(ring, reloads=podspec.reloads(self.container))

    def carries(self, revision: Revision) -> bool:
        return (
            self.config_hash == revision.config_hash
            and self.file == SecretFile(self._prefix + revision.name, CONFIG_KEY)
            and template.carries(self.workload, self.container, self.layout, revision)
        )

    def refusal(self, answers: Attestations, ring: Keyring | None) -> Refusal | None:
        """With a keyring, a missing config that no pod has loaded is simply replaced."""
        if ring is None and self.file and not self._found[self.file]:
            users = (pod for pod in self.pods if self._files.get(pod.name) == self.file)
            started = (pod.name for pod in users if pod.has_started(self.container["name"]))
            return Refusal(self._lost(next(started, str(self.workload)), self.file))
        return None

    def rehearse(self, revision: Revision) -> list[Write]:
        return [PatchWorkload(self._patch(revision), if_version=None)]

    def deliver(self, revision: Revision, serial: int, *, cleaned: bool) -> list[Write]:
        name = self._prefix + revision.name
        data = {CONFIG_KEY: revision.config, PLUGINS_KEY: revision.encoded_plugins}
        body, replicas = self._patch(revision), self.workload.spec.replicas
        if self.is_awaited and serial == 1 and replicas:
            # A rolling update would keep the pods that have no config, and one might start beside a new one.
            body["metadata"]["annotations"][REPLICAS_ANNOTATION] = str(replicas)
            body["spec"]["replicas"] = 0
        patch = PatchWorkload(body, self.workload.metadata.resource_version)
        if (there := self.secrets.get(name)) and not (cleaned and there in self._superseded()):
            if there.data != data:
                raise Blocked(Reason.DELIVERY_REJECTED, f"Secret {name} is not what its name says; delete it")
            return [patch]
        metadata = {
            "labels": MANAGED_BY | {CONFIG_LABEL: self._slug},
            "annotations": {SERIAL_ANNOTATION: str(serial)},
        }
        return [WriteSecret(name, data, metadata=metadata, immutable=True), patch]

    def confirm(self) -> Confirm:
        return Confirm(self.workload.kind, self.workload.name, self.workload.metadata.resource_version)

    def nudge(self, now: datetime) -> list[Write]:
        workload = self.workload
        if workload.status.observed_generation != workload.metadata.generation:
            return []
        return [*self._resume(), *self._delete_stuck_pods(now)]

    def clean_up(self) -> list[Write]:
        deletions = (DeleteSecret(secret.name, secret.metadata.uid) for secret in self._superseded())
        return [*self._clearing.actions(self.file.secret if self.file else ""), *deletions]

    def _resume(self) -> list[Write]:
        """Ends the hold that `deliver` began, once the pods with no config have gone."""
        workload = self.workload
        wanted, held = workload.metadata.annotations.get(REPLICAS_ANNOTATION, ""), not workload.spec.replicas
        left = workload.status.replicas or any(not pod.status.finished for pod in self.pods)
        if not re.fullmatch("[0-9]{1,9}", wanted) or (held and left):
            return []
        spec = {"replicas": int(wanted)} if held else {}
        patch = {"metadata": {"annotations": {REPLICAS_ANNOTATION: None}}, "spec": spec}
        return [PatchWorkload(patch, workload.metadata.resource_version)]

    def _delete_stuck_pods(self, now: datetime) -> list[Write]:
        """A StatefulSet waits for an unready pod for ever, even one whose revision has been taken back."""
        strategy = self.workload.spec.update_strategy
        rolls = strategy.type != "OnDelete" and not strategy.rolling_update.partition
        if self.workload.kind != "StatefulSet" or not rolls:
            return []
        outdated = (
            pod
            for pod in self.pods
            if is_outdated(pod, self.annotations) or self._files.get(pod.name, self.file) != self.file
        )
        return [
            DeletePod(pod.name, pod.metadata.resource_version) for pod in outdated if self._is_stuck(pod, now)
        ]

    def _superseded(self) -> list[Secret]:
        return [secret for secret in self._ours if not (self.file and secret.name == self.file.secret)]

    def _patch(self, revision: Revision) -> Json:
        name = self._prefix + revision.name
        return template.rollout_patch(self.workload, self.container, self.layout, revision, name)

    def _is_stuck(self, pod: Pod, now: datetime) -> bool:
        # A StatefulSet may re-create a pod on its old, current revision. That one gets time to start.
        created, revision = (
            pod.metadata.creation_timestamp,
            pod.metadata.labels.get("controller-revision-hash"),
        )
        young = created is not None and now - created < _START_UP
        starting = young and revision == self.workload.status.current_revision
        return revision is not None and not (pod.ready or pod.terminating or starting)

    def _lost(self, who: str, file: SecretFile) -> Blocker:
        return Blocker(
            Reason.CONFIG_UNREADABLE,
            f"{who} uses {file} as its config, which does not exist; "
            "restore it, or import an export or a snapshot that holds its keys",
        )

    def _parse(self, file: SecretFile | None, *, in_use: bool) -> FoundConfig | None:
        if file is None:
            return NO_CONFIG
        secret = self.secrets.get(file.secret)
        if secret is None or not secret.data.get(file.key):  # `copies` empties a file
            return None
        if secret.name.startswith(self._prefix):
            return our_config(secret, file.key, in_use=in_use)
        return FoundConfig.parse(secret.data[file.key], podspec.describe(file.secret), {}, in_use=in_use)
