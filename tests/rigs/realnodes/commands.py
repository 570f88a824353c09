"""Run a command to its end."""

import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

import anyio

from service.sandbox.errors import SandboxError

TIMEOUT = 600.0


async def run(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Return what it prints, or fail with the end of that."""
    shown = shlex.join(map(str, command))
    try:
        with anyio.fail_after(TIMEOUT):
            done = await anyio.run_process(command, stdin=subprocess.DEVNULL, env=env, check=False)
    except TimeoutError:
        raise SandboxError(f"`{shown}` did not end in {TIMEOUT:.0f} s.") from None
    except OSError as error:
        raise SandboxError(f"Cannot run {command[0]}: {error.strerror}.") from None
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        raise SandboxError("\n".join([f"`{shown}` exited with {done.returncode}:", *output[-15:]]))
    return done.stdout.decode()
