"""Which arguments reach kube-apiserver, through whatever starts it, and what its flags then say."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from service.api.arguments import uses_of, value_of, without_words, words_of
from service.api.blockers import Blocked, Reason
from service.api.meta import Json
from service.workloads.podspec import shell
from service.workloads.podspec.variables import UNKNOWN

CONFIG_FLAG = "--encryption-provider-config"
RELOAD_FLAG = "--encryption-provider-config-automatic-reload"


class _Launcher(NamedTuple):
    """A program that runs the rest of its command line."""

    valued: str = ""  # its options that take the next word
    operands: int = 0  # before the program


_LAUNCHERS = {
    **dict.fromkeys(("busybox", "catatonit", "command", "nohup", "setsid"), _Launcher()),
    **dict.fromkeys(("tini", "tini-static", "docker-init"), _Launcher("-p -e")),
    **dict.fromkeys(("gosu", "su-exec", "taskset", "chrt"), _Launcher(operands=1)),
    "go-runner": _Launcher("-log-file --log-file"),
    "dumb-init": _Launcher("-r --rewrite"),
    "env": _Launcher("-u --unset -C --chdir"),
    "exec": _Launcher("-a"),
    "nice": _Launcher("-n --adjustment"),
    "ionice": _Launcher("-c --class -n --classdata"),
    "stdbuf": _Launcher("-i -o -e"),
    "setpriv": _Launcher("--reuid --regid --groups --inh-caps --ambient-caps --bounding-set"),
}
_SHELLS = {"sh", "ash", "bash", "dash"}
_TRUE = {"1", "t", "T", "true", "TRUE", "True"}  # as Go's strconv.ParseBool has them
_MAX_DEPTH = 6


def runs_apiserver(container: Json) -> bool:
    """Whether kube-apiserver's own arguments can be read from the container."""
    return _apiserver_arguments(container) is not None


def shows_its_flags(container: Json) -> bool:
    """Whether a flag that is not found is really not given."""
    arguments = _apiserver_arguments(container)
    return arguments is not None and not _hides_a_flag(arguments)


def flag_value(container: Json, flag: str) -> str | None:
    """The last one wins. Of a program that is not known to be kube-apiserver, every word is searched."""
    return value_of(_arguments(container), flag)


def known_flag(container: Json, flag: str, where: str, reason: Reason) -> str | None:
    """Raises `Blocked` if only the running container knows."""
    arguments, value = _arguments(container), flag_value(container, flag)
    if UNKNOWN in (value or "") or _hides_a_flag(arguments[_last(arguments, flag) or 0 :]):
        message = f"{flag} of {where} depends on a variable or a command whose value cannot be known here"
        raise Blocked(reason, f"{message}; give it as the last argument, with a fixed value")
    return value


def reloads(container: Json) -> bool:
    arguments = _arguments(container)
    if (at := _last(arguments, RELOAD_FLAG)) is None:
        return False
    _, equals, value = arguments[at].partition("=")
    return not equals or value in _TRUE or UNKNOWN in value


def secure_port(container: Json) -> int:
    flag = flag_value(container, "--secure-port") or ""
    if flag.isdecimal() and 0 < int(flag[:6]) < 65536:
        return int(flag)
    return int(container["ports"][0]["containerPort"]) if container.get("ports") else 6443


def with_flag(written: Json, container: Json, flag: str, value: str) -> Json | None:
    """`written`, which resolves to `container`, with the flag set. None if that would have no effect."""
    before = _apiserver_arguments(container)
    if before is None:
        return None
    if flag_value(container, flag) == value:
        return written
    words = words_of(container)
    dropped = _positions(words, flag)
    for tail in range(1 + (words[-1:] == ["--"])):  # a last `--` ends the flags, unless it is a shell's $0
        after = _apiserver_arguments(_edited(container, dropped, f"{flag}={value}", tail)) or []
        last = _last(after, flag)
        if last is not None and after[last] == f"{flag}={value}" and not _hides_a_flag(after[last:]):
            same = _without(after, flag) == _without(before, flag)
            return _edited(written, dropped, f"{flag}={value}", tail) if same else None
    return None


def _edited(container: Json, dropped: set[int], added: str, tail: int) -> Json:
    changed = without_words(container, dropped)
    part = "command" if "command" in container and "args" not in container else "args"
    words = changed.get(part, [])
    at = len(words) - tail
    return changed | {part: [*words[:at], added, *words[at:]]}


def _last(arguments: Sequence[str], flag: str) -> int | None:
    uses = uses_of(arguments, flag)
    return uses[-1].words.start if uses else None


def _positions(words: Sequence[str], flag: str) -> set[int]:
    return {at for use in uses_of(words, flag) for at in use.words}


def _without(words: Sequence[str], flag: str) -> list[str]:
    dropped = _positions(words, flag)
    return [word for at, word in enumerate(words) if at not in dropped]


def _hides_a_flag(arguments: Sequence[str]) -> bool:
    """An unknown word may be any flag, unless it is the value of the one before it."""
    return any(
        UNKNOWN in word.partition("=")[0] and not re.fullmatch(r"--?[\w-]+", before)
        for before, word in zip(["", *arguments], arguments, strict=False)
    )


def _arguments(container: Json) -> list[str]:
    arguments = _apiserver_arguments(container)
    return words_of(container) if arguments is None else arguments


def _apiserver_arguments(container: Json) -> list[str] | None:
    words = words_of(container)
    if not container.get("command") and all(word.startswith("-") for word in words[:1]):
        if "kube-apiserver" not in container.get("image", "").rpartition("/")[2]:
            return None
        words.insert(0, "kube-apiserver")
    env = {
        each["name"]: UNKNOWN if each.get("valueFrom") else each.get("value", "")
        for each in container.get("env", [])
    }
    arguments = _follow(words, env, _MAX_DEPTH)
    return arguments[: arguments.index("--")] if arguments and "--" in arguments else arguments


def _follow(words: Sequence[str], env: Mapping[str, str] | None, depth: int) -> list[str] | None:
    """`env` is None inside a script, where a further shell is not followed."""
    if not (words and depth):
        return None
    program, rest = words[0].rpartition("/")[2], list(words[1:])
    if program == "kube-apiserver":
        return rest
    if program == "hyperkube":
        return rest[1:] if rest[:1] in (["kube-apiserver"], ["apiserver"]) else None
    if launcher := _LAUNCHERS.get(program):
        at, operands = 0, launcher.operands
        while at < len(rest) and (rest[at].startswith("-") or "=" in rest[at] or operands):
            if rest[at].startswith("-"):
                at += rest[at] in launcher.valued.split()
            elif "=" in rest[at]:
                name, _, value = rest[at].partition("=")
                env = None if env is None else {**env, name: value}
            else:
                operands -= 1
            at += 1
        return _follow(rest[at:], env, depth - 1)
    if program in _SHELLS and env is not None:
        at, has_script = 0, False
        while at < len(rest) and rest[at].startswith(("-", "+")):
            letters = "" if rest[at].startswith("--") else rest[at]
            has_script, at = has_script or "c" in letters, at + 1 + letters.count("o")
        commands = shell.commands(rest[at], rest[at + 1 :], env) if has_script and rest[at:] else None
        launched = (_follow(command, None, depth - 1) for command in commands or ())
        found = [arguments for arguments in launched if arguments is not None]
        return found[0] if found and all(each == found[0] for each in found) else None
    return None
