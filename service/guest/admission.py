"""The mutating admission that a sweep's writes go through, and that may change an object on the way."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from service.api.meta import Model, Named, ObjectKey
from service.kube.client import Client
from service.kube.errors import ApiError, NotFound
from service.kube.resources import Resource

_GROUP = "admissionregistration.k8s.io"
WEBHOOKS = Resource(_GROUP, "v1", "mutatingwebhookconfigurations", "MutatingWebhookConfiguration", False)
_POLICIES = "mutatingadmissionpolicies"
_SHOWN, _NAME_LENGTH = 3, 120
_REMEMBERED_CHANGES = 100_000


class _Rule(Model, frozen=True):
    api_groups: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    operations: tuple[str, ...] = ()
    scope: str = "*"

    def matches(self, resource: Resource) -> bool:
        """In any version, as a rule by default covers the equivalent ones too."""
        return bool(
            {"UPDATE", "*"}.intersection(self.operations)
            and {resource.group, "*"}.intersection(self.api_groups)
            and {resource.plural, f"{resource.plural}/*", "*", "*/*"}.intersection(self.resources)
            and self.scope in ("*", "Namespaced" if resource.namespaced else "Cluster")
        )


class Mutator(Model, frozen=True):
    """A webhook or a policy. Its selectors and conditions may spare some of the objects."""

    name: str
    rules: tuple[_Rule, ...] = ()

    def sees(self, resource: Resource) -> bool:
        return any(rule.matches(resource) for rule in self.rules)


class _Configuration(Named, frozen=True):
    webhooks: tuple[Mutator, ...] = ()


class _Constraints(Model, frozen=True):
    resource_rules: tuple[_Rule, ...] = ()


class _PolicySpec(Model, frozen=True):
    match_constraints: _Constraints = _Constraints()


class _Policy(Named, frozen=True):
    spec: _PolicySpec = _PolicySpec()


async def mutators(server: Client) -> list[Mutator] | None:
    """None if the kubeconfig may not list the webhooks."""
    try:
        found = [hook for each in await server.list(WEBHOOKS, None, _Configuration) for hook in each.webhooks]
    except ApiError as error:
        if error.code not in (403, 404):
            raise
        return [] if isinstance(error, NotFound) else None
    for version in ("v1", "v1beta1"):  # which is served depends on the release and its feature gates
        try:
            policies = await server.list(Resource(_GROUP, version, _POLICIES, "", False), None, _Policy)
        except ApiError as error:
            if error.code not in (403, 404):
                raise
        else:
            return found + [
                Mutator(each.name, each.spec.match_constraints.resource_rules) for each in policies
            ]
    return found


def named(seeing: Iterable[Mutator]) -> list[str]:
    return sorted({each.name[:_NAME_LENGTH] for each in seeing})


def content(body: dict[str, object]) -> bytes:
    """An object, less what every write changes."""
    metadata = body.get("metadata")
    kept = metadata.items() if isinstance(metadata, dict) else ()
    lasting = {k: v for k, v in kept if k not in ("resourceVersion", "managedFields", "generation")}
    return msgspec.json.encode(body | {"metadata": lasting}, order="sorted")


@dataclass(slots=True)
class Changes:
    """The objects that came back from a rewrite with other content."""

    count: int = 0
    examples: list[str] = field(default_factory=list)
    resources: set[Resource] = field(default_factory=set)
    _counted: set[int] = field(default_factory=set)  # a blocked sweep meets each object in every pass

    def add(self, resource: Resource, key: ObjectKey) -> None:
        if (each := hash((resource, key))) in self._counted:
            return
        if len(self._counted) < _REMEMBERED_CHANGES:
            self._counted.add(each)
        self.count += 1
        self.resources.add(resource)
        if len(self.examples) < _SHOWN:
            self.examples.append(f"{resource} {key}"[:_NAME_LENGTH])

    def message(self, known: Iterable[Mutator]) -> str:
        suspects = named(each for each in known if any(map(each.sees, self.resources)))
        more = f" and {len(suspects) - _SHOWN} more" if suspects[_SHOWN:] else ""
        return (
            f"Admission changed {self.count} of the objects that the sweep rewrote, such as "
            f"{', '.join(self.examples)}. They went through {', '.join(suspects[:_SHOWN])}{more}"
        )
