"""HTTP to one apiserver: deadlines, size limits, status checks, and errors that are safe to show."""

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
from service.kube.errors import BAD_CERTIFICATE, CertificateError, ReplyTooLarge, TransportError, api_error

JSON = "application/json"
TIMEOUT = 30.0
MAX_REPLY_BYTES = 64 << 20
_MAX_ERROR_BYTES = 4 << 20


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

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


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
    """Watches get a pool of their own, so that they can never use up the connections for calls."""

    def __init__(self, credentials: Credentials, options: Options) -> None:
        self.credentials = credentials
        self.options = options
        self._pools: dict[bool, aiohttp.ClientSession] = {}
        self._certificate = credentials.configuration.cert_file

    async def aclose(self) -> None:
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            await pool.close()

    def pool(self, *, watch: bool) -> aiohttp.ClientSession:
        if watch not in self._pools:
            given = self.credentials.configuration
            context = tls.context(given.ssl_ca_cert, given.cert_file, given.key_file, verify=given.verify_ssl)
            # With `trust_env`, aiohttp would look for a proxy and read ~/.netrc for every request.
            self._pools[watch] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0 if watch else 100, ssl=context), trust_env=False
            )
        return self._pools[watch]

    async def send(self, server: str, request: Request) -> bytes:
        async with self.open(server, request) as response:
            return await _read(response, request, self.options.max_reply_bytes)

    @asynccontextmanager
    async def open(self, server: str, request: Request) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response whose body has yet to be read."""
        headers = {"Accept": request.accept, "Accept-Encoding": "identity", "User-Agent": "planekeeper"}
        if request.body is not None:
            headers["Content-Type"] = request.content_type
        if authorization := await self.credentials.authorization():
            headers["Authorization"] = authorization
        if self._certificate != self.credentials.configuration.cert_file:  # an exec plugin renewed it
            self._certificate = self.credentials.configuration.cert_file
            await self.aclose()
        if request.method != "GET" and not request.path.endswith(
            "/selfsubjectaccessreviews"
        ):  # it stores nothing
            self.options.fence()

        pool = self.pool(watch="watch" in request.query)
        query = f"?{urlencode(request.query)}" if request.query else ""
        credentials, given, code = self.credentials, self.credentials.configuration, "<error>"
        replica = self.options.replicas and server != credentials.server
        try:
            async with pool.request(
                request.method,
                URL(server + request.path + query, encoded=True),
                data=request.body,
                headers=[*headers.items(), *credentials.impersonation],
                proxy=credentials.replica_proxy if replica else given.proxy,
                server_hostname=credentials.replica_tls_name if replica else given.tls_server_name,
                timeout=aiohttp.ClientTimeout(total=request.timeout, sock_connect=10),
                allow_redirects=False,
                auto_decompress=False,
                read_bufsize=1 << 16,
            ) as response:
                code = str(response.status)
                if not 200 <= response.status < 300:
                    await self._refuse(request, response)
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            cause = _cause(error, request)
            kind = CertificateError if BAD_CERTIFICATE in cause else TransportError
            raise kind(f"{request}: {cause}") from None
        finally:
            self.options.observe(request.method, code)

    async def _refuse(self, request: Request, response: aiohttp.ClientResponse) -> None:
        if response.status == 401:
            self.credentials.expire()
        raise api_error(
            str(request),
            response.status,
            await _read(response, request, _MAX_ERROR_BYTES),
            discreet=self.options.discreet or "/secrets" in request.path,
            retry_after=response.headers.get("Retry-After", ""),
            quote=request.quote,
        )


async def _read(response: aiohttp.ClientResponse, request: Request, limit: int) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise ReplyTooLarge(f"{request}: the reply is larger than the limit of {limit >> 20} MiB")
    return b"".join(chunks)


def _cause(error: Exception, request: Request) -> str:
    """aiohttp's own messages can hold the request's headers and the reply's bytes."""
    if isinstance(error, TimeoutError):
        return f"no whole reply within {request.timeout:g} s"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        detail = getattr(error.certificate_error, "verify_message", "")
        return f"the server's {BAD_CERTIFICATE}: {detail}"
    if alert := re.search(r"_ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA)\b", str(error.__cause__ or "")[:200]):
        return f"our client {BAD_CERTIFICATE}: {alert[1].lower().replace('_', ' ')}"
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, socket.gaierror):
        return f"cannot resolve {error.host}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection broke"
