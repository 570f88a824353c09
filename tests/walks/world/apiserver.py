"""One kube-apiserver process: its config, its KMS caches, and what it reads and writes.

- Its watch cache decrypts every object at start, and every later write by anyone. Each read is counted.
  For a custom resource it starts only with the first request.
- It never gets ready while a KMS plugin is unhealthy, or while it cannot read its informers' objects.
- It refuses to reload a config with an unhealthy plugin, and a reload empties its KMS caches.
- A health check calls Status, and Encrypt for a new key_id, but never Decrypt.
"""

from collections import Counter
from dataclasses import dataclass, field

from tests.oracle import configs, values
from tests.oracle.observation import Server
from tests.walks.world.etcd import BUILT_IN, CRDS, CRON_JOBS, Seed, is_sealed_with, sealed, seed_of
from tests.walks.world.rest import Refusal

_INFORMED = ("secrets", "configmaps", "namespaces", CRDS)
_SEED_SECONDS = 180  # how long it goes on writing once its plugin has stopped answering


@dataclass
class Envelope:
    """The state of one KMS provider."""

    socket: str
    seed: Seed | None = None  # that it writes with
    fresh_at: float = 0
    healthy: bool = False
    cache: set = field(default_factory=set)


class Apiserver:
    def __init__(self, guest, hostname, config, flags, inherited):
        self.guest, self.hostname, self.inherited = guest, hostname, inherited
        self.reloads = "--encryption-provider-config-automatic-reload=true" in flags
        self._switched_off = (CRON_JOBS,) if "--runtime-config=batch/v1=false" in flags else ()
        self.started, self.synced = guest.etcd.number(), False
        self.reload_outcomes, self.reported, self.written_with = {}, {}, {}  # when each was last so
        self.reads, self.writes, self.failures = Counter(), Counter(), 0
        self.requested = set(BUILT_IN)
        self.lost_plugins = ()  # the sockets of sidecars that have ended before it
        self._uncached = set(guest.etcd.values)
        self._load(config)

    # What it does by itself.

    def _load(self, config):
        self.config = config
        self.envelopes = {p.name: Envelope(p.endpoint) for p in configs.every_provider(config) if p.endpoint}
        self.ask_plugins()

    def reload(self, config):
        kms = self.guest.kms
        versions = [kms.current(p.endpoint) for p in configs.every_provider(config) if p.endpoint]
        works = all(version and version not in kms.cannot_encrypt for version in versions)
        self.reload_outcomes["success" if works else "failure"] = self.guest.etcd.number()
        if works:
            self._load(config)
        return works

    def ask_plugins(self):
        kms, etcd = self.guest.kms, self.guest.etcd
        for name, envelope in self.envelopes.items():
            if version := kms.current(envelope.socket):
                key_id = kms.key_id(version)
                self.reported[name, key_id] = etcd.number()
                known = envelope.seed and envelope.seed.key_id == key_id
                if not known and version not in kms.cannot_encrypt:
                    envelope.seed = Seed(version, key_id, etcd.number())
                    envelope.cache.add(envelope.seed)
                    self.guest.taken_up(version)
            envelope.healthy = bool(version and envelope.seed and envelope.seed.key_id == key_id)
            envelope.fresh_at = self.guest.clock.monotonic() if envelope.healthy else envelope.fresh_at

    def fill_cache(self):
        """It tries again and again for an object that it cannot read."""
        stored = self.guest.etcd.values
        self._uncached = {key for key in self._uncached if key in stored and not self._cache(stored[key])}
        self.synced = self.synced or not any(resource in _INFORMED for resource, _ in self._uncached)

    def serve_reads(self):
        """After a reload, only a client's read shows that a KMS has stopped decrypting."""
        for value in self.guest.data():
            if seed_of(value.data) and not self.as_seen().reads(value):
                self._read(value)

    def notice(self, value):
        if not self._cache(value):
            self._uncached.add((value.resource, value.name))

    def _cache(self, value):
        return value.resource in self.requested and self.serves(value.resource) and self._read(value)

    @property
    def unhealthy(self):
        return [name for name, envelope in self.envelopes.items() if not envelope.healthy]

    @property
    def ready(self):
        return self.synced and not self.unhealthy

    def serves(self, resource):
        if resource in BUILT_IN:
            return resource not in self._switched_off
        crd = self.guest.etcd.bodies.get((CRDS, resource))
        return bool(crd and crd["spec"]["versions"][0]["served"])

    # Storage.

    def read(self, value):
        """Returns whether the value is stale."""
        if not (provider := self._read(value)):
            named = (
                p for p in configs.providers(self.config, value.resource) if p.endpoint and _fits(p, value)
            )
            why = "failed to decrypt DEK" if any(named) else "no matching prefix found"
            path = f"/registry/{value.resource}/{value.name}"
            if self.guest.version >= (1, 37):
                raise Refusal(500, f"corrupt object, Code: 7, Key: {path}, data is not transformable: {why}")
            raise Refusal(500, f'unable to transform key "{path}": {why}')
        seed, writing = seed_of(value.data), provider.endpoint and self.envelopes[provider.name].seed
        moved_on = bool(seed and writing and seed.key_id != writing.key_id)
        return provider != configs.providers(self.config, value.resource)[0] or moved_on

    def _read(self, value):
        """The provider that decrypts it, if any."""
        keys = configs.providers(self.config, value.resource)
        provider = next((each for each in keys if _fits(each, value) and self._opens(each, value.data)), None)
        if configs.section(self.config, value.resource):
            self.failures += provider != keys[0]  # a key that is passed over counts as a failure
            if provider:
                seed = seed_of(value.data)
                self.reads[provider.kind, provider.name, value.resource, seed and seed.key_id] += 1
                if seed:
                    self.envelopes[provider.name].cache.add(seed)
        return provider

    def _opens(self, provider, data):
        envelope = self.envelopes.get(provider.name) if provider.endpoint else None
        if envelope and seed_of(data) in envelope.cache:
            return True
        return provider.endpoint not in self.lost_plugins and self.guest.opens(provider, data)

    def encrypt(self, resource):
        provider, seed = configs.providers(self.config, resource)[0], None
        if provider.endpoint:
            envelope = self.envelopes[provider.name]
            expired = (
                not envelope.healthy and self.guest.clock.monotonic() - envelope.fresh_at > _SEED_SECONDS
            )
            if not (seed := envelope.seed) or expired:
                raise Refusal(500, "failed to encrypt DEK")
            self.written_with[provider.name, seed.key_id] = self.guest.etcd.number()
        self.writes[provider.kind, provider.name] += 1
        return sealed(provider, seed, self.guest.etcd.number())

    def as_seen(self):
        key_ids = {name: each.seed.key_id for name, each in self.envelopes.items() if each.seed}
        return Server(self.hostname, self.config, self._opens, key_ids, self.serves)


def _fits(provider, value):
    return values.is_under(value.data, provider.kind, provider.name)


def opens_locally(provider, data):
    return provider.kind == "identity" or is_sealed_with(data, provider.secret)
