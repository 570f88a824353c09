"""Where an import goes: a workload's keyring, and what its owner's spec says of the guest and of KMS keys."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from service import documents
from service.api.blockers import Blocked
from service.api.hypershift import HostedControlPlane
from service.api.meta import MODE_LABEL, ObjectKey
from service.api.policy import ApiServer, PolicySpec
from service.api.policyset import EncryptionPolicySet, Labelled, RawPolicy
from service.fleet import tenants
from service.fleet.templates import Template
from service.hypershift import sources, wishes
from service.keys.key import Key, Kms, Plugin
from service.keys.keyring import Owner
from service.kube.errors import NotFound
from service.kube.resources import (
    DEPLOYMENTS,
    ENCRYPTION_POLICIES,
    ENCRYPTION_POLICY_SETS,
    HOSTED_CONTROL_PLANES,
    NAMESPACES,
    STATEFUL_SETS,
)
from service.operations.targets import Selection, Target
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import KeyringStore, keyring_name
from service.reconcilers.hostedcontrolplane.subject import API_SERVER


@dataclass(frozen=True, slots=True)
class Destination:
    """Neither the workload nor its owner need exist: a keyring may be restored first."""

    reader: Reader  # in its namespace
    kind: str
    workload: str
    owner: Owner | None = None
    api_server: ApiServer | None = None  # None: nothing says how to reach the guest
    kms_keys: tuple[Key, ...] = ()  # those that the owner's spec names

    @property
    def secret(self) -> ObjectKey:
        return ObjectKey(self.reader.namespace, keyring_name(self.kind, self.workload))

    def __str__(self) -> str:
        return f"{self.reader.namespace}/{self.owner.name if self.owner else self.workload}"

    async def store(self) -> KeyringStore:
        return await KeyringStore.read(self.reader, self.kind, self.workload)


async def of_target(reader: Reader, target: Target) -> Destination:
    if target.resource == ENCRYPTION_POLICIES:
        policy = await target.policy(reader)
        return _of_policy(reader, policy.key, policy.spec)
    if target.resource == HOSTED_CONTROL_PLANES:
        return _of_plane(reader, await target.read(reader, HostedControlPlane))
    return Destination(reader, target.resource.kind, target.name)


async def of_selection(reader: Reader, selection: Selection) -> list[Destination]:
    """With no selector, also HostedControlPlanes, and the tenants whose set has yet to write a policy."""
    listed = await selection.documents(reader)
    found = [_of_policy(reader, each.key, _spec(each.spec)) for each in _raw(listed)]
    if not selection.labels:
        namespace = None if selection.everywhere else reader.namespace
        with suppress(NotFound):  # there is no such CRD
            planes = await reader.client.list(
                HOSTED_CONTROL_PLANES, namespace, HostedControlPlane, labels=f"{MODE_LABEL}=manage"
            )
            found += (_of_plane(reader, plane) for plane in planes)
        with suppress(NotFound):
            found += await _awaited_by_sets(reader, namespace, _raw(listed))
    first = {each.secret: each for each in reversed(found)}
    return [first[secret] for secret in sorted(first)]


def _raw(listed: Sequence[object]) -> list[RawPolicy]:
    return [documents.convert(each, RawPolicy) for each in listed]


def _spec(spec: object) -> PolicySpec:
    return documents.convert(spec, PolicySpec)


async def _awaited_by_sets(
    reader: Reader, namespace: str | None, policies: Sequence[RawPolicy]
) -> list[Destination]:
    """After a rebuild, the first wave cannot come up without its keys, so the others have no policy."""
    client = reader.client
    if not (sets := await client.list(ENCRYPTION_POLICY_SETS, None, EncryptionPolicySet)):
        return []
    namespaces = await client.list(NAMESPACES, None, Labelled, metadata_only=True)
    workloads = {
        each.kind: await client.list(each, namespace, Labelled, metadata_only=True)
        for each in (DEPLOYMENTS, STATEFUL_SETS)
    }
    return [
        _of_policy(reader, tenant.key, _spec(template.write(tenant, ready=False, put_back=False).spec))
        for owner, template in zip(sets, map(Template, sets), strict=True)
        for tenant in tenants.select(owner, sets, namespaces, workloads, policies).tenants
        if tenant.policy is None
    ]


def _of_policy(reader: Reader, key: ObjectKey, spec: PolicySpec) -> Destination:
    keys = []
    if kms := spec.key.kms:
        plugin = Plugin(kms.sidecars, kms.volumes, kms.volume_mounts)
        keys.append(Key("kms", kms.name, kms=Kms(kms.endpoint, kms.timeout, plugin=plugin)))
    owner, server = Owner(ENCRYPTION_POLICIES.kind, key.name), spec.api_server
    return Destination(
        replace(reader, namespace=key.namespace), server.kind, server.name, owner, server, tuple(keys)
    )


def _of_plane(reader: Reader, plane: HostedControlPlane) -> Destination:
    keys: list[Key] = []
    if (spec := plane.spec.secret_encryption) and spec.type == "kms":
        with suppress(Blocked):  # its status says what is wrong with the spec
            # The images are the controller's flags, and it puts them in before it delivers anything.
            wish = wishes.kms_wish(plane, spec.kms, wishes.Images(*["unknown"] * 4))
            for source in filter(None, (wish.active, wish.backup)):
                access = msgspec.structs.replace(source.access, image="", minter_image="")
                keys.append(sources.kms_key(msgspec.structs.replace(source, access=access)))
    owner, here = (
        Owner(HOSTED_CONTROL_PLANES.kind, plane.name),
        replace(reader, namespace=plane.key.namespace),
    )
    return Destination(here, API_SERVER.kind, API_SERVER.name, owner, API_SERVER, tuple(keys))
