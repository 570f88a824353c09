"""Rollout delivery in HyperShift's layout, with its fixed-name Secret kept as a mirror."""

from collections.abc import Mapping, Sequence

from service.api.blockers import Blocker, Reason
from service.api.hypershift import HostedControlPlane
from service.api.meta import Json, Secret
from service.api.workloads import Pod, Workload
from service.hypershift import names, recovery, rendering, running
from service.hypershift.rendering import CONFIG_SECRET, HASH_ANNOTATION
from service.hypershift.wishes import Images
from service.keys import config
from service.keys.key import PLAINTEXT
from service.keys.keyring import Keyring, Providers
from service.keys.revision import FoundConfig, Revision, short
from service.workloads import copies
from service.workloads.attestation import Attestations, too_old
from service.workloads.delivery import Refusal
from service.workloads.podspec import SecretFile
from service.workloads.rollout import Rollout
from service.workloads.template import CONFIG_KEY, REVISION_ANNOTATION
from service.workloads.writes import Write, WriteSecret

AESCBC_DATA_KEY = "key"


class HostedRollout(Rollout):
    def __init__(
        self,
        workload: Workload,
        container: Json,
        pods: Sequence[Pod],
        secrets: Mapping[str, Secret],
        ring: Keyring | None,
        clearing: copies.Clearing = copies.NOTHING,
    ) -> None:
        """`secrets` has the mirror too. `describe` completes it."""
        self.layout = rendering.layout_of(workload.spec.template.spec, container)
        super().__init__(workload, container, pods, secrets, clearing)
        self._ring, self._mirror = ring, secrets.get(CONFIG_SECRET)
        self._inherited, self._settled = self._hypershifts(self.configs), ring.settled if ring else ""
        if self._mirror and (data := self._mirror.data.get(CONFIG_KEY)):
            mirrored = FoundConfig.parse(data, f"Secret {CONFIG_SECRET}", {}, in_use=False)
            if not any(found.hash == mirrored.hash for found in self.configs):
                self.configs = [*self.configs, mirrored]
        specs = (workload.spec.template.spec, *(pod.spec for pod in pods if not pod.status.exited))
        self.sidecars = [
            source for spec in specs for source in running.sources_in(running.containers_of(spec)).values()
        ]

    def has_unnamed_keys(self, plane: HostedControlPlane) -> bool:
        """An AES key's fingerprint covers the name of the Secret that it came from, which no config tells."""
        keys = (key for found in self.configs for key in found.all_keys)
        new = (
            key for key in keys if key.provider == "aescbc" and not (self._ring and key.id in self._ring.keys)
        )
        return not {names.sha256(key.secret) for key in new} <= _secret_names(plane, ()).keys()

    def describe(self, plane: HostedControlPlane, images: Images, others: Sequence[Secret]) -> None:
        """Works out which of HyperShift's keys the configs hold. An AES key may be in one of `others`."""
        secret_names = _secret_names(plane, others)
        self.configs = recovery.described(
            self.configs, self._ring, plane, self.sidecars, secret_names, images
        )

    def render(self, ring: Keyring) -> Revision:
        return rendering.render(ring)

    def carries(self, revision: Revision) -> bool:
        """HyperShift's own template stands in for the revision of the takeover, if it means the same."""
        if self._inherited is None:
            return super().carries(revision)
        return (
            self._settled in ("", revision.name)
            and self._inherited == config.parse(revision.config)
            and running.served_keys(running.containers_of(self.workload.spec.template.spec))
            == running.served_keys(revision.plugin().sidecars)
        )

    def refusal(self, answers: Attestations, ring: Keyring | None) -> Refusal | None:
        """A pod that cannot attest may have read the fixed-name Secret before it last changed."""
        known = {"", *(found.hash for found in self.configs), *(ring.issued if ring else ())}
        for pod in self.pods:
            claimed = pod.metadata.annotations.get(HASH_ANNOTATION, "")
            if pod.name in too_old(answers) and claimed not in known:
                message = f"{pod.name} was started on a config ({short(claimed)}) that cannot be found"
                return Refusal(Blocker(Reason.UNKNOWN_CONFIG, f"{message}; let its rollout finish"))
        return super().refusal(answers, ring)

    def clean_up(self) -> list[Write]:
        # Not sooner: sockets swap roles, so a pod that restarted on a newer config would use the wrong key.
        mirror, actions = self._mirror, list[Write]()
        if self.file and self.file.secret != CONFIG_SECRET:
            data = self.secrets[self.file.secret].data[self.file.key]
            if mirror is None or mirror.data.get(CONFIG_KEY) != data:
                version = mirror.metadata.resource_version if mirror else None
                actions.append(WriteSecret(CONFIG_SECRET, {CONFIG_KEY: data}, version))
        return actions + super().clean_up()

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
        keys = {key.id for key in found.all_keys} - {PLAINTEXT.id}
        return found.providers if len(keys) == 1 else None


def _secret_names(plane: HostedControlPlane, secrets: Sequence[Secret]) -> dict[str, str]:
    """By the SHA-256 of an AES key, the Secret that it came from."""
    status, spec = plane.status.secret_encryption, plane.spec.secret_encryption
    shown = (key.aescbc for key in (status.target_key, status.active_key) if key and key.aescbc)
    named = {key.data_hash: key.secret.name for key in shown}
    holders: dict[str, list[str]] = {}
    for secret in secrets:
        if AESCBC_DATA_KEY in secret.data:
            holders.setdefault(names.sha256(secret.data[AESCBC_DATA_KEY]), []).append(secret.name)
    references = (spec.aescbc.active_key, spec.aescbc.backup_key) if spec else ()
    for digest, holding in holders.items():
        likely = [ref.name for ref in references if ref and ref.name in holding][:1] or holding
        if len(likely) == 1:
            named.setdefault(digest, likely[0])
    return named
