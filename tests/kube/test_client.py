"""The adapter against a real apiserver, through a proxy that misbehaves on cue."""

import asyncio
import json
import subprocess
import sys
import traceback

import anyio
import pytest
from aiohttp import web

from service.api.meta import Object
from service.kube.client import MERGE_PATCH, UnexpectedReply, connect
from service.kube.errors import (
    ApiError,
    Conflict,
    Expired,
    Fenced,
    KubeError,
    ReplyTooLarge,
    Throttled,
    TransportError,
)
from service.kube.guest_credentials import guest_credentials
from service.kube.resources import CONFIG_MAPS, ENCRYPTION_POLICIES, NAMESPACES, SECRETS
from service.kube.transport import Options, Request
from service.kube.watch import watch
from service.sandbox.pki import Authority
from tests.support.proxy import Proxy, cut, hang, lose_reply, reply
from tests.support.waiting import eventually

TOKEN = "canary-token"


@pytest.fixture
async def proxy(sandbox):
    async with Proxy(sandbox.authority, sandbox.url, admin=True) as proxy:
        yield proxy


@pytest.fixture
async def client(proxy):
    async with proxy.connect(token=TOKEN) as client:
        yield client


async def watched(client):
    events = []
    await watch(client, CONFIG_MAPS, "default", events.append, since="1", seconds=600)
    return events


async def test_calls_carry_the_token_and_patches_their_content_type(proxy, client):
    with pytest.raises(ApiError, match="HTTP 404"):
        await client.patch(ENCRYPTION_POLICIES, "default", "absent", {"spec": {}})
    (seen,) = proxy.requests
    assert (seen.headers["Authorization"], seen.headers["Content-Type"]) == (f"Bearer {TOKEN}", MERGE_PATCH)


@pytest.mark.parametrize(
    ("namespace", "name"), [("a", ""), ("a", ".."), ("a", "b/c"), ("", "b"), ("..", "b")]
)
async def test_a_name_that_would_change_the_path_is_never_sent(proxy, client, namespace, name):
    with pytest.raises(KubeError, match="cannot be the name"):
        await client.delete(CONFIG_MAPS, namespace, name)
    assert proxy.requests == []


