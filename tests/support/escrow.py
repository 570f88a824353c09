"""An identity for tests, and what it opens of a guest's etcd."""

import pyrage

from service.keys import escrow
from service.keys.patterns import CANARY_GROUP

IDENTITY, OTHER_IDENTITY = (pyrage.x25519.Identity.generate() for _ in range(2))
RECIPIENT, OTHER_RECIPIENT = (str(each.to_public()) for each in (IDENTITY, OTHER_IDENTITY))


async def sealed_names(guest, identity=IDENTITY):
    """Of the keys that etcd's own bytes give to this identity."""
    stored = await guest.stored(f"{CANARY_GROUP}/escrows")
    copies = map(escrow.parse, stored.values())
    return {key.name for copy in copies for key in escrow.open_keys(copy, [identity]).keys.values()}


def escrowed(status, reason):
    return any((each["type"], each["reason"]) == ("Escrowed", reason) for each in status["conditions"])


def identity_file(folder):
    (folder / "identity.txt").write_text(f"{IDENTITY}\n")
    return folder / "identity.txt"
