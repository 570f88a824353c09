"""HTTP to one apiserver: deadlines, size limits, status checks, and errors that are safe to show."""

import functools
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from service.kube import tls
from service.kube.credentials import Credentials
from service.kube.errors import (
    BAD_CERTIFICATE,
    ApiError,
    CertificateError,
    ReplyTooLarge,
    TimedOut,
    TransportError,
    api_error,
)

JSON = "application/json"
TIMEOUT = 30.0
MAX_REPLY_BYTES = 64 << 20
_MAX_ERROR_BYTES = 4 << 20
_SKIMMED_BYTES = 4 << 10
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "planekeeper"}  # which is also the field manager


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str
    query: dict[str, str] = field(default_factory=dict)
    body: bytes | None = field(default=None, repr=False)
    content_type: str = JSON
    accept: str = JSON
    timeout: float = TIMEOUT  # for the whole exchange, so that trickled bytes cannot stretch it
    quote: bool = False  # no Secret is involved, so an error may have the server's whole message
    compressed: bool = False  # the server may gzip its reply

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def target(self) -> str:
        return f"{self.path}?{urlencode(self.query)}" if self.query else self.path


@dataclass(frozen=True, slots=True)
class Options:
    # Called before each write is sent. It raises to stop it.
    fence: Callable[[], None] = lambda: None
    # Called after each request with its method and its status code, or "<error>".
    observe: Callable[[str, str], None] = lambda method, code: None
    # Treat every reply as if it were about a Secret.
    discreet: bool = False
    # Any address but the credentials' own is that of one apiserver of the same cluster.
    replicas: bool = False
    max_reply_bytes: int = MAX_REPLY_BYTES
    max_list_items: int = 1_000_000


