"""Turns what an apiserver stores into a manifest that it would take back."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from google.protobuf.message import DecodeError

from service.api.meta import Json, Model
from service.decryption.messages import TYPES

_PROTOBUF, _CBOR = b"k8s\0", b"\xd9\xd9\xf7"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_NOT_SERVED = "apiextensions.k8s.io/v1beta1"  # and yet it is how a CRD is stored
_BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Metadata(Model, frozen=True):
    """The rest belongs to the old object. With an owner that is gone, the new one would be collected."""

    name: Annotated[str, msgspec.Meta(min_length=1)]
    namespace: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Typed(Model, frozen=True):
    api_version: str
    kind: str


class _Object(_Typed, frozen=True):
    metadata: _Metadata


def is_object(plain: bytes) -> bool:
    """Whether it is in one of an apiserver's encodings, as random bytes are not."""
    try:
        if plain.startswith(_PROTOBUF):
            return bool(_unknown(plain).type.kind)
        if plain.startswith(_CBOR):
            return b"apiVersion" in plain
        return bool(msgspec.json.decode(plain, type=_Typed).kind)
    except RecursionError:
        return True
    except (DecodeError, *_BAD_JSON):
        return False


def manifest(plain: bytes) -> Json | None:
    """Of a Secret, a ConfigMap or a custom resource. None for anything else."""
    with suppress(DecodeError, *_BAD_JSON):
        body = _from_protobuf(plain) if plain.startswith(_PROTOBUF) else msgspec.json.decode(plain)
        found = msgspec.convert(body, _Object)
        if found.api_version != _NOT_SERVED:
            metadata = msgspec.to_builtins(found.metadata)
            (metadata.get("annotations") or {}).pop(_LAST_APPLIED, None)
            head = {"apiVersion": found.api_version, "kind": found.kind, "metadata": _filled(metadata)}
            return head | {name: value for name, value in body.items() if name not in head}
    return None


def _unknown(plain: bytes) -> Any:
    return TYPES["Unknown"].FromString(plain[len(_PROTOBUF) :])


def _from_protobuf(plain: bytes) -> Json:
    unknown = _unknown(plain)
    kind = unknown.type.kind
    if unknown.type.api_version != "v1" or kind not in ("Secret", "ConfigMap"):
        return {}
    stored = TYPES[kind].FromString(unknown.raw)
    metadata = {
        "name": stored.metadata.name,
        "namespace": stored.metadata.namespace,
        "labels": _as_text(stored.metadata.labels),
        "annotations": _as_text(stored.metadata.annotations),
    }
    if kind == "Secret":
        content = {"type": stored.type, "data": _as_base64(stored.data)}
    else:
        # A client that speaks protobuf can put any bytes in `data`. A manifest can hold them only in base64.
        binary = [*stored.binary_data, *(each for each in stored.data if not _is_text(each.value))]
        text = (each for each in stored.data if _is_text(each.value))
        content = {"data": _as_text(text), "binaryData": _as_base64(binary)}
    head = {"apiVersion": "v1", "kind": kind, "metadata": _filled(metadata)}
    return head | _filled({"immutable": stored.immutable, **content})


def _is_text(value: bytes) -> bool:
    return value.decode(errors="ignore").encode() == value


def _as_text(entries: Iterable[Any]) -> dict[str, str]:
    return {each.key: each.value.decode(errors="replace") for each in entries}


def _as_base64(entries: Iterable[Any]) -> dict[str, str]:
    return {each.key: base64.b64encode(each.value).decode() for each in entries}


def _filled(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
