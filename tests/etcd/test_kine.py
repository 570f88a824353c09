"""Against a mock with the habits that kine's source shows. It is no proof that a real kine agrees."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from service.etcd.client import connect, grpc
from service.etcd.erase import erase
from service.etcd.messages import TYPES
from service.etcd.values import Access, EtcdError, Unsupported

OURS = [f"/a_b/{n:03}".encode() for n in range(100)]


@pytest.fixture
def serve():
    """Takes handlers as {service: {method: function}}."""
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)

        def start(services):
            for service, methods in services.items():
                handlers = {name: grpc.unary_unary_rpc_method_handler(f) for name, f in methods.items()}
                server.add_generic_rpc_handlers(
                    [grpc.method_handlers_generic_handler(f"etcdserverpb.{service}", handlers)]
                )
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            return (f"http://127.0.0.1:{port}",)

        yield start
        server.stop(0).wait()


def kine_range(raw, context):
    request = TYPES["RangeRequest"].FromString(raw)
    # The start is inclusive even with a NUL after it, and "_" matches any character.
    keys = [key for key in [*OURS, b"/axb/0"] if request.range_end and key >= request.key.rstrip(b"\0")]
    pairs = [{"key": key} for key in keys[: request.limit]]
    return TYPES["RangeResponse"](
        header={"revision": 7}, kvs=pairs, more=len(keys) > request.limit
    ).SerializeToString()


async def test_it_can_be_read_but_not_erased(serve):
    access = Access(serve({"KV": {"Range": kine_range}, "Maintenance": {"Status": lambda *_: b""}}))
    async with connect(access) as client:
        assert [each.key async for each in client.scan("/a_b/")] == OURS
    with pytest.raises(Unsupported, match="kine"):
        await erase(access, "/a_b/", lambda *_: True, pytest.fail)


async def test_a_server_that_quotes_the_password_is_not_quoted(serve):
    def quote(raw, context):
        context.abort(grpc.StatusCode.INTERNAL, f"cannot handle {raw!r}")

    access = Access(serve({"Auth": {"Authenticate": quote}}), username="u", password="hunter2")
    with pytest.raises(EtcdError, match="Authenticate failed") as caught:
        async with connect(access):
            pass
    assert "hunter2" not in str(caught.value)


async def test_a_reply_that_does_not_parse_is_an_error_of_ours(serve):
    with pytest.raises(EtcdError, match="reply to Range is not etcd's"):
        async with connect(Access(serve({"KV": {"Range": lambda *_: b"\xff\xff"}}))):
            pass
