"""Which resources a server keeps in its own etcd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec

from service.api.meta import Model, Named
from service.kube.client import Client, UnexpectedReply
from service.kube.resources import API_SERVICES, CRDS, SECRETS, Resource, join

MAX_RESOURCES = 10_000

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=253)]


class _GroupVersion(Model, frozen=True):
    version: _Name


class _ApiGroup(Model, frozen=True):
    name: _Name
    versions: list[_GroupVersion]  # the preferred one first


class _Groups(Model, frozen=True):
    groups: list[_ApiGroup]


class _Resource(Model, frozen=True):
    name: _Name
    kind: Annotated[str, msgspec.Meta(max_length=253)]
    namespaced: bool
    verbs: frozenset[str] | None = None


class _Resources(Model, frozen=True):
    resources: list[_Resource]


class _ApiServiceSpec(Model, frozen=True):
    service: Model | None = None


class _ApiService(Named, frozen=True):
    spec: _ApiServiceSpec


@dataclass(frozen=True, slots=True)
class Discovered:
    resources: list[Resource]  # each can be listed and patched
    unserved: list[str]  # CRDs that may have stored objects, and no version to reach them through
    custom: frozenset[str] = frozenset()  # every CRD


async def discover(client: Client, wants_group: Callable[[str], bool], *, core_only: bool) -> Discovered:
    """Aggregated APIs are left out, as they have storage of their own. Any failure is raised."""
    versions = [("", "v1")] if wants_group("") else []
    crds: list[str] = []
    if not core_only:
        crds = [crd.name for crd in await client.list(CRDS, None, Named, metadata_only=True)]
        services = await client.list(API_SERVICES, None, _ApiService)
        aggregated = {each.name for each in services if each.spec.service is not None}
        versions += [
            (group.name, each.version)
            for group in (await client.fetch("/apis", _Groups)).groups
            for each in group.versions
            if wants_group(group.name) and f"{each.version}.{group.name}" not in aggregated
        ]
    found: dict[str, Resource] = {}
    for group, version in versions:
        path = join("apis", group, version) if group else "/api/v1"
        for each in (await client.fetch(path, _Resources)).resources:
            if "/" not in each.name and {"list", "patch"} <= (each.verbs or frozenset()):
                resource = Resource(group, version, each.name, each.kind, each.namespaced)
                found.setdefault(str(resource), resource)
        if len(found) > MAX_RESOURCES:
            raise UnexpectedReply(f"discovery names more than {MAX_RESOURCES} resources")
    # What discovery leaves out is never swept, so an answer that cannot be whole must not pass.
    if wants_group("") and str(SECRETS) not in found:
        raise UnexpectedReply("discovery does not name secrets, which every apiserver has")
    return Discovered(list(found.values()), [name for name in crds if name not in found], frozenset(crds))
