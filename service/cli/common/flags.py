"""Flag types, and flags that each have a PLANEKEEPER_* variable."""

import re
from collections.abc import Callable
from typing import Any

import click

from service.api.meta import DURATION_PART, seconds_in
from service.api.names import DNS_LABEL, OBJECT_NAME

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({DNS_LABEL}(\.{DNS_LABEL})*/)?{_VALUE}"
_REQUIREMENT = (
    rf" *(!? *{_KEY}|{_KEY} *(==?|!=) *({_VALUE})?|{_KEY} +(in|notin) *\( *{_VALUE}( *, *{_VALUE})* *\)) *"
)


class BadFlag(click.ClickException):
    """One line, without the usage text: it is read in a crashing pod's log."""

    exit_code = 2


class TerseCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise BadFlag(error.format_message()) from None


def flag(name: str, *aliases: str, **settings: Any) -> Decorator:
    variable = "PLANEKEEPER_" + name.removeprefix("--").upper().replace("-", "_")
    return click.option(name, *aliases, envvar=variable, show_envvar=True, show_default=True, **settings)


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {what}")
        return text

    return check


namespace_name = _matching(DNS_LABEL, "a namespace's name")
object_name = _matching(OBJECT_NAME, "an object's name")
label_selector = _matching(rf"({_REQUIREMENT}(,{_REQUIREMENT})*)?", "a label selector such as shard=a")


def namespace_names(text: str) -> list[str]:
    return [namespace_name(name) for name in text.split(",") if name]


def seconds(text: str) -> float:
    if not (re.fullmatch(f"({DURATION_PART})+", text) and seconds_in(text)):
        raise ValueError(f"{text!r} is not a duration such as 15s or 5m")
    return seconds_in(text)


def bind_address(text: str) -> tuple[str, int] | None:
    if text == "0":
        return None
    host, colon, port = text.rpartition(":")
    if not colon or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, :PORT or 0")
    return host.strip("[]"), int(port)
