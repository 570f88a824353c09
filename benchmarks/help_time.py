"""`planekeeper --help`, beside an interpreter that does nothing."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import anyio

from benchmarks import observing
from benchmarks.figures import Figures, Row, alternating, spread
from benchmarks.sizes import Sizes

COMMANDS = {
    "help": [Path(sys.executable).with_name("planekeeper"), "--help"],
    "python": [sys.executable, "-c", "pass"],
}


async def measure(size: Sizes, _directory: Path) -> Figures:
    figures: Figures = defaultdict(list)
    for name in alternating(list(COMMANDS), 5 * size.rounds):
        figures[name].append(await observing.timed(anyio.run_process(COMMANDS[name])))
    return figures


def rows(_size: Sizes, figures: Figures) -> list[Row]:
    ours, python = (spread(figures[name], "ms") for name in COMMANDS)
    met = median(figures["help"]) <= 0.3
    return [Row("`planekeeper --help`", ours, f"`python -c pass` {python}", "300 ms or less", met)]
