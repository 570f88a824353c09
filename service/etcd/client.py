"""A gRPC connection to one member of etcd. Reading needs only the part of Range that kine has too."""

import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import anyio

from service.etcd import pem
from service.etcd.messages import METHODS, TYPES
from service.etcd.rpc import awaited, grpc
from service.etcd.values import (
    Access,
    Compacted,
    EtcdError,
    InvalidAccess,
    Refused,
    StoredValue,
    Unsupported,
)

DIAL_TIMEOUT = 10.0
CALL_TIMEOUT = 60.0
_SNAPSHOT_TIMEOUT = 3600.0
_MAX_REPLY_BYTES = 12 << 20  # above the largest request that etcd advises allowing
_PAGE_BYTES = 2 << 20
_FIRST_PAGE, _LARGEST_PAGE = 16, 500

_URL = re.compile(r"(https?)://((?:[-\w.]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5}))/?", re.ASCII)
_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.max_receive_message_length": _MAX_REPLY_BYTES,
    # A fixed window, or gRPC would buffer as much of a snapshot as the network can bring.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2 << 20,
    # Each channel dials afresh, and any of a name's addresses, so that it may reach another member.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.service_config": '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}',
    "grpc.service_config_disable_resolution": 1,
}
# etcd gives one cause different status codes, by method and by version, so the words decide.
_STALE_TOKEN = re.compile("invalid auth token|revision (of auth store|in header) is old")
_WHY_UNREACHABLE = {
    "Connection refused": "connection refused",
    "CERTIFICATE_VERIFY_FAILED": "its certificate was not accepted; check the CA",
    "(?i)hostname verification|is not in peer certificate": "its certificate was not accepted for this name",
    "ALERT_(BAD_CERT|CERTIFICATE|UNKNOWN_CA)": "it did not accept our client certificate",
    "NO_COMMON_SIGNATURE_ALGORITHMS": (
        "gRPC cannot use the client certificate; it must have an RSA, P-256 or P-384 key, "
        "not P-521 or Ed25519"
    ),
    # All that etcd says when it has no certificate that we offer to verify.
    "ALERT_HANDSHAKE_FAILURE": (
        "it has no certificate or cipher that gRPC can use; its --cert-file must have an RSA, P-256 or P-384 "
        "key, not P-521 (which --auto-tls makes) or Ed25519"
    ),
    "(?i)errors resolving|DNS|address lookup": "its name does not resolve",
    "(?i)(ssl|tls) handshake|handshake read": "the TLS handshake failed; check that it serves https",
    "(?i)socket closed|reset by peer|broken pipe|end of tcp stream|wrap failed": (
        "it closed the connection; check http or https, and the client certificate"
    ),
}


class _TooLarge(EtcdError):
    pass


class _Denied(Refused):
    """The user is known, and lacks a right."""


class _StaleToken(Refused):
    pass


class _AuthDisabled(EtcdError):
    pass


