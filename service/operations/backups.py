"""Gathers a fleet's keyrings for an export, and reads one keyring out of an export."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from service.api.blockers import Blocked
from service.api.meta import ObjectKey, Secret
from service.api.policy import EncryptionPolicy
from service.keys import age, exports, keyring_format
from service.keys.exports import ExportError, Member
from service.keys.key import PLAINTEXT, Key, Plugin
from service.keys.keyring import Home, Keyring
from service.kube.packed import Packed
from service.kube.resources import SECRETS
from service.operations.destinations import Destination
from service.operations.errors import BadInput, Unanswered
from service.operations.targets import Selection, policy_in
from service.operations.wording import first_few
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import DATA_KEY, KEYRING_LABEL, keyring_name

_SHOWN = 10


@dataclass(frozen=True, slots=True)
class FleetExport:
    members: list[Member]
    without_keyring: list[ObjectKey]  # policies
    unreadable: list[str]
    policies: Packed[EncryptionPolicy]


async def gather(reader: Reader, selection: Selection) -> FleetExport:
    """With no selector, also the keyrings that no policy names: a HostedControlPlane's, or an orphan."""
    try:
        policies = await selection.policies(reader)
    except Unanswered:  # there is no CRD
        if selection.labels:
            raise
        policies = Packed(policy_in)
    fleet, seen = FleetExport([], [], [], policies), set[ObjectKey]()

    async def add(secret: Secret) -> None:
        seen.add(secret.key)
        try:
            ring = keyring_format.decode(
                (await reader.seals.opened(reader.client, secret)).data.get(DATA_KEY, b"")
            )
        except (keyring_format.UnreadableKeyring, Blocked) as error:
            fleet.unreadable.append(f"the keyring in Secret {secret.key} is left out: {error}")
        else:
            fleet.members.append(Member(*secret.key, ring.owner.name, keyring_format.encode(ring)))

    if not selection.labels:
        labels = f"{KEYRING_LABEL}=true"
        async for listed in reader.client.each(SECRETS, selection.namespace(reader), Secret, labels=labels):
            await add(listed)
    for policy in policies:
        if (key := secret_of(policy)) not in seen:
            if found := await reader.client.find(SECRETS, *key, Secret):
                await add(found)
            else:
                fleet.without_keyring.append(policy.key)
    fleet.members.sort(key=lambda member: (member.namespace, member.secret))
    return fleet


def secret_of(policy: EncryptionPolicy) -> ObjectKey:
    """The one that holds its keyring."""
    server = policy.spec.api_server
    return ObjectKey(policy.key.namespace, keyring_name(server.kind, server.name))


@dataclass(frozen=True, slots=True)
class Backup:
    ring: Keyring
    origin: str  # in words
    sealed: bool = False  # so a tenant may have written it
    left_out: tuple[str, ...] = ()  # for each key that could not be had, which one and why
    witness: str = ""  # the uid of the guest that has just given it

    @property
    def noun(self) -> str:
        return "the sealed copy" if self.sealed else "the export"


@dataclass(frozen=True)
class Export:
    filename: str
    content: Keyring | list[Member]
    source: str | None  # NAMESPACE/NAME

    @classmethod
    def decode(
        cls, filename: str, pieces: Iterable[bytes], identities: Sequence[age.Identity], source: str | None
    ) -> "Export":
        try:
            content = exports.decode(pieces, identities)
        except age.Sealed as error:
            raise BadInput(f"cannot decrypt {filename}: {error}") from None
        except ExportError as error:
            raise BadInput(f"{filename} is not an exported keyring: {error}") from None
        if source and isinstance(content, Keyring):
            raise BadInput(f"{filename} holds one keyring, not a fleet's, so leave out --from")
        return cls(filename, content, source)

    async def backup_for(self, destination: Destination | None) -> Backup:
        return Backup(self.pick(str(destination.secret) if destination else None), self.filename)

    def members(self) -> list[Member]:
        if isinstance(self.content, Keyring):
            raise BadInput(f"{self.filename} holds one keyring, not a fleet's, so give NAME")
        return self.content

    @cached_property
    def _by_name(self) -> dict[str, list[Member]]:
        found: dict[str, list[Member]] = {}
        for member in self.members():
            for name in member.names:
                found.setdefault(name, []).append(member)
        return found

    def pick(self, default: str | None = None) -> Keyring:
        if isinstance(self.content, Keyring):
            return self.content
        wanted = self.source or default
        found = self._by_name.get(wanted, []) if wanted else self.content
        if len(found) != 1:
            # One owner may have had several workloads, and then only the Secret's name tells them apart.
            names = [
                f"{m.namespace}/{m.secret if wanted and found else m.owner}" for m in found or self.content
            ]
            called = f" called {wanted}" if wanted else ""
            raise BadInput(
                f"{self.filename} holds {len(found) or 'no'} keyrings{called}; "
                f"pick one with --from: {first_few(names, _SHOWN)}",
            )
        try:
            return with_home(found[0].decode(), found[0].namespace)
        except ExportError as error:
            name = f"{found[0].namespace}/{found[0].secret}"
            raise BadInput(f"the keyring {name} in {self.filename} is unusable: {error}") from None


def with_home(ring: Keyring, namespace: str) -> Keyring:
    """For an export of a keyring whose home no controller has recorded."""
    return msgspec.structs.replace(ring, home=ring.home or Home(namespace))


def keeping(backup: Keyring, names: tuple[str, ...]) -> Keyring:
    for name in set(names) - {key.base.name for key in keys_of(backup)}:
        raise BadInput(f"the backup has no key named {name}")
    resources = {
        pattern: entry.reading(*(id_ for id_ in entry.earlier if backup.keys[id_].base.name in names))
        for pattern, entry in backup.resources.items()
    }
    return msgspec.structs.replace(backup, resources=resources)


def needs(providers: list[Key], backup: Keyring) -> Iterator[str]:
    """What an apiserver must have beside the config. Only names: a sidecar's spec may hold credentials."""
    plugins = {(key.name, key.kms.endpoint): key.kms.plugin for key in backup.keys.values() if key.kms}
    for key in providers:
        if key.kms is None:
            continue
        plugin = plugins.get((key.name, key.kms.endpoint), Plugin())
        sidecars = ", ".join(sidecar["name"] for sidecar in plugin.sidecars)
        source = (
            f"The backup has its sidecars: {sidecars}" if sidecars else "The backup has no sidecar for it"
        )
        yield f"KMS key {key.base.name} needs its plugin on {key.kms.endpoint}. {source}."
    if any(key.kms and key.kms.api_version == "v1" for key in providers):
        yield "KMS v1 needs --feature-gates=KMSv1=true on Kubernetes 1.29 and later."
    rendered = {(key.name, key.kms.endpoint) for key in providers if key.kms}
    for key in (backup.keys[id_] for entry in backup.resources.values() for id_ in entry.earlier):
        if key.kms and (key.name, key.kms.endpoint) not in rendered:
            yield (
                f"The retired KMS key {key.base.name} is left out, as its plugin would have to run. "
                f"For an etcd backup from its time, add --keep-key {key.base.name}."
            )


def keys_of(ring: Keyring) -> list[Key]:
    return [key for key in ring.keys.values() if key.id != PLAINTEXT.id]


def named(keys: Sequence[Key]) -> str:
    return ", ".join(str(key.ref) for key in keys)
