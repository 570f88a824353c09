"""Replies that no apiserver should give, as faults for a proxy in front of a real one."""

import asyncio
import itertools
import json

from aiohttp import web

from tests.support.proxy import hang, reply

_ENOUGH = 256 << 20  # far past every limit, so that a client without one fails its test and ends


def streaming(piece, *, status=200, pause=0.0):
    async def fault(_proxy, request):
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        for _ in range(_ENOUGH // len(piece)):
            await response.write(piece)
            await asyncio.sleep(pause)
        return response

    return fault


def page(items, token=""):
    return json.dumps({"metadata": {"continue": token}, "items": items}).encode()


def endless_pages(per_page, name_length=10):
    numbers = itertools.count()

    async def fault(proxy, request):
        names = (f"{next(numbers):0{name_length}}" for _ in range(per_page))
        items = [{"metadata": {"name": name, "namespace": "default"}} for name in names]
        return await reply(200, page(items, f"after-{next(numbers)}"))(proxy, request)

    return fault


async def redirect(proxy, request):
    return await reply(307, Location=f"{proxy.url}/redirected")(proxy, request)


def raw(data):
    async def fault(_proxy, request):
        request.transport.write(data(request))
        request.transport.close()
        return web.Response()

    return fault


REFUSED_AT_ONCE = {
    "endless reply": streaming(b"x" * (1 << 16)),
    "endless lines": streaming(b"x\n" * (1 << 15)),
    "endless error": streaming(b"x" * (1 << 16), status=500),
    "millions of items": reply(200, b'{"metadata":{},"items":[' + b"1," * 4_000_000 + b"1]}"),
    "deep nesting": reply(200, b'{"metadata":{},"items":[' + b"[" * 1_000_000),
    "a login page": reply(200, b"<html>Please sign in</html>"),
    "redirect": redirect,
    "not HTTP": raw(lambda _: b"SSH-2.0-OpenSSH\r\n\r\n"),
}
OUTLASTING = {"trickle": streaming(b" ", pause=0.05), "silence": hang}
