"""The walks' key services, with a real plugin behind each socket. The pods share them, as a node's do."""

import anyio

from service.sandbox.kms import PORTABLE_ROOT
from tests.chaos.world import ciphers
from tests.chaos.world.loop import call
from tests.walks.world import kms

MOUNT = "/kms"


def endpoint(word):
    """Of a socket that the walks name, as a pod reaches it."""
    return word.replace("unix://", f"unix://{PORTABLE_ROOT}{MOUNT}")


class Kms(kms.Kms):
    """Steps change what it records, and `apply` then makes that so."""

    def __init__(self, sandbox, *, like_vault):
        super().__init__(like_vault=like_vault)
        self.plugins = {endpoint(word): plugin for word, plugin in self.plugins.items()}
        self.folder = sandbox.directory / "kms-sockets"
        self.folder.mkdir()
        self._sandbox = sandbox
        self._running = {}  # by socket, the plugin's keys and its process
        self._versions, self._refusals = {}, set()

    def plugin_of(self, key):
        return self.plugins[endpoint(f"unix:///{key}.sock")]

    def version_of(self, data):
        """The key and version that a stored value is really under."""
        keys = {key for each in self.plugins.values() for key in (each.key, *each.former_keys)}
        return ciphers.kms_version(data, tuple(sorted(keys)))

    def has_reached(self, socket, version):
        """If so, an apiserver that runs may have the data key in its cache."""
        plugin = self.plugins.get(socket)
        return bool(plugin and version and version[0] in (plugin.key, *plugin.former_keys))

    def apply(self):
        refusals = {("Encrypt", each) for each in self.cannot_encrypt}
        refusals |= {("Decrypt", each) for each in self.cannot_decrypt}
        for verb, (key, number) in refusals ^ self._refusals:
            message = "permission denied" if (verb, (key, number)) in refusals else None
            self._sandbox.refuse_kms(key, verb, message, version=number)
        for key, number in self.versions.items():
            for _ in range(self._versions.get(key, 1), number):
                self._sandbox.rotate_kms_key(key)
        self._versions, self._refusals = dict(self.versions), refusals
        call(self._run_plugins)

    async def _run_plugins(self):
        for socket, plugin in self.plugins.items():
            keys = (plugin.key, *sorted(plugin.also_decrypts)) if plugin.alive else ()
            if socket in self._running and self._running[socket][0] != keys:
                await self._running.pop(socket)[1].stop()
            if keys and socket not in self._running:
                path = anyio.Path(self.folder, socket.rpartition("/")[2])
                process = self._sandbox.start_kms_plugin(
                    self.folder / path.name, keys, bare_key_id=self._like_vault
                )
                self._running[socket] = keys, process
                await process.until(path.exists)
