"""What Linux says of this machine and of the processes that a benchmark started."""

import os
import platform
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import anyio

from service.sandbox.processes import Process

_QUIET_SHARE = 0.1  # of one core
_STEP = 0.05


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else platform.machine()}, Python {platform.python_version()}"


def peak_mib(process: Process) -> float:
    """Its largest resident size since it started."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def child_named(program: str) -> int:
    """The id of the one child of this process that runs `program`."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    (pid,) = (pid for pid in children if Path(f"/proc/{pid}/exe").resolve().name == program)
    return int(pid)


def give_way(*processes: Process) -> None:
    """Leaves them only the CPU that nothing else wants, as if they ran on another machine."""
    for process in processes:
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)


async def quiet(*processes: Process, seconds: float = 0.5) -> float:
    """Waits until they have been all but idle for `seconds`, and returns when that began."""
    readings: deque[tuple[float, float]] = deque(maxlen=round(seconds / _STEP) + 1)
    with anyio.fail_after(300):
        while True:
            readings.append((time.monotonic(), sum(process.cpu_seconds() for process in processes)))
            (since, before), (now, after) = readings[0], readings[-1]
            if len(readings) == readings.maxlen and after - before < _QUIET_SHARE * (now - since):
                return next(moment for moment, used in readings if used - before >= (after - before) / 2)
            await anyio.sleep(_STEP)
