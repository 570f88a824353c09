"""Writes straight to etcd, which is some twenty times as fast as creating objects through an apiserver."""

from collections.abc import Iterable

from service.sandbox.etcd import Etcd
from service.sandbox.pki import encode

# Within etcd's default limits on one transaction.
_MAX_OPERATIONS = 128
_MAX_BYTES = 1 << 19


async def put_all(etcd: Etcd, pairs: Iterable[tuple[str, bytes]]) -> None:
    batch, size = [], 0
    for key, value in pairs:
        batch.append({"request_put": {"key": encode(key.encode()), "value": encode(value)}})
        size += len(value)
        if len(batch) == _MAX_OPERATIONS or size > _MAX_BYTES:
            await etcd.call("kv/txn", {"success": batch})
            batch, size = [], 0
    await etcd.call("kv/txn", {"success": batch})


async def delete_all(etcd: Etcd, keys: Iterable[str]) -> None:
    deletions = [{"request_delete_range": {"key": encode(key.encode())}} for key in keys]
    for start in range(0, len(deletions), _MAX_OPERATIONS):
        await etcd.call("kv/txn", {"success": deletions[start : start + _MAX_OPERATIONS]})
