"""The flags among a container's arguments, as a Go program reads them."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from service.api.meta import Json

_PARTS = ("command", "args")


class Flag(NamedTuple):
    name: str  # without its leading dashes, of which Go takes one or two
    value: str | None  # after `=`, or else the next word unless that is a flag too
    words: range  # where it stands


def words_of(container: Json) -> list[str]:
    return [str(word) for part in _PARTS for word in container.get(part) or ()]


def without_words(container: Json, dropped: Set[int]) -> Json:
    """`dropped` holds positions in `words_of(container)`."""
    changed, start = dict(container), 0
    for part in _PARTS:
        if part in container:
            changed[part] = [word for at, word in enumerate(container[part], start) if at not in dropped]
            start += len(container[part])
    return changed


def flags_in(words: Sequence[str]) -> list[Flag]:
    return [_flag_at(words, at) for at, word in enumerate(words) if word.startswith("-")]


def uses_of(words: Sequence[str], flag: str) -> list[Flag]:
    end = flag.rpartition("-")[2]  # which few words hold, and which is quick to look for
    found = (_flag_at(words, at) for at, word in enumerate(words) if end in word and word.startswith("-"))
    return [each for each in found if each.name == flag.lstrip("-")]


def value_of(words: Sequence[str], flag: str) -> str | None:
    """The last one wins. Empty if it has no value, and None if it is not given."""
    uses = uses_of(words, flag)
    return (uses[-1].value or "") if uses else None


def _flag_at(words: Sequence[str], at: int) -> Flag:
    name, equals, value = words[at].lstrip("-").partition("=")
    name = name.replace("_", "-")
    if equals:
        return Flag(name, value, range(at, at + 1))
    if at + 1 < len(words) and not words[at + 1].startswith("-"):
        return Flag(name, words[at + 1], range(at, at + 2))
    return Flag(name, None, range(at, at + 1))
