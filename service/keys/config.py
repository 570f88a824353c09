"""Reads and writes an EncryptionConfiguration."""

import base64
import functools
import graphlib
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import yaml

from service import documents
from service.api.blockers import Blocked, Reason
from service.api.meta import Json, Model
from service.keys import patterns
from service.keys.key import KEY_LENGTHS, PLAINTEXT, Key, Kms
from service.keys.keyring import Providers


class _Strict(Model, frozen=True, forbid_unknown_fields=True):
    """A field that we would drop on rewriting may be one that the data depends on."""


class _LocalKey(_Strict, frozen=True):
    name: str
    secret: str


class _Cipher(_Strict, frozen=True):
    keys: list[_LocalKey]


class _Kms(_Strict, frozen=True):
    name: str
    endpoint: str
    api_version: Literal["v1", "v2"] = "v1"
    timeout: str | None = None
    cachesize: int | None = None


class _Provider(_Strict, frozen=True):
    identity: Json | None = None
    secretbox: _Cipher | None = None
    aescbc: _Cipher | None = None
    aesgcm: _Cipher | None = None
    kms: _Kms | None = None


class _Group(_Strict, frozen=True):
    resources: list[str]
    providers: list[_Provider]


class _Configuration(Model, frozen=True):
    kind: Literal["EncryptionConfiguration", "EncryptionConfig"]
    resources: list[_Group]


def digest(config: bytes) -> str:
    """As the apiserver reports it."""
    return f"sha256:{hashlib.sha256(config).hexdigest()}"


def parse(config: bytes) -> Providers:
    """Raises `DocumentError`. A resource listed twice gets both lists, as it does in the apiserver."""
    return dict(_parse(config))


@functools.lru_cache(maxsize=16)  # each poll of a rotation reads the same few again
def _parse(config: bytes) -> Providers:
    providers: Providers = {}
    for group in documents.load(config, _Configuration).resources:
        keys = tuple(key for provider in group.providers for key in _keys(provider))
        if not keys or not group.resources:
            raise documents.DocumentError("one of its groups has no resources or no providers")
        for pattern in map(patterns.normalise, group.resources):
            if not re.fullmatch(r"[a-z0-9*][-a-z0-9.*]{0,316}", pattern):
                raise documents.DocumentError("one of its resources is not a resource's name")
            if patterns.group(pattern) != patterns.CANARY_GROUP:
                providers[pattern] = providers.get(pattern, ()) + keys
    return providers


def _keys(provider: _Provider) -> list[Key]:
    given = [name for name in provider.__struct_fields__ if getattr(provider, name) is not None]
    if len(given) != 1:
        raise documents.DocumentError(f"one of its providers names {len(given)} types, not one")
    if provider.identity is not None:
        return [PLAINTEXT]
    if kms := provider.kms:
        settings = Kms(kms.endpoint, kms.timeout or "3s", kms.api_version, kms.cachesize)
        return [Key("kms", kms.name, kms=settings)]
    (cipher,) = given
    return [Key(cipher, key.name, _secret(key.secret, cipher)) for key in getattr(provider, cipher).keys]


def _secret(encoded: str, cipher: str) -> bytes:
    try:
        secret = base64.b64decode(re.sub("[\r\n]", "", encoded), validate=True)
    except ValueError:
        raise documents.DocumentError(f"one of its {cipher} keys is not base64") from None
    if len(secret) not in KEY_LENGTHS[cipher]:
        raise documents.DocumentError(f"one of its {cipher} keys is {len(secret)} bytes long")
    return secret


@dataclass(eq=False)
class _Section:
    keys: tuple[Key, ...]
    resources: list[str] = field(default_factory=list)


def write(providers: Providers, *, reloads: bool = False) -> bytes:
    """Raises `Blocked` if no valid file gives each resource its keys.

    With `reloads` it is for an apiserver that reloads it, which lets no KMS name stand twice.
    """
    return _write(msgspec.json.encode(providers), reloads)


@functools.lru_cache(maxsize=16)  # a reconcile renders one config several times
def _write(encoded: bytes, reloads: bool) -> bytes:
    providers = msgspec.json.decode(encoded, type=Providers)
    needed = listed(providers) or {"secrets": (PLAINTEXT,)}
    try:
        sections = _sections(needed, stands_once=lambda kms: True)
    except Blocked:
        sections = _sections(needed, stands_once=lambda kms: reloads or kms.api_version != "v1")
    _check_kms_names(sections, reloads)
    document = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"providers": _providers(s.keys), "resources": s.resources} for s in sections],
    }
    return yaml.dump(document, Dumper=Dumper, encoding="utf-8", width=1 << 20)


