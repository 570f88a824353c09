"""Where output goes: styled on a terminal, plain anywhere else."""

import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import yaml
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from service.cli.common.exits import CommandError, Exit
from service.cli.common.text import Part, line


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which means something else here


class Terminal:
    def __init__(self, *, stderr: bool = False) -> None:
        self._stream = sys.stderr if stderr else sys.stdout
        if isinstance(self._stream, io.TextIOWrapper):
            self._stream.reconfigure(errors="replace")
        self._console = _Console(file=self._stream, markup=False, emoji=False, highlight=False)
        self.interactive = self._console.is_interactive

    def say(self, *parts: Part) -> None:
        self.show([line(*parts)])

    def show(self, lines: Iterable[Text]) -> None:
        if self._console.is_terminal:
            self._console.print(Text("\n").join(lines), soft_wrap=True)
        else:
            self.write("".join(f"{each.plain}\n" for each in lines))

    def dump(self, value: Any, form: str) -> None:
        """Both forms escape control characters."""
        document = msgspec.to_builtins(value)
        if form == "json":
            self.write(json.dumps(document, indent=2) + "\n")
        else:
            self.write(yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False))

    def write(self, content: str | bytes) -> None:
        try:
            if isinstance(content, bytes):
                self._stream.buffer.write(content)
            else:
                self._stream.write(content)
            self._stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CommandError(Exit.UNKNOWN, f"cannot write the output: {error.strerror}") from None

    @contextmanager
    def live(self, *, keep: bool = False, wanted: bool = True) -> Iterator[Callable[[RenderableType], None]]:
        """Gives a function that redraws the bottom of the screen. In a pipe it does nothing."""
        if not (self.interactive and wanted):
            yield lambda picture: None
            return
        with Live(console=self._console, auto_refresh=False, transient=not keep) as live:
            yield lambda picture: live.update(picture, refresh=True)


def warn(message: str) -> None:
    Terminal(stderr=True).say(f"Warning: {message}")
