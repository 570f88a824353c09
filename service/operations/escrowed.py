"""Takes a backup out of a sealed copy, from a snapshot or from the guest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from service.census.stored import StoredKey
from service.keys import age, unsealing
from service.keys.escrow import Copy
from service.keys.key import Key, Kms
from service.keys.keyring import Keyring, Owner
from service.kube.resources import ENCRYPTION_POLICIES, HOSTED_CONTROL_PLANES
from service.operations import unready
from service.operations.backups import Backup, with_home
from service.operations.destinations import Destination
from service.operations.errors import BadInput, Impossible


@dataclass(frozen=True, slots=True)
class Escrowed:
    origin: str  # where the copy is, in words
    copy: Copy | None  # None: each guest is asked for its own
    identities: Sequence[age.Identity]
    endpoints: Mapping[str, str]  # by the name of a KMS key
    unsealed: Mapping[StoredKey, str] = field(default_factory=dict)  # keys that the snapshot needs besides

    async def backup_for(self, destination: Destination | None) -> Backup:
        if self.copy is not None:
            copy, witness = self.copy, ""
        elif destination:
            copy, witness = await unready.sealed_copy(destination)
        else:
            raise BadInput("--from-guest needs the name of a policy")
        ring = (await destination.store()).ring if destination else None
        try:
            opened = unsealing.unseal(
                copy,
                self.identities,
                _owner(destination, ring),
                datetime.now(UTC).replace(microsecond=0),
                self._known(destination, ring),
            )
        except unsealing.Unusable as error:
            raise Impossible(f"the sealed copy in {self.origin} cannot be used: {error}") from None
        # The namespace can only make an import refuse: a keyring never gets its home from a backup.
        backup = with_home(opened.backup, copy.namespace) if copy.namespace else opened.backup
        held = {StoredKey(key.provider, key.name) for key in ring.keys.values()} if ring else set()
        left_out = (*opened.left_out, *(why for key, why in self.unsealed.items() if key not in held))
        return Backup(backup, self.origin, sealed=True, left_out=left_out, witness=witness)

    def _known(self, destination: Destination | None, ring: Keyring | None) -> list[Key]:
        owner = destination and destination.owner
        if self.endpoints and owner and owner.kind == HOSTED_CONTROL_PLANES.kind:
            raise BadInput("--kms is not for a HostedControlPlane; name the key as activeKey or backupKey")
        given = (Key("kms", name, kms=Kms(endpoint)) for name, endpoint in self.endpoints.items())
        return [*(ring.keys.values() if ring else ()), *(destination.kms_keys if destination else ()), *given]


def _owner(destination: Destination | None, ring: Keyring | None) -> Owner:
    """Where there is none yet, the policy that comes for the workload takes the keyring over."""
    if destination and destination.owner:
        return destination.owner
    return (
        ring.owner if ring else Owner(ENCRYPTION_POLICIES.kind, destination.workload if destination else "-")
    )
