"""Raw figures, the order in which they are taken, and the table that is made of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple, TypeVar

T = TypeVar("T")

Figures = dict[str, list[float]]


class Row(NamedTuple):
    what: str
    ours: str
    beside: str = ""
    target: str = ""
    met: bool | None = None


def alternating(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """A B C, then C B A, so that a machine that drifts favours none of them."""
    for number in range(rounds):
        yield from reversed(contenders) if number % 2 else contenders


def p99(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def ratio(over: Sequence[float], under: Sequence[float]) -> float:
    return median(over) / median(under)


def paired(over: Sequence[float], under: Sequence[float]) -> float:
    """The median of each round's own ratio, which a machine that drifts between rounds does not move.

    If one has been in more rounds, the last ones are those that they share.
    """
    return median(a / b for a, b in zip(reversed(over), reversed(under), strict=False))


def spread(values: Sequence[float], unit: str) -> str:
    """Times are kept in seconds, and shown in `unit`."""
    scale = 1000 if unit == "ms" else 1
    middle, low, high = (_short(scale * pick(values)) for pick in (median, min, max))
    return f"{middle} {unit}".strip() + (f" ({low} to {high})" if low != high else "")


def table(rows: Iterable[Row]) -> str:
    verdicts = {True: "met", False: "**missed**", None: ""}
    lines = [("Benchmark", "Planekeeper", "Beside", "Target", ""), ("---",) * 5]
    lines += [(*row[:4], verdicts[row.met]) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