class EtcdClient:
    def __init__(self, endpoint: str, access: Access) -> None:
        """Dials at the first call. The caller must `close` it."""
        self.endpoint = endpoint
        self.skipped: tuple[str, ...] = ()  # the endpoints before this one, and why each failed
        self._access = access
        self._channel = _channel(endpoint, access)
        self._token: str | None = None if access.username else ""

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._channel.close(None)

    async def call(self, method: str, *, timeout: float = CALL_TIMEOUT, **request: Any) -> Any:
        try:
            return await self._call(method, request, timeout, await self._metadata(timeout))
        except _StaleToken:
            self._token = None if self._access.username else ""
            return await self._call(method, request, timeout, await self._metadata(timeout))

    async def check(self) -> None:
        """Raises unless the member is part of a quorum. A read is refused only after that is settled."""
        try:
            await self.call("Range", timeout=DIAL_TIMEOUT, key=b"health")
        except _Denied:
            return

    def scan(self, prefix: str) -> "Scan":
        return Scan(self, prefix.encode())

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[AsyncIterator[bytes]]:
        """This member's database file, piece by piece, and then its SHA-256."""
        await self.check()  # renews the token, which a stream cannot
        stream: Any = self._channel.unary_stream(*_signature("Snapshot"))(
            TYPES["Empty"](), timeout=_SNAPSHOT_TIMEOUT, metadata=await self._metadata(DIAL_TIMEOUT)
        )
        try:
            yield (reply.blob async for reply in self._replies("Snapshot", stream))
        finally:
            stream.cancel()

    @asynccontextmanager
    async def watch(self, starts: Mapping[bytes, int]) -> AsyncIterator[AsyncIterator[Any]]:
        """The replies to a watch of each key, from its revision on."""
        stream: Any = self._channel.stream_stream(*_signature("Watch"))(
            metadata=await self._metadata(DIAL_TIMEOUT)
        )
        try:
            with self._translating("Watch", CALL_TIMEOUT), anyio.fail_after(CALL_TIMEOUT):
                for key, revision in starts.items():
                    if not stream.done():  # else the first read says why
                        request = {"key": key, "start_revision": revision, "prev_kv": True}
                        await awaited(stream.write(TYPES["WatchRequest"](create_request=request)))
            yield self._replies("Watch", stream)
        finally:
            stream.cancel()

    async def _replies(self, method: str, stream: Any) -> AsyncIterator[Any]:
        while True:
            with self._translating(method, CALL_TIMEOUT), anyio.fail_after(CALL_TIMEOUT):
                reply = await awaited(stream.read())
            if reply is grpc.aio.EOF:
                return
            if reply is None:
                raise EtcdError(f"{self.endpoint}: its reply to {method} is not etcd's")
            yield reply

    async def _metadata(self, timeout: float) -> tuple[tuple[str, str], ...]:
        if self._token is None:
            login = {"name": self._access.username, "password": self._access.password}
            try:
                token = (await self._call("Authenticate", login, timeout, ())).token
            except (_AuthDisabled, Unsupported):
                token = ""
            if not (token.isascii() and token.isprintable()):
                raise EtcdError(f"{self.endpoint}: its token is not text")
            self._token = token
        return (("token", self._token),) if self._token else ()

    async def _call(
        self, method: str, request: dict[str, Any], timeout: float, metadata: tuple[tuple[str, str], ...]
    ) -> Any:
        message = TYPES[METHODS[method][1]](**request)
        with self._translating(method, timeout):
            call = self._channel.unary_unary(*_signature(method))
            reply = await awaited(call(message, timeout=timeout, metadata=metadata))
        if reply is None:  # what gRPC makes of bytes that do not parse
            raise EtcdError(f"{self.endpoint}: its reply to {method} is not etcd's")
        return reply

    @contextmanager
    def _translating(self, method: str, timeout: float) -> Iterator[None]:
        try:
            yield
            return
        except TimeoutError:
            code, details = grpc.StatusCode.DEADLINE_EXCEEDED, ""
        except grpc.aio.AioRpcError as error:
            code, details = error.code(), error.details() or ""
        kind, why = _explain(code, details, method, timeout)
        if not why:
            # Whatever answers may quote the request.
            for secret in filter(None, (self._access.password, self._token)):
                details = details.replace(secret, "...")
            why = f"{method} failed: {details[:200] if details.isprintable() else code.name}"
        raise kind(f"{self.endpoint}: {why}")


