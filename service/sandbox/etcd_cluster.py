"""An etcd as people run it: several members, TLS, and users."""

import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from service.etcd.client import connect
from service.etcd.values import Access
from service.sandbox import binaries
from service.sandbox.etcd import QUICK_AND_QUIET, Etcd, answers
from service.sandbox.network import free_port
from service.sandbox.pki import Authority, write_private
from service.sandbox.processes import Process, ProcessGroup

SERVER_NAME = "etcd.sandbox"  # in each member's certificate, beside its address and 127.0.0.1


@dataclass
class Member:
    name: str
    address: str
    port: int
    peer_url: str
    data: Path
    advertised: str = ""  # its client URL in the member list, if that is not `url`
    process: Process | None = None

    @property
    def url(self) -> str:
        return f"https://{self.address}:{self.port}"

    @property
    def running(self) -> bool:
        return bool(self.process and self.process.running)

    async def stop(self) -> None:
        if self.process:
            await self.process.stop()


class EtcdCluster(Etcd):
    """Its own methods act as root. Without `client_certificates` no apiserver can log in."""

    def __init__(
        self,
        processes: ProcessGroup,
        directory: Path,
        addresses: Sequence[str],
        flags: Sequence[str] = (),
        *,
        client_certificates: bool = True,
    ) -> None:
        self.members = [
            Member(
                f"etcd-{n}",
                at,
                free_port(at, 2379),
                f"http://{at}:{free_port(at, 2380)}",
                directory / f"data-{n}",
            )
            for n, at in enumerate(addresses)
        ]
        self.urls = tuple(member.url for member in self.members)
        self.url = ",".join(self.urls)
        self.authority = Authority("etcd-ca")
        self._processes = processes
        self._directory = directory
        self._flags = flags
        self._client_certificates = client_certificates
        self._root = self._login("root", None if client_certificates else secrets.token_hex(12))
        serving = self.authority.server(SERVER_NAME, "127.0.0.1", *addresses)
        files = {"server.crt": serving.certificate, "server.key": serving.key, **secret_data(self._root)}
        for name, content in files.items():
            write_private(directory / name, content)

    @property
    def access(self) -> Access:
        return self._root

    @property
    def running(self) -> bool:
        return any(member.running for member in self.members)

    def apiserver_files(self) -> dict[str, bytes]:
        root = secret_data(self._root)
        return {
            "etcd-cafile": root["ca.crt"],
            "etcd-certfile": root["tls.crt"],
            "etcd-keyfile": root["tls.key"],
        }

    def ctl_environment(self) -> dict[str, str]:
        """For one running member, since a snapshot must be asked of exactly one."""
        home, root = self._directory, self._root
        login = (
            {"USER": f"root:{root.password}"}
            if root.password
            else {"CERT": home / "tls.crt", "KEY": home / "tls.key"}
        )
        member = next((each for each in self.members if each.running), self.members[0])
        settings = {"ENDPOINTS": member.url, "CACERT": home / "ca.crt", "DIAL_TIMEOUT": "30s", **login}
        return {f"ETCDCTL_{name}": str(value) for name, value in settings.items()}

    async def create(self) -> None:
        await self.start_members()
        await self.ctl(
            "user",
            "add",
            *([f"root:{self._root.password}"] if self._root.password else ["root", "--no-password"]),
        )
        await self.ctl("user", "grant-role", "root", "root")
        await self.ctl("auth", "enable")

    async def add_user(self, name: str, *, password: str | None = None, reads: str | None = None) -> Access:
        """With `reads`, it may only read under that prefix. Otherwise it has the root role."""
        await self.ctl("user", "add", *([f"{name}:{password}"] if password else [name, "--no-password"]))
        if reads:
            await self.ctl("role", "add", name)
            await self.ctl("role", "grant-permission", name, "read", reads, "--prefix")
        await self.ctl("user", "grant-role", name, name if reads else "root")
        return self._login(name, password)

    async def leader(self) -> Member:
        async with connect(self.access) as client:
            leader = (await client.call("Status")).leader
            name = next(each.name for each in (await client.call("MemberList")).members if each.id == leader)
        return next(member for member in self.members if member.name == name)

    async def start_members(self) -> None:
        """Those that are not running. Returns when every member serves."""
        program, home = (await binaries.ensure("etcd"))["etcd"], self._directory
        for member in self.members:
            if member.running:
                continue
            flags = [
                *self._identity(member),
                f"--listen-peer-urls={member.peer_url}",
                f"--listen-client-urls={member.url}",
                f"--advertise-client-urls={member.advertised or member.url}",
                f"--cert-file={home / 'server.crt'}",
                f"--key-file={home / 'server.key'}",
                *(["--client-cert-auth", f"--trusted-ca-file={home / 'ca.crt'}"] * self._client_certificates),
                "--enable-grpc-gateway=false",
                "--bcrypt-cost=4",
                *QUICK_AND_QUIET,
                *self._flags,
            ]
            member.process = self._processes.spawn([program, *flags], home / f"{member.name}.log")
        for member in self.members:
            assert member.process
            await member.process.until(partial(answers, replace(self._root, endpoints=(member.url,))))

    async def stop(self) -> None:
        for member in self.members:
            await member.stop()

    async def restore_snapshot(self, path: Path) -> None:
        """Replace every member's data by `etcdctl snapshot restore`. Stop the apiservers first."""
        await self.stop()
        for member in self.members:
            shutil.rmtree(member.data)
            await self.ctl("snapshot", "restore", str(path), *self._identity(member))
        await self.start_members()

    def _identity(self, member: Member) -> list[str]:
        return [
            f"--name={member.name}",
            f"--data-dir={member.data}",
            f"--initial-advertise-peer-urls={member.peer_url}",
            f"--initial-cluster={','.join(f'{each.name}={each.peer_url}' for each in self.members)}",
        ]

    def _login(self, name: str, password: str | None) -> Access:
        access = Access(
            self.urls, self.authority.certificate, username=name if password else None, password=password
        )
        if not self._client_certificates:
            return access
        # Where TLS asks for a certificate, a user with a password shows one with an unknown name.
        pair = self.authority.client("nobody" if password else name)
        return replace(access, cert=pair.certificate, key=pair.key)


def secret_data(access: Access) -> dict[str, bytes]:
    """For the Secret that spec.datastore.secretName names."""
    login = {"username": (access.username or "").encode(), "password": (access.password or "").encode()}
    data = {"ca.crt": access.ca, "tls.crt": access.cert, "tls.key": access.key, **login}
    return {name: value for name, value in data.items() if value}
