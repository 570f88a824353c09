"""Takes into the keyring whatever a config holds that the keyring does not account for.

This covers an apiserver that was encrypting before we came, a reverted or reinstalled workload, and a keyring
that was lost, rolled back or imported. Every key that is found becomes readable. The keyring's write key
gives way only to evidence that the keyring is out of date, never to an apiserver that is.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.keys import collisions, recovery, targets
from service.keys.key import PLAINTEXT, Key, Plugin
from service.keys.keyring import Entry, Keyring
from service.keys.revision import NO_CONFIG, SOME_SERIAL, FoundConfig, Renderer, short


@dataclass(frozen=True, slots=True)
class Server:
    """An apiserver that has started."""

    name: str
    config: str | None  # the `short` hash of what it runs: empty for no config, None if that is not known
    working: bool = True  # it has been Ready, and has not failed to read what is stored
    lost: Blocker | None = None  # what to say if its config is nowhere to be found
    healthy: frozenset[str] | None = None  # the KMS names that work in it; None if it is Ready, and so all do


@dataclass(frozen=True, slots=True)
class Findings:
    """The configs that exist, with their keys identified, and who runs which."""

    configs: Sequence[FoundConfig]
    servers: Sequence[Server]
    newer_keys: Sequence[Key] = ()  # as they stand in our latest config, if that is newer than the keyring
    has_ghost: bool = False  # an apiserver whose pod is gone may be serving

    @classmethod
    def of(
        cls,
        ring: Keyring,
        configs: Sequence[FoundConfig],
        servers: Sequence[Server],
        render: Renderer,
        *,
        thorough: bool,
        has_ghost: bool,
    ) -> "Findings":
        """Raises `Blocked` if a server may have a key that is nowhere else.

        With `thorough`, it also works out the content of configs that are gone but accounted for.
        """
        configs = list(configs)
        if NO_CONFIG not in configs and any(server.config == "" for server in servers):
            configs.append(NO_CONFIG)
        unknown = {s.config for s in servers if s.config} - {short(found.hash) for found in configs}
        accounted_for = set(map(short, ring.issued))
        if unknown - accounted_for or (unknown and thorough):
            ours = [(found.serial, found.providers) for found in configs if found.serial]
            for config_hash, state in recovery.neighbours(ring, ours, render):
                if short(config_hash) in unknown:
                    unknown.remove(short(config_hash))
                    configs.append(FoundConfig(config_hash, state.providers(), serial=state.serial))
                if not unknown:
                    break
        for server in servers:
            if server.config in unknown - accounted_for:
                why = server.lost or Blocker(
                    Reason.UNKNOWN_CONFIG,
                    f"{server.name} has loaded a config ({server.config}) that cannot be found; "
                    "put it back where the pod read it, or import an export or a snapshot with its keys",
                )
                raise Blocked(why.reason, why.message)

        kms_keys = collisions.KmsKeys(ring.keys.values())

        def identified(found: FoundConfig) -> FoundConfig:
            ours = found.serial > 0 or found.hash in ring.issued
            return dataclasses.replace(found, providers=kms_keys.identify(found.providers, ours=ours))

        later = (found for found in configs if found.serial > ring.serial)
        latest = max(later, key=lambda found: (found.in_use, found.serial), default=NO_CONFIG)
        return cls([identified(found) for found in configs], servers, latest.all_keys, has_ghost)

    def run_by(self, servers: Sequence[Server]) -> list[FoundConfig]:
        hashes = {server.config for server in servers}
        return [found for found in self.configs if short(found.hash) in hashes]

    @property
    def alive(self) -> list[FoundConfig]:
        """Those that a server runs with all their KMS plugins working."""
        return [
            each
            for server in self.servers
            for each in self.run_by([server])
            if server.healthy is None or all(key.name in server.healthy for key in each.all_keys if key.kms)
        ]

    @property
    def alive_keys(self) -> set[str]:
        return {key.id for each in self.alive for key in each.all_keys}

    @property
    def all_known(self) -> bool:
        return all(self.run_by([server]) for server in self.servers)

    @property
    def working(self) -> list[Server]:
        return [server for server in self.servers if server.working]

    def may_have_written(self, target: Key) -> bool:
        """Of the target of a keyring that may be older than etcd.

        A KMS key has not while servers work without it, and a dead one could otherwise not be backed out of.
        """
        return not (target.kms and self.working)

    def last_after(self, ring: Keyring) -> FoundConfig | None:
        """Our last config, if that is newer than the keyring."""
        later = (each for each in self.configs if each.serial > ring.serial)
        return max(later, key=lambda each: each.serial, default=None)

    def not_yet_promoted(self, ring: Keyring, *, gate_stands: bool, delivered: bool) -> list[str]:
        """The resources whose promotion no server has taken up, and that a working one may not be ready for.

        Once a server writes with the new key, one that cannot read it is broken, and is mended instead.
        So is one that cannot read the former key either.
        """
        silent = any(server.config is None for server in self.servers)
        if not self.working or (silent and delivered):
            return []
        in_use = [found for found in self.configs if found.in_use]
        return [
            pattern
            for pattern, entry in ring.resources.items()
            if entry.promoting
            and all(found.keys_of(pattern)[0] != entry.write for found in self.run_by(self.servers))
            and any(self._may_read(server, pattern, entry.earlier[0]) for server in self.servers)
            and not (gate_stands and all(entry.write in found.keys_of(pattern) for found in in_use))
        ]

    def all_read(self, key: str, patterns: Collection[str]) -> bool:
        """Whether every server is known to have it for each of them, and so would one that started now."""
        configs = [*self.run_by(self.servers), *(found for found in self.configs if found.in_use)]
        return self.all_known and all(
            key in found.keys_of(pattern) for found in configs for pattern in patterns
        )

    def _may_read(self, server: Server, pattern: str, key: str) -> bool:
        return all(key in found.keys_of(pattern) for found in self.run_by([server]))


def adopt(ring: Keyring, found: Findings, now: datetime) -> Keyring:
    restored = bool(ring.imported and ring.imported.whole)
    dropped = set() if ring.imported else _dropped_since(ring, found)
    ring = _with_newer_settings(replace(ring, imported=None), found)
    ring = _reading_what_is_written(ring, found, now)
    foreign = [each for each in found.configs if each.hash not in ring.issued]
    named = dict.fromkeys([*ring.resources, *(pattern for each in foreign for pattern in each.providers)])
    writes = {pattern: _write_key(ring, pattern, found, restored=restored) for pattern in named}
    moved = any(write != ring.entry(pattern).write for pattern, write in writes.items())
    if not (foreign or moved):
        return ring

    keys = [key for each in found.configs for key in each.all_keys]
    dormant = _dormant(ring, found)
    before = ring = ring.unretired(now).with_keys(keys, now)
    resources = {}
    for pattern, write in writes.items():
        entry = ring.entry(pattern)
        if entry.target and found.may_have_written(ring.keys[entry.target]):
            entry = entry.reading(entry.target)
        if write != entry.write:
            entry = entry.writing(write) if ring.issued else Entry(write)
        sources = found.configs if moved else foreign
        ids = dict.fromkeys(key for each in sources for key in each.keys_of(pattern))
        entry = entry.reading(*(key for key in ids if key not in dormant))
        retired = (key for key in ids if key not in (entry.write, *entry.earlier))
        # A pod that is only starting may yet write with one, and then a failed read brings it back.
        writers = (key for each in sources if each.in_use and (key := each.keys_of(pattern)[0]) in dormant)
        gone = [key for key in entry.read if key in dropped]
        leaving = tuple(dict.fromkeys((*entry.leaving, *writers, *gone)))
        resources[pattern] = replace(entry.archiving(*gone, *retired), leaving=leaving)
    issued = tuple(dict.fromkeys([*ring.issued, *(each.hash for each in foreign)]))
    ring = replace(ring.with_resources(resources), sweep_owed=True, issued=issued, adding=())
    collisions.refuse_new_aescbc_namesakes(before, ring)
    return ring.interrupted(now) if moved else ring


def _with_newer_settings(ring: Keyring, found: Findings) -> Keyring:
    """Since the keyring was stored, a KMS name may have been led to another socket, or to another key."""
    for key in (key.base for key in found.newer_keys):
        held = ring.keys.get(key.id)
        if held and held.kms and key.kms and key.kms.api_version == "v2" and not held.fingerprint:
            plugin = held.kms.plugin if key.kms.plugin == Plugin() else key.kms.plugin  # Reload notes none
            ring = targets.mended(
                ring, replace(held, kms=replace(key.kms, plugin=plugin)), first_contact=False
            )
    return ring


def _dormant(ring: Keyring, found: Findings) -> set[str]:
    """The KMS keys that stand only in old configs in which no pod has them working.

    Their plugins may be dead, and would then keep every pod unready.
    """
    latest = max(ring.serial, *(each.serial for each in found.configs), 0)
    running = found.alive
    dormant, needed = set[str](), {key.id for keys in ring.providers().values() for key in keys}
    for each in found.configs:
        superseded = 0 < each.serial < latest or (each.serial <= ring.serial and ring.issued)
        # Serials may restart after a release, so a high one says little against pods that work without it.
        old = each not in running and (superseded or (found.working and not each.in_use))
        for key in (key for key in each.all_keys if key.kms):
            retired = not each.in_use or key.id in ring.keys or ring.is_revoked(key)
            (dormant if old and retired else needed).add(key.id)
    return dormant - needed


def _dropped_since(ring: Keyring, found: Findings) -> set[str]:
    """The KMS keys of a restored keyring that we went on to sweep and retire, as every working pod shows."""
    running = found.run_by(found.working)
    if (
        not running
        or len(found.working) < len(found.servers)
        or any(each.serial <= ring.serial for each in running)
    ):
        return set()
    in_use = (each for each in found.configs if each.in_use or each in running)
    kept = {key.id for each in in_use for key in each.all_keys}
    return {id_ for id_, key in ring.keys.items() if key.kms} - kept


def _reading_what_is_written(ring: Keyring, found: Findings, now: datetime) -> Keyring:
    """A pod may come up on an old config after that was adopted without its KMS keys."""
    running = found.alive
    resources = {
        pattern: entry.reading(
            *(key for key in entry.retired if any(each.keys_of(pattern)[0] == key for each in running))
        )
        for pattern, entry in ring.resources.items()
    }
    if resources == ring.resources:
        return ring
    return replace(ring, resources=resources, sweep_owed=True).unretired(now)


def _write_key(ring: Keyring, pattern: str, found: Findings, *, restored: bool) -> str:
    entry, working = ring.entry(pattern), found.run_by(found.working)

    def may_write(config: FoundConfig) -> bool:
        """One that only lies about may be from before a release, after which serials may start again."""
        return config.in_use or all(config.keys_of(pattern)[0] in each.keys_of(pattern) for each in working)

    # A config that we wrote after this keyring was stored speaks for the keyring that is gone.
    # So does the one that a release went on to hand over, while pods work with it.
    handed_over = [each for each in working if ring.issued and each.header > ring.serial]
    if later := [e for e in found.configs if (e.serial > ring.serial or e in handed_over) and may_write(e)]:
        write, unproven = max(later, key=lambda each: (each.in_use, each.serial)).keys_of(pattern)[0], False
    elif not ring.issued:  # a first contact
        in_use = [each for each in found.configs if each.in_use]
        return _most_advanced(working or found.run_by(found.servers) or in_use[:1], pattern) or entry.write
    else:
        write, unproven = entry.write, restored

    if any(each.keys_of(pattern)[0] == write for each in working):
        return write
    # A server that works, and writes with a key that never wrote for us, has had a rotation that we missed.
    past = {PLAINTEXT.id, entry.write, *entry.earlier, *(each.id for each in ring.revoked)}
    past -= {entry.target} - {PLAINTEXT.id}  # an import counts it among the earlier keys
    superseded = {key for each in later for key in each.keys_of(pattern)}

    def is_ahead(keys: list[str], serial: int) -> bool:
        if found.has_ghost and write in keys and not (serial or unproven):
            return False  # a ghost may work with our key still, and can be given no other
        new = keys[0] not in past and (keys[0] not in superseded or serial == SOME_SERIAL)
        return new or (unproven and write not in keys)

    ahead = [each for each in working if is_ahead(each.keys_of(pattern), each.serial)]
    return _most_advanced(ahead, pattern) or write


def _most_advanced(configs: Sequence[FoundConfig], pattern: str) -> str | None:
    """The write key of one that reads what they all write. Plaintext comes last, then the order decides."""
    lists = [each.keys_of(pattern) for each in configs]
    writers = {keys[0] for keys in lists}
    best = max(lists, key=lambda keys: (writers <= set(keys), keys[0] != PLAINTEXT.id), default=None)
    return best[0] if best else None
