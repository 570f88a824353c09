"""Kubernetes Events, de-duplicated and sent in the background so that they never delay a reconcile."""

import time
from collections import OrderedDict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import anyio
import structlog

from service.api.meta import Object, timestamp
from service.kube.client import Client
from service.kube.errors import KubeError, NotFound
from service.kube.resources import EVENTS, Resource

log = structlog.get_logger()

REPEAT_SECONDS = 600  # the same Event again within this time is dropped; after it, its count goes up
_REMEMBERED = 4096
_BACKLOG = 1000


class _Event(NamedTuple):
    resource: Resource
    namespace: str
    name: str
    uid: str
    type: str
    reason: str
    message: str


@dataclass(slots=True)
class _Series:
    last: float
    name: str = ""
    count: int = 0


class EventRecorder:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._series: OrderedDict[_Event, _Series] = OrderedDict()
        self._backlog: list[tuple[_Event, _Series]] = []
        self._pending = anyio.Event()

    def normal(self, resource: Resource, about: Object, reason: str, message: str) -> None:
        self._record(_Event(resource, *about.key, about.metadata.uid, "Normal", reason, message[:1024]))

    def warning(self, resource: Resource, about: Object, reason: str, message: str) -> None:
        self._record(_Event(resource, *about.key, about.metadata.uid, "Warning", reason, message[:1024]))

    def _record(self, event: _Event) -> None:
        now = anyio.current_time()
        series = self._series.get(event)
        if series and now - series.last < REPEAT_SECONDS:
            return
        series = self._series[event] = series or _Series(now)
        series.last = now
        self._series.move_to_end(event)
        if len(self._series) > _REMEMBERED:
            self._series.popitem(last=False)
        (log.info if event.type == "Normal" else log.warning)(event.message, reason=event.reason)
        if len(self._backlog) < _BACKLOG:
            self._backlog.append((event, series))
            self._pending.set()

    async def run(self) -> None:
        while True:
            await self._pending.wait()
            self._pending = anyio.Event()
            await self.flush()

    async def flush(self) -> None:
        while self._backlog:
            event, series = self._backlog.pop(0)
            try:
                await self._send(event, series)
            except KubeError as error:
                log.warning("event not sent", reason=event.reason, error=str(error))

    async def _send(self, event: _Event, series: _Series) -> None:
        now = timestamp(datetime.now(UTC))
        series.count += 1
        repeat = {"count": series.count, "lastTimestamp": now}
        namespace = event.namespace or "default"  # the apiserver's rule for a cluster-scoped object
        if series.name:
            try:
                await self._client.patch(EVENTS, namespace, series.name, repeat)
                return
            except NotFound:
                pass  # Events expire after an hour
        series.name = f"{event.name[:230].rstrip('.-')}.{time.time_ns():x}"
        body = {
            "metadata": {"name": series.name},
            "involvedObject": {
                "apiVersion": event.resource.api_version,
                "kind": event.resource.kind,
                "namespace": event.namespace,
                "name": event.name,
                "uid": event.uid,
            },
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "planekeeper"},
            "firstTimestamp": now,
        }
        await self._client.create(EVENTS, namespace, body | repeat)
