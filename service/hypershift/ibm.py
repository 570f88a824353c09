"""IBM's key list. The config never changes, so the keyring's phases cannot protect its entries; this does.

The plugin writes with the highest version. An entry that the spec drops stays in the sidecar until a sweep
under a newer one has just ended.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

import msgspec

from service.api.blockers import Blocked, Reason
from service.api.hypershift import IbmKey
from service.hypershift import names
from service.hypershift.sources import source_of
from service.keys.keyring import Keyring, Phase

KeyList = tuple[IbmKey, ...]

_FRESH = timedelta(seconds=60)


def plan(
    wanted: KeyList, ring: Keyring | None, running: Sequence[KeyList], *, delivered: bool, now: datetime
) -> tuple[KeyList, str]:
    """The list for the sidecar, and the trigger of its sweep.

    `running` are the lists of the template and the pods. `delivered` says that the template is as the
    keyring has it.
    """
    asked = {entry.key_version: entry for entry in wanted}
    if len(asked) != len(wanted):
        raise Blocked(Reason.INVALID_SPEC, "spec.secretEncryption.kms.ibmcloud.keyList repeats a keyVersion")
    stored = _stored(ring)
    # Pods from before a drop still hold the dropped entry, so only what they write with is taken from them.
    seen = [entry for each in running for entry in (each[-1:] if stored else each)]
    held = {entry.key_version: entry for entry in (*seen, *stored)}
    if ring and delivered and stored and not _may_have_written(ring):
        held = {}  # the way out of a first list that does not work
    leaving = {v: e for v, e in held.items() if v not in asked or asked[v].identity != e.identity}
    if held and (writer := max(held)) in leaving:
        raise Blocked(
            Reason.INVALID_SPEC,
            f"keyList drops or alters keyVersion {writer}, which writes; "
            "put it back as it was and add a higher version, then drop it",
        )

    digest = names.sha256(msgspec.json.encode(wanted))[:16]
    both = _ordered(asked | leaving)
    if ring is None or not ring.trigger.startswith(digest):
        return both, digest
    at_rest = delivered and ring.phase is Phase.IDLE and not ring.sweep_owed
    if not (leaving and ring.swept_at):
        return both, ring.trigger
    # An entry has come back, or the sweep is so old that etcd may have been restored since.
    if both != stored or (at_rest and now - ring.swept_at > _FRESH):
        return both, f"{digest}@{ring.serial}@{ring.swept_at.timestamp():.0f}"
    return _ordered(asked) if at_rest else both, ring.trigger


def _stored(ring: Keyring | None) -> KeyList:
    keys = (key for keys in (ring.providers() if ring else {}).values() for key in keys)
    source = next((source_of(key) for key in keys if key.name == names.IBM_NAME), None)
    return source.key_list if source else ()


def _may_have_written(ring: Keyring) -> bool:
    ids = (id_ for entry in ring.resources.values() for id_ in (entry.write, *entry.earlier))
    return any(ring.keys[id_].name == names.IBM_NAME for id_ in ids)


def _ordered(entries: dict[int, IbmKey]) -> KeyList:
    return tuple(entries[version] for version in sorted(entries))