def listed(providers: Providers) -> Providers:
    """Those that a config has to name. A resource that is only plaintext needs that only under a wildcard."""
    return {
        pattern: keys
        for pattern, keys in providers.items()
        if _ids(keys) != (PLAINTEXT.id,) or any(patterns.masks(other, pattern) for other in providers)
    }


def _ids(keys: tuple[Key, ...]) -> tuple[str, ...]:
    return tuple(key.id for key in keys)


def _sections(providers: Providers, stands_once: Callable[[Kms], bool]) -> list[_Section]:
    """One section for each distinct list of keys, with specific resources before their wildcards.

    A KMS name may stand only once. If two lists need one, as when a resource leaves a group, it gets a
    section of its own: the apiserver joins, in order, all the sections that name a resource. It does not
    do that for a wildcard, which may stand only once.
    """
    cohorts: dict[tuple[tuple[str, ...], int], _Section] = {}
    for pattern in sorted(providers, key=patterns.breadth):
        keys = providers[pattern]
        breadth = 0 if any(key.kms and stands_once(key.kms) for key in keys) else patterns.breadth(pattern)
        cohorts.setdefault((_ids(keys), breadth), _Section(keys)).resources.append(pattern)
    uses = Counter(
        key.id for cohort in cohorts.values() for key in cohort.keys if key.kms and stands_once(key.kms)
    )

    shared: dict[str, _Section] = {}
    after: dict[_Section, list[_Section]] = {}
    for cohort in cohorts.values():
        parts = []
        for is_shared, run in itertools.groupby(cohort.keys, lambda key: uses[key.id] > 1):
            if is_shared:
                parts += [shared.setdefault(key.id, _Section((key,))) for key in run]
            else:
                parts.append(_Section(tuple(run)))
        if len(parts) > 1 and any(map(patterns.is_wildcard, cohort.resources)):
            raise _not_expressible()
        for part in parts:
            part.resources += cohort.resources
            after.setdefault(part, []).extend(parts[:1] if part is not parts[0] else [])
    for wider, narrower in itertools.product(after, after):
        if any(patterns.masks(a, b) for a in wider.resources for b in narrower.resources):
            after[wider].append(narrower)

    try:
        return list(graphlib.TopologicalSorter(after).static_order())
    except graphlib.CycleError:
        raise _not_expressible() from None


def _check_kms_names(sections: list[_Section], reloads: bool) -> None:
    """The apiserver's rule: only a v1 provider may repeat an earlier name, and only without reload."""
    named: dict[str, Kms] = {}
    for key in (key for section in sections for key in section.keys):
        if not key.kms:
            continue
        if (first := named.get(key.name)) and (reloads or key.kms.api_version != "v1"):
            raise Blocked(
                Reason.KEY_NAME_COLLISION,
                f"The KMS providers on {first.endpoint} and {key.kms.endpoint} are both named {key.name}, "
                f"which an apiserver{' that reloads its config' * reloads} refuses. Rename neither, as the "
                "name is in each stored value: rewrite the objects under one of them, then remove that one",
            )
        named[key.name] = key.kms


def _not_expressible() -> Blocked:
    return Blocked(
        Reason.CONFIG_NOT_EXPRESSIBLE,
        "A wildcard and another resource would need one KMS name in different places, and it may stand only "
        "once. Rotate to a generated key with previousKeysLimit 0, change the resources, and rotate back",
    )


def _providers(keys: tuple[Key, ...]) -> list[Json]:
    providers: list[Json] = []
    for key in keys:
        if kms := key.kms:
            settings = {"apiVersion": kms.api_version, "endpoint": kms.endpoint, "timeout": kms.timeout}
            cache = {} if kms.cache_size is None else {"cachesize": kms.cache_size}
            providers.append({"kms": {"name": key.name, **settings, **cache}})
        elif key.id == PLAINTEXT.id:
            providers.append({"identity": {}})
        else:
            if not providers or key.provider not in providers[-1]:
                providers.append({key.provider: {"keys": []}})
            entry = {"name": key.name, "secret": base64.b64encode(key.secret).decode()}
            providers[-1][key.provider]["keys"].append(entry)
    return providers


class Dumper(yaml.SafeDumper):
    """Not the C one: a config's bytes name its revision, so they must not depend on how PyYAML was built."""


def _represent_text(dumper: Any, text: str) -> Any:
    # Go reads `y`, `1e3` and `0o17` as a boolean and numbers. PyYAML does not, so it would leave them bare.
    typed = re.fullmatch(r"y|n|[-+.0-9][-+.0-9a-fox_]*", text, re.IGNORECASE)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"' if typed else None)


Dumper.add_representer(str, _represent_text)
