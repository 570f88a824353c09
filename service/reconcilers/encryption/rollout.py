"""Rollout delivery: each config is an immutable Secret, and one patch points the pod template at it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta

import msgspec
import structlog

from service.api.meta import MANAGED_BY, Json, ManagedMetadata, Secret
from service.api.workloads import Pod, Workload
from service.kube.resources import PODS, SECRETS, WORKLOADS
from service.reconcilers.encryption.delivery import read_config
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import workload_slug
from service.rotation import template
from service.rotation.adoption import NO_CONFIG, FoundConfig
from service.rotation.blockers import Blocked, Reason
from service.rotation.gate import Expectation, Verdict, is_outdated
from service.rotation.keyring import Keyring
from service.rotation.keys import Plugin
from service.rotation.revision import Revision, for_rollout, short
from service.rotation.template import CONFIG_KEY, REVISION_ANNOTATION, Layout, SecretFile

log = structlog.get_logger()

CONFIG_LABEL = "planekeeper.io/config-of"
PLUGINS_KEY = "plugins.json"  # lets a lost keyring get each KMS key's sidecars back
_START_UP = timedelta(minutes=2)


class Rollout:
    layout = Layout()

    def __init__(self, reader: Reader, workload: Workload, container: Json) -> None:
        if not template.runs_apiserver(container):
            raise Blocked(
                Reason.UNSUPPORTED_COMMAND,
                f"Container {container['name']} of {workload} does not run kube-apiserver itself, "
                "so a flag cannot be added; use Reload delivery",
            )
        self.reader, self.workload, self.container = reader, workload, container
        self.target: ManagedMetadata | None = workload.metadata
        delivered = workload.spec.template.metadata.annotations
        names = (REVISION_ANNOTATION, self.layout.hash_annotation)
        self.annotations: Mapping[str, str] | None = {n: delivered[n] for n in names if n in delivered}
        self.config_hash = ""
        self.file = template.config_file(workload.spec.template.spec, container, str(workload))
        self._slug = workload_slug(workload.kind, workload.name)
        self._prefix = f"planekeeper-config-{self._slug}-"
        self._ours: dict[str, Secret] = {}

    @classmethod
    async def read(cls, reader: Reader, workload: Workload, container: Json) -> "Rollout":
        return cls(reader, workload, container)

    async def find_configs(self, pods: Sequence[Pod], ring: Keyring | None) -> list[FoundConfig]:
        client, namespace = self.reader.client, self.reader.namespace
        if self.file:
            self.reader.depend_on(SECRETS, self.file.secret)
        ours = await client.list(SECRETS, namespace, Secret, labels=f"{CONFIG_LABEL}={self._slug}")
        self._ours = {secret.name: secret for secret in ours if secret.name.startswith(self._prefix)}

        users: dict[SecretFile | None, list[Pod]] = {self.file: []}
        for pod in pods:
            for container in pod.spec.containers:
                if container["name"] == self.container["name"] and not pod.status.finished:
                    users.setdefault(template.config_file(pod.spec, container, pod.name), []).append(pod)
        found = {file: await self._load(file, using, ring) for file, using in users.items()}
        self.config_hash = delivered.hash if (delivered := found[self.file]) else "unknown"
        unused = self._ours.keys() - {file.secret for file in users if file}
        leftovers = (self._parse(self._ours[name], CONFIG_KEY, in_use=False) for name in sorted(unused))
        return [*filter(None, found.values()), *leftovers]

    def render(self, ring: Keyring) -> Revision:
        return for_rollout(ring)

    def carries(self, revision: Revision) -> bool:
        return self.config_hash == revision.config_hash and template.carries(
            self.workload, self.container, self.layout, revision, self._prefix + revision.name
        )

    def check(self, verdict: Verdict, ring: Keyring | None) -> None:
        pass

    def prepare(self, revision: Revision) -> Callable[[], Awaitable[None]]:
        name = self._prefix + revision.name
        data = {CONFIG_KEY: revision.config, PLUGINS_KEY: revision.encoded_plugins}
        patch = template.rollout_patch(self.workload, self.container, self.layout, revision, name)
        if name in self._ours and self._ours[name].data != data:
            raise Blocked(Reason.DELIVERY_REJECTED, f"Secret {name} is not what its name says; delete it")
        client = self.reader.client

        async def deliver() -> None:
            # `settle` may have deleted it since it was listed.
            if name not in self._ours:
                metadata = {"name": name, "labels": MANAGED_BY | {CONFIG_LABEL: self._slug}}
                body = {"metadata": metadata, "immutable": True, "data": data}
                await client.create(SECRETS, self.reader.namespace, body)
            version = self.workload.metadata.resource_version
            await client.patch(
                WORKLOADS[self.workload.kind], *self.workload.key, patch, if_version=version, strict=True
            )

        return deliver

    async def confirm_target(self) -> None:
        await self.reader.confirm(WORKLOADS[self.workload.kind], self.workload.name, self.workload.metadata)

    async def nudge(self, pods: Sequence[Pod]) -> None:
        """A StatefulSet waits for an unready pod for ever, even one whose revision has been taken back."""
        workload, strategy = self.workload, self.workload.spec.update_strategy
        rolls = (
            workload.kind == "StatefulSet"
            and strategy.type != "OnDelete"
            and not strategy.rolling_update.partition
        )
        if not rolls or workload.status.observed_generation != workload.metadata.generation:
            return
        for pod in pods:
            if is_outdated(pod, Expectation("", self.annotations)) and self._is_stuck(pod):
                log.info("deleting an unready pod on a superseded revision", pod=pod.name)
                await self.reader.client.delete(PODS, *pod.key, if_version=pod.metadata.resource_version)

    async def settle(self) -> None:
        for name in [name for name in self._ours if not (self.file and name == self.file.secret)]:
            secret = self._ours.pop(name)
            await self.reader.client.delete(SECRETS, *secret.key, if_uid=secret.metadata.uid)

    def _is_stuck(self, pod: Pod) -> bool:
        # A StatefulSet may re-create a pod on its old, current revision. That one gets time to start.
        created, revision = (
            pod.metadata.creation_timestamp,
            pod.metadata.labels.get("controller-revision-hash"),
        )
        young = created is not None and datetime.now(UTC) - created < _START_UP
        starting = young and revision == self.workload.status.current_revision
        return revision is not None and not (pod.ready or pod.terminating or starting)

    async def _load(
        self, file: SecretFile | None, pods: list[Pod], ring: Keyring | None
    ) -> FoundConfig | None:
        """None for a config that is missing, if it can have put nothing in etcd that we could not read."""
        if file is None:
            return NO_CONFIG
        secret = self._ours.get(file.secret) or await self.reader.find(SECRETS, file.secret, Secret)
        if secret and file.key in secret.data:
            return self._parse(secret, file.key, in_use=True)
        started = [pod.name for pod in pods if pod.has_started(self.container["name"])]
        was_ours = ring is not None and file.secret.startswith(self._prefix)
        accounted_for = ring and any(
            h and file.secret.startswith(self._prefix + short(h)) for h in ring.issued
        )
        if accounted_for or (not started and (was_ours or file != self.file)):
            return None
        raise Blocked(
            Reason.CONFIG_UNREADABLE,
            f"{started[0] if started else self.workload} uses key {file.key} of Secret {file.secret} "
            "as its config, which does not exist; restore it",
        )

    def _parse(self, secret: Secret, key: str, *, in_use: bool) -> FoundConfig:
        encoded = secret.data.get(PLUGINS_KEY, b"{}") if secret.name in self._ours else b"{}"
        try:
            plugins = msgspec.json.decode(encoded, type=dict[str, Plugin])
        except msgspec.DecodeError:
            raise Blocked(
                Reason.CONFIG_UNREADABLE, f"{PLUGINS_KEY} in Secret {secret.name} is malformed"
            ) from None
        return read_config(secret.data.get(key, b""), f"Secret {secret.name}", plugins, in_use=in_use)
