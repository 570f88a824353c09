"""A guest's etcd, and the bytes that apiservers put there.

A value has a real prefix and, under a KMS, a real key_id. In place of ciphertext it has a tag for the key
that would decrypt it. The object itself lies beside it.
"""

import functools
import hashlib
from typing import NamedTuple

from tests.oracle.values import Value

CRDS, LEASES = "customresourcedefinitions.apiextensions.k8s.io", "leases.coordination.k8s.io"
CRON_JOBS, WIDGETS = "cronjobs.batch", "widgets.example.com"
BUILT_IN = ("secrets", "configmaps", "namespaces", CRON_JOBS, LEASES, CRDS)
_NONCE_BYTES = 8


class Seed(NamedTuple):
    """What an apiserver has had a KMS encrypt, and derives its data keys from."""

    version: tuple
    key_id: str
    number: int


def sealed(provider, seed, number):
    nonce = b"%08d" % number
    if provider.kind == "identity":
        return b"k8s\0" + nonce
    if provider.kind != "kms":
        return f"k8s:enc:{provider.kind}:v1:{provider.name}:".encode() + tag(provider.secret) + nonce
    fields = (nonce, seed.key_id.encode(), "{} {} {}".format(*seed.version, seed.number).encode())
    message = b"".join(bytes([n << 3 | 2, len(field)]) + field for n, field in enumerate(fields, 1))
    return f"k8s:enc:kms:v2:{provider.name}:".encode() + message


@functools.lru_cache(maxsize=1024)
def tag(secret):
    return b"\0" + hashlib.sha256(secret).digest()[:7]


def is_sealed_with(data, secret):
    return data[:-_NONCE_BYTES].endswith(tag(secret))


@functools.lru_cache(maxsize=4096)
def seed_of(data):
    """None for a value that is not under a KMS."""
    if not data.startswith(b"k8s:enc:kms:"):
        return None
    message = data.split(b":", 5)[5][2 + _NONCE_BYTES :]
    key_id, rest = message[2 : 2 + message[1]], message[4 + message[1] :]
    key, version, number = rest.decode().split()
    return Seed((key, int(version)), key_id.decode(), int(number))


class Etcd:
    def __init__(self):
        self.values, self.bodies = {}, {}  # by resource and name
        self.leases = {}  # the apiservers' identity Leases: by hostname, when each was renewed
        self.revision = 0
        self._numbers = 0

    def number(self):
        """One that was never given before, whatever has been restored."""
        self._numbers += 1
        return self._numbers

    def put(self, resource, name, data, body):
        self.revision += 1
        value = self.values[resource, name] = Value(resource, name, data, self.revision)
        self.bodies[resource, name] = body
        return value

    def delete(self, resource, name):
        self.revision += 1
        del self.values[resource, name], self.bodies[resource, name]

    def of(self, resource):
        return sorted(value for value in self.values.values() if value.resource == resource)

    def is_unserved(self, resource):
        definition = self.bodies.get((CRDS, resource))
        return bool(definition) and not any(each["served"] for each in definition["spec"]["versions"])

    def snapshot(self):
        return dict(self.values), dict(self.bodies), dict(self.leases), self.revision

    def restore(self, snapshot):
        self.values, self.bodies, self.leases = map(dict, snapshot[:3])
        self.revision = snapshot[3]
