"""Reads stored values straight from etcd, through the JSON gateway on its client port."""

from collections.abc import AsyncIterator
from dataclasses import replace

import msgspec

from service.kube.client import Client, decode
from service.kube.credentials import Credentials
from service.kube.errors import ReplyTooLarge, Throttled
from service.kube.transport import Options, Request

OPTIONS = Options(discreet=True, max_reply_bytes=8 << 20)
_PAGE_SIZE = 500


class StoredValue(msgspec.Struct, frozen=True):
    key: bytes
    value: bytes = b""

    def __repr__(self) -> str:
        return f"StoredValue({self.key!r})"


class _Header(msgspec.Struct, frozen=True):
    revision: str


class _Range(msgspec.Struct, frozen=True):
    header: _Header
    kvs: list[StoredValue] = []
    more: bool = False


def etcd_credentials(
    endpoint: str,
    *,
    cacert: str | None = None,
    cert: str | None = None,
    key: str | None = None,
    tls_server_name: str | None = None,
) -> Credentials:
    """Use with `connect(credentials, OPTIONS)`."""
    credentials = Credentials()
    configuration = credentials.configuration
    configuration.host = endpoint.rstrip("/")
    configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file = cacert, cert, key
    configuration.tls_server_name = tls_server_name
    return credentials


async def scan(etcd: Client, prefix: str) -> AsyncIterator[StoredValue]:
    """Every value under `prefix` as of one revision, holding one page at a time."""
    start = prefix.encode()
    end = start[:-1] + bytes([start[-1] + 1])
    request, revision, page_size = Request("POST", "/v3/kv/range"), "0", _PAGE_SIZE
    while True:
        body = {"key": start, "range_end": end, "limit": page_size, "revision": revision}
        asked = replace(request, body=msgspec.json.encode(body))
        try:
            # etcd 3.4's gateway answers 429 to a page over 4 MiB, and asking again would not help.
            reply = await (etcd.send(asked) if page_size == 1 else etcd.transport.send(etcd.server, asked))
        except (ReplyTooLarge, Throttled):
            if page_size == 1:
                raise
            page_size = max(1, page_size // 8)
            continue
        page = decode(reply, _Range, "etcd's reply")
        for stored in page.kvs:
            yield stored
        if not (page.more and page.kvs):
            return
        start = page.kvs[-1].key + b"\0"
        revision = page.header.revision if revision == "0" else revision
        if sum(len(stored.value) for stored in page.kvs) < OPTIONS.max_reply_bytes // 8:
            page_size = min(_PAGE_SIZE, page_size * 2)
