"""Finds the keyring that a target stands for."""

from service.api.meta import Object
from service.keys.keyring import Keyring
from service.kube.resources import (
    ENCRYPTION_POLICIES,
    HOSTED_CONTROL_PLANES,
)
from service.operations.errors import Impossible
from service.operations.targets import Target
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import KeyringStore
from service.reconcilers.hostedcontrolplane.subject import API_SERVER


async def workload_of(reader: Reader, target: Target) -> tuple[str, str]:
    """Its kind and name. It need not exist: a keyring outlives its workload, and may be restored first."""
    if target.resource == ENCRYPTION_POLICIES:
        spec = (await target.policy(reader)).spec.api_server
        return spec.kind, spec.name
    if target.resource == HOSTED_CONTROL_PLANES:
        await target.read(reader, Object)
        return API_SERVER.kind, API_SERVER.name
    return target.resource.kind, target.name


async def keyring_of(reader: Reader, target: Target) -> KeyringStore:
    return await KeyringStore.read(reader, *await workload_of(reader, target))


def required(store: KeyringStore, target: Target) -> Keyring:
    if store.ring is None:
        raise Impossible(f"{target} has no keyring: there is no Secret {store.namespace}/{store.name}")
    return store.ring
