"""Nodes by their roles alone, and the topology that those add up to."""

from collections.abc import Iterable

import msgspec

from service.api.meta import Identity, Model, Named


class RoleLabels(Model, frozen=True):
    """A role counts whatever its label's value is, and that value is usually empty."""

    control_plane: str | None = msgspec.field(default=None, name="node-role.kubernetes.io/control-plane")
    master: str | None = msgspec.field(default=None, name="node-role.kubernetes.io/master")
    arbiter: str | None = msgspec.field(default=None, name="node-role.kubernetes.io/arbiter")
    worker: str | None = msgspec.field(default=None, name="node-role.kubernetes.io/worker")


class NodeMetadata(Identity, frozen=True):
    labels: RoleLabels = RoleLabels()


class Node(Named, frozen=True):
    metadata: NodeMetadata


class Signals(Model, frozen=True):
    """What the nodes' roles say of a cluster. The fields' camel-case names label the metric."""

    control_plane_highly_available: bool
    control_plane_multi_node: bool
    control_plane_node_exists: bool
    infrastructure_highly_available: bool

    def by_name(self) -> dict[str, bool]:
        return {field.encode_name: getattr(self, field.name) for field in msgspec.structs.fields(self)}


def signals_of(nodes: Iterable[RoleLabels]) -> Signals | None:
    """None without a node: such a cluster is starting up or being restored, and says nothing of its size."""
    roles = list(nodes)
    if not roles:
        return None
    control_planes = sum(node.control_plane is not None or node.master is not None for node in roles)
    has_arbiter = any(node.arbiter is not None for node in roles)
    return Signals(
        control_plane_highly_available=control_planes >= 3 or (control_planes == 2 and has_arbiter),
        control_plane_multi_node=control_planes >= 2,
        control_plane_node_exists=control_planes >= 1,
        infrastructure_highly_available=sum(node.worker is not None for node in roles) >= 2,
    )
