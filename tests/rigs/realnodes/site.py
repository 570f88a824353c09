"""The outermost namespaces: a file tree of Debian's, and a switch that joins control planes and nodes.

Its network has no route to the machine's. Each control plane or node takes a number n, and with it the
address 10.87.0.n; a node's pods are in 10.88.n.0/24.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from service.sandbox.errors import SandboxError
from tests.rigs.realnodes.namespaces import Host, make_folder, start_host

VARIABLE = "PLANEKEEPER_NODES"
CURRENT = "current"  # the checkout as it is, beside releases, which go by their commits
GATEWAY = "10.87.0.1"
POD_RANGE = "10.88.0.0/16"

# The site's folder keeps its path inside, so that a path means the same to the caller and to a node.
_SETUP = f"""
site=$1; cd "$site"
mount --bind root root; cd root
mount -t proc proc proc
mount --rbind /dev dev
mount --rbind /sys sys
for folder in $(awk '$3 ~ /^cgroup/ && $2 ~ /^.sys/ {{ print $2 }}' proc/mounts | sort -u); do
  mount -o remount,bind,ro ".$folder"
done
for folder in run tmp; do mount -t tmpfs tmpfs $folder; done
mkdir -p ".$site"; mount --bind "$site" ".$site"
pivot_root . .; umount --lazy /; cd /
echo 1 > /proc/sys/net/ipv4/ip_forward
for each in all default; do echo 0 > /proc/sys/net/ipv4/conf/$each/send_redirects; done
ip link add switch type bridge
ip link set switch address 02:00:00:00:00:01 up
ip address add {GATEWAY}/24 dev switch
"""


@dataclass(frozen=True)
class Site:
    directory: Path
    host: Host

    @classmethod
    @asynccontextmanager
    async def start(cls, directory: Path) -> AsyncIterator["Site"]:
        """`directory` holds the nodes' file tree as `root`. The caller moves into the site's network."""
        make_folder(directory)
        (directory / "root" / directory.relative_to("/")).mkdir(parents=True, exist_ok=True)
        async with start_host(_SETUP, [directory], directory / "logs" / "site") as host:
            (directory / "pid").write_text(str(host.pid))
            host.join_network()
            yield cls(directory, host)

    @classmethod
    def attach(cls) -> "Site":
        """The site that this process was started in."""
        if folder := os.environ.get(VARIABLE):
            host = Host(int(Path(folder, "pid").read_text()))
            if Path(f"/proc/{host.pid}/ns/net").samefile("/proc/self/ns/net"):
                return cls(Path(folder), host)
        raise SandboxError("This needs real nodes. Run it through `make test-node`.")

    def program(self, name: str) -> Path:
        return self.directory / "root" / "usr" / "local" / "bin" / name

    def source(self, version: str) -> Path:
        return self.directory / "sources" / version

    def releases(self) -> list[str]:
        """The commits whose images were built too."""
        return sorted(each.stem for each in (self.directory / "sources").glob("*.tar"))

    def claim_number(self) -> int:
        """One that no other process in the site has or had."""
        for number in range(2, 255):
            with suppress(FileExistsError):
                (self.directory / "numbers" / str(number)).mkdir(parents=True)
                return number
        raise SandboxError("The site has no address left. Start it again.")


def address_of(number: int) -> str:
    return f"10.87.0.{number}"


def pod_range_of(number: int) -> str:
    return f"10.88.{number}.0/24"