async def test_a_429_is_retried_after_the_time_that_it_names(proxy, client, monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    proxy.inject(reply(429, Retry_After="7"), times=2)
    monkeypatch.setattr("service.kube.client.anyio", type("anyio", (), {"sleep": sleep}))
    found = await client.get(NAMESPACES, None, "default", Object)
    monkeypatch.undo()
    assert (found.name, pauses) == ("default", [7, 7])


async def test_endless_throttling_ends_in_an_error(proxy, client):
    proxy.inject(reply(429, Retry_After="0"), times=None)
    with pytest.raises(Throttled):
        await client.get(NAMESPACES, None, "default")


async def test_a_redirect_is_not_followed(proxy, client):
    proxy.inject(reply(307, Location=f"{proxy.url}/version"))
    with pytest.raises(ApiError, match="HTTP 307"):
        await client.get(NAMESPACES, None, "default")
    assert len(proxy.requests) == 1


async def trickle(_proxy, request):
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(6000):
        await response.write(b" ")
        await asyncio.sleep(0.02)
    return response


@pytest.mark.parametrize("fault", [hang, trickle])
async def test_the_deadline_covers_the_whole_exchange(proxy, client, fault):
    proxy.inject(fault)
    with pytest.raises(TransportError, match="no whole reply within"):
        await client.send(Request("GET", "/version", timeout=0.2))


async def test_a_write_whose_reply_is_lost_is_reported_and_not_repeated(proxy, client, namespace):
    proxy.inject(lose_reply, method="POST")
    with pytest.raises(TransportError):
        await client.create(CONFIG_MAPS, "default", {"metadata": {"name": namespace}})
    assert len(proxy.writes()) == 1
    assert await client.find(CONFIG_MAPS, "default", namespace)


async def test_conditional_writes_fail_once_the_object_has_changed(client, namespace):
    first = await client.create(CONFIG_MAPS, "default", {"metadata": {"name": namespace}})
    version = first["metadata"]["resourceVersion"]
    await client.patch(CONFIG_MAPS, "default", namespace, {"data": {"a": "1"}}, if_version=version)
    with pytest.raises(Conflict):
        await client.patch(CONFIG_MAPS, "default", namespace, {"data": {"a": "2"}}, if_version=version)
    with pytest.raises(Conflict):
        await client.delete(CONFIG_MAPS, "default", namespace, if_version=version)
    assert (await client.get(CONFIG_MAPS, "default", namespace))["data"] == {"a": "1"}


async def test_a_closed_fence_stops_writes_but_not_reads(proxy):
    def fence():
        raise Fenced

    async with proxy.connect(Options(fence=fence)) as client:
        assert await client.find(NAMESPACES, None, "default")
        with pytest.raises(Fenced):
            await client.delete(CONFIG_MAPS, "default", "absent")
    assert proxy.writes() == []


@pytest.mark.parametrize(
    "fault",
    [
        reply(400, {"message": 'admission webhook "a.b" denied the request: data is canary-data'}),
        reply(502, b"<html>canary-data</html>"),
        reply(200, b"canary-data"),
        reply(200, {"metadata": "canary-data"}),
        cut,
    ],
)
async def test_an_error_about_a_secret_quotes_neither_the_reply_nor_the_token(proxy, client, fault):
    proxy.inject(fault, times=None)
    with pytest.raises(KubeError) as raised:
        await client.get(SECRETS, "default", "key", Object)
    assert "/secrets/key" in str(raised.value)
    assert "canary" not in "".join(traceback.format_exception(raised.value)) + repr(raised.value)


async def test_a_document_that_is_not_a_list_does_not_pass_for_an_empty_one(proxy, client):
    proxy.inject(reply(200, {"kind": "Status", "metadata": {}}))
    with pytest.raises(UnexpectedReply):
        await client.list(SECRETS, "default")


async def test_a_list_that_repeats_its_continue_token_is_an_error(proxy, client):
    proxy.inject(reply(200, {"metadata": {"continue": "again"}, "items": []}), times=None)
    with pytest.raises(TransportError, match="does not end"):
        await client.list(SECRETS, "default")


async def test_only_a_list_that_is_held_whole_has_limits(proxy, monkeypatch):
    item = {"metadata": {"name": "a"}}
    proxy.inject(reply(200, {"metadata": {}, "items": [item] * 3}), times=None)
    async with proxy.connect(Options(max_list_items=3)) as client:
        assert await client.list(SECRETS) == [item] * 3
        monkeypatch.setattr("service.kube.client.MAX_LIST_BYTES", 60)
        with pytest.raises(ReplyTooLarge, match="is larger than"):
            await client.list(SECRETS)
    async with proxy.connect(Options(max_list_items=2)) as client:
        with pytest.raises(ReplyTooLarge, match="more than 2 items"):
            await client.list(SECRETS)
        assert [each async for each in client.each(SECRETS, None, dict)] == [item] * 3


async def test_a_page_that_is_too_large_is_asked_for_again_in_smaller_ones(sandbox, proxy, namespace):
    await sandbox.create_namespace(namespace)
    for number in range(3):
        body = {"metadata": {"name": f"big-{number}"}, "data": {"a": "x" * 10_000}}
        await sandbox.client.create(CONFIG_MAPS, namespace, body)
    async with proxy.connect(Options(max_reply_bytes=15_000)) as client:
        assert len(await client.list(CONFIG_MAPS, namespace)) == 3
    async with proxy.connect(Options(max_reply_bytes=5_000)) as client:
        with pytest.raises(ReplyTooLarge):
            await client.list(CONFIG_MAPS, namespace)


async def test_a_server_from_another_authority_never_sees_the_token(proxy):
    stranger = guest_credentials(Authority("other").kubeconfig(proxy.url, token=TOKEN), "default")
    async with connect(stranger) as client:
        with pytest.raises(TransportError, match="certificate was not accepted"):
            await client.get(NAMESPACES, None, "default")
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (reply(502, b"<html>Bad Gateway</html>\n"), ApiError),
        (reply(200, b"<html>Sign in</html>\n"), UnexpectedReply),
        (reply(200, b'{"type":"ERROR","object":{"code":410}}\n'), Expired),
    ],
)
async def test_a_watch_never_takes_an_error_for_an_event(proxy, client, fault, error):
    proxy.inject(fault)
    with pytest.raises(error):
        await watched(client)


async def test_a_watch_asks_for_bookmarks_and_takes_events_over_4_mib(proxy, client):
    proxy.inject(reply(200, json.dumps({"type": "ADDED", "object": {"a": "x" * (5 << 20)}}).encode() + b"\n"))
    (event,) = await watched(client)
    assert len(event.object) > 5 << 20
    assert proxy.requests[0].query.items() >= {"allowWatchBookmarks": "true", "timeoutSeconds": "600"}.items()


async def test_open_watches_cannot_use_up_the_connections_for_calls(proxy, client):
    rule = proxy.inject(hang, path="watch=true", times=None)
    async with anyio.create_task_group() as tasks:
        for count in range(1, 102):
            tasks.start_soon(watched, client)
            await eventually(lambda: rule.hits == count, interval=0.002)  # noqa: B023
        assert await client.find(NAMESPACES, None, "default")
        tasks.cancel_scope.cancel()


def test_the_librarys_generated_models_are_not_loaded():
    script = "import sys, service.kube.client; print(sum('.client.models.' in name for name in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0\n"
