"""The Secret that holds a workload's keyring. It has no ownerReference: nothing may ever collect it."""

from dataclasses import dataclass, field

from service.api.blockers import Blocked, Reason
from service.api.meta import MANAGED_BY, MODE_LABEL, Object, Secret
from service.api.policy import STATIC_POD
from service.keys import keyring_format
from service.keys.keyring import Keyring, Owner, workload_slug
from service.kube.client import Client
from service.kube.resources import ENCRYPTION_POLICIES, HOSTED_CONTROL_PLANES, SECRETS
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.seals import Seals, without_nulls
from service.workloads.copies import WITHOUT_LAST_APPLIED
from service.workloads.seals import outline_of

DATA_KEY = "keyring.json"
KEYRING_LABEL = "planekeeper.io/keyring"


def keyring_name(kind: str, name: str) -> str:
    return f"planekeeper-keyring-{workload_slug(kind, name)}"


@dataclass(slots=True)
class KeyringStore:
    client: Client
    namespace: str
    name: str
    ring: Keyring | None = None
    version: str = ""
    seals: Seals = field(default_factory=Seals)

    @classmethod
    async def read(cls, reader: Reader, kind: str, workload: str) -> "KeyringStore":
        store = cls(reader.client, reader.namespace, keyring_name(kind, workload), seals=reader.seals)
        if secret := await reader.find(SECRETS, store.name, Secret):
            store.version = secret.metadata.resource_version
            try:
                store.ring = keyring_format.decode(secret.data.get(DATA_KEY, b""))
            except keyring_format.UnreadableKeyring as error:
                message = f"The keyring in Secret {store.name} is left untouched: {error}"
                raise Blocked(Reason.KEYRING_UNREADABLE, message) from None
        return store

    async def write(self, ring: Keyring) -> None:
        """Raises `Conflict` if anyone else has written it since it was read.

        Raises `UnreadableKeyring` in place of storing one, as everything would stop there for good.
        """
        keyring_format.decode(encoded := keyring_format.encode(ring))
        data = await self.seals.sealed(self.client, self.namespace, self.name, {DATA_KEY: encoded})
        if self.version:
            body = {"metadata": WITHOUT_LAST_APPLIED, "data": data}  # a restore leaves every key there
            written = await self.client.patch(
                SECRETS, self.namespace, self.name, body, if_version=self.version
            )
        else:
            metadata = {"name": self.name, "labels": MANAGED_BY | {KEYRING_LABEL: "true"}}
            body = {"metadata": metadata, "data": without_nulls(data)}
            written = await self.client.create(SECRETS, self.namespace, body)
        self.ring, self.version = ring, written["metadata"]["resourceVersion"]


async def names_in_keyring(reader: Reader, kind: str, workload: str) -> KeyringStore:
    """The keys may lack their bytes. In return it writes nothing, and needs no agent."""
    name = keyring_name(kind, workload)
    secret = await reader.client.find(SECRETS, reader.namespace, name, Secret) if kind == STATIC_POD else None
    if outline := secret and outline_of(secret):
        return KeyringStore(reader.client, reader.namespace, name, outline)
    return await KeyringStore.read(reader, kind, workload)


async def still_claims(reader: Reader, owner: Owner, kind: str, workload: str) -> bool:
    """Whether the object that a keyring names as its owner exists and still wants the workload."""
    if owner.kind == HOSTED_CONTROL_PLANES.kind:
        plane = await reader.find(HOSTED_CONTROL_PLANES, owner.name, Object)
        return plane is not None and plane.metadata.labels.get(MODE_LABEL) == "manage"
    policy = await reader.find(ENCRYPTION_POLICIES, owner.name, dict)
    named = policy["spec"]["apiServer"] if policy else {}
    return (named.get("kind"), named.get("name")) == (kind, workload)
