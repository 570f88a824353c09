"""An etcd process, and direct access to what it stores."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio

from service.etcd.client import connect, range_end
from service.etcd.values import Access, EtcdError
from service.sandbox import binaries
from service.sandbox.errors import SandboxError
from service.sandbox.network import free_port
from service.sandbox.processes import Process, ProcessGroup

QUICK_AND_QUIET = ("--unsafe-no-fsync", "--logger=zap", "--log-level=warn")
# Within etcd's default limits on one transaction.
_MAX_OPERATIONS = 128
_MAX_BYTES = 1 << 19


class Etcd:
    def __init__(self, url: str, process: Process) -> None:
        self.url = url
        self.process = process

    @classmethod
    async def start(
        cls, processes: ProcessGroup, directory: Path, address: str, flags: Sequence[str] = ()
    ) -> "Etcd":
        url, peer = f"http://{address}:{free_port(address)}", f"http://{address}:0"
        command: list[str | Path] = [
            (await binaries.ensure("etcd"))["etcd"],
            f"--data-dir={directory / 'etcd'}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            # A lone member waits out one election before it serves.
            "--heartbeat-interval=50",
            "--election-timeout=250",
            *QUICK_AND_QUIET,
            *flags,
        ]
        etcd = Etcd(url, processes.spawn(command, directory / "etcd.log", env={"GOGC": "200"}))
        await etcd.process.until(lambda: answers(etcd.access))
        return etcd

    @property
    def access(self) -> Access:
        return Access((self.url,))

    @property
    def running(self) -> bool:
        return self.process.running

    def apiserver_files(self) -> dict[str, bytes]:
        """What an apiserver needs to connect, by the name of the flag that takes it."""
        return {}

    async def read(self, prefix: str) -> dict[str, bytes]:
        """Every key under `prefix` with its stored bytes, as of one revision."""
        async with connect(self.access) as client:
            return {stored.key.decode(): stored.value async for stored in client.scan(prefix)}

    async def put(self, key: str, value: bytes) -> None:
        await self.put_all([(key, value)])

    async def put_all(self, pairs: Iterable[tuple[str, bytes]]) -> None:
        """Some twenty times as fast as creating objects through an apiserver."""
        await self._write(
            ({"request_put": {"key": key.encode(), "value": value}}, len(value)) for key, value in pairs
        )

    async def delete_all(self, keys: Iterable[str]) -> None:
        await self._write(({"request_delete_range": {"key": key.encode()}}, 0) for key in keys)

    async def replace(self, prefix: str, stored: Mapping[str, bytes]) -> None:
        """Make `stored` the only keys under `prefix`."""
        async with connect(self.access) as client:
            await client.call("DeleteRange", key=prefix.encode(), range_end=range_end(prefix.encode()))
        await self.put_all(stored.items())

    async def compact(self, *, write: bool = True) -> None:
        """Drop all history, so that older watches and list continuations get 410.

        The write makes even a token for the very latest revision too old. A full etcd refuses it.
        """
        if write:
            await self.put("/sandbox/compacted", b"")
        async with connect(self.access) as client:
            revision = (await client.call("Range", key=b"/")).header.revision
            await client.call("Compact", revision=revision, physical=True)

    async def save_snapshot(self, path: Path) -> Path:
        await self.ctl("snapshot", "save", str(path))
        return path

    async def ctl(self, *arguments: str) -> str:
        """Run etcdctl against this etcd and return what it prints."""
        etcdctl = (await binaries.ensure("etcdctl"))["etcdctl"]
        done = await anyio.run_process([etcdctl, *arguments], env=self.ctl_environment(), check=False)
        if done.returncode:
            raise SandboxError(f"etcdctl {' '.join(arguments[:2])} failed: {done.stderr.decode().strip()}")
        return done.stdout.decode()

    def ctl_environment(self) -> dict[str, str]:
        return {"ETCDCTL_ENDPOINTS": self.url}

    async def _write(self, operations: Iterable[tuple[dict[str, Any], int]]) -> None:
        async with connect(self.access) as client:
            batch, size = list[dict[str, Any]](), 0
            for operation, length in operations:
                if batch and (len(batch) == _MAX_OPERATIONS or size + length > _MAX_BYTES):
                    await client.call("Txn", success=batch)
                    batch, size = [], 0
                batch.append(operation)
                size += length
            if batch:
                await client.call("Txn", success=batch)


async def answers(access: Access) -> bool:
    try:
        async with connect(access):
            return True
    except EtcdError:
        return False
