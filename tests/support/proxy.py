"""A TLS-terminating loopback proxy that breaks the traffic to a real apiserver on demand.

    async with Proxy(sandbox.authority, sandbox.url) as proxy:
        controller = await start_controller(server=proxy.url)
        proxy.inject(lose_reply, method="PATCH", path="/secrets/")

A bearer token passes through. A client certificate cannot, so `admin=True` gives the proxy its own.
"""

import asyncio
import json
import re
import ssl
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from yarl import URL

from service.kube.client import connect
from service.kube.guest_credentials import guest_credentials

_PASSED_ON = ("Accept", "Authorization", "Content-Type", "Retry-After", "User-Agent")


@dataclass
class Seen:
    method: str
    path: str
    query: dict[str, str]
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)


@dataclass
class Rule:
    fault: Callable
    method: str | None
    path: str
    times: int | None
    hits: int = 0


def reply(status, body=None, **headers):
    """A fault: answers without asking the apiserver. The default body is a Status."""
    if not isinstance(body, bytes):
        body = json.dumps(body or {"kind": "Status", "code": status, "message": "injected"}).encode()

    async def fault(_proxy, _request):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return web.Response(status=status, body=body, headers=named)

    return fault


async def cut(_proxy, request):
    """A fault: drops the connection before the apiserver sees the request."""
    if request.transport:
        request.transport.abort()
    return web.Response()


async def hang(_proxy, _request):
    """A fault: keeps the connection open and never answers."""
    await asyncio.Event().wait()


async def lose_reply(proxy, request):
    """A fault: the apiserver acts on the request, and the client never learns it."""
    async with proxy.forward(request, await request.read()) as response:
        await response.read()
    return await cut(proxy, request)


class Proxy:
    """`authority` is the upstream's, so its clients trust the proxy too."""

    def __init__(self, authority, upstream=None, *, admin=False, names=()):
        self.authority = authority
        self.upstream = upstream
        self.requests: list[Seen] = []
        self._admin = admin
        self._names = names
        self._rules = []
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._stack = AsyncExitStack()

    def inject(self, fault, *, method=None, path="", times=1):
        """Applies `fault` to the next `times` matching requests, or to all if None.

        `path` is a pattern, searched for in the path and query. The result counts its `hits`.
        """
        self._rules.append(Rule(fault, method, path, times))
        return self._rules[-1]

    def stall(self):
        """Holds every request and every byte of every open reply, until `heal`."""
        self._flowing.clear()

    def heal(self):
        self._rules.clear()
        self._flowing.set()

    def cut(self):
        """Drops every open connection."""
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    def writes(self):
        return [seen for seen in self.requests if seen.method != "GET"]

    def connect(self, options=None, *, token="unused"):
        """A client of ours that goes through this proxy."""
        return connect(
            guest_credentials(self.authority.kubeconfig(self.url, token=token), "default"), options
        )

    def forward(self, request, body):
        skipped = ("Authorization",) if self._admin else ()
        return self._session.request(
            request.method,
            URL(self.upstream + request.raw_path, encoded=True),
            headers={k: v for k, v in _passed_on(request.headers).items() if k not in skipped},
            data=body or None,
            allow_redirects=False,
        )

    async def __aenter__(self):
        serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _load(serving, self.authority.server("127.0.0.1", *self._names))
        calling = ssl.create_default_context(cadata=self.authority.certificate.decode())
        calling.check_hostname = False  # a guest's certificate does not name its pods' addresses
        if self._admin:
            _load(calling, self.authority.client("admin", ["system:masters"]))
        self._session = await self._stack.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=calling, limit=0), timeout=aiohttp.ClientTimeout()
            )
        )
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(self._server, shutdown_timeout=1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=serving).start()
        self.url = f"https://127.0.0.1:{runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        self.cut()
        await self._stack.aclose()

    async def _handle(self, request):
        body = await request.read()
        self.requests.append(Seen(request.method, request.path, dict(request.query), request.headers, body))
        await self._flowing.wait()
        with suppress(aiohttp.ClientError, ConnectionError):
            for rule in self._rules:
                wanted = rule.method in (None, request.method) and re.search(rule.path, request.raw_path)
                if wanted and rule.hits != rule.times:
                    rule.hits += 1
                    return await rule.fault(self, request)
            return await self._relay(request, body)
        return await cut(self, request)

    async def _relay(self, request, body):
        async with self.forward(request, body) as upstream:
            response = web.StreamResponse(status=upstream.status, headers=_passed_on(upstream.headers))
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await self._flowing.wait()
                await response.write(chunk)
            await self._flowing.wait()
            return response


def _passed_on(headers):
    return {name: headers[name] for name in _PASSED_ON if name in headers}


def _load(context, pair):
    with tempfile.NamedTemporaryFile() as file:
        file.write(pair.certificate + pair.key)
        file.flush()
        context.load_cert_chain(file.name)
