"""Gathers a fleet's keyrings for an export, and reads one keyring out of an export."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec

from service.api.meta import ObjectKey, Secret
from service.cli import files
from service.cli.exits import Exit, Failure
from service.cli.selection import Selection
from service.kube.resources import SECRETS
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import DATA_KEY, KEYRING_LABEL, keyring_name
from service.rotation import exports, keyring
from service.rotation.exports import ExportError, Member
from service.rotation.keyring import Keyring

T = TypeVar("T")

_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Fleet:
    members: list[Member]
    without_keyring: list[ObjectKey]  # policies
    unreadable: list[str]


async def gather(reader: Reader, selection: Selection) -> Fleet:
    """With no selector, also the keyrings that no policy names: a HostedControlPlane's, or an orphan."""
    secrets: dict[ObjectKey, Secret] = {}
    policies = []
    if selection.labels:
        policies = await selection.policies(reader)
    else:
        namespace = None if selection.everywhere else reader.namespace
        listed = await reader.client.list(SECRETS, namespace, Secret, labels=f"{KEYRING_LABEL}=true")
        secrets = {secret.key: secret for secret in listed}
        with suppress(Failure):  # there is no CRD
            policies = await selection.policies(reader)
    fleet = Fleet([], [], [])
    for policy in policies:
        key = ObjectKey(
            policy.key.namespace, keyring_name(policy.spec.api_server.kind, policy.spec.api_server.name)
        )
        if secret := secrets.get(key) or await replace(reader, namespace=key.namespace).find(
            SECRETS, key.name, Secret
        ):
            secrets[key] = secret
        else:
            fleet.without_keyring.append(policy.key)
    for key in sorted(secrets):
        try:
            ring = keyring.decode(secrets[key].data.get(DATA_KEY, b""))
        except keyring.UnreadableKeyring as error:
            fleet.unreadable.append(f"the keyring in Secret {key} is left out: {error}")
        else:
            fleet.members.append(Member(*key, ring.owner.name, msgspec.Raw(keyring.encode(ring))))
    return fleet


def keys_from(names: Sequence[str], parse: Callable[[bytes], list[T]], what: str) -> list[T]:
    found = []
    for name in names:
        try:
            found += parse(files.read(name))
        except ExportError as error:
            raise Failure(Exit.BAD_INPUT, f"{name} is not {what}: {error}") from None
    return found


@dataclass(frozen=True, slots=True)
class Export:
    filename: str
    content: Keyring | list[Member]
    source: str | None  # NAMESPACE/NAME

    @classmethod
    def read(cls, filename: str, identity_files: Sequence[str], source: str | None) -> "Export":
        if [filename, *identity_files].count("-") > 1:
            raise Failure(Exit.BAD_INPUT, "only one of the files can be standard input")
        identities = keys_from(identity_files, exports.identities_in, "an identity")
        try:
            content = exports.decode(files.read(filename, exports.MAX_BYTES), identities)
        except exports.Sealed as error:
            raise Failure(Exit.BAD_INPUT, f"cannot decrypt {filename}: {error}") from None
        except ExportError as error:
            raise Failure(Exit.BAD_INPUT, f"{filename} is not an exported keyring: {error}") from None
        if source and isinstance(content, Keyring):
            raise Failure(Exit.BAD_INPUT, f"{filename} holds one keyring, not a fleet's, so leave out --from")
        return cls(filename, content, source)

    def pick(self, default: str | None = None) -> Keyring:
        if isinstance(self.content, Keyring):
            return self.content
        wanted = self.source or default
        found = [member for member in self.content if not wanted or member.is_called(wanted)]
        if len(found) != 1:
            # One owner may have had several workloads, and then only the Secret's name tells them apart.
            names = [
                f"{m.namespace}/{m.secret if wanted and found else m.owner}" for m in found or self.content
            ]
            more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
            called = f" called {wanted}" if wanted else ""
            raise Failure(
                Exit.BAD_INPUT,
                f"{self.filename} holds {len(found) or 'no'} keyrings{called}; "
                f"pick one with --from: {', '.join(names[:_SHOWN])}{more}",
            )
        try:
            return found[0].decode()
        except ExportError as error:
            name = f"{found[0].namespace}/{found[0].secret}"
            raise Failure(
                Exit.BAD_INPUT, f"the keyring {name} in {self.filename} is unusable: {error}"
            ) from None
