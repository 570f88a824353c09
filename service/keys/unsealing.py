"""Makes of a sealed copy the backup that `recovery.restore` takes.

A tenant can forge the copy: sealing takes only a public key. So it gives key bytes and names, and all that
says where a plugin is or whose keyring this is comes from the caller.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from service.api.blockers import Blocked
from service.keys import age, escrow, patterns, wildcards
from service.keys.escrow import Copy, SealedKey
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Entry, Keyring, Owner, leading, new_keyring
from service.keys.revision import SOME_SERIAL, for_rollout

# One controller renders the configs of every tenant, so a forged copy must not make that slow.
MAX_KEYS, MAX_RESOURCES, MAX_PAIRS = 64, 128, 1024

_TRIGGER_LENGTH = 253  # as in the CRD
_EPOCH = datetime.fromtimestamp(0, UTC)
_RESOURCE = re.compile(r"\*\.\*?|(\*|[a-z0-9][-a-z0-9]*)(\.[a-z0-9][-a-z0-9]*)+|[a-z0-9][-a-z0-9]*")


class Unusable(Exception):
    """The message names keys, and quotes none."""


@dataclass(frozen=True, slots=True)
class Unsealed:
    backup: Keyring
    left_out: tuple[str, ...] = ()  # for each key that could not be had, which one and why


def unseal(
    copy: Copy, identities: Sequence[age.Identity], owner: Owner, now: datetime, known: Sequence[Key] = ()
) -> Unsealed:
    """Raises `Unusable` if a key that wrote cannot be had, as an older one would write in its place.

    `known` are the keys of the keyring, of the owner's spec and of `--kms`. The first that fits gives a KMS
    key its settings.
    """
    if len(copy.keys) > MAX_KEYS or len(copy.resources) > MAX_RESOURCES:
        raise Unusable(f"it has more than {MAX_KEYS} keys or {MAX_RESOURCES} resources")
    if not copy.keys:
        raise Unusable("it holds no key")
    keys, left_out = _keys(copy, identities, known, now)
    keys = _with_one_plugin_per_socket(keys)
    listed = _listed(copy)
    _refuse_too_many(sum(map(len, listed.values())))
    if lacking := [ids[0] for ids in listed.values() if ids[0] not in keys]:
        raise Unusable(left_out.get(lacking[0], "it lacks the key that wrote"))
    if len(keys) == 1:
        raise Unusable(next(iter(left_out.values())))

    # The copy is written before a promotion and again after it, so its target may have been writing. A KMS
    # key stays a reader, as it may have failed its trial; the spec names it, so it is tried again.
    promoted = {p: id_ for p, id_ in copy.targets.items() if p in listed and id_ in keys and keys[id_].secret}
    resources = {
        pattern: Entry(promoted.get(pattern, ids[0])).reading(*(keys[i].id for i in ids if i in keys))
        for pattern, ids in listed.items()
    }
    active = keys[leading(resources).write].base
    trigger = copy.pending_trigger if promoted else copy.trigger
    backup = replace(
        new_keyring(owner, trigger[:_TRIGGER_LENGTH], now).with_keys([*keys.values(), active], now),
        resources=resources,
        active=active.id,
        rotated_at=active.created or now,
        serial=SOME_SERIAL,
        spares_escrow=True,
        guest=copy.guest,
    )
    try:
        backup = _issued(backup)
    except Blocked:
        backup = wildcards.pooled(backup, now)  # a copy outlives keyrings, and each gives out its own names
        _refuse_too_many(sum(len(entry.configured) for entry in backup.resources.values()))
        try:
            backup = _issued(backup)
        except Blocked as refusal:
            raise Unusable(f"no config can hold its keys: {refusal.blocker.message}") from None
    return Unsealed(backup, tuple(left_out.values()))


def _issued(ring: Keyring) -> Keyring:
    """With no config issued it would pass for a first contact, and take up whatever the pods write with."""
    return replace(ring, issued=(for_rollout(ring).config_hash,))


def _refuse_too_many(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        raise Unusable(f"its resources list more than {MAX_PAIRS} keys in all")


def _keys(
    copy: Copy, identities: Sequence[age.Identity], known: Sequence[Key], now: datetime
) -> tuple[dict[str, Key], dict[str, str]]:
    """By id, those that can be had, and why not the others."""
    opened, held = escrow.open_keys(copy, identities), {key.id: key for key in reversed(known)}
    keys, left_out = {PLAINTEXT.id: PLAINTEXT}, {}
    for id_, sealed in copy.keys.items():
        key = _reached(id_, sealed, known) if id_ in opened.kms else held.get(id_) or opened.keys.get(id_)
        if key and key.name:
            keys[id_] = replace(
                key, created=key.created if id_ in held and key.created else _age(sealed, now)
            )
        elif id_ in opened.kms:
            name = sealed.name.partition("~")[0]
            left_out[id_] = f"{sealed}: no spec gives its plugin; pass --kms {name}=ENDPOINT"
        else:
            left_out[id_] = opened.unopened.get(id_, f"{sealed}: it has been altered")
    return keys, left_out


def _with_one_plugin_per_socket(keys: Mapping[str, Key]) -> dict[str, Key]:
    """`--kms` names no sidecar, so a key on the socket of one is served by that."""
    served = (key.kms for key in keys.values() if key.kms and key.kms.plugin.sidecars)
    plugins = {kms.endpoint: kms.plugin for kms in served}
    return {
        id_: replace(key, kms=replace(key.kms, plugin=plugins.get(key.kms.endpoint, key.kms.plugin)))
        if key.kms and not key.kms.plugin.sidecars
        else key
        for id_, key in keys.items()
    }


def _age(sealed: SealedKey, now: datetime) -> datetime:
    """A date in the future would put off every scheduled rotation."""
    return min(max(sealed.created or now, _EPOCH), now)


def _reached(id_: str, sealed: SealedKey, known: Iterable[Key]) -> Key | None:
    """The KMS key with this id, on the plugin of a known key with its name."""
    candidates = (
        replace(
            key, name=sealed.name, kms=replace(key.kms, api_version=sealed.kms_version, shares_name=shares)
        )
        for key in known
        if key.kms and sealed.kms_version and key.is_called(sealed.name)
        for shares in (False, True)
    )
    return next((key for key in candidates if key.id == id_), None)


def _listed(copy: Copy) -> Mapping[str, Sequence[str]]:
    """For each resource the key that wrote, then each that may have. One that none lists may have for all."""
    listed = {
        pattern: ids
        for pattern, ids in copy.resources.items()
        if ids and _RESOURCE.fullmatch(pattern) and patterns.group(pattern) != patterns.CANARY_GROUP
    }
    newest_first = sorted(copy.keys, key=lambda id_: copy.keys[id_].created or _EPOCH, reverse=True)
    unlisted = [id_ for id_ in newest_first if not any(id_ in ids for ids in listed.values())]
    return {pattern: (*ids, *unlisted) for pattern, ids in listed.items()} or {
        "secrets": (*unlisted, PLAINTEXT.id)
    }
