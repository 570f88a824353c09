"""Keeps a guest busy: a number of clients that each read a Secret again and again, until it is stopped."""

import asyncio
import sys

import uvloop

from service.kube.client import connect
from service.kube.credentials import load_credentials
from service.kube.resources import SECRETS
from service.kube.transport import Request


async def main(kubeconfig: str, clients: str, namespace: str, name: str) -> None:
    request = Request("GET", SECRETS.path(namespace, name))

    async def keep_reading() -> None:
        while True:
            await client.transport.skim(client.server, request)

    async with connect(await load_credentials(kubeconfig)) as client:
        await client.send(request)
        print("reading", flush=True)
        await asyncio.gather(*(keep_reading() for _ in range(int(clients))))


uvloop.run(main(*sys.argv[1:]))
