"""Exit codes, and the one place where an error becomes a line of text."""

import os
import sys
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import TypeVar

import anyio
import click

from service.api.blockers import Blocked
from service.kube.errors import CredentialsError, KubeError
from service.operations.errors import BadInput, Impossible, OperationError, Unanswered
from service.operations.wording import printable

T = TypeVar("T")


class Exit(IntEnum):
    OK = 0
    NO = 1  # the question was answered, and the answer is bad
    BAD_INPUT = 2
    UNKNOWN = 3  # a server could not be asked, or refused
    HELD = 4
    TIMED_OUT = 5
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class CommandError(click.ClickException):
    def __init__(self, code: Exit, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))
        self.exit_code = code  # type: ignore[misc]


def failure_of(error: OperationError) -> CommandError:
    codes = {BadInput: Exit.BAD_INPUT, Impossible: Exit.NO, Unanswered: Exit.UNKNOWN}
    return CommandError(codes[type(error)], str(error))


def run(main: Callable[[], Awaitable[T]]) -> T:
    try:
        try:
            return anyio.run(main)
        except BaseExceptionGroup as group:
            raise _first(group) from None
    except CredentialsError as error:
        raise CommandError(Exit.BAD_INPUT, str(error)) from None
    except KubeError as error:
        raise CommandError(Exit.UNKNOWN, str(error)) from None
    except Blocked as error:
        raise CommandError(Exit.NO, str(error)) from None
    except KeyboardInterrupt:
        raise SystemExit(Exit.INTERRUPTED) from None
    except BrokenPipeError:
        # The interpreter flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(Exit.BROKEN_PIPE) from None


def finish(main: Callable[[], Awaitable[Exit]]) -> None:
    raise SystemExit(run(main))


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
