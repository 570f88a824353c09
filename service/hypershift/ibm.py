"""IBM's key list: the versions of one KMS key, of which the plugin writes with the highest.

To the machine a higher one is a new version of the key, and a dropped one is retired like any key.
"""

from collections.abc import Iterable, Sequence

from service.api.blockers import Blocked, Reason
from service.api.hypershift import IbmKey
from service.hypershift import names
from service.hypershift.sources import Source, source_of
from service.keys.keyring import Keyring

KeyList = tuple[IbmKey, ...]


def held_until_swept(
    wanted: KeyList, ring: Keyring | None, running: Sequence[KeyList], *, delivered: bool
) -> KeyList:
    """The wanted list, and the entries that objects may still be under.

    `running` are the lists of the template and the pods. `delivered` says that the template is as the
    keyring has it.
    """
    asked = {entry.key_version: entry for entry in wanted}
    if len(asked) != len(wanted):
        raise Blocked(Reason.INVALID_SPEC, "spec.secretEncryption.kms.ibmcloud.keyList repeats a keyVersion")
    stored = source.key_list if (source := _stored(ring)) else ()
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
    return ordered((asked | leaving).values())


def is_new_version(source: Source, ring: Keyring | None) -> bool:
    """Whether its list differs from the one that objects may be under."""
    stored = _stored(ring)
    written = ring and stored and _may_have_written(ring)
    return bool(written and stored and (stored.key, stored.key_list) != (source.key, source.key_list))


def ordered(entries: Iterable[IbmKey]) -> KeyList:
    return tuple(sorted(entries, key=lambda entry: entry.key_version))


def _stored(ring: Keyring | None) -> Source | None:
    keys = (key for keys in (ring.providers() if ring else {}).values() for key in keys)
    return next((source_of(key) for key in keys if key.name == names.IBM_NAME), None)


def _may_have_written(ring: Keyring) -> bool:
    ids = (id_ for entry in ring.resources.values() for id_ in (entry.write, *entry.earlier))
    return any(ring.keys[id_].name == names.IBM_NAME for id_ in ids)
