"""One guest and one controller, with a proxy on each of its connections that can stop it at a set moment."""

import asyncio
import base64
import json
import ssl
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from enum import Enum, auto
from functools import partial
from types import SimpleNamespace

from yarl import URL

from service.keys import keyring_format
from service.keys.keyring import COMPLETED, Phase
from tests.support import eventually
from tests.support.controller import Launcher
from tests.support.proxy import Proxy
from tests.support.rotation import Plane

PROXY_PORT = 16443
SECRETS_PAGE = 10
_SWEPT_BEFORE_THE_STOP = 5


class Moment(Enum):
    STORED = auto()  # the keyring has entered the phase, and its config is not yet delivered
    DELIVERED = auto()  # the workload is patched, and its old pods still serve
    ATTESTING = auto()  # the gate is about to ask the guest, and so to open
    SWEEPING = auto()  # between two pages, with some objects rewritten and some not


class _Link(Proxy):
    def __init__(self, rig, *arguments, **options):
        super().__init__(*arguments, **options)
        self.rig = rig
        self.abandoned = 0  # requests that the controller gave up on

    async def _handle(self, request):
        try:
            await request.read()
            await self.rig.turnstile(self, request)
            return await super()._handle(request)
        except asyncio.CancelledError:
            self.abandoned += "watch" not in request.query
            raise


class _ManagementLink(_Link):
    @asynccontextmanager
    async def forward(self, request, body):
        ring, ours = None, request.method == "PATCH" and f"/{self.rig.guest.namespace}/" in request.path
        if ours and request.path.endswith(self.rig.plane.keyring_name):
            ring = keyring_format.decode(base64.b64decode(json.loads(body)["data"]["keyring.json"]))
            await self.rig.audit(ring)
        async with super().forward(request, body) as response:
            if response.status == 200 and ring:
                self.rig.stored(ring)
            elif response.status == 200 and ours and "/deployments/" in request.path:
                self.rig.delivered = True
            yield response


class GuestLink(_Link):
    """Listens at each pod's own address, on the port that the policy names."""

    def __init__(self, rig):
        super().__init__(rig, rig.guest.authority, admin=True)
        self.page_sizes = {"secrets": SECRETS_PAGE}
        self.expired = 0  # lists that the apiserver itself answered with 410

    @asynccontextmanager
    async def forward(self, request, body):
        url = URL(request.raw_path, encoded=True)
        if "limit" in url.query and url.name in self.page_sizes:
            url = url.update_query(limit=self.page_sizes[url.name])
        self.upstream = f"https://{request.transport.get_extra_info('sockname')[0]}:{self.rig.sandbox.port}"
        rewritten = SimpleNamespace(method=request.method, raw_path=str(url), headers=request.headers)
        async with super().forward(rewritten, body) as response:
            self.rig.swept += request.method == "PATCH"
            self.expired += response.status == 410
            yield response

    async def follow_pods(self):
        context, pair = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.authority.server("127.0.0.1")
        with tempfile.NamedTemporaryFile() as file:
            file.write(pair.certificate + pair.key)
            file.flush()
            context.load_cert_chain(file.name)
        loop, listeners = asyncio.get_running_loop(), {}
        try:
            while True:
                for address in {pod.address for pod in self.rig.guest.pods()} - listeners.keys():
                    listeners[address] = await loop.create_server(
                        self._server, address, PROXY_PORT, ssl=context
                    )
                await asyncio.sleep(0.1)
        finally:
            for listener in listeners.values():
                listener.close()


