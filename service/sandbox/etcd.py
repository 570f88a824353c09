"""An etcd process, and direct access to what it stores."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import anyio

from service.sandbox import binaries
from service.sandbox.errors import SandboxError
from service.sandbox.network import free_port
from service.sandbox.pki import encode
from service.sandbox.processes import Process, ProcessGroup


class Etcd:
    def __init__(self, url: str, process: Process, http: aiohttp.ClientSession) -> None:
        self.url = url
        self.process = process
        self._http = http

    @classmethod
    async def start(
        cls,
        processes: ProcessGroup,
        http: aiohttp.ClientSession,
        directory: Path,
        address: str,
        flags: Sequence[str] = (),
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
            "--unsafe-no-fsync",
            "--logger=zap",
            "--log-level=warn",
            *flags,
        ]
        etcd = cls(url, processes.spawn(command, directory / "etcd.log", env={"GOGC": "200"}), http)
        await etcd.process.until(etcd._answers)
        return etcd

    async def read(self, prefix: str) -> dict[str, bytes]:
        """Every key under `prefix` with its stored bytes, as of one revision."""
        stored: dict[str, bytes] = {}
        request: dict[str, Any] = {**_span(prefix), "limit": 1000}
        while True:
            page = await self.call("kv/range", request)
            for pair in page.get("kvs", []):
                key = base64.b64decode(pair["key"])
                stored[key.decode()] = base64.b64decode(pair.get("value", ""))
            if not page.get("more"):
                return stored
            request = {"revision": page["header"]["revision"], **request, "key": encode(key + b"\0")}

    async def put(self, key: str, value: bytes) -> None:
        await self.call("kv/put", {"key": encode(key.encode()), "value": encode(value)})

    async def replace(self, prefix: str, stored: Mapping[str, bytes]) -> None:
        """Make `stored` the only keys under `prefix`."""
        await self.call("kv/deleterange", _span(prefix))
        for key, value in stored.items():
            await self.put(key, value)

    async def compact(self) -> None:
        """Drop all history, so that older watches and list continuations get 410."""
        # The write makes even a token for the very latest revision too old.
        written = await self.call("kv/put", {"key": encode(b"/sandbox/compacted")})
        await self.call("kv/compaction", {"revision": written["header"]["revision"], "physical": True})

    async def ctl(self, *arguments: str) -> str:
        """Run etcdctl against this etcd and return what it prints."""
        etcdctl = (await binaries.ensure("etcdctl"))["etcdctl"]
        done = await anyio.run_process([etcdctl, f"--endpoints={self.url}", *arguments], env={}, check=False)
        if done.returncode:
            raise SandboxError(f"etcdctl {' '.join(arguments)} failed: {done.stderr.decode().strip()}")
        return done.stdout.decode()

    async def call(self, method: str, request: Mapping[str, Any]) -> dict[str, Any]:
        """Call etcd's JSON gateway."""
        async with self._http.post(f"{self.url}/v3/{method}", json=request) as response:
            if response.status != 200:
                raise SandboxError(f"etcd at {self.url} refused {method}: {await response.text()}")
            reply: dict[str, Any] = await response.json(content_type=None)
            return reply

    async def _answers(self) -> bool:
        try:
            await self.call("kv/range", {"key": encode(b"/")})
        except (aiohttp.ClientError, TimeoutError, SandboxError):
            return False
        return True


def _span(prefix: str) -> dict[str, str]:
    start = prefix.encode()
    return {"key": encode(start), "range_end": encode(start[:-1] + bytes([start[-1] + 1]))}