class Transport:
    """Watches and sweeps get an unlimited pool, so that they never use up the connections for other calls."""

    def __init__(self, credentials: Credentials, options: Options) -> None:
        self.credentials = credentials
        self.options = options
        self._pools: dict[bool, aiohttp.ClientSession] = {}
        self._context: ssl.SSLContext | None = None
        self._certificate = credentials.configuration.cert_file

    async def aclose(self) -> None:
        pools, self._pools, self._context = self._pools, {}, None
        for pool in pools.values():
            await pool.close()

    def pool(self, *, unlimited: bool = False) -> aiohttp.ClientSession:
        if unlimited not in self._pools:
            connector = aiohttp.TCPConnector(limit=0 if unlimited else 100, ssl=self._tls())
            # With `trust_env`, aiohttp would look for a proxy and read ~/.netrc for every request.
            self._pools[unlimited] = aiohttp.ClientSession(
                connector=connector, headers=_HEADERS, trust_env=False
            )
        return self._pools[unlimited]

    async def send(self, server: str, request: Request) -> bytes:
        return await self._exchange(server, request, None)

    async def skim(self, server: str, request: Request) -> bytes:
        """Keeps only the start of a successful reply. The caller bounds how many run at once."""
        return await self._exchange(server, request, _SKIMMED_BYTES)

    @asynccontextmanager
    async def open(self, server: str, request: Request) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response whose body has yet to be read."""
        response = await self._begin(server, request, unlimited="watch" in request.query)
        try:
            async with response:
                yield response
        except _BROKEN as error:
            raise _failure(error, request) from None

    async def _exchange(self, server: str, request: Request, keep: int | None) -> bytes:
        """Not by way of `open`, whose generator is a measurable part of what a sweep costs."""
        response = await self._begin(server, request, unlimited=keep is not None)
        try:
            async with response:
                return await _read(response, request, self.options.max_reply_bytes, keep)
        except _BROKEN as error:
            raise _failure(error, request) from None

    async def _begin(self, server: str, request: Request, *, unlimited: bool) -> aiohttp.ClientResponse:
        headers, code = await self._authorize(request), "<error>"
        proxy, tls_name = self._route(server)
        try:
            response = await self.pool(unlimited=unlimited).request(
                request.method,
                URL(server + request.target, encoded=True),
                data=request.body,
                headers=headers,
                proxy=proxy,
                server_hostname=tls_name,
                timeout=_deadlines(request.timeout),
                allow_redirects=False,
                auto_decompress=request.compressed,
                read_bufsize=1 << 16,
            )
            code = str(response.status)
            if 200 <= response.status < 300:
                return response
            async with response:
                body = await _read(response, request, _MAX_ERROR_BYTES)
            raise self._refusal(request, response.status, body, response.headers.get("Retry-After", ""))
        except _BROKEN as error:
            raise _failure(error, request) from None
        finally:
            self.options.observe(request.method, code)

    async def _authorize(self, request: Request) -> list[tuple[str, str]]:
        """The request's headers. Raises if it is a write that the fence stops."""
        headers = [("Accept", request.accept)]
        if request.compressed:
            headers.append(("Accept-Encoding", "gzip"))
        if request.body is not None:
            headers.append(("Content-Type", request.content_type))
        if authorization := await self.credentials.authorization():
            headers.append(("Authorization", authorization))
        if self._certificate != self.credentials.configuration.cert_file:  # an exec plugin renewed it
            self._certificate = self.credentials.configuration.cert_file
            await self.aclose()
        stores_nothing = request.method == "GET" or request.path.endswith("/selfsubjectaccessreviews")
        if not stores_nothing:
            self.options.fence()
        return [*headers, *self.credentials.impersonation]

    def _route(self, server: str) -> tuple[str | None, str | None]:
        """The proxy, and the name to expect in the server's certificate."""
        credentials = self.credentials
        if self.options.replicas and server != credentials.server:
            return credentials.replica_proxy, credentials.replica_tls_name
        return credentials.configuration.proxy, credentials.configuration.tls_server_name

    def _tls(self) -> ssl.SSLContext:
        if self._context is None:
            self._context = tls.context(
                self.credentials.pems(), verify=self.credentials.configuration.verify_ssl
            )
        return self._context

    def _refusal(self, request: Request, status: int, body: bytes, retry_after: str) -> ApiError:
        if status == 401:
            self.credentials.expire()
        discreet = self.options.discreet or "/secrets" in request.path
        return api_error(
            str(request), status, body, discreet=discreet, retry_after=retry_after, quote=request.quote
        )


@functools.lru_cache(maxsize=16)
def _deadlines(total: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=total, sock_connect=10)


async def _read(
    response: aiohttp.ClientResponse, request: Request, limit: int, keep: int | None = None
) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        if keep is None or size < keep:
            chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise ReplyTooLarge(f"{request}: the reply is larger than the limit of {limit >> 20} MiB")
    return b"".join(chunks)[:keep]


def _failure(error: Exception, request: Request) -> TransportError:
    cause = _cause(error, request)
    if type(error) is TimeoutError:  # aiohttp has a class of its own for a connection that was never made
        return TimedOut(f"{request}: {cause}")
    return (CertificateError if BAD_CERTIFICATE in cause else TransportError)(f"{request}: {cause}")


def _cause(error: Exception, request: Request) -> str:
    """aiohttp's own messages can hold the request's headers and the reply's bytes."""
    if isinstance(error, TimeoutError):
        return f"no whole reply within {request.timeout:g} s"
    if isinstance(error, ssl.SSLCertVerificationError):
        detail = getattr(getattr(error, "certificate_error", error), "verify_message", "")
        return f"the server's {BAD_CERTIFICATE}: {detail}"
    beneath = error if type(error) is ssl.SSLError else error.__cause__ or ""
    if alert := re.search(r"_ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA)\b", str(beneath)[:200]):
        return f"our client {BAD_CERTIFICATE}: {alert[1].lower().replace('_', ' ')}"
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, socket.gaierror):
        return f"cannot resolve {error.host}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection broke"
