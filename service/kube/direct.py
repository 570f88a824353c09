"""Keep-alive connections for the one request that a sweep sends for every object.

aiohttp spends more CPU on such a request than the rest of a sweep together. These know no proxy, redirect,
compression or streaming, and leave the parsing to llhttp.
"""

import asyncio
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

import httptools
from yarl import URL

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 15  # after longer, something in between may have dropped it without a word
_MAX_HEADER_BYTES = 64 << 10


class BrokenReply(OSError):
    """It was cut short, or is not HTTP."""


class OverLimit(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Limits:
    """In bytes. Many replies are under way at once, and the server decides their size."""

    whole: int  # a longer reply is refused
    kept: int  # of a success
    kept_of_error: int


@dataclass(slots=True)
class Reply:
    status: int = 0
    retry_after: str = ""
    body: bytearray = field(default_factory=bytearray, repr=False)


class DirectPool:
    def __init__(self, server: str, context: ssl.SSLContext, tls_name: str | None, limits: Limits) -> None:
        self._url = url = URL(server, encoded=True)
        self._prefix, self._host = url.raw_path.rstrip("/"), url.host_port_subcomponent
        self._context, self._tls_name, self._limits = context, tls_name, limits
        self._idle: list[tuple[_Connection, float]] = []  # and since when
        self._closed = False

    def close(self) -> None:
        """A request that is under way finishes first."""
        self._closed = True
        while self._idle:
            self._idle.pop()[0].close()

    async def exchange(
        self, method: str, target: str, headers: Iterable[tuple[str, str]], body: bytes, timeout: float
    ) -> Reply:
        """Raises `OverLimit`, or an `OSError` such as `TimeoutError`."""
        lines = [f"{method} {self._prefix}{target} HTTP/1.1", f"Host: {self._host}"]
        lines += (f"{name}: {value}" for name, value in headers)
        if not "".join(lines).isprintable():
            raise ValueError("a request's path or header holds a control character")
        request = "\r\n".join((*lines, f"Content-Length: {len(body)}", "\r\n")).encode() + body

        loop = asyncio.get_running_loop()
        now = loop.time()
        connection = self._reuse(now) or await self._connect(min(timeout, _CONNECT_SECONDS))
        timer = loop.call_at(now + timeout, connection.fail, TimeoutError)
        try:
            return await connection.send(request)
        finally:
            timer.cancel()
            if connection.is_idle and not self._closed:
                self._idle.append((connection, loop.time()))
            else:  # a reply that is still to come must never be taken for that of another request
                connection.close()

    def _reuse(self, now: float) -> "_Connection | None":
        while self._idle:
            connection, since = self._idle.pop()
            if connection.is_idle and now - since < _IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect(self, timeout: float) -> "_Connection":
        host, port = self._url.raw_host or "", self._url.port or 443
        async with asyncio.timeout(timeout):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: _Connection(self._limits),
                host,
                port,
                ssl=self._context,
                server_hostname=(self._tls_name or host).rstrip("."),
            )
        return connection


class _Connection(asyncio.Protocol):
    """One request at a time. The `on_` methods are called by the parser."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | None = None
        self._waiter: asyncio.Future[Reply] | None = None
        self._reply, self._received, self._delimited = Reply(), 0, False

    @property
    def is_idle(self) -> bool:
        return self._waiter is None and self._transport is not None and not self._transport.is_closing()

    def send(self, request: bytes) -> "asyncio.Future[Reply]":
        if not (self.is_idle and self._transport):
            raise BrokenReply
        self._waiter = asyncio.get_running_loop().create_future()
        self._received = 0
        self._transport.write(request)
        return self._waiter

    def fail(self, error: Exception | type[Exception]) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(error)
        self.close()

    def close(self) -> None:
        transport, self._transport, self._waiter, self._parser = self._transport, None, None, None
        self._reply = Reply()
        if transport:
            transport.abort()  # a TLS goodbye would wait for a server that may hang

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is None and self._reply.status and not self._delimited:  # its body ends with the connection
            self._finish()
        self.fail(exc if isinstance(exc, OSError) else BrokenReply)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._waiter is None or self._parser is None:
            return self.close()
        if self._received > self._limits.whole:
            return self.fail(OverLimit)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(BrokenReply)
        if self._waiter and not self._reply.status and self._received > _MAX_HEADER_BYTES:
            self.fail(BrokenReply)
        return None

    def on_message_begin(self) -> None:
        self._delimited = False
        if self._waiter is None:
            self.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"retry-after":
            self._reply.retry_after = value.decode("latin-1")
        elif name in (b"content-length", b"transfer-encoding"):
            self._delimited = True

    def on_headers_complete(self) -> None:
        if self._parser and (status := self._parser.get_status_code()) >= 200:  # the rest are interim
            self._reply.status = status

    def on_body(self, chunk: bytes) -> None:
        reply, limits = self._reply, self._limits
        reply.body += chunk[: (limits.kept if reply.status < 300 else limits.kept_of_error) - len(reply.body)]

    def on_message_complete(self) -> None:
        if self._parser and self._reply.status:
            self._finish()
            if not self._parser.should_keep_alive():
                self.close()

    def _finish(self) -> None:
        waiter, reply, self._waiter, self._reply = self._waiter, self._reply, None, Reply()
        if waiter and not waiter.done():
            waiter.set_result(reply)
