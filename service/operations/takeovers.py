"""Which guests of a fleet may be taken over together: those that nothing else is seen to own or serve."""

from collections.abc import Mapping
from contextlib import suppress

from service.api.blockers import Reason
from service.api.meta import ObjectKey, Secret
from service.api.policy import EncryptionPolicy
from service.keys import keyring_format
from service.kube.client import Client
from service.kube.resources import SECRETS
from service.reconcilers.encryption.store import DATA_KEY, KEYRING_LABEL, keyring_name
from service.workloads.seals import outline_of

REASONS = (Reason.KEYRING_MOVED, Reason.GUEST_CLAIMED)


async def guests_by_keyring(client: Client) -> dict[ObjectKey, str]:
    """Of every namespace, whatever the selection: a clone's original is seldom in it."""
    guests = {}
    async for secret in client.each(SECRETS, None, Secret, labels=f"{KEYRING_LABEL}=true"):
        with suppress(keyring_format.UnreadableKeyring):
            guests[secret.key] = (
                outline_of(secret) or keyring_format.decode(secret.data.get(DATA_KEY, b""))
            ).guest
    return guests


def objection(policy: EncryptionPolicy, guests: Mapping[ObjectKey, str]) -> str | None:
    """Why someone has to look at this very case."""
    server, status = policy.spec.api_server, policy.status
    # WrongCluster has the same token as the two that are meant.
    for blocker in status.blockers:
        if blocker.reason in (Reason.WRONG_CLUSTER, Reason.GHOST_APISERVER):
            return blocker.message
    own = ObjectKey(policy.key.namespace, keyring_name(server.kind, server.name))
    if not (guest := guests.get(own)):
        return "its keyring names no guest, so nothing shows that it is the only one for it"
    rivals = (secret for secret, its in guests.items() if its == guest and secret != own)
    return next((f"Secret {secret} is a keyring of the same guest" for secret in rivals), None)
