"""Takes random steps on real apiservers, judged by the oracle. `make test-chaos` runs this."""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import anyio

from service.sandbox.waiting import cancelled_by_signal
from tests.chaos import script
from tests.chaos.run import Run
from tests.oracle.violation import Violation


async def take(run, directory):
    """None after Ctrl-C."""
    async with cancelled_by_signal():
        return await run.take(directory)
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="default: the time")
    parser.add_argument("--minutes", type=float, default=5, help="of steps; it then has to settle")
    parser.add_argument("--steps", type=int, help="takes so many, however long they last")
    parser.add_argument("--delivery", choices=("Rollout", "Reload"), help="to start with; else the seed's")
    options = parser.parse_args()
    setup = script.draw_setup(options.seed, options.delivery)
    steps = itertools.islice(script.draw_steps(options.seed), options.steps)
    run = Run(setup, steps, seconds=60 * options.minutes if options.steps is None else None)
    directory, start = Path(tempfile.mkdtemp(prefix="planekeeper-chaos-")), time.monotonic()
    print(f"Seed {options.seed}: {setup}\nThe sandbox is in {directory}", flush=True)
    try:
        seen, finding = anyio.run(take, run, directory), "Interrupted."
    except Violation as violation:
        seen, finding = None, f"The oracle finds a violation of {violation}"
    except Exception:
        seen, finding = None, f"The run itself failed.\n{traceback.format_exc()}"
    if not seen:
        delivery = "Reload" if setup.reloads else "Rollout"
        replay = f"make test-chaos SEED={options.seed} DELIVERY={delivery} STEPS={run.taken}"
        return f"{finding}\nThe logs are in {directory / 'logs'}\nTo replay it: {replay}"
    shutil.rmtree(directory)
    cores = sum(os.times()[:4]) / (time.monotonic() - start)
    print(f"Seed {options.seed}: no violation in {seen}. It used {cores:.2f} cores.")
    return None


if __name__ == "__main__":
    sys.exit(main())