class Scan:
    """Every value under a prefix as of one revision, holding one page at a time."""

    def __init__(self, client: EtcdClient, prefix: bytes) -> None:
        # Known once iteration has begun, even if there is no value. kine has no cluster id.
        self.revision = 0
        self.cluster_id = 0
        self._client = client
        self._prefix = prefix

    async def __aiter__(self) -> AsyncIterator[StoredValue]:
        last, limit, end = None, _FIRST_PAGE, range_end(self._prefix)
        while True:
            start = self._prefix if last is None else last + b"\0"
            try:
                page = await self._client.call(
                    "Range", key=start, range_end=end, limit=limit, revision=self.revision
                )
            except _TooLarge:
                if limit == 1:
                    raise
                limit = max(1, limit // 8)
                continue
            self.revision = self.revision or page.header.revision
            self.cluster_id = page.header.cluster_id
            size = 1
            for pair in page.kvs:
                stored = StoredValue(pair.key, pair.value, pair.mod_revision)
                size += len(stored.value)
                # kine may repeat the last key, and takes "_" in a prefix for any character.
                if stored.key != last and stored.key.startswith(self._prefix):
                    yield stored
            if not page.more:
                return
            if not page.kvs or (page.kvs[-1].key == last and limit > 1):
                raise EtcdError(f"{self._client.endpoint}: it says that there are more keys, but sends none")
            last = page.kvs[-1].key
            limit = max(2, min(_LARGEST_PAGE, limit * 2, len(page.kvs) * _PAGE_BYTES // size))


def range_end(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])


@asynccontextmanager
async def connect(access: Access) -> AsyncIterator[EtcdClient]:
    """To the first endpoint that answers and has a quorum."""
    failures: list[EtcdError] = []
    for endpoint in access.endpoints:
        client = EtcdClient(endpoint, access)
        try:
            try:
                await client.check()
            except EtcdError as error:
                failures.append(error)
                continue
            client.skipped = tuple(map(str, failures))
            yield client
            return
        finally:
            await client.close()
    kind = Refused if any(isinstance(error, Refused) for error in failures) else EtcdError
    raise kind("; ".join(map(str, failures)) or "no endpoint is given")


def _channel(endpoint: str, access: Access) -> grpc.aio.Channel:
    if endpoint.startswith(("unix:", "unixs:")):
        raise InvalidAccess("an endpoint on a Unix socket is not supported; give one like https://HOST:PORT")
    url = _URL.fullmatch(endpoint)
    if not url or not 0 < int(url[3]) < 65536:
        raise InvalidAccess("an endpoint must look like https://HOST:PORT")  # it may hold a password
    target, options = f"dns:///{url[2]}", list(_OPTIONS.items())
    if url[1] == "http":
        if access.ca or access.cert:
            raise InvalidAccess(f"there are certificates, so {endpoint} must be https")
        return grpc.aio.insecure_channel(target, options)
    if access.server_name:
        options.append(("grpc.ssl_target_name_override", access.server_name))
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*pem.checked(access)), options)


def _signature(method: str) -> tuple[str, Any, Any]:
    service, request, response = METHODS[method]
    return f"/etcdserverpb.{service}/{method}", TYPES[request].SerializeToString, TYPES[response].FromString


def _explain(code: grpc.StatusCode, details: str, method: str, timeout: float) -> tuple[type[EtcdError], str]:
    if "has been compacted" in details:
        return Compacted, "the revision was compacted while it was being read"
    if _STALE_TOKEN.search(details):
        return _StaleToken, "it does not accept the token that it has just issued"
    if "authentication is not enabled" in details:
        return _AuthDisabled, "authentication is not enabled"
    if "authentication failed" in details or "password was given for no password user" in details:
        return Refused, "it does not accept the username and password"
    if "user name is empty" in details:
        return Refused, "it needs a username and password, or a client certificate that names a user"
    if re.search("(auth|etcdserver): (permission denied|user (name )?not found)", details):
        where = " there" if method == "Range" else ""
        return _Denied, f"this user is not permitted to call {method}{where}"
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return EtcdError, f"no answer to {method} in {timeout:g} s"
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return _TooLarge, f"a value is larger than the limit of {_MAX_REPLY_BYTES >> 20} MiB"
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return Unsupported, f"it does not implement {method}"
    if code is grpc.StatusCode.UNAVAILABLE:
        for pattern, why in _WHY_UNREACHABLE.items():
            if re.search(pattern, details):
                return EtcdError, why
    return EtcdError, ""
