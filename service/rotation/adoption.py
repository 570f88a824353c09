"""Takes into the keyring whatever a config holds that the keyring does not account for.

This one rule covers an apiserver that was encrypting before we came, a reverted template, a lost keyring
and a keyring restored from an older backup.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from service.rotation import patterns
from service.rotation.keyring import Entry, Keyring, Phase, Providers
from service.rotation.keys import PLAINTEXT, Key


@dataclass(frozen=True, slots=True)
class FoundConfig:
    hash: str
    providers: Providers
    in_use: bool = True  # by a pod or the template; otherwise it is only about to be replaced or deleted

    def keys_of(self, pattern: str) -> list[str]:
        plaintext: tuple[Key, ...] = (PLAINTEXT,)
        return [key.id for key in patterns.lookup(self.providers, pattern, plaintext)]


NO_CONFIG = FoundConfig("", {})


def adopt(ring: Keyring, configs: Sequence[FoundConfig], now: datetime) -> Keyring:
    """`configs` starts with the one that new pods get."""

    def safe_write_key(pattern: str) -> str:
        in_use = [config.keys_of(pattern) for config in configs if config.in_use]
        return _safe_write_key(ring.entry(pattern), in_use, promoting=ring.phase is Phase.WRITE_PROMOTE)

    behind = any(safe_write_key(pattern) != entry.write for pattern, entry in ring.resources.items())
    foreign = [config for config in configs if config.hash not in ring.issued or (behind and config.in_use)]
    if not foreign:
        return ring
    found = [key for config in foreign for keys in config.providers.values() for key in keys]
    ring = ring.unretired(now).with_keys(found, now)
    resources = {}
    for pattern in dict.fromkeys([*ring.resources, *(p for config in foreign for p in config.providers)]):
        entry, write = ring.entry(pattern), safe_write_key(pattern)
        if write != entry.write:
            entry = entry.writing(write) if ring.issued else Entry(write)
        resources[pattern] = entry.reading(*(key for config in foreign for key in config.keys_of(pattern)))

    adopted = replace(
        ring,
        resources=resources,
        sweep_owed=True,
        issued=tuple(dict.fromkeys([*ring.issued, *(config.hash for config in foreign)])),
    )
    if any(entry.write != ring.entry(pattern).write for pattern, entry in resources.items()):
        writes = (adopted.entry(pattern).write for pattern in ("secrets", *resources))
        active = adopted.keys[next((key for key in writes if key != PLAINTEXT.id), PLAINTEXT.id)].base
        adopted = replace(adopted.interrupted(now).with_keys([active], now), active=active.id)
    return adopted


def restore(ring: Keyring, backup: Keyring, now: datetime) -> Keyring:
    """Adds a backup's keys. Those that the keyring has never seen become read keys; nothing is removed."""
    unknown = [key for id_, key in backup.keys.items() if id_ not in ring.keys]
    if not unknown:
        return ring
    resources = dict(ring.unretired(now).resources)
    for pattern in dict.fromkeys([*resources, *backup.resources]):
        entry, theirs = patterns.lookup(resources, pattern, Entry()), backup.entry(pattern)
        entry = entry.reading(*(key for key in theirs.configured if key not in ring.keys))
        archived = (key for key in dict.fromkeys(theirs.earlier) if key not in (*ring.keys, *entry.earlier))
        resources[pattern] = replace(entry, earlier=(*entry.earlier, *archived))
    return replace(ring.unretired(now).with_keys(unknown, now), resources=resources, sweep_owed=True)


def _safe_write_key(entry: Entry, in_use: list[list[str]], *, promoting: bool) -> str:
    """The keyring's own write key, unless to deliver it would be a promotion that no gate has allowed."""
    if not in_use:
        return entry.write
    writers = [keys[0] for keys in in_use]
    readable_by_all = set(in_use[0]).intersection(*in_use)
    all_known = set(writers) <= {entry.write, *entry.earlier, PLAINTEXT.id}
    if all_known and (entry.write in writers or (promoting and entry.write in readable_by_all)):
        return entry.write
    least_harm = entry.write if entry.write in writers else writers[0]
    return next((key for key in writers if key in readable_by_all), least_harm)
