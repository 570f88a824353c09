"""Finds the object that a change to a workload belongs in: anything below it is overwritten."""

from dataclasses import dataclass

from service.api.meta import ManagedMetadata, Named
from service.kube.errors import ApiError
from service.kube.resources import Resource
from service.operations.drafting.planes import Plane, Vendor
from service.reconcilers.encryption.reader import Reader
from service.workloads import owners
from service.workloads.installers import CLUSTER_API

# The vendor's own object, and the kind that Cluster API writes that from.
_KINDS = {
    Vendor.KAMAJI: (
        Resource("kamaji.clastix.io", "v1alpha1", "tenantcontrolplanes", "TenantControlPlane"),
        "KamajiControlPlane",
    ),
    Vendor.K0SMOTRON: (Resource("k0smotron.io", "v1beta1", "clusters", "Cluster"), "K0smotronControlPlane"),
}
_VCLUSTERS = Resource(f"infrastructure.{CLUSTER_API}", "v1alpha1", "vclusters", "VCluster")
_CLUSTER_NAME, _FROM_A_CLASS = f"{CLUSTER_API}/cluster-name", f"topology.{CLUSTER_API}/owned"


class _Owned(Named, frozen=True):
    metadata: ManagedMetadata


@dataclass(frozen=True, slots=True)
class Owner:
    title: str = ""  # as in `TenantControlPlane tenant`. Empty if the workload is the user's own
    is_cluster_api: bool = False
    caveat: str = ""  # what stands above even that, or may


async def owner_of(reader: Reader, plane: Plane) -> Owner:
    workload = plane.workload.metadata
    if plane.vendor is Vendor.VCLUSTER:
        found, _ = await _read(reader, _VCLUSTERS, plane.name)
        if found:
            return Owner(f"VCluster {plane.name}", True, _above(found, f"VCluster {plane.name}"))
        return Owner(f"the values of release {plane.name}")
    if plane.vendor not in _KINDS:
        return Owner(owners.owner_of(workload))

    resource, kind = _KINDS[plane.vendor]
    for each in workload.owner_references:  # its version is one that is served
        if (each.kind, each.group) == (resource.kind, resource.group):
            resource = Resource(each.group, each.version, resource.plural, each.kind)
    own, (found, unread) = f"{resource.kind} {plane.name}", await _read(reader, resource, plane.name)
    # k0smotron's reference is not marked as a controller's.
    for each in found.owner_references if found else ():
        if each.kind == kind:
            top, _ = await _read(
                reader, Resource(each.group, each.version, f"{kind.lower()}s", kind), each.name
            )
            return Owner(str(each), True, _above(top, str(each)) if top else "")
    # It may be in another cluster than its pods, and then only a label leads to it.
    if cluster := (workload.labels | (found.labels if found else {})).get(_CLUSTER_NAME):
        return Owner(f"the {kind} of Cluster API's cluster {cluster}", True)
    if found:
        return Owner(own, caveat=_above(found, own))
    return Owner(own, caveat=f"{own} {unread}. If a {kind} owns it, make the change there instead.")


async def _read(reader: Reader, resource: Resource, name: str) -> tuple[ManagedMetadata | None, str]:
    try:
        found = await reader.find(resource, name, _Owned)
    except ApiError as error:
        return None, f"cannot be read: {error.cause}"
    return (found.metadata, "") if found else (None, "is not in this namespace")


def _above(metadata: ManagedMetadata, title: str) -> str:
    if _FROM_A_CLASS in metadata.labels:
        return f"{title} is made from a ClusterClass, so make the change in that class's template or patches."
    by_cluster = any(
        (each.kind, each.group) == ("Cluster", CLUSTER_API) for each in metadata.owner_references
    )
    owner = "" if by_cluster else owners.owner_of(metadata)  # which leaves its spec alone
    return f"{owner} manages {title}, so make the change there." if owner else ""
