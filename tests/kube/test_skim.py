"""The sweep's requests, against sockets that send exactly the bytes that they are told to."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest

from service.kube import tls
from service.kube.client import connect
from service.kube.errors import (
    ApiError,
    CertificateError,
    Fenced,
    ReplyTooLarge,
    Throttled,
    TransportError,
)
from service.kube.guest_credentials import guest_credentials
from service.kube.transport import Options, Request
from service.sandbox.pki import Authority

AUTHORITY = Authority("scripted")
CLOSE, HANG = object(), object()
PATCH = Request("PATCH", "/api/v1/secrets/a", {"fieldManager": "p k"}, b"[]", timeout=30)
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nfi\r\n2\r\nne\r\n0\r\n\r\n"


def reply(body=b"fine", status=b"200 OK", headers=b""):
    return b"HTTP/1.1 %b\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


@asynccontextmanager
async def scripted(*answers, options=None, trusting=AUTHORITY, prefix=""):
    """Each answer is the pieces to send for one request."""
    script, seen, handlers = iter(answers), SimpleNamespace(requests=[], connections=0), []

    async def serve(reader, writer):
        seen.connections += 1
        handlers.append(asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                seen.requests.append(await reader.readuntil(b"\r\n\r\n[]"))
                for piece in next(script):
                    if piece is CLOSE:
                        writer.close()
                    elif piece is HANG:
                        await reader.read()
                    else:
                        writer.write(piece)
                        await asyncio.sleep(0.0005)
        writer.transport.abort()

    context, pair = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), AUTHORITY.server("127.0.0.1")
    with tls.in_memory(pair.certificate + pair.key) as path:
        context.load_cert_chain(path)
    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}{prefix}"
        credentials = guest_credentials(trusting.kubeconfig(url, token="canary"), "default")
        try:
            async with connect(credentials, options) as client:
                seen.skim = lambda request=PATCH: client.transport.skim(client.server, request)
                seen.credentials = credentials
                yield seen
        finally:
            for handler in handlers:
                handler.cancel()
            await asyncio.gather(*handlers)


async def test_requests_share_a_connection_and_carry_the_prefix_the_query_and_the_identity():
    codes = []
    options = Options(observe=lambda *seen: codes.append(seen))
    async with scripted([reply(b"one")], [reply(b"two")], prefix="/k8s/c-1", options=options) as server:
        server.credentials.impersonation = [("Impersonate-User", "zoë")]
        assert [await server.skim(), await server.skim()] == [b"one", b"two"]
    first, *headers = server.requests[0].decode().split("\r\n")
    assert first == "PATCH /k8s/c-1/api/v1/secrets/a?fieldManager=p+k HTTP/1.1"
    assert {"Authorization: Bearer canary", "Impersonate-User: zoë", "Content-Length: 2"} <= set(headers)
    assert (server.connections, codes) == (1, [("PATCH", "200")] * 2)


@pytest.mark.parametrize("whole", [reply(), CHUNKED, b"HTTP/1.1 100 Continue\r\n\r\n" + reply()])
async def test_a_reply_may_be_split_anywhere(whole):
    async with scripted(*([whole[:at], whole[at:]] for at in range(1, len(whole)))) as server:
        assert {await server.skim() for _ in range(1, len(whole))} == {b"fine"}
    assert server.connections == 1


@pytest.mark.parametrize("whole", [reply(), CHUNKED])
async def test_a_reply_that_is_cut_anywhere_is_no_success(whole):
    async with scripted(*([whole[:at], CLOSE] for at in range(len(whole)))) as server:
        for _ in whole:
            with pytest.raises(TransportError):
                await server.skim()


@pytest.mark.parametrize(
    "first",
    [
        [reply(headers=b"Connection: close\r\n")],
        [b"HTTP/1.0 200 OK\r\n\r\nfine", CLOSE],
        [reply() + reply(b"stray")],
    ],
)
async def test_a_connection_that_is_ending_or_says_too_much_is_not_used_again(first):
    async with scripted(first, [reply(b"next")]) as server:
        assert [await server.skim(), await server.skim()] == [b"fine", b"next"]
    assert server.connections == 2


async def test_the_start_of_a_stray_reply_does_not_run_into_the_next():
    async with scripted([reply() + reply(b"stray")[:20]], [reply(b"next")]) as server:
        assert [await server.skim(), await server.skim()] == [b"fine", b"next"]


async def test_a_late_reply_is_never_taken_for_that_of_the_next_request():
    async with scripted([HANG, reply(b"late")], [reply(b"next")]) as server:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.skim)
            while not server.requests:
                await anyio.sleep(0.005)
            tasks.cancel_scope.cancel()
        assert await server.skim() == b"next"
    assert server.connections == 2


@pytest.mark.parametrize("answer", [[HANG], [reply(b" " * 99_999)[:60], *[b" "] * 90_000]])
async def test_the_deadline_covers_the_whole_exchange(answer):
    async with scripted(answer) as server:
        with pytest.raises(TransportError, match=r"no whole reply within 0\.1 s"):
            await server.skim(Request("PATCH", "/", body=b"[]", timeout=0.1))


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (reply(b'{"message": "canary"}', b"500 Oops"), ApiError, "HTTP 500"),
        (reply(b"", b"307 Moved", b"Location: /canary\r\n"), ApiError, "HTTP 307"),
        (b"canary\r\n\r\n", TransportError, "the connection broke"),
        (b"HTTP/1.1 101 Up\r\nConnection: upgrade\r\nUpgrade: canary\r\n\r\n", ApiError, "HTTP 101"),
        (b"HTTP/1.1 200 OK\r\nA: " + b"canary" * 20_000, TransportError, "broke"),
        (reply(b"canary" * 200_000), ReplyTooLarge, "limit of 1 MiB"),
    ],
    ids=range(6),
)
async def test_what_is_no_success_raises_and_quotes_nothing(answer, error, words):
    async with scripted([answer], options=Options(max_reply_bytes=1 << 20)) as server:
        with pytest.raises(error, match=words) as raised:
            await server.skim()
    assert "canary" not in repr(raised.value) + repr(raised.value.__cause__)


async def test_a_429_names_its_pause_and_only_the_start_of_a_long_success_is_kept():
    async with scripted([reply(b"", b"429 Slow", b"retry-after: 7\r\n")], [reply(b"x" * 99_999)]) as server:
        with pytest.raises(Throttled) as raised:
            await server.skim()
        assert (raised.value.retry_after, len(await server.skim())) == (7, 4096)


async def test_nothing_is_sent_to_a_stranger_past_the_fence_or_with_a_line_break_in_a_header():
    def fence():
        raise Fenced

    async with scripted(trusting=Authority("other")) as stranger:
        with pytest.raises(CertificateError, match="the server's certificate was not accepted"):
            await stranger.skim()
    async with scripted(options=Options(fence=fence)) as fenced:
        with pytest.raises(Fenced):
            await fenced.skim()
    async with scripted() as broken:
        broken.credentials.impersonation = [("Impersonate-User", "a\r\nB: c")]
        with pytest.raises(ValueError, match="control character"):
            await broken.skim()
    assert stranger.requests == fenced.requests == broken.requests == []
