"""What a value's bytes in etcd say of its key."""

import functools
import re
from typing import NamedTuple

_ENCRYPTED = b"k8s:enc:"
_KMS_V2 = re.compile(rb"k8s:enc:kms:v2:[^:]+:")
_KEY_ID_FIELD = 2  # of the protobuf message EncryptedObject


class Value(NamedTuple):
    resource: str
    name: str
    data: bytes
    revision: int

    def __repr__(self):
        return f"{self.resource} {self.name} (under {label(self.data)})"


def is_under(data, kind, name=""):
    """A key's name may hold colons, so this compares a prefix and does not split."""
    if kind == "identity":
        return not data.startswith(_ENCRYPTED)
    return data.startswith(_prefixes(kind, name))


@functools.lru_cache(maxsize=1024)
def _prefixes(kind, name):
    versions = ("v2", "v1") if kind == "kms" else ("v1",)
    return tuple(f"k8s:enc:{kind}:{version}:{name}:".encode() for version in versions)


def label(data):
    parts = data.split(b":", 5)
    return b":".join(parts[2:5:2]).decode(errors="replace") if data.startswith(_ENCRYPTED) else "plaintext"


def key_name(data):
    """Without the `~2` of an alias."""
    return label(data).partition(":")[2].partition("~")[0]


@functools.lru_cache(maxsize=1024)
def key_id(data):
    """Of a value under KMS v2, and None for any other."""
    prefix = _KMS_V2.match(data)
    at = prefix.end() if prefix else len(data)
    while at < len(data):
        tag, at = _varint(data, at)
        number, at = _varint(data, at)
        if tag & 7:  # the number is a length
            if tag >> 3 == _KEY_ID_FIELD:
                return data[at : at + number].decode()
            at += number
    return None


def _varint(data, at):
    number = shift = 0
    while data[at] & 0x80:
        number, shift, at = number | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1
