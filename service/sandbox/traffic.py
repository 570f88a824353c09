"""A client that reads and writes through every serving replica, and remembers what was acknowledged."""

import base64
import random
import re
import secrets
from collections.abc import Iterable

import anyio

from service.api.meta import Secret
from service.kube.errors import ApiError, KubeError
from service.kube.resources import SECRETS
from service.sandbox.guest import Guest, Server

NAMESPACE = "default"
_NO_KEY = re.compile("no matching|identity transformer")


class Traffic:
    """Terminating replicas are used too: they are the ones that a careless rotation leaves behind."""

    def __init__(self, guest: Guest) -> None:
        self.reads = self.writes = 0
        self.failed_reads: list[str] = []  # through a replica that was not exiting
        self.keyless_reads: list[str] = []  # those of them that failed for want of a key
        self.wrong_values: list[str] = []
        self._guest = guest
        self._acknowledged: dict[str, bytes] = {}
        self._in_doubt: dict[str, set[bytes]] = {}  # writes with no answer, which may have taken effect
        self._busy: list[str] = []

    def __len__(self) -> int:
        return len(self._acknowledged)

    async def seed(self, count: int) -> None:
        """Makes `count` Secrets. `run` writes only a tenth of them, so the rest are left to the sweep."""
        names = [f"secret-{number}" for number in range(len(self), len(self) + count)]

        async def create(share: Iterable[str]) -> None:
            for name in share:
                value = secrets.token_bytes(64)
                await self._guest.client.create(
                    SECRETS, NAMESPACE, {"metadata": {"name": name}, "data": {"value": value}}
                )
                self._acknowledged[name] = value

        async with anyio.create_task_group() as tasks:
            for worker in range(8):
                tasks.start_soon(create, names[worker::8])
        self._busy += names[::10]

    async def run(self, interval: float = 0.1) -> None:
        """Until cancelled: writes through each replica in turn, and reads that back through all of them."""
        while True:
            for writer in self._guest.servers():
                name = random.choice(self._busy)
                await self.write(writer, name)
                for reader in self._guest.servers():
                    await self.read(reader, name)
                await self.read(writer, random.choice(list(self._acknowledged)))
            await anyio.sleep(interval)

    async def write(self, server: Server, name: str) -> None:
        value = secrets.token_bytes(64)
        self._in_doubt.setdefault(name, set()).add(value)
        with anyio.move_on_after(10):
            try:
                body = {"data": {"value": base64.b64encode(value).decode()}}
                await server.client.patch(SECRETS, NAMESPACE, name, body)
            except KubeError:
                return
            self._in_doubt[name].discard(value)
            self._acknowledged[name] = value
            self.writes += 1

    async def read(self, server: Server, name: str) -> bool:
        """Whether it gave the value that was last acknowledged, or one in doubt."""
        self.reads += 1
        try:
            value = (await server.client.get(SECRETS, NAMESPACE, name, Secret)).data.get("value")
        except KubeError as error:
            failure = f"{name} through {server.pod_name}: {error}"
            keyless = isinstance(error, ApiError) and bool(_NO_KEY.search(error.cause))
            self.keyless_reads += [failure] if keyless else []
            self.failed_reads += [failure] if keyless or not server.exiting else []
            return False
        if value != self._acknowledged[name] and value not in self._in_doubt.get(name, ()):
            self.wrong_values.append(f"{name} through {server.pod_name}")
            return False
        return True

    async def unreadable(self) -> list[str]:
        """Reads every Secret through every replica. Call it while `run` is not writing."""
        return [name for name in self._acknowledged if not await self._is_readable(name)]

    async def _is_readable(self, name: str) -> bool:
        """A replica may stay listed for a while after it has exited, so a read fails only as in `run`."""
        faults = len(self.failed_reads), len(self.wrong_values)
        answers = [await self.read(server, name) for server in self._guest.servers()]
        return any(answers) and faults == (len(self.failed_reads), len(self.wrong_values))
