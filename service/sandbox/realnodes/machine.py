"""A machine on the site's switch, with its own address, hostname, processes and writable folders."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from service.sandbox.realnodes.namespaces import OwnedHost, make_folder, start_host
from service.sandbox.realnodes.site import GATEWAY, Site, address_of, pod_range_of

OWN_FOLDERS = ("/etc/cni", "/etc/kubernetes", "/var/lib", "/var/log")

# The kubelet's and containerd's mounts have to reach the containers, hence shared.
_SETUP = f"""
mount -t proc proc /proc
mount -t tmpfs -o mode=755 tmpfs /run
for folder in {" ".join(OWN_FOLDERS)}; do mount --bind "$1$folder" $folder; done
mount --make-rshared /
hostname "$2"
echo 1 > /proc/sys/net/ipv4/ip_forward
"""


@dataclass(frozen=True)
class Machine:
    name: str
    number: int
    directory: Path
    host: OwnedHost

    @classmethod
    @asynccontextmanager
    async def start(cls, site: Site, name: str) -> AsyncIterator["Machine"]:
        number = site.claim_number()
        directory = site.directory / "machines" / str(number)
        for folder in OWN_FOLDERS:
            make_folder(directory / folder.lstrip("/"))
        logs = site.directory / "logs" / name
        async with start_host(_SETUP, [directory, name], logs, within=site.host) as host:
            address, pods, link = address_of(number), pod_range_of(number), f"machine{number}"
            outside = (
                f"link add {link} type veth peer name eth0 netns {_pid_in_site(host)}",
                f"link set {link} master switch up",
                f"route add {pods} via {address}",
            )
            inside = (
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                f"route add default via {GATEWAY}",
                # Or packets for a pod that is gone would circle between here and the gateway.
                f"route add unreachable {pods} metric 9999",
            )
            for where, steps in ((site.host, outside), (host, inside)):
                await where.run("sh", "-ec", "\n".join(f"ip {step}" for step in steps))
            yield cls(name, number, directory, host)

    @property
    def address(self) -> str:
        return address_of(self.number)

    def file(self, path: str) -> Path:
        """Where the caller finds `path`, which lies in one of OWN_FOLDERS."""
        return self.directory / path.lstrip("/")

    def write(self, path: str, content: bytes) -> str:
        """Anyone may read it who can enter the site's folder, which only root and the nodes' user can."""
        make_folder(self.file(path).parent)
        self.file(path).write_bytes(content)
        return path


def _pid_in_site(host: OwnedHost) -> str:
    lines = Path(f"/proc/{host.pid}/status").read_text().splitlines()
    return next(line for line in lines if line.startswith("NSpid:")).split()[-2]
