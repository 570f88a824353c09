"""Child processes that cannot outlive this one, however it ends."""

import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import anyio

from service.sandbox.errors import SandboxError

START_TIMEOUT = 180.0


class Process:
    def __init__(self, popen: subprocess.Popen[bytes], log: Path) -> None:
        self._popen = popen
        self.pid = popen.pid
        self.log = log
        self.started = time.monotonic()

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def terminate(self) -> None:
        self._popen.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._popen.kill()

    async def wait(self) -> int:
        """Return the exit code as a container runtime gives it: 128 + n for signal n."""
        if self.running:
            try:
                descriptor = os.pidfd_open(self.pid)
            except (AttributeError, OSError):
                pass  # Some kernels and Python builds have no pidfd; the loop below polls.
            else:
                try:
                    await anyio.wait_readable(descriptor)
                finally:
                    os.close(descriptor)
        while (code := self._popen.poll()) is None:  # noqa: ASYNC110
            await anyio.sleep(0.05)
        return code if code >= 0 else 128 - code

    async def stop(self) -> None:
        self.kill()
        with anyio.CancelScope(shield=True):
            await self.wait()

    async def until(self, ready: Callable[[], Awaitable[bool]]) -> None:
        """Wait for `ready`, failing with the end of the log if the process exits or takes too long."""
        with anyio.move_on_after(START_TIMEOUT):
            while self.running:
                if await ready():
                    return
                await anyio.sleep(0.05)
        what = f"was not ready after {START_TIMEOUT:.0f} s" if self.running else "exited"
        raise SandboxError(f"{self.log.stem} {what}. The end of {self.log}:\n{self.log_tail()}")

    def log_tail(self, lines: int = 8) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-lines:])

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class ProcessGroup:
    def __init__(self, leader: int) -> None:
        self.id = leader
        self._children: list[subprocess.Popen[bytes]] = []

    @classmethod
    @contextmanager
    def open(cls) -> Iterator["ProcessGroup"]:
        # The leader kills its whole group when its stdin closes, which the kernel does for us even on
        # SIGKILL. A group of its own also keeps the terminal's Ctrl-C away, so that we stop things in order.
        with subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        ) as leader:
            group = cls(leader.pid)
            try:
                yield group
            finally:
                for child in group._children:
                    child.kill()
                for child in group._children:
                    child.wait()

    def spawn(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Process:
        """Start `command` with only the variables in `env`, so that no proxy or ETCD_* setting leaks in."""
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env or {},
                cwd=cwd,
                process_group=self.id,
            )
        self._children = [*(other for other in self._children if other.returncode is None), child]
        return Process(child, log)
