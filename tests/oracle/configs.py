"""An EncryptionConfiguration, read as an apiserver reads it."""

import base64
import functools
from typing import NamedTuple

import yaml


class Provider(NamedTuple):
    """One key of one provider."""

    kind: str
    name: str = ""
    secret: bytes = b""
    endpoint: str = ""

    def __repr__(self):
        return f"{self.kind}:{self.name}" if self.name else "plaintext"


IDENTITY = Provider("identity")


class Refused(Exception):
    """No apiserver would start with this config."""


@functools.lru_cache(maxsize=4096)
def section(config, resource):
    """The keys for `resource`, of which the first writes. Empty if the config does not name it.

    The first pattern that covers it decides. All the sections with that pattern are joined.
    """
    named = (pattern for patterns, _ in sections(config) for pattern in patterns)
    first = next((pattern for pattern in named if covers(pattern, resource)), None)
    return tuple(key for patterns, keys in sections(config) if first in patterns for key in keys)


def providers(config, resource):
    """`config` is None for an apiserver that has none."""
    return section(config, resource) or (IDENTITY,)


def every_provider(config):
    return [provider for _, keys in sections(config) for provider in keys]


def covers(pattern, resource):
    return pattern in (resource, "*.*", f"*.{resource.partition('.')[2]}")


@functools.lru_cache(maxsize=1024)
def sections(config):
    found, wildcards, kms_names = [], [], set()
    for each in yaml.load(config, yaml.CSafeLoader)["resources"] if config else ():
        patterns = tuple(each["resources"])
        for pattern in patterns:
            others = [*wildcards, *(other for other in patterns if other != pattern)]
            if any(covers(other, pattern) for other in others):
                raise Refused(f"a wildcard masks {pattern}")
        wildcards += [pattern for pattern in patterns if pattern.startswith("*")]
        for kms in (provider["kms"] for provider in each["providers"] if "kms" in provider):
            if kms.get("apiVersion") == "v2" and kms["name"] in kms_names:
                raise Refused(f"the KMS name {kms['name']} stands twice")
            kms_names.add(kms["name"])
        found.append((patterns, tuple(key for provider in each["providers"] for key in _keys(provider))))
    return tuple(found)


def _keys(provider):
    ((kind, settings),) = provider.items()
    if kind == "identity":
        return [IDENTITY]
    if kind == "kms":
        return [Provider(kind, settings["name"], endpoint=settings["endpoint"])]
    return [Provider(kind, key["name"], base64.b64decode(key["secret"])) for key in settings["keys"]]
