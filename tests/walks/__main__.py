"""Takes walks on fresh seeds for a while, or replays one. `make test-walks` runs this."""

import argparse
import shlex
import sys
import time
import traceback

import pytest

from tests.walks import drawing, undone, walk
from tests.walks.trace import Trace


def report(failed, violation):
    shrunk = walk.shrink(failed, violation.rule)
    replay = f"python -m tests.walks --replay {shlex.quote(shrunk.encode())}"
    return f"{shrunk}\n{walk.take(shrunk)[0] or violation}\nTo replay it: {replay}"


def search(first_seed, minutes, length):
    deadline, seed = time.monotonic() + 60 * minutes, first_seed
    while time.monotonic() < deadline:
        drawn = drawing.draw(seed, length)
        if violation := walk.take(drawn)[0]:
            spent = f"{time.process_time():.1f} s of CPU"
            print(f"Seed {seed} breaks the rule '{violation.rule}', after {spent}. Shrinking it.", flush=True)
            return report(drawn, violation)
        seed += 1
    print(f"{seed - first_seed:,} walks of {length} steps, from seed {first_seed}: no violation")
    return None


def replay(text):
    if violation := walk.take(walk.Walk.decode(text), Trace())[0]:
        if violation.__cause__:
            traceback.print_exception(violation.__cause__)
        return str(violation)
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.walks", description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=int(time.time()), help="the first one (default: the time)"
    )
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--steps", type=int, default=300, help="in each walk")
    parser.add_argument("--replay", metavar="JSON", help="takes this walk, and prints what happens")
    parser.add_argument("--undo", choices=undone.MENDS, metavar="MEND", help="brings a past fault back first")
    options = parser.parse_args()
    if options.undo:
        undone.MENDS[options.undo](pytest.MonkeyPatch())
    if options.replay:
        return replay(options.replay)
    return search(options.seed, options.minutes, options.steps)


if __name__ == "__main__":
    sys.exit(main())
