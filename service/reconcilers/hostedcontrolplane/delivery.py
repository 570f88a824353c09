"""Rollout delivery in HyperShift's layout, with its fixed-name Secret kept as a mirror."""

from collections.abc import Sequence

from service.api.hypershift import HostedControlPlane
from service.api.meta import Json, Secret
from service.api.workloads import Pod, Workload
from service.kube.resources import SECRETS
from service.reconcilers.encryption.delivery import read_config
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.rollout import Rollout
from service.rotation import config
from service.rotation.adoption import FoundConfig
from service.rotation.blockers import Blocked, Reason
from service.rotation.gate import Verdict
from service.rotation.hypershift import names, recovery, rendering, running
from service.rotation.hypershift.rendering import CONFIG_SECRET, HASH_ANNOTATION
from service.rotation.hypershift.sources import Source
from service.rotation.hypershift.wishes import Images
from service.rotation.keyring import Keyring, Providers
from service.rotation.keys import PLAINTEXT
from service.rotation.revision import Revision, short
from service.rotation.template import CONFIG_KEY, REVISION_ANNOTATION, SecretFile

AESCBC_DATA_KEY = "key"


class HostedRollout(Rollout):
    def __init__(
        self,
        plane: HostedControlPlane,
        images: Images,
        reader: Reader,
        workload: Workload,
        container: Json,
        mirror: Secret | None,
    ) -> None:
        self.layout = rendering.layout_of(workload.spec.template.spec, container)
        super().__init__(reader, workload, container)
        self.sidecars: list[Source] = []  # of the template, then of the pods
        self._plane, self._images, self._mirror = plane, images, mirror
        self._inherited: Providers | None = None
        self._settled = ""
        self._claimed_hashes: dict[str, str] = {}
        self._known_hashes: set[str] = set()

    async def find_configs(self, pods: Sequence[Pod], ring: Keyring | None) -> list[FoundConfig]:
        configs = await super().find_configs(pods, ring)
        self._inherited, self._settled = self._hypershifts(configs), ring.settled if ring else ""
        if self._mirror and (data := self._mirror.data.get(CONFIG_KEY)):
            mirrored = read_config(data, f"Secret {CONFIG_SECRET}", {}, in_use=False)
            configs += [] if any(found.hash == mirrored.hash for found in configs) else [mirrored]

        live = [pod for pod in pods if not pod.status.finished]
        specs = (self.workload.spec.template.spec, *(pod.spec for pod in live))
        self.sidecars = [source for spec in specs for source in running.sources_in(spec.containers).values()]
        self._claimed_hashes = {pod.name: pod.metadata.annotations.get(HASH_ANNOTATION, "") for pod in live}
        self._known_hashes = {"", *(found.hash for found in configs), *(ring.issued if ring else ())}
        secret_names = await self._secret_names(configs, ring)
        return recovery.described(configs, ring, self._plane, self.sidecars, secret_names, self._images)

    def render(self, ring: Keyring) -> Revision:
        return rendering.render(ring)

    def carries(self, revision: Revision) -> bool:
        """HyperShift's own template stands in for the revision of the takeover, if it means the same."""
        if self._inherited is None:
            return super().carries(revision)
        return (
            self._settled in ("", revision.name)
            and self._inherited == config.parse(revision.config)
            and running.served_keys(self.workload.spec.template.spec.containers)
            == running.served_keys(revision.plugin().sidecars)
        )

    def check(self, verdict: Verdict, ring: Keyring | None) -> None:
        """A pod that cannot attest may have read the fixed-name Secret before it last changed."""
        super().check(verdict, ring)
        for pod in verdict.too_old:
            if (claimed := self._claimed_hashes.get(pod, "")) not in self._known_hashes:
                raise Blocked(
                    Reason.UNKNOWN_CONFIG,
                    f"{pod} was started on a config ({short(claimed)}) that cannot be found; "
                    "let its rollout finish",
                )

    async def settle(self) -> None:
        # Not sooner: sockets swap roles, so a pod that restarted on a newer config would use the wrong key.
        if self.file and self.file.secret != CONFIG_SECRET:
            data = await self.reader.secret_value(self.file.secret, self.file.key, "the config")
            await self._write_mirror(data)
        await super().settle()

    async def _write_mirror(self, data: bytes) -> None:
        client, mirror, body = self.reader.client, self._mirror, {"data": {CONFIG_KEY: data}}
        if mirror is None:
            await client.create(SECRETS, self.reader.namespace, {"metadata": {"name": CONFIG_SECRET}, **body})
        elif mirror.data.get(CONFIG_KEY) != data:
            await client.patch(SECRETS, *mirror.key, body, if_version=mirror.metadata.resource_version)

    def _hypershifts(self, configs: Sequence[FoundConfig]) -> Providers | None:
        """The template's config, if HyperShift wrote the template and the config has not changed under it."""
        annotations = self.workload.spec.template.metadata.annotations
        found = next((each for each in configs if each.hash == self.config_hash), None)
        if (
            not found
            or self.file != SecretFile(CONFIG_SECRET, CONFIG_KEY)
            or REVISION_ANNOTATION in annotations
        ):
            return None
        if HASH_ANNOTATION in annotations:
            return found.providers if annotations[HASH_ANNOTATION] == found.hash else None
        # Nothing shows what a pod that cannot attest has loaded, which is no basis for dropping a key.
        keys = {key.id for keys in found.providers.values() for key in keys} - {PLAINTEXT.id}
        return found.providers if len(keys) == 1 else None

    async def _secret_names(self, configs: Sequence[FoundConfig], ring: Keyring | None) -> dict[str, str]:
        """An AES key's fingerprint covers the name of the Secret that it came from, which no config tells."""
        keys = (key for found in configs for keys in found.providers.values() for key in keys)
        new = (key for key in keys if key.provider == "aescbc" and not (ring and key.id in ring.keys))
        unnamed = {names.sha256(key.secret) for key in new}
        status, spec = self._plane.status.secret_encryption, self._plane.spec.secret_encryption
        shown = (key.aescbc for key in (status.target_key, status.active_key) if key and key.aescbc)
        named = {key.data_hash: key.secret.name for key in shown}
        if unnamed <= named.keys():
            return named

        holders: dict[str, list[str]] = {}
        for secret in await self.reader.client.list(SECRETS, self.reader.namespace, Secret):
            if AESCBC_DATA_KEY in secret.data:
                holders.setdefault(names.sha256(secret.data[AESCBC_DATA_KEY]), []).append(secret.name)
        references = (spec.aescbc.active_key, spec.aescbc.backup_key) if spec else ()
        for digest, secrets in holders.items():
            likely = [ref.name for ref in references if ref and ref.name in secrets][:1] or secrets
            if len(likely) == 1:
                named.setdefault(digest, likely[0])
        return named
