"""Key services, and the plugins that lead to them."""

from dataclasses import dataclass, field

# Two sockets reach one key, and nothing listens on the last.
SOCKETS = {"unix:///a.sock": "a", "unix:///a2.sock": "a", "unix:///b.sock": "b", "unix:///c.sock": "c"}
NO_PLUGIN = "unix:///nothing.sock"


@dataclass
class Plugin:
    key: str
    alive: bool = True
    retired: bool = False  # its owner has stopped it for good, as nothing needed it
    former_keys: set = field(default_factory=set)
    also_decrypts: set = field(default_factory=set)


class Kms:
    """A version of a key is a pair, such as ("a", 1)."""

    def __init__(self, *, like_vault):
        self._like_vault = like_vault
        self.plugins = {socket: Plugin(key) for socket, key in SOCKETS.items()}
        self.versions = {}
        self.cannot_encrypt = set()
        self.cannot_decrypt = set()
        self.used = set()  # the versions that an apiserver has taken up
        self.untried = set()  # of those, the ones that a trial would have found out

    def current(self, socket):
        """None if the plugin does not answer."""
        plugin = self.plugins.get(socket)
        return (plugin.key, self.versions.get(plugin.key, 1)) if plugin and plugin.alive else None

    def key_id(self, version):
        return str(version[1]) if self._like_vault else f"{version[0]}/{version[1]}"

    def decrypts(self, socket, version):
        plugin = self.plugins.get(socket)
        holds = plugin and plugin.alive and version[0] in (plugin.key, *plugin.also_decrypts)
        return bool(holds) and version not in self.cannot_decrypt

    def rotate(self, key):
        self.versions[key] = self.versions.get(key, 1) + 1
        return key, self.versions[key]

    def is_broken(self, version):
        """Whether the test has done anything to this key that could make a value under it unreadable."""
        key = version[0]
        return version in self.cannot_decrypt or any(
            (key in (plugin.key, *plugin.also_decrypts) and not plugin.alive)
            or key in plugin.former_keys - plugin.also_decrypts
            for plugin in self.plugins.values()
        )

    @property
    def is_well(self):
        return not (self.cannot_encrypt or self.cannot_decrypt) and all(
            (plugin.alive or plugin.retired) and plugin.former_keys <= plugin.also_decrypts
            for plugin in self.plugins.values()
        )

    def revive(self, sockets):
        for plugin in filter(None, map(self.plugins.get, sockets)):
            plugin.alive, plugin.retired = plugin.alive or plugin.retired, False

    def mend(self):
        self.cannot_encrypt, self.cannot_decrypt, self.untried = set(), set(), set()
        for plugin in self.plugins.values():
            plugin.alive = not plugin.retired
            plugin.also_decrypts |= plugin.former_keys
