"""A revision: one config, and the KMS plugins that a pod needs to run with it. Rendered, or found in use."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from service import documents
from service.api.blockers import Blocked, Reason
from service.api.meta import Json
from service.keys import canary, config, patterns
from service.keys.key import PLAINTEXT, Key, Plugin
from service.keys.keyring import Keyring, Providers

SOME_SERIAL = 1  # for a config of ours whose serial is not known. It is the lowest, so it outranks no keyring
_HEADER = "# Written by Planekeeper, serial "


@dataclass(frozen=True, slots=True)
class Revision:
    config: bytes = field(repr=False)
    plugins: Mapping[str, Plugin] = field(default_factory=dict)  # by the name of the key that needs each

    @property
    def config_hash(self) -> str:
        return config.digest(self.config)

    @property
    def encoded_plugins(self) -> bytes:
        return msgspec.json.encode(self.plugins, order="sorted")

    @property
    def name(self) -> str:
        return f"{short(self.config_hash)}-{hashlib.sha256(self.encoded_plugins).hexdigest()[:6]}"

    def plugin(self) -> Plugin:
        """All of them together. Keys may share an item only if they describe it alike."""
        plugins = [self.plugins[name] for name in sorted(self.plugins)]
        return Plugin(
            _union((item for each in plugins for item in each.sidecars), "name", "sidecar"),
            _union((item for each in plugins for item in each.volumes), "name", "volume"),
            _union((item for each in plugins for item in each.volume_mounts), "mountPath", "mount at"),
        )


Renderer = Callable[[Keyring], Revision]


@dataclass(frozen=True, slots=True)
class FoundConfig:
    hash: str
    providers: Providers
    in_use: bool = True  # by a pod or the template; otherwise it is only about to be replaced or deleted
    serial: int = 0  # of the keyring that it was rendered from; 0 if we did not write it
    header: int = 0  # the serial that it states, also once a release has made it the user's

    @classmethod
    def parse(
        cls, data: bytes, where: str, plugins: Mapping[str, Plugin], *, in_use: bool = True, serial: int = 0
    ) -> "FoundConfig":
        def with_plugin(key: Key) -> Key:
            plugin = plugins.get(key.name, Plugin())
            return replace(key, kms=replace(key.kms, plugin=plugin)) if key.kms else key

        try:
            providers = config.parse(data)
        except documents.DocumentError as error:
            raise Blocked(
                Reason.CONFIG_UNREADABLE, f"The config in {where} cannot be read: {error}"
            ) from None
        providers = {pattern: tuple(map(with_plugin, keys)) for pattern, keys in providers.items()}
        return cls(config.digest(data), providers, in_use, serial, serial_in(data))

    @property
    def all_keys(self) -> list[Key]:
        return [key for keys in self.providers.values() for key in keys]

    def keys_of(self, pattern: str) -> list[str]:
        plaintext: tuple[Key, ...] = (PLAINTEXT,)
        return [key.id for key in patterns.lookup(self.providers, pattern, plaintext)]


NO_CONFIG = FoundConfig("", {})


def short(config_hash: str) -> str:
    return config_hash.removeprefix("sha256:")[:14]


def for_rollout(ring: Keyring, *, reloads: bool = False) -> Revision:
    providers = ring.providers()
    plugins: dict[str, Plugin] = {}
    sockets: dict[str, tuple[Json, ...]] = {}
    beside = canary.trial_section(ring, providers) if ring.trial and ring.trial.settings else {}
    for key in (key for keys in (providers | beside).values() for key in keys):
        if key.kms and key.kms.plugin != Plugin():
            plugins[key.name] = key.kms.plugin
        if (
            key.kms
            and sockets.setdefault(key.kms.endpoint, key.kms.plugin.sidecars) != key.kms.plugin.sidecars
        ):
            raise Blocked(
                Reason.SIDECAR_CONFLICT,
                f"Two KMS keys with different sidecars would listen on {key.kms.endpoint}; "
                "give the new key a socket of its own",
            )
    revision = Revision(written(ring, providers, reloads=reloads), plugins)
    revision.plugin()
    return revision


def for_reload(ring: Keyring) -> Revision:
    # The serial keeps a config from ever coming round again. Otherwise a pod that still attests the first
    # of A, B, A would pass the gate with B yet to reach it.
    providers = ring.providers() | canary.serial_section(ring)
    return Revision(with_serial(ring, written(ring, providers, reloads=True)))


def with_serial(ring: Keyring, content: bytes) -> bytes:
    return f"{_HEADER}{ring.serial}.\n".encode() + content


def written(ring: Keyring, providers: Providers, *, reloads: bool = False) -> bytes:
    """The config of these providers, with the sections for a trial and for the sealed copy."""
    providers = with_escrow(ring, providers)
    samples = f"# Canary sample {ring.trial.samples}.\n" if ring.trial and ring.trial.samples else ""
    return samples.encode() + config.write(providers | canary.trial_section(ring, providers), reloads=reloads)


def with_escrow(ring: Keyring, providers: Providers) -> Providers:
    """It changes no byte of a config, unless a wildcard covers the sealed copy."""
    return providers | {patterns.ESCROW: (PLAINTEXT,)} if ring.spares_escrow else providers


def serial_in(content: bytes) -> int:
    """Of a config that `with_serial` wrote; 0 for any other."""
    match = re.match(re.escape(_HEADER).encode() + rb"([0-9]{1,15})\.\n", content)
    return int(match[1]) if match else 0


def _union(items: Iterable[Json], identity: str, noun: str) -> tuple[Json, ...]:
    union: dict[str, Json] = {}
    for item in items:
        if union.setdefault(item[identity], item) != item:
            raise Blocked(
                Reason.SIDECAR_CONFLICT,
                f"Two KMS keys in the config each need a different {noun} {item[identity]}; "
                "give the new key's another name",
            )
    return tuple(union.values())
