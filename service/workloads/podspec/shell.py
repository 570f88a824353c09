"""The commands in a `sh -c` script, for as much of the language as start-up scripts commonly use.

Whatever depends on running it comes out as UNKNOWN, and a script that is beyond this reader as None.
"""

import functools
import re
from collections.abc import Mapping, Sequence

from service.workloads.podspec.variables import MAX_ARGUMENT, UNKNOWN

_DOLLAR = r"\$\([^()]*\)|`[^`]*`|\$\{[^{}]*\}|\$[A-Za-z_]\w*|\$[0-9@*#?$!-]"
_QUOTED = rf"""'[^']*'|"(?:\\.|{_DOLLAR}|[^"\\`])*+"|\\."""
_WORD = rf"""(?:{_QUOTED}|{_DOLLAR}|[^\s;&|<>()'"\\`])++"""
_TOKEN = re.compile(
    rf"(?P<skip>[ \t\r]+|\\\n|#[^\n]*|(?:\d?>>?|&>>?|\d?<(?!<))&?[ \t]*{_WORD})"
    rf"|(?P<end>&&|\|\||[;&|\n])|(?P<word>{_WORD})",
    re.S,
)
_PIECE = re.compile(rf"{_QUOTED}|{_DOLLAR}|.", re.S)
_IN_QUOTES = re.compile(rf"""\\[$`"\\\n]|{_DOLLAR}""")
_VARIABLE = re.compile(r"\$\{?(\w+|[@*])(?:(:?-)([\w./:=-]*))?\}?")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "for", "!", "{", "}"}
_SETS_ANYTHING = {".", "source", "eval", "read", "unset", "for", "getopts"}
_MAX_SCRIPT = 16 << 10
_BREAK = "\1"  # between the fields of one word


def commands(script: str, arguments: Sequence[str], env: Mapping[str, str]) -> Sequence[Sequence[str]] | None:
    """`arguments` are those after the script, so the first is `$0`."""
    return _commands(script, tuple(arguments), tuple(env.items())) if len(script) <= _MAX_SCRIPT else None


@functools.lru_cache(maxsize=8)  # every flag of every pod asks again
def _commands(
    script: str, arguments: tuple[str, ...], env: tuple[tuple[str, str], ...]
) -> list[list[str]] | None:
    shell, found, words, position = _Shell(arguments, dict(env)), list[list[str]](), list[str](), 0
    script += "\n"
    while position < len(script):
        if (token := _TOKEN.match(script, position)) is None:
            return None  # a function, a subshell, a `case` or a here-document
        position = token.end()
        if token["word"]:
            words.append(token["word"])
        elif token["end"] and words:
            found.append(shell.run(words))
            words = []
            shell.conditional = token["end"] in ("&&", "||", "|")
    return found


class _Shell:
    def __init__(self, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self.variables = {**env, **{str(number): value for number, value in enumerate(arguments)}}
        self.rest = list(arguments[1:])
        self.conditional = False
        self.depth = 0  # of `if` and loops
        self.room = 8 * MAX_ARGUMENT

    def run(self, words: list[str]) -> list[str]:
        """Returns a command's program and arguments, and notes what it does to the variables."""
        if words[0] in _SETS_ANYTHING:
            self.variables = {}
        while words and words[0] in _KEYWORDS:
            keyword, *words = words
            self.depth += (keyword in ("if", "while", "until", "for")) - (keyword in ("fi", "done"))
        if words[:1] in (["export"], ["readonly"]) or all(map(_ASSIGNMENT.fullmatch, words)):
            for assignment in filter(None, map(_ASSIGNMENT.fullmatch, words)):
                value = self._text(assignment[2]).replace(_BREAK, " ")
                self.variables[assignment[1]] = UNKNOWN if self.conditional or self.depth else value
            return []
        start = next(number for number, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word))
        fields = [field for word in words[start:] for field in self._text(word).split(_BREAK) if field]
        if fields[:1] and fields[0] in _SETS_ANYTHING:
            self.variables = {}
        elif fields[:1] == ["shift"] or (fields[:1] == ["set"] and "--" in fields):
            self.rest = [UNKNOWN]
            self.variables = {name: value for name, value in self.variables.items() if not name.isdecimal()}
        return fields

    def _text(self, word: str) -> str:
        return _PIECE.sub(lambda match: self._piece(match[0]), word)

    def _piece(self, piece: str) -> str:
        if piece[0] == "'":
            return piece[1:-1]
        if piece[0] == '"':
            return _IN_QUOTES.sub(lambda match: self._escape_or_value(match[0]), piece[1:-1])
        value = self._escape_or_value(piece) if len(piece) > 1 else piece
        return re.sub(r"\s+", _BREAK, value) if piece[0] == "$" else value

    def _escape_or_value(self, piece: str) -> str:
        if piece[0] == "\\":
            return piece[1:].replace("\n", "")
        if (variable := _VARIABLE.fullmatch(piece)) is None:
            return UNKNOWN
        name, operator, default = variable.groups()
        if name in ("@", "*"):
            value = (_BREAK if name == "@" else " ").join(self.rest)
        else:  # one that the pod does not set may come from the image
            value = self.variables.get(name, UNKNOWN)
        self.room -= len(value)
        return UNKNOWN if self.room < 0 else value or (default if operator == ":-" else "")
