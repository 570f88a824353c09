"""Tells from a value's bytes in etcd which key it is stored under."""

import re
from typing import NamedTuple

_PREFIX = re.compile(rb"k8s:enc:([a-z]+):v[0-9]:([^:]{0,256}):")


class StoredKey(NamedTuple):
    provider: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.provider}:{self.name}" if self.name else self.provider

    @property
    def label(self) -> str:
        return "plaintext" if self.provider == "identity" else str(self)


def key_of(value: bytes) -> StoredKey:
    if match := _PREFIX.match(value):
        return StoredKey(match[1].decode(), match[2].decode(errors="replace"))
    return StoredKey("unknown" if value.startswith(b"k8s:enc:") else "identity")
