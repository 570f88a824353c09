"""The least that a client can do to re-encrypt every Secret: concurrent empty patches, and no checks."""

import asyncio
import ssl
import sys
import time

import aiohttp
import uvloop

from service.kube.client import JSON_PATCH, METADATA, METADATA_LIST
from service.kube.credentials import load_credentials


async def main(kubeconfig: str, concurrency: int) -> None:
    credentials = await load_credentials(kubeconfig)  # its files last as long as it does
    given = credentials.configuration
    tls = ssl.create_default_context(cafile=given.ssl_ca_cert)
    tls.load_cert_chain(given.cert_file, given.key_file)
    dial = {"ssl": tls, "server_hostname": given.tls_server_name}
    headers = {"Accept": METADATA, "Content-Type": JSON_PATCH}

    async def patch_all(paths) -> None:
        for path in paths:
            async with http.patch(path, data=b"[]", headers=headers, **dial) as reply:
                await reply.read()

    started = time.monotonic()
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(given.host, connector=connector, raise_for_status=True) as http:
        async with http.get("/api/v1/secrets", headers={"Accept": METADATA_LIST}, **dial) as reply:
            items = (await reply.json())["items"]
        paths = ("/api/v1/namespaces/{namespace}/secrets/{name}".format(**item["metadata"]) for item in items)
        await asyncio.gather(*(patch_all(paths) for _ in range(concurrency)))
    print(time.monotonic() - started)


uvloop.run(main(sys.argv[1], int(sys.argv[2])))
