"""The client against a real etcd."""

import socket
import subprocess
import sys
from dataclasses import replace

import anyio
import pytest

from service.etcd.client import connect
from service.etcd.values import Access, Compacted, EtcdError, InvalidAccess, Refused
from service.sandbox.etcd_cluster import SERVER_NAME
from service.sandbox.pki import Authority
from tests.cli.conftest import dead_port  # noqa: F401


async def read(access, prefix="/a/"):
    async with connect(access) as client:
        return [each.key.decode() async for each in client.scan(prefix)]


async def test_a_scan_is_one_revision_of_one_prefix_whatever_the_sizes(etcd, dead_port, monkeypatch):  # noqa: F811
    dead = f"http://127.0.0.1:{dead_port}"
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, dead)
    monkeypatch.delenv("no_proxy", raising=False)
    values = {f"/a/{n:04}": bytes(1_000_000 if 600 <= n < 620 else 9) for n in range(700)}
    await etcd.put_all([*values.items(), ("/a0", b"x"), ("/a-b/c", b"x")])
    async with connect(Access((dead, etcd.url))) as client:
        scan, seen = client.scan("/a/"), []
        async for stored in scan:
            if not seen:
                await etcd.put("/a/0699", b"later")
            seen.append((stored.key.decode(), stored.value))
        assert seen == list(values.items())
        assert client.skipped == (f"{dead}: connection refused",)
        assert scan.cluster_id
        assert scan.revision == (await client.call("Range", key=b"/a/0699")).kvs[0].mod_revision - 1

        values = aiter(client.scan("/a/"))
        await anext(values)
        await etcd.compact()
        with pytest.raises(Compacted):
            [each async for each in values]


async def test_certificates_name_the_user_and_each_mistake_is_told_apart(make_cluster):
    cluster = await make_cluster(1)
    await cluster.put("/a/b", b"x")
    reader, other = await cluster.add_user("reader", reads="/a/"), Authority("other")
    typed = b"\xef\xbb\xbf" + (reader.cert + b"# and its key\n" + reader.key).replace(b"\n", b"\r\n")
    for access in (
        reader,
        replace(reader, server_name=SERVER_NAME),
        replace(reader, cert=typed, key=None),
        await cluster.add_user("typist", password="hunter2", reads="/a/"),
    ):
        assert await read(access) == ["/a/b"]

    stranger = other.client("root")
    with pytest.raises(Refused, match="not permitted to call Range"):
        await read(reader, "/b/")
    for change, kind, words in (
        ({"ca": other.certificate}, EtcdError, "its certificate was not accepted; check the CA"),
        ({"server_name": "other"}, EtcdError, "not accepted for this name"),
        ({"cert": stranger.certificate, "key": stranger.key}, EtcdError, "client certificate"),
        ({"cert": None, "key": None}, EtcdError, "client certificate"),
        ({"key": stranger.key}, InvalidAccess, "not a pair"),
        ({"key": b"hunter2"}, InvalidAccess, "private key is not valid PEM"),
        ({"ca": b"hunter2"}, InvalidAccess, "CA certificate is not valid PEM"),
        ({"endpoints": (cluster.url.replace("https", "http"),)}, InvalidAccess, "must be https"),
        ({"endpoints": ("https://root:hunter2@127.0.0.1:1",)}, InvalidAccess, "must look like"),
        ({"endpoints": ("unix:///run/kine.sock",)}, InvalidAccess, "Unix socket"),
    ):
        with pytest.raises(kind, match=words) as caught:
            await read(replace(reader, **change))
        assert "hunter2" not in str(caught.value)


async def test_a_password_logs_in_again_when_its_token_is_gone(make_cluster, etcd):
    cluster = await make_cluster(1, client_certificates=False)
    await cluster.put_all((f"/a/{n:03}", b"x") for n in range(100))
    user = await cluster.add_user("typist", password="hunter2", reads="/a/")
    assert "hunter2" not in repr(user)
    async with connect(user) as client:
        values = aiter(client.scan("/a/"))
        await anext(values)
        # Turning auth off forgets every token, as five idle minutes do.
        await cluster.ctl("auth", "disable")
        await cluster.ctl("auth", "enable")
        assert len([each async for each in values]) == 99

    with pytest.raises(Refused, match="does not accept the username and password"):
        await read(replace(user, password="hunter3"))
    with pytest.raises(Refused, match="needs a username and password"):
        await read(replace(user, username=None, password=None))
    assert await read(replace(etcd.access, username="typist", password="hunter2")) == []
    with pytest.raises(EtcdError, match="check http or https"):
        await read(Access((cluster.url.replace("https", "http"),)))
    with pytest.raises(EtcdError, match="https"):
        await read(Access((etcd.url.replace("http", "https"),)))


async def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr("service.etcd.client.DIAL_TIMEOUT", 0.2)
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as silent:
        port = silent.extra(anyio.abc.SocketAttribute.local_port)
        with pytest.raises(EtcdError, match="no answer to Range in"):
            await read(Access((f"http://127.0.0.1:{port}",)))


def test_the_controller_starts_without_grpc():
    modules = "service.cli.run, service.reconcilers.encryption.etcd_access"
    code = f"import sys, {modules}; print(*(m for m in ('grpc', 'google.protobuf') if m in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


async def test_a_call_that_is_cancelled_ends_its_own_scope_and_no_other():
    """As when one guest's sweep is cancelled in its census, beside those of the others."""
    scope = anyio.CancelScope()

    async def call(port):
        with scope:
            await read(Access((f"http://127.0.0.1:{port}",)))

    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, silent.getsockname()[1])
            await anyio.wait_readable(silent)
            scope.cancel()
    assert (scope.cancelled_caught, tasks.cancel_scope.cancel_called) == (True, False)
