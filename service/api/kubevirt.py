"""KubeVirt's own resource, as far as `spec.infra`."""

from service.api.meta import Json, Model, Object

# Set together with an empty `nodePlacement`, to tell it from one that a user wrote.
PLACEMENT_ANNOTATION = "planekeeper.io/owns-node-placement"


class Infra(Model, frozen=True):
    replicas: int | None = None
    node_placement: Json | None = None


class KubeVirtSpec(Model, frozen=True):
    infra: Json | None = None  # left as JSON, to see whether it holds fields that `Infra` does not name


class KubeVirt(Object, frozen=True):
    spec: KubeVirtSpec = KubeVirtSpec()
