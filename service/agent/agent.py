"""Reports a node's file, and carries out the controller's order. See `workloads.hosts`."""

from typing import NoReturn

import anyio
import anyio.to_thread
import structlog
from aiohttp import web
from msgspec.structs import replace

from service import documents
from service.agent.hostfile import HostFile, Unusable
from service.api.meta import Secret
from service.keys import config
from service.keys.revision import serial_in
from service.kube.client import Client, connect
from service.kube.credentials import Credentials
from service.kube.errors import KubeError
from service.kube.resources import SECRETS
from service.workloads import hosts
from service.workloads.hosts import ORDER_SECRET, REPORTS_SECRET, Order, Report
from service.workloads.staticpods import NAMESPACE

log = structlog.get_logger()

_ROUND_SECONDS = 15


class Agent:
    def __init__(self, node: str, file: HostFile, address: str, port: int) -> None:
        self._node, self._file, self._address, self._port = node, file, address, port
        self._placed = ""  # the stamp of the file that we wrote last
        self.failure: str | None = "it has yet to report"

    async def run(self, credentials: Credentials, interval: float) -> NoReturn:
        """It polls. A watch would show nothing of a restore of etcd, which takes both Secrets back."""
        await anyio.to_thread.run_sync(self._file.tidy)
        while True:
            try:
                # The apiserver behind a connection may be the very one that this file keeps from reading.
                async with connect(credentials) as client:
                    while True:
                        with anyio.fail_after(_ROUND_SECONDS):
                            await self.round(client)
                        self.failure = None
                        await anyio.sleep(interval)
            except (KubeError, TimeoutError) as error:
                failure = str(error) or f"no answer within {_ROUND_SECONDS} s"
                if failure != self.failure:
                    log.warning("cannot use the Secrets", error=failure)
                self.failure = failure
                await anyio.sleep(interval)

    async def round(self, client: Client) -> None:
        order = Order.of(await client.find(SECRETS, NAMESPACE, ORDER_SECRET, Secret))
        reports = await client.get(SECRETS, NAMESPACE, REPORTS_SECRET, Secret)
        last = Report.decode(reports.data.get(self._node, b""))
        report = await anyio.to_thread.run_sync(self.carry_out, order, last)
        if report != last:
            await client.patch(SECRETS, NAMESPACE, REPORTS_SECRET, {"data": {self._node: report.encode()}})
            log.info("file reported", exists=report.content is not None, problem=report.problem or None)

    def carry_out(self, order: Order, last: Report | None) -> Report:
        """Returns what there is to report then. `last` was reported before, perhaps by a predecessor."""
        found, problem = self._file.look(), ""
        if order.config and order.applies_to(self._node, found):
            try:
                found = self._place(found, order.config)
            except Unusable as error:
                problem = str(error)
        ours = (self._placed, last.stamp if last and last.placed else "")
        return replace(
            found,
            placed=bool(found.stamp) and found.stamp in ours,
            problem=problem or found.problem,
            address=self._address,
            port=self._port,
        )

    async def prove(self, request: web.Request) -> web.Response:
        found = await anyio.to_thread.run_sync(self._file.look)
        return web.Response(text=hosts.proof(found.stamp, request.query.get("challenge", "")))

    def _place(self, found: Report, content: bytes) -> Report:
        if len(content) > hosts.MAX_FILE_BYTES:
            raise Unusable(f"the new config is larger than the limit of {hosts.MAX_FILE_BYTES >> 10} KiB")
        try:
            config.parse(content)
        except documents.DocumentError as error:
            raise Unusable(f"the config in Secret {ORDER_SECRET} is not valid: {error}") from None
        placed = self._file.replace(found.stamp, content)
        if placed and placed.content == content:
            self._placed = placed.stamp
            log.info("file replaced", serial=serial_in(content))
        return placed or self._file.look()
