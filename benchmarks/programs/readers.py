"""Keeps a guest busy: clients that each read a Secret again and again. On SIGTERM it prints their p99."""

import asyncio
import signal
import sys
import time

import uvloop

from benchmarks.figures import p99
from service.kube.client import connect
from service.kube.credentials import load_credentials
from service.kube.resources import SECRETS
from service.kube.transport import Request

_WARM_UP = 200  # reads, by when every client has its connection


async def main(kubeconfig: str, clients: str, namespace: str, name: str) -> None:
    request = Request("GET", SECRETS.path(namespace, name))
    seconds, stopped = [], asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)

    async def keep_reading() -> None:
        while not stopped.is_set():
            started = time.monotonic()
            await client.transport.skim(client.server, request)
            seconds.append(time.monotonic() - started)
            if len(seconds) == _WARM_UP:
                print("reading", flush=True)

    async with connect(await load_credentials(kubeconfig)) as client:
        await asyncio.gather(*(keep_reading() for _ in range(int(clients))))
    print(p99(seconds[_WARM_UP:]))


uvloop.run(main(*sys.argv[1:]))
