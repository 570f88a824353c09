"""Sets of Linux namespaces that belong to an unprivileged user, and running programs in them.

The machine's root writes the id maps, as newuidmap would. Every program in them runs as FIRST_ID or one
of the ids after it, none of which has an account or any power on the machine.
"""

import ctypes
import os
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import anyio.abc

from service.sandbox.errors import SandboxError
from service.sandbox.processes import START_TIMEOUT, Process, ProcessGroup
from tests.rigs.realnodes.commands import run

FIRST_ID = 700_000_000  # above the ranges that useradd hands out
ID_COUNT = 65536
ENV = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp"}

_KINDS = ("--mount", "--net", "--pid", "--uts", "--ipc")
_UNPRIVILEGED: dict[str, Any] = {"user": FIRST_ID, "group": FIRST_ID, "extra_groups": [], "cwd": "/"}
_CLONE_NEWNET = 0x40000000

# The first process waits for its id maps, runs the set-up, and then lives until its stdin closes. The kernel
# closes that even if the owner is killed, and ends every other process of the pid namespace with it.
_FIRST_PROCESS = 'echo; read _ && exec sh -ec "$0" sh "$@"'
_STAY = """
for folder in kernel vm fs; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
ip link set lo up
echo
exec catatonit -- sh -c 'read _'
"""


class KernelRefuses(SandboxError):
    """This kernel gives an unprivileged user no namespaces."""


def check_machine() -> None:
    if missing := [name for name in ("apt-get", "dpkg-deb", "nsenter", "unshare") if not shutil.which(name)]:
        raise SandboxError(f"Real nodes need Debian or Ubuntu, and this machine lacks {', '.join(missing)}.")
    if os.geteuid():
        raise SandboxError(
            f"Run this as root, which alone may give {ID_COUNT} user ids to a namespace. "
            "The nodes themselves run unprivileged."
        )
    probe = ["unshare", "--user", "--map-root-user", *_KINDS, "--fork", "--mount-proc", "true"]
    try:
        done = subprocess.run(probe, capture_output=True, text=True, env=ENV, **_UNPRIVILEGED)
    except OSError as error:
        raise SandboxError(f"Cannot run a program as user {FIRST_ID}: {error.strerror}.") from None
    if done.returncode:
        raise KernelRefuses(
            f"The kernel refuses user namespaces to an unprivileged user ({done.stderr.strip()}). "
            "Allow them, or use a VM in place of a container."
        )


def make_folder(path: Path) -> Path:
    """A folder that programs in the namespaces may write to."""
    path.mkdir(parents=True, exist_ok=True)
    os.chown(path, FIRST_ID, FIRST_ID)
    return path


def child_of(pid: int) -> int | None:
    """nsenter and unshare each run their program in one child."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
    return None


class Host:
    """One set of namespaces: a file tree, a network, a hostname and processes of its own."""

    def __init__(self, pid: int) -> None:
        self.pid = pid  # of its first process, as the machine numbers it

    def command(self, *words: str | Path) -> list[str | Path]:
        return ["nsenter", f"--target={self.pid}", "--user", *_KINDS, "--setuid=0", "--setgid=0", *words]

    async def run(self, *words: str | Path) -> str:
        return await run(*self.command(*words), env=ENV)

    def path(self, inside: str) -> Path:
        """Where the caller finds one of its files."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def join_network(self) -> None:
        """Move this thread, and all that it starts from now on, into the host's network."""
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise SandboxError(f"Cannot enter the nodes' network: {os.strerror(ctypes.get_errno())}.")


class OwnedHost(Host):
    def __init__(self, pid: int, first: anyio.abc.Process, processes: ProcessGroup, logs: Path) -> None:
        super().__init__(pid)
        self._first, self._processes, self._logs = first, processes, logs

    def spawn(self, *words: str | Path) -> Process:
        log = self._logs / f"{Path(words[0]).name}.log"
        # Linux shares the CPU out by session, and every container has one. Daemons in one would starve.
        return self._processes.spawn(self.command("setsid", *words), log, env=ENV)

    async def kill(self, process: Process) -> None:
        """SIGKILL a program from `spawn`. Killing the process itself would end only its nsenter."""
        if process.running and (pid := child_of(process.pid)):
            os.kill(pid, signal.SIGKILL)
        await process.wait()

    async def stop(self) -> None:
        """End every process in it, and with them its mounts and interfaces."""
        await _close(self._first)


@asynccontextmanager
async def start_host(
    setup: str, arguments: Sequence[str | Path], logs: Path, *, within: Host | None = None
) -> AsyncIterator[OwnedHost]:
    """Run the shell script `setup` in new namespaces: under a new user, or under that of `within`."""
    unshare = ["unshare", *_KINDS, "--fork", "--kill-child", "--propagation=unchanged"]
    script = ["sh", "-c", _FIRST_PROCESS, f"mount --make-rprivate /\n{setup}{_STAY}", *arguments]
    command = within.command(*unshare, *script) if within else [*unshare, "--user", *script]
    log = logs / "setup.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as errors, ProcessGroup.open() as processes:
        # Its own session keeps Ctrl-C away, so that things stop in order.
        first = await anyio.open_process(
            command, stderr=errors, env=ENV, start_new_session=True, **({} if within else _UNPRIVILEGED)
        )
        try:
            assert first.stdin
            await _next_line(first, log)
            pid = child_of(first.pid)
            if within:
                pid = pid and child_of(pid)
            else:
                _map_ids(first.pid)
            await first.stdin.send(b"\n")
            await _next_line(first, log)
            if pid is None:
                raise SandboxError("This kernel lists no children in /proc; it needs CONFIG_PROC_CHILDREN.")
            yield OwnedHost(pid, first, processes, logs)
        finally:
            await _close(first)


def _map_ids(pid: int) -> None:
    for name in ("uid_map", "gid_map"):
        try:
            Path(f"/proc/{pid}/{name}").write_text(f"0 {FIRST_ID} {ID_COUNT}")
        except OSError as error:
            raise SandboxError(f"Cannot map {ID_COUNT} ids from {FIRST_ID}: {error.strerror}.") from None


async def _next_line(first: anyio.abc.Process, log: Path) -> None:
    assert first.stdout
    with anyio.move_on_after(START_TIMEOUT), suppress(anyio.EndOfStream):
        await first.stdout.receive(1)
        return
    raise SandboxError(f"Cannot set up namespaces:\n{await anyio.Path(log).read_text()}")


async def _close(first: anyio.abc.Process) -> None:
    with anyio.CancelScope(shield=True):
        await first.aclose()
