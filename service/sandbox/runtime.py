"""The container runtime: turns a container into a local process."""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import anyio

from service.api.arguments import words_of
from service.sandbox import binaries
from service.sandbox.kms import PluginSettings
from service.sandbox.processes import Process, ProcessGroup
from service.sandbox.volumes import Json, outside

_HERE = Path(__file__).parent
_ISOLATE = [sys.executable, "-I", "-S", str(_HERE / "isolate.py")]
# Start-up allocates a lot that it soon drops; collecting less often trades memory for CPU.
GO_SETTINGS = {"GOGC": "800", "GOMEMLIMIT": "1536MiB"}


def apiserver_arguments(container: Json) -> list[str] | None:
    """The flags of a container that runs kube-apiserver, directly or through `sh -c`; None for any other."""
    words = words_of(container)
    if len(words) > 2 and PurePosixPath(words[0]).name in ("sh", "bash"):
        try:
            words = [*shlex.split(words[2]), *words[4:]]
        except ValueError:
            return None
    programs = [PurePosixPath(word).name for word in words]
    if "kube-apiserver" in programs:
        words = words[programs.index("kube-apiserver") + 1 :]
    elif container.get("command") or container["name"] != "kube-apiserver":
        return None
    # Without an etcd it is only dressed as an apiserver, like a benchmark's filler.
    return words if any(word.startswith("--etcd-servers") for word in words) else None


def version_of(image: str) -> str:
    """The minor version that an apiserver's image tag names, or else the latest."""
    found = re.search(r":v(1\.\d+)[^/]*$", image)
    return found[1] if found else binaries.LATEST


async def can_isolate(apiserver: Path, directory: Path) -> bool:
    """Whether user namespaces work here. Some systems allow making one and then refuse its mounts."""
    spec = {"program": str(apiserver), "root": str(directory), "hostname": "probe", "mounts": {}}
    return (await anyio.run_process([*_ISOLATE, json.dumps(spec), "--version"], check=False)).returncode == 0


@dataclass(frozen=True)
class Runtime:
    processes: ProcessGroup
    apiserver: Path
    vault: Path
    isolated: bool

    def run_apiserver(
        self,
        program: Path,
        arguments: Sequence[str],
        env: Mapping[str, str],
        mounts: Mapping[str, str],
        *,
        hostname: str | None,
        scratch: Path,
        log: Path,
    ) -> Process:
        root = Path(tempfile.mkdtemp(prefix="root-", dir=scratch))
        if self.isolated:
            spec = {"program": str(program), "root": str(root), "hostname": hostname, "mounts": mounts}
            command = [*_ISOLATE, json.dumps(spec), *arguments]
        else:
            # The config's bytes must not change, so its sockets are reached through the working directory.
            for inside in sorted(mounts, reverse=True):
                link = root / inside.lstrip("/")
                if not link.exists():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(mounts[inside])
            command = [str(program), *(_map_path(argument, mounts) for argument in arguments)]
        return self.processes.spawn(command, log, env={**GO_SETTINGS, **env}, cwd=root)

    def run_plugin(
        self, settings: PluginSettings, mounts: Mapping[str, str], *, scratch: Path, log: Path
    ) -> tuple[Process, Path]:
        """Also returns the socket. One that is on no volume is out of the apiserver's reach, as in a pod."""
        socket = outside(settings.socket, mounts) or Path(tempfile.mkdtemp(dir=scratch), "unshared.sock")
        socket.unlink(missing_ok=True)
        options = ["--bare-key-id"] if settings.bare_key_id else []
        command = [sys.executable, "-P", str(_HERE / "kms_plugin.py"), *options, str(socket), str(self.vault)]
        return self.processes.spawn([*command, *settings.keys], log, env=os.environ), socket


def _map_path(argument: str, mounts: Mapping[str, str]) -> str:
    name, equals, value = argument.rpartition("=")
    return f"{name}{equals}{outside(value, mounts) or value}"
