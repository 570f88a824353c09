"""A machine on the site's switch, with its own address, hostname, processes and writable folders."""

import platform
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.rigs.realnodes.namespaces import OwnedHost, make_folder, start_host
from tests.rigs.realnodes.site import GATEWAY, Site, address_of, pod_range_of

OWN_FOLDERS = ("/etc/cni", "/etc/kubernetes", "/var/lib")
# Image layers are many small files, which memory takes and drops far faster than a disk. overlayfs needs
# extended attributes, which tmpfs has for unprivileged users from Linux 6.6.
_IN_MEMORY = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 6)

# The kubelet's and containerd's mounts have to reach the containers, hence shared.
_SETUP = f"""
mount -t proc proc /proc
for folder in {" ".join(OWN_FOLDERS)}; do mount --bind "$1$folder" $folder; done
for folder in /run {"/var/lib" * _IN_MEMORY}; do mount -t tmpfs -o mode=755 tmpfs $folder; done
mount --bind "$3" /var/log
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
    async def start(cls, site: Site, name: str, number: int | None = None) -> AsyncIterator["Machine"]:
        """With the number of one that was powered off, it has that one's address and /etc/kubernetes."""
        number = number or site.claim_number()
        directory = site.directory / "machines" / str(number)
        for folder in OWN_FOLDERS:
            make_folder(directory / folder.lstrip("/"))
        logs = site.directory / "logs" / name
        async with start_host(
            _SETUP, [directory, name, make_folder(logs / "var-log")], logs, within=site.host
        ) as host:
            address, pods, link = address_of(number), pod_range_of(number), f"machine{number}"
            outside = (
                f"link delete {link} 2>/dev/null || true",  # the kernel removes the last one only by and by
                f"link add {link} type veth peer name eth0 netns {_pid_in_site(host)}",
                f"link set {link} master switch up",
                f"route replace {pods} via {address}",
            )
            inside = (
                f"address add {address}/24 dev eth0",
                f"link set eth0 address 02:00:00:00:00:{number:02x} up",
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

    def outside(self, path: str) -> Path:
        """Where a file of /etc/cni or /etc/kubernetes lies, also while the machine is off."""
        return self.directory / path.lstrip("/")

    def write(self, path: str, content: bytes) -> str:
        """Put a file in /etc/cni or /etc/kubernetes. Only root and the nodes' user can reach it."""
        outside = self.outside(path)
        make_folder(outside.parent)
        outside.write_bytes(content)
        return path


def _pid_in_site(host: OwnedHost) -> str:
    lines = Path(f"/proc/{host.pid}/status").read_text().splitlines()
    return next(line for line in lines if line.startswith("NSpid:")).split()[-2]