class Rig:
    """Every keyring write passes through it, so it knows the phase exactly, and not by polling."""

    def __init__(self, sandbox, plane, launch):
        self.sandbox, self.plane, self.guest, self.policy = sandbox, plane, plane.guest, plane.policy
        self.phase, self.delivered, self.swept = Phase.IDLE, False, 0
        self.early = []  # what etcd held, at each write that claimed too much
        self.completions = 0
        self.management = _ManagementLink(self, sandbox.authority, sandbox.url)
        self.pods = GuestLink(self)
        self._launch = launch
        self._stops, self._reached = [], asyncio.Queue()
        self._going = asyncio.Event()
        self._going.set()
        self._completed = None

    @classmethod
    @asynccontextmanager
    async def start(cls, sandbox, namespace, key, *, also_watch=(), env=None, **guest_options):
        """With encryption on already, so that each further rotation has all four phases."""
        # Its cache would otherwise serve later pages, and hide a compaction for as long as it likes.
        flags = ["--feature-gates=ListFromCacheSnapshot=false"]
        async with AsyncExitStack() as stack:
            guest = await sandbox.create_guest(namespace, replicas=1, extra_args=flags, **guest_options)
            stack.push_async_callback(guest.delete)
            launcher = await stack.enter_async_context(Launcher(sandbox, namespace))
            self = cls(
                sandbox,
                Plane(sandbox, guest),
                partial(launcher.start, namespaces=[namespace, *also_watch], env=env),
            )
            await stack.enter_async_context(self.management)
            await stack.enter_async_context(self.pods)
            stack.push_async_callback(_cancel, asyncio.create_task(self.pods.follow_pods()))
            await self.plane.traffic.seed(3 * SECRETS_PAGE)
            await self.start_controller()
            await self.plane.apply({"port": PROXY_PORT}, key=key, previousKeysLimit=0)
            await self.policy.ready(timeout=600)
            yield self

    async def start_controller(self):
        self.controller = await self._launch(
            server=self.management.url, args=["--reconcile-timeout=15s"], wait=False
        )

    def stop_at(self, stops):
        """Each is a phase and a moment. From there all the controller's requests wait, until `resume`."""
        self._stops, self._reached = list(stops), asyncio.Queue()

    async def stopped(self):
        """The phase in which the next stop was reached."""
        try:
            return await asyncio.wait_for(self._reached.get(), 400)
        except TimeoutError:
            await self.policy.status()
            raise AssertionError(f"{self._stops[0]} was not reached: {self.policy.seen}") from None

    def resume(self):
        if self._reached.empty():  # else the controller is at the next stop already
            self._going.set()

    def reset(self):
        self.stop_at([])
        self.management.heal()
        self.pods.heal()
        self.resume()

    async def turnstile(self, link, request):
        await self._going.wait()
        if self._stops and self._stops[0][0] is self.phase and self._is_at(self._stops[0][1], link, request):
            phase, moment = self._stops.pop(0)
            if moment is Moment.SWEEPING:
                await eventually(lambda: self.swept >= _SWEPT_BEFORE_THE_STOP, interval=0.01)
            self._going.clear()
            self._reached.put_nowait(phase)
            await self._going.wait()

    def stored(self, ring):
        if ring.phase is not self.phase:
            self.phase, self.delivered, self.swept = ring.phase, False, 0
            # A fault that has not struck by now must not be credited to a later phase.
            self.management.heal()
            self.pods.heal()
        if _newest_completed(ring) != self._completed:
            self._completed, self.completions = _newest_completed(ring), self.completions + 1

    async def audit(self, ring):
        """Before a write that says Completed, or that drops a key, is let through."""
        if _newest_completed(ring) != self._completed or ring.phase is Phase.RETIRING:
            active, stored = ring.keys[ring.active], await self.plane.stored_under()
            if set(stored) != {f"{active.provider}:{active.name}"}:
                self.early.append(Counter(stored))

    def _is_at(self, moment, link, request):
        match moment:
            case Moment.STORED:
                delivers = request.path.endswith(("/secrets", "/deployments/kube-apiserver"))
                return link is self.management and request.method != "GET" and delivers
            case Moment.DELIVERED:
                return self.delivered
            case Moment.ATTESTING:
                return self.delivered and link is self.pods
            case Moment.SWEEPING:
                return link is self.pods and request.path.endswith("/secrets") and "continue" in request.query


def _newest_completed(ring):
    return next((rotation for rotation in ring.history if rotation.state == COMPLETED), None)


async def _cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
