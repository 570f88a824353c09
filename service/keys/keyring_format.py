"""A keyring as it is stored and exported. Every format that a release has written is read."""

import re

import msgspec
from msgspec.structs import replace

from service import documents
from service.api.meta import Model
from service.keys.key import KEY_LENGTHS, PLAINTEXT
from service.keys.keyring import FORMAT_VERSION, Keyring, Phase


class UnreadableKeyring(Exception):
    pass


class _Header(Model, frozen=True):
    version: int


def encode(ring: Keyring) -> bytes:
    return msgspec.json.encode(ring)


def decode(data: bytes) -> Keyring:
    if len(data) > documents.MAX_BYTES:
        raise UnreadableKeyring(f"it is larger than the limit of {documents.MAX_BYTES >> 20} MiB")
    try:
        version = msgspec.json.decode(data, type=_Header).version
        if not 1 <= version <= FORMAT_VERSION:
            raise UnreadableKeyring(
                f"it has format version {version} but this release knows only 1 to {FORMAT_VERSION}"
            )
        # Each version only adds fields, whose defaults say what the one before meant.
        ring = replace(msgspec.json.decode(data, type=Keyring), version=FORMAT_VERSION)
    except msgspec.DecodeError as error:
        raise UnreadableKeyring(documents.explain(error)) from None
    except (UnicodeDecodeError, RecursionError):
        raise UnreadableKeyring("it is not valid JSON") from None
    _check(ring)
    return ring


def _check(ring: Keyring) -> None:
    for id_, key in ring.keys.items():
        local = len(key.secret) in KEY_LENGTHS.get(key.provider, ())
        if key.id != id_ or not (local or key.provider == "identity" or (key.provider == "kms" and key.kms)):
            raise UnreadableKeyring("one of its keys has been altered")
        if key.kms and not key.kms.plugin.is_named():
            raise UnreadableKeyring("one of its sidecars, volumes or mounts has no name")
    used = {PLAINTEXT.id, ring.active, ring.target}
    for entry in (*ring.resources.values(), *(ring.imported.resources.values() if ring.imported else ())):
        used |= {entry.write, entry.target, *entry.earlier}
        if not {*entry.read, *entry.leaving} <= set(entry.earlier):
            raise UnreadableKeyring("it lists a read key that is not among the earlier keys")
    compared = {ring.trial.against} - {""} if ring.trial else set()
    if not (used - {None} <= ring.keys.keys() and compared <= ring.bases().keys()):
        raise UnreadableKeyring("it refers to a key that it does not hold")
    rotating = ring.phase in (Phase.READ_ONLY_DEPLOY, Phase.WRITE_PROMOTE)
    dates = (
        ring.phase_since,
        ring.rotated_at,
        ring.key_since,
        *(rotation.started_time for rotation in ring.history),
    )
    if ring.trial and not re.fullmatch(r"trial-[0-9a-f]{10}", ring.trial.resource):
        raise UnreadableKeyring("its trial has no valid name")
    if (rotating and not (ring.target and ring.rotation)) or not all(date.tzinfo for date in dates):
        raise UnreadableKeyring("its phase, target and history do not agree")
