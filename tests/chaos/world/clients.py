"""Clients that read and write through every apiserver that serves, and remember what they were told."""

import itertools
import re
import secrets
from random import Random
from typing import NamedTuple

import anyio

from service.kube.errors import KubeError
from service.kube.resources import CONFIG_MAPS, CRDS, CRON_JOBS, SECRETS, Resource
from tests.oracle.violation import Violation
from tests.support import eventually

WIDGETS = Resource("example.com", "v1", "widgets", "Widget")
_POD = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}
CRON_JOB = {"spec": {"schedule": "0 3 * * *", "jobTemplate": {"spec": {"template": {"spec": _POD}}}}}
_BODIES = {SECRETS: {"stringData": {"value": "hidden"}}, CONFIG_MAPS: {}, CRON_JOBS: CRON_JOB, WIDGETS: {}}
# Clients never write the idle ones, which leaves them to the sweep.
IDLE = [(each, f"idle-{number}") for each in _BODIES for number in range(20 if each is SECRETS else 2)]
BUSY = [(each, f"busy-{number}") for each in _BODIES for number in range(4 if each is SECRETS else 1)]
_NAMESPACE, _VALUE = "default", "example.com/value"
_PAUSE_SECONDS, _PATIENCE_SECONDS = 0.7, 5
_NO_KEY = re.compile("no matching|identity transformer")


class Write(NamedTuple):
    resource: str
    name: str
    revision: int
    server: object


class Clients:
    def __init__(self, guest):
        self.reads = self.writes = 0
        self.turn = anyio.Lock()  # whoever holds it has no request in flight
        self._guest = guest
        self._acknowledged, self._keyless, self._wrong = [], [], []  # since the last `news`
        self._latest, self._ever, self._in_doubt = {}, {}, set()

    async def seed(self):
        await self._guest.client.create(CRDS, None, _definition(WIDGETS))
        for resource, name in (*IDLE, *BUSY):
            await eventually(lambda resource=resource, name=name: self._create(resource, name))

    async def run(self):
        """Until cancelled: writes through each apiserver in turn, and reads through all of them."""
        random = Random(0)
        for number in itertools.count():
            await anyio.sleep(_PAUSE_SECONDS)
            async with self.turn:
                if not (servers := self._guest.servers()):
                    continue
                writer, written = servers[number % len(servers)], random.choice(BUSY)
                await self._write(writer, *written)
                for reader in servers:
                    await self._read(reader, *written)
                await self._read(writer, *random.choice(IDLE))

    def news(self):
        """The writes that were acknowledged, and the reads that failed for want of a key."""
        if self._wrong:
            raise Violation("durable", f"{self._wrong[0]} gave a value that is not the last one written")
        news, self._acknowledged, self._keyless = (self._acknowledged, self._keyless), [], []
        return news

    def rolled_back(self):
        """Any earlier value may be back."""
        self._latest, self._acknowledged = {key: set(each) for key, each in self._ever.items()}, []

    async def unreadable(self, skipping):
        """Reads every object through every apiserver, and names the first that fails."""
        async with self.turn:
            for server, (resource, name) in itertools.product(self._guest.servers(), (*IDLE, *BUSY)):
                if str(resource) not in skipping and not await self._read(server, resource, name):
                    return f"{server.pod_name} does not give {resource} {name}"
        return None

    async def _create(self, resource, name):
        value = self._new_value(resource, name)
        body = {"metadata": {"name": name, "annotations": {_VALUE: value}}} | _BODIES[resource]
        try:
            self._note(None, resource, value, await self._guest.client.create(resource, _NAMESPACE, body))
        except KubeError as error:  # a new definition is not served at once
            raise AssertionError(str(error)) from None
        return True

    async def _write(self, server, resource, name):
        value = self._new_value(resource, name)
        patch = {"metadata": {"annotations": {_VALUE: value}}}
        with anyio.move_on_after(_PATIENCE_SECONDS):
            try:
                reply = await server.client.patch(resource, _NAMESPACE, name, patch)
            except KubeError:
                return
            self._note(server, resource, value, reply)

    def _new_value(self, resource, name):
        value = secrets.token_hex(8)
        self._ever.setdefault((resource, name), set()).add(value)
        self._in_doubt.add(value)
        return value

    def _note(self, server, resource, value, reply):
        name, revision = reply["metadata"]["name"], int(reply["metadata"]["resourceVersion"])
        self._in_doubt.remove(value)
        self._latest[resource, name] = {value}
        self._acknowledged.append(Write(str(resource), f"{_NAMESPACE}/{name}", revision, server))
        self.writes += 1

    async def _read(self, server, resource, name):
        what = f"a read of {resource} {name} through {server.pod_name}"
        with anyio.move_on_after(_PATIENCE_SECONDS):
            try:
                found = await server.client.get(resource, _NAMESPACE, name)
            except KubeError as error:
                self._keyless += [(str(resource), what)] if _NO_KEY.search(str(error)) else []
                return False
            self.reads += 1
            value = found["metadata"]["annotations"][_VALUE]
            if value not in self._latest[resource, name] and value not in self._in_doubt:
                self._wrong.append(what)
            return True
        return False


def _definition(resource):
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec = {
        "group": resource.group,
        "scope": "Namespaced",
        "names": {"plural": resource.plural, "kind": resource.kind},
        "versions": [{"name": resource.version, "served": True, "storage": True, "schema": schema}],
    }
    return {"metadata": {"name": str(resource)}, "spec": spec}
