"""Resources as an EncryptionConfiguration names them: `secrets`, `jobs.batch`, `*.batch`, `*.`, `*.*`."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

EVERYTHING = "*.*"
CANARY_GROUP = "canary.planekeeper.io"  # ours: never adopted, swept or audited
ESCROW = f"escrows.{CANARY_GROUP}"


def normalise(pattern: str) -> str:
    return pattern if is_wildcard(pattern) else pattern.removesuffix(".")


def is_wildcard(pattern: str) -> bool:
    return pattern.startswith("*")


def group(pattern: str) -> str:
    return pattern.partition(".")[2]


def breadth(pattern: str) -> int:
    return is_wildcard(pattern) + (pattern == EVERYTHING)


def coverers(pattern: str) -> tuple[str, ...]:
    """The patterns that match all that this one does, narrowest first. It is the first of them."""
    return tuple(dict.fromkeys((pattern, f"*.{group(pattern)}", EVERYTHING)))


def masks(wider: str, narrower: str) -> bool:
    return wider != narrower and wider in coverers(narrower)


def lookup(table: Mapping[str, T], pattern: str, default: T) -> T:
    """What applies to `pattern`, by the apiserver's own order of precedence."""
    return next((table[coverer] for coverer in coverers(pattern) if coverer in table), default)
