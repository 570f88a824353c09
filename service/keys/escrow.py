"""Escrow: the guest's etcd holds a copy of the config's keys, sealed with age, and so does each backup of it.

This is the copy's format; `sealing` keeps it up to date. A tenant can write it too, so the controller takes
no key from it, and it has no place for a socket, a sidecar or an image.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

import msgspec

from service.api.meta import Model
from service.keys import age
from service.keys.key import KEY_LENGTHS, Key

NAME = "keys"  # of the one object of the resource `ESCROW`

_Id = Annotated[str, msgspec.Meta(pattern=r"\A(identity|[0-9a-f]{16})\Z")]
_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z", max_length=400)]
_Pattern = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9*][-a-z0-9.*]{0,316}\Z")]


class SealedKey(Model, frozen=True):
    """Of a KMS key there is only the name."""

    provider: Literal["secretbox", "aescbc", "aesgcm", "kms"]
    name: _Text
    kms_version: Literal["", "v1", "v2"] = ""
    generated: bool = False
    created: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    sealed: bytes = b""
    proof: _Text = ""  # shows us, who have no identity, that `sealed` is ours and for which recipients

    def __str__(self) -> str:
        return f"{self.provider} key {self.name}"


class Copy(Model, frozen=True):
    """The object's spec."""

    keys: dict[_Id, SealedKey] = {}
    resources: dict[_Pattern, tuple[_Id, ...]] = {}  # the first one wrote when this was last written
    guest: _Text = ""
    namespace: _Text = ""  # the keyring's
    trigger: str = ""  # so that a recovery starts no rotation
    targets: dict[_Pattern, _Id] = {}  # about to be promoted, so they may be writing by now
    pending_trigger: str = ""  # the one that they answer


class Content(Model, frozen=True):
    """What is sealed. It names its guest, so that it is of no use in another's copy."""

    guest: str
    secret: bytes


class _Keys(Model, frozen=True):
    keys: dict[str, msgspec.Raw] = {}


class _Object(Model, frozen=True):
    spec: msgspec.Raw


def parse(stored: bytes) -> Copy:
    """From the object's JSON. A part that makes no sense is left out, and spoils no other."""
    fields: dict[str, object] = {}
    keys: dict[str, SealedKey] = {}
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        spec = msgspec.json.decode(stored, type=_Object).spec
        given = msgspec.json.decode(spec, type=dict[str, msgspec.Raw])
        for each in msgspec.structs.fields(Copy):
            with suppress(KeyError, msgspec.DecodeError):
                fields[each.name] = msgspec.json.decode(given[each.encode_name], type=each.type)
        for id_, raw in msgspec.json.decode(spec, type=_Keys).keys.items():
            with suppress(msgspec.DecodeError):
                keys[msgspec.convert(id_, _Id)] = msgspec.json.decode(raw, type=SealedKey)
    return msgspec.structs.replace(Copy(), **fields | {"keys": keys})


@dataclass(frozen=True, slots=True)
class Opened:
    keys: dict[str, Key] = field(default_factory=dict)  # the local ones, by id
    kms: dict[str, SealedKey] = field(default_factory=dict)  # their plugins have to come from elsewhere
    unopened: dict[str, str] = field(default_factory=dict)  # by id, which key and why


def open_keys(copy: Copy, identities: Sequence[age.Identity]) -> Opened:
    opened = Opened()
    for id_, each in copy.keys.items():
        if each.provider == "kms":
            opened.kms[id_] = each
            continue
        try:
            content = msgspec.json.decode(age.unseal(each.sealed, identities), type=Content)
        except age.Sealed as error:
            opened.unopened[id_] = f"{each}: {error}"
            continue
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            content = Content("", b"")
        key = Key(each.provider, each.name, content.secret, generated=each.generated, created=each.created)
        if (
            key.id == id_
            and len(key.secret) in KEY_LENGTHS[key.provider]
            and content.guest in ("", copy.guest)
        ):
            opened.keys[id_] = key
        else:
            opened.unopened[id_] = f"{each}: it has been altered"
    return opened
