"""Snapshots that a real etcd wrote, with no apiserver."""

import os

import msgspec

from service.keys import age, escrow
from service.keys.patterns import CANARY_GROUP
from service.sandbox.etcd import Etcd
from service.sandbox.network import loopback_range
from service.sandbox.processes import ProcessGroup
from tests.support.escrow import IDENTITY

COPY = f"{CANARY_GROUP}/escrows/keys"


async def snapshot_of(home, *rounds):
    """Each round maps paths to values, or to None for a deletion."""
    with ProcessGroup.open() as processes, loopback_range() as addresses:
        etcd = await Etcd.start(processes, home, next(addresses))
        for values in rounds:
            await etcd.put_all((path, value) for path, value in values.items() if value is not None)
            await etcd.delete_all(path for path, value in values.items() if value is None)
        saved = await etcd.save_snapshot(home / f"{os.urandom(4).hex()}.db")
        await etcd.process.stop()
    return saved


def stored_copy(*keys, identity=IDENTITY):
    def sealed(key):
        if key.kms:
            return escrow.SealedKey("kms", key.name, key.kms.api_version)
        content = msgspec.json.encode(escrow.Content("", key.secret))
        return escrow.SealedKey(key.provider, key.name, sealed=age.seal(content, [identity.to_public()]))

    return msgspec.json.encode({"spec": escrow.Copy({key.id: sealed(key) for key in keys})})
