"""Translates a HostedControlPlane for the engine."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from service.api.blockers import Blocked, Reason
from service.api.hypershift import IBM, Aescbc, HostedControlPlane, Kms, Reference
from service.api.meta import Secret, bytes_in
from service.api.policy import ApiServer, CanaryUse, EscrowSpec, KubeconfigRef, approvals
from service.hypershift import ibm, wishes
from service.hypershift.delivery import AESCBC_DATA_KEY, HostedRollout
from service.hypershift.rendering import CONFIG_SECRET
from service.hypershift.sidecars import KUBECONFIG_VOLUME
from service.hypershift.sources import Source, aescbc_key, kms_key
from service.hypershift.wishes import Images
from service.keys import sealing
from service.keys.key import Key, checked_secret
from service.keys.keyring import Keyring, Owner
from service.kube.resources import HOSTED_CONTROL_PLANES, SECRETS
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.shell import Subject
from service.reconcilers.encryption.sources import clearing_of_copies, config_secrets
from service.reconcilers.secretproviderclass import identities
from service.rotation.facts import OwnerRequest
from service.rotation.intent import Intent
from service.workloads.replicas import Replicas

API_SERVER = ApiServer("kube-apiserver", KubeconfigRef("service-network-admin-kubeconfig"))
# Off unless asked for, so that the config stays exactly HyperShift's.
CANARY_ANNOTATION = "planekeeper.io/canary"
_CANARY_USES: dict[str, CanaryUse] = {"auto": "Auto", "true": "Auto", "required": "Required"}
QUOTA_ANNOTATION, _MANAGED_QUOTA = "planekeeper.io/etcd-quota", "8Gi"  # as HyperShift runs etcd
ESCROW_ANNOTATION, RECIPIENTS_ANNOTATION = "planekeeper.io/escrow", "planekeeper.io/escrow-recipients"
_ESCROW_MODES: dict[str, CanaryUse] = {"required": "Required", "disabled": "Disabled", "false": "Disabled"}


class Translation:
    """An instance lasts for one reconcile."""

    def __init__(self, plane: HostedControlPlane, images: Images, recipients: tuple[str, ...] = ()) -> None:
        self._plane, self._images, self._recipients = plane, images, recipients
        self._owner = Owner(HOSTED_CONTROL_PLANES.kind, plane.name)
        self._invalid: Blocked | None = None
        try:
            self.seconds_paused = identities.seconds_paused(plane.spec.paused_until, datetime.now(UTC))
        except identities.Blocked as invalid:  # someone meant to pause it, so not even a repair is made
            self.seconds_paused = float("inf")
            self._invalid = Blocked(Reason.INVALID_SPEC, str(invalid))

    @property
    def subject(self) -> Subject:
        plane = self._plane
        canary = _CANARY_USES.get(plane.metadata.annotations.get(CANARY_ANNOTATION, "").lower(), "Disabled")
        annotations = plane.metadata.annotations
        recipients = tuple(
            filter(None, map(str.strip, annotations.get(RECIPIENTS_ANNOTATION, "").split(",")))
        )
        mode = _ESCROW_MODES.get(annotations.get(ESCROW_ANNOTATION, "").lower(), "Auto")
        request = OwnerRequest(
            plane.metadata.generation,
            self.seconds_paused > 0,
            canary=canary,
            escrow=EscrowSpec(recipients or self._recipients, mode),
            approvals=approvals(plane),
            is_new=not plane.status.secret_encryption.active_key,
            escrowed=plane.status.condition(sealing.CONDITION),
        )
        quota = annotations.get(QUOTA_ANNOTATION, "")
        if bytes_in(quota) is None:
            quota = _MANAGED_QUOTA if plane.spec.etcd.management_type == "Managed" and not quota else ""
        api_server = replace(API_SERVER, etcd_quota=quota)
        return Subject(HOSTED_CONTROL_PLANES, plane, api_server, request, CONFIG_SECRET, self._read)

    async def _read(
        self, reader: Reader, replicas: Replicas, mirror: Secret | None, ring: Keyring | None
    ) -> tuple[HostedRollout, Intent]:
        secrets = await config_secrets(reader, replicas) | ({CONFIG_SECRET: mirror} if mirror else {})
        clearing = await clearing_of_copies(reader, replicas, ring)
        delivery = HostedRollout(
            replicas.workload, replicas.container, replicas.pods, secrets, ring, clearing
        )
        # Only to name an AES key that is new to us, as this fetches every Secret of the namespace.
        others = await reader.list(SECRETS, Secret) if delivery.has_unnamed_keys(self._plane) else ()
        delivery.describe(self._plane, self._images, others)
        intent = Intent(
            self._owner,
            key=None,
            trigger=ring.trigger if ring else "",
            previous_keys_limit=0,
            fixed_layout=True,
        )
        try:
            return delivery, await self._intent(reader, ring, delivery, intent)
        except Blocked as blocked:
            return delivery, intent.refused(blocked.blocker)

    async def _intent(
        self, reader: Reader, ring: Keyring | None, delivery: HostedRollout, still: Intent
    ) -> Intent:
        if self._invalid:
            raise self._invalid
        spec = self._plane.spec.secret_encryption
        if spec is None:
            if ring is None:
                raise Blocked(Reason.INVALID_SPEC, "spec.secretEncryption is not set")
            return still

        tables = [*([ring.providers()] if ring else []), *(found.providers for found in delivery.configs)]
        in_use = [key for table in tables for keys in table.values() for key in keys]
        # HyperShift fills an empty status.activeKey from the spec with no sweep, so only our own counts.
        swept = bool(ring and ring.swept_at)
        if spec.type == "aescbc":
            active, *backups = await self._aescbc(reader, spec.aescbc, in_use, with_backup=not swept)
            intent = dataclasses.replace(
                still, key=active, resources=wishes.AESCBC_RESOURCES, backup_keys=tuple(backups)
            )
        elif spec.type == "kms":
            intent = await self._kms(reader, spec.kms, ring, delivery, in_use, still)
        else:
            raise Blocked(Reason.INVALID_SPEC, "spec.secretEncryption.type must be kms or aescbc")
        # A retired AES key may share a name with a new one: they differ in the keyring and never meet.
        retired = (key for key in (ring.keys.values() if ring else ()) if key.kms)
        assert isinstance(intent.key, Key)
        wishes.refuse_collisions([intent.key, *intent.backup_keys], [*in_use, *retired])
        return intent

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
        self,
        reader: Reader,
        spec: Kms,
        ring: Keyring | None,
        delivery: HostedRollout,
        in_use: Sequence[Key],
        still: Intent,
    ) -> Intent:
        wish = wishes.kms_wish(self._plane, spec, self._images)
        if wish.credentials:
            await reader.secret_value(*wish.credentials, "the KMS plugin's credentials")
        volumes = {volume["name"] for volume in delivery.workload.spec.template.spec.volumes}
        if wish.active.access.minter_image and KUBECONFIG_VOLUME not in volumes:
            message = f"{delivery.workload} has no volume {KUBECONFIG_VOLUME}, which the token minter needs"
            raise Blocked(Reason.INVALID_SPEC, message)

        def key_of(source: Source) -> Key:
            return kms_key(source, wishes.api_version(source.kms_name, in_use))

        backups = (key_of(wish.backup),) if wish.backup and not (ring and ring.swept_at) else ()
        intent = dataclasses.replace(
            still, key=key_of(wish.active), resources=wishes.KMS_RESOURCES, backup_keys=backups
        )
        if wish.active.provider != IBM:
            return intent
        asked, running = ibm.ordered(wish.active.key_list), [source.key_list for source in delivery.sidecars]
        held = ibm.held_until_swept(
            asked, ring, running, delivered=bool(ring and delivery.carries(delivery.render(ring)))
        )
        source = replace(wish.active, key_list=held)
        return dataclasses.replace(
            intent,
            key=key_of(source),
            new_version=ibm.is_new_version(source, ring),
            after_sweep=key_of(replace(wish.active, key_list=asked)) if held != asked else None,
        )
