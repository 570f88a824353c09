"""Translates a HostedControlPlane for the engine."""

from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from service.api.hypershift import IBM, Aescbc, HostedControlPlane, Kms, Reference
from service.api.meta import Json, Secret
from service.api.policy import ApiServer, KubeconfigRef
from service.api.workloads import Workload
from service.kube.resources import HOSTED_CONTROL_PLANES, SECRETS
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.subject import Subject
from service.reconcilers.hostedcontrolplane.delivery import AESCBC_DATA_KEY, HostedRollout
from service.reconcilers.secretproviderclass import identities
from service.rotation.adoption import FoundConfig
from service.rotation.blockers import Blocked, Reason
from service.rotation.hypershift import ibm, wishes
from service.rotation.hypershift.rendering import CONFIG_SECRET
from service.rotation.hypershift.sidecars import KUBECONFIG_VOLUME
from service.rotation.hypershift.sources import aescbc_key, kms_key
from service.rotation.hypershift.wishes import Images
from service.rotation.intent import Intent
from service.rotation.keyring import Keyring, Owner
from service.rotation.keys import Key, checked_secret

API_SERVER = ApiServer("kube-apiserver", KubeconfigRef("service-network-admin-kubeconfig"))


class Translation:
    """An instance lasts for one reconcile."""

    _delivery: HostedRollout  # the engine asks for it before the intent

    def __init__(self, plane: HostedControlPlane, images: Images) -> None:
        self._plane, self._images = plane, images
        self._owner = Owner(HOSTED_CONTROL_PLANES.kind, plane.name)
        self._invalid: Blocked | None = None
        try:
            self.seconds_paused = identities.seconds_paused(plane.spec.paused_until, datetime.now(UTC))
        except identities.Blocked as invalid:  # someone meant to pause it, so not even a repair is made
            self.seconds_paused = float("inf")
            self._invalid = Blocked(Reason.INVALID_SPEC, str(invalid))

    @property
    def subject(self) -> Subject:
        paused = self.seconds_paused > 0
        return Subject(HOSTED_CONTROL_PLANES, self._plane, API_SERVER, self._read, self._intent, paused)

    async def _read(self, reader: Reader, workload: Workload, container: Json) -> HostedRollout:
        mirror = await reader.find(SECRETS, CONFIG_SECRET, Secret)
        self._delivery = HostedRollout(self._plane, self._images, reader, workload, container, mirror)
        return self._delivery

    async def _intent(self, reader: Reader, ring: Keyring | None, configs: Sequence[FoundConfig]) -> Intent:
        if self._invalid:
            raise self._invalid
        spec = self._plane.spec.secret_encryption
        if spec is None:
            if ring is None:
                raise Blocked(Reason.INVALID_SPEC, "spec.secretEncryption is not set")
            return Intent(self._owner, key=None, previous_keys_limit=0, fixed_layout=True)

        tables = [*([ring.providers()] if ring else []), *(found.providers for found in configs)]
        in_use = [key for table in tables for keys in table.values() for key in keys]
        # HyperShift sets activeKey after a whole sweep of its own, and ignores backupKey from then on.
        swept = bool(ring and ring.swept_at) or self._plane.status.secret_encryption.active_key is not None
        if spec.type == "aescbc":
            keys, trigger = await self._aescbc(reader, spec.aescbc, in_use, with_backup=not swept), ""
        elif spec.type == "kms":
            keys, trigger = await self._kms(reader, spec.kms, ring, in_use, with_backup=not swept)
        else:
            raise Blocked(Reason.INVALID_SPEC, "spec.secretEncryption.type must be kms or aescbc")
        # A retired AES key may share a name with a new one: they differ in the keyring and never meet.
        retired = (key for key in (ring.keys.values() if ring else ()) if key.kms)
        wishes.refuse_collisions(keys, [*in_use, *retired])
        return Intent(
            self._owner,
            keys[0],
            resources=wishes.KMS_RESOURCES if keys[0].kms else wishes.AESCBC_RESOURCES,
            trigger=trigger or (ring.trigger if ring else ""),
            previous_keys_limit=0,
            fixed_layout=True,
            backup_keys=tuple(keys[1:]),
        )

    async def _aescbc(
        self, reader: Reader, spec: Aescbc, in_use: Sequence[Key], *, with_backup: bool
    ) -> list[Key]:
        async def read(reference: Reference, field: str) -> Key:
            name = wishes.filled(reference.name, f"secretEncryption.aescbc.{field}.name")
            data = await reader.secret_value(name, AESCBC_DATA_KEY, field)
            if not any(
                key.secret == data for key in in_use if key.secret
            ):  # in use, however odd, it is a key
                checked_secret(data, "aescbc", f"Secret {name}")
            return aescbc_key(name, data)

        active = await read(spec.active_key, "activeKey")
        return (
            [active, await read(spec.backup_key, "backupKey")]
            if with_backup and spec.backup_key
            else [active]
        )

    async def _kms(
        self, reader: Reader, spec: Kms, ring: Keyring | None, in_use: Sequence[Key], *, with_backup: bool
    ) -> tuple[list[Key], str]:
        wish, delivery = wishes.kms_wish(self._plane, spec, self._images), self._delivery
        if wish.credentials:
            await reader.secret_value(*wish.credentials, "the KMS plugin's credentials")
        volumes = {volume["name"] for volume in delivery.workload.spec.template.spec.volumes}
        if wish.active.access.minter_image and KUBECONFIG_VOLUME not in volumes:
            message = f"{delivery.workload} has no volume {KUBECONFIG_VOLUME}, which the token minter needs"
            raise Blocked(Reason.INVALID_SPEC, message)

        active, trigger = wish.active, ""
        if active.provider == IBM:
            key_list, trigger = ibm.plan(
                active.key_list,
                ring,
                [source.key_list for source in delivery.sidecars],
                delivered=bool(ring and delivery.carries(delivery.render(ring))),
                now=datetime.now(UTC),
            )
            active = replace(active, key_list=key_list)
        sources = [active, wish.backup] if with_backup and wish.backup else [active]
        return [kms_key(source, wishes.api_version(source.kms_name, in_use)) for source in sources], trigger
