"""structlog, writing JSON, or readable lines on a terminal."""

import logging
import sys
import traceback
from typing import Any

import structlog
from structlog.typing import EventDict

from service.kube.errors import KubeError


def configure_logging(level: str = "info", style: str = "auto") -> None:
    terminal = sys.stderr.isatty()
    readable = style == "console" or (style == "auto" and terminal)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            _render_exception,
            structlog.dev.ConsoleRenderer(colors=terminal)
            if readable
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)


def describe_exception(error: BaseException) -> str:
    """Its type and where it was raised. A message that is not ours could quote a key, so it is left out."""
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(describe_exception, error.exceptions))
    message = f": {error}" if isinstance(error, KubeError) else ""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__ + message


def _render_exception(_logger: Any, _method: str, event: EventDict) -> EventDict:
    given = event.pop("exc_info", None)
    error = sys.exception() if given is True else given
    if isinstance(error, BaseException):
        event["exception"] = describe_exception(error)
    return event


class _LibraryHandler(logging.Handler):
    """Passes on what asyncio and aiohttp log, less the arguments and context that may hold a request."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        message = str(record.msg).partition("\n")[0]
        # uvloop says this of a reply that arrives just after its request timed out and closed the socket.
        if message != "Fatal error on SSL protocol" or not isinstance(error, RuntimeError):
            structlog.get_logger().warning(message, logger=record.name, exc_info=error)
