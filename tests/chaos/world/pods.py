"""A pod of the sandbox, and which config its apiserver has really loaded."""

import hashlib
import re
import time
from contextlib import suppress

from service.api.arguments import value_of
from service.kube.errors import KubeError
from service.kube.transport import Request
from tests.chaos.world.loop import call
from tests.walks.world.etcd import CRON_JOBS
from tests.walks.world.manifests import BATCH_OFF, RELOAD_FLAG
from tests.walks.world.pods import MISSING

_HASH = re.compile(
    rb'^apiserver_encryption_config_controller_last_config_info\{.*\bhash="sha256:(\w+)"', re.M
)
_METRICS = Request("GET", "/metrics", accept="text/plain", timeout=5)


class Pod:
    def __init__(self, real, guest, management):
        self.real, self.name, self.spec = real, real.name, real.spec
        self.process = None
        self.release_at = None  # when it ends, if it terminates slowly
        self.flags = real.apiserver.spec["args"]
        path = value_of(self.flags, "--encryption-provider-config")
        self._file = path and real.volumes.locate(real.apiserver.spec, path)
        self._guest, self._management = guest, management

    @property
    def ghost(self):
        return self.real.removed

    @property
    def ready(self):
        return self.real.ready

    @property
    def mounted(self):
        try:
            return self._file and self._file.read_bytes()
        except FileNotFoundError:
            return MISSING

    def ever_mounted(self):
        """The sandbox keeps each state of a volume until the pod ends."""
        with suppress(FileNotFoundError):
            files = self._file.parent.glob(f"..*/{self._file.name}") if self._file else ()
            return {file.read_bytes() for file in files}
        return set()

    def stop(self):
        """Its container is started again, unless it has no pod."""
        call(self.real.kill)
        if self.ghost:
            call(self.real.exited.wait)
        self.process = None
        self._management.changed()

    def delete(self, *, force=False, lasting=None):
        """It serves on until it is stopped if `force` is given, or for `lasting` seconds."""
        call(self._delete, force, lasting)
        self._management.changed()

    async def _delete(self, force, lasting):
        if self.real.terminating or self.real.exited.is_set():
            return
        if force or lasting:
            self.real.hold()
        self.release_at = lasting and time.monotonic() + lasting
        await self._guest.delete_pod(self.name, force=force)


class Process:
    """Its own /metrics say what it has loaded. They are dear, so it is asked only after a change."""

    def __init__(self, pod, server):
        self.pod, self.server = pod, server
        self.config = pod.mounted
        self.steady = False  # it had `config` at the last two calls of `ask`, and so in between
        self._mounted = None  # all that its pod had had, when it last answered

    def serves(self, resource):
        return resource != CRON_JOBS or BATCH_OFF not in self.pod.flags

    def ask(self):
        mounted, answered = self.pod.ever_mounted(), self._mounted is not None
        at_rest = self.steady and mounted == self._mounted and self.config == self.pod.mounted
        if at_rest or (answered and RELOAD_FLAG not in self.pod.flags):
            self.steady = True
            return
        self.steady = False
        with suppress(KubeError):
            found = _HASH.search(call(self.server.client.send, _METRICS))
            known = {hashlib.sha256(each).hexdigest().encode(): each for each in self.pod.ever_mounted()}
            if found[1] in known if found else self.pod.mounted is None:
                loaded = known[found[1]] if found else None
                self.steady = answered and loaded == self.config
                self.config, self._mounted = loaded, mounted
