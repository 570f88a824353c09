"""`init` and `plan` where something else owns the workload, and the first policy of a Reload recipe."""

import dataclasses
import re
from types import SimpleNamespace

import msgspec
import pytest
import yaml
from msgspec.structs import replace

from service.api.meta import ManagedMetadata, Secret
from service.kube.errors import ApiError, Details
from service.operations.drafting import draft, ownership
from service.operations.errors import Impossible
from service.workloads.podspec import CONFIG_FLAG, RELOAD_FLAG, SecretFile
from tests.cli.test_init_drafts import first, found_in, plane_of, wish
from tests.support.commands import planned, told
from tests.walks.scenario import GENERATED, by_hand, kms
from tests.walks.world import manifests
from tests.walks.world.manifests import NAME, RELOADED
from tests.walks.world.world import Setup

CONTROL_PLANES, CLUSTER_NAME = "controlplane.cluster.x-k8s.io/v1beta2", "cluster.x-k8s.io/cluster-name"


def owned_by(kind, api_version="example.com/v1", name="top", controller=True):
    reference = {"apiVersion": api_version, "kind": kind, "name": name}
    return {"ownerReferences": [reference | ({"controller": True} if controller else {})]}


def managed_by(tool):
    return {"labels": {"app.kubernetes.io/managed-by": tool}}


def metadata_of(fields, name="it"):
    return msgspec.convert({"name": name, "namespace": "team"} | fields, ManagedMetadata)


async def drafted(shape, metadata=None, wished=None, **objects):
    """`objects` has the metadata of what else is in the namespace, by plural. None is forbidden."""

    async def find(resource, name, into):
        if (fields := objects.get(resource.plural, False)) is None:
            raise ApiError("GET", 403, "forbidden", Details(), 0)
        return None if fields is False else into(metadata_of(fields, name))

    plane = plane_of(shape)
    workload = replace(plane.workload, metadata=metadata_of(metadata or {}, plane.workload.name))
    plane = dataclasses.replace(plane, workload=workload)
    owner = await ownership.owner_of(SimpleNamespace(find=find), plane)
    return draft.first(
        dataclasses.replace(found_in(plane), owner=owner), plane.name, {"secretName": "a"}, wished
    )


OWNERS = [
    (owned_by("Karmada"), "Karmada top"),
    (managed_by("some-operator"), "some-operator"),
    (managed_by("helm-operator"), "helm-operator"),
    (managed_by("Helm") | {"annotations": {"argocd.argoproj.io/tracking-id": "a"}}, "Argo CD"),
    (managed_by("Helm"), None),
    (owned_by("ConfigMap", controller=False), None),
]


@pytest.mark.parametrize(("metadata", "owner"), OWNERS)
async def test_init_chooses_reload_for_an_owned_workload(metadata, owner):
    made = await drafted("plain", metadata)
    assert made.policy["spec"]["delivery"]["mode"] == ("Reload" if owner else "Rollout")
    assert [each.how.partition(" would undo")[0] for each in made.snippets] == ([owner] if owner else [])
    assert "kubectl patch" not in made.text()


@pytest.mark.parametrize(("metadata", "owner"), OWNERS)
def test_plan_warns_of_rollout_on_an_owned_workload(start, metadata, owner):
    it = start()
    it.world.management.patch("deployments.apps", it.plane.namespace, NAME, {"metadata": metadata})
    plan = planned(it)
    assert (plan["ok"], f"{owner or ''} owns Deployment" in told(plan, "warning")) == (True, bool(owner))


def test_a_config_that_a_controller_writes_is_not_for_reload(start):
    plane = plane_of("Kamaji", args=[f"{CONFIG_FLAG}=/enc/c", RELOAD_FLAG])
    found = found_in(plane, SecretFile("it", "c"), by_hand("a"))
    secrets = {"it": Secret(metadata_of(owned_by("ExternalSecret")))}
    with pytest.raises(Impossible, match="ExternalSecret top would write back"):
        draft.first(dataclasses.replace(found, secrets=secrets), "main", plane.kubeconfig, None)
    it = start(setup=Setup(reloads=True))
    it.world.management.patch(
        "secrets", it.plane.namespace, RELOADED, {"metadata": owned_by("ExternalSecret")}
    )
    assert f"ExternalSecret top owns Secret {RELOADED}" in told(planned(it), "warning")


async def test_under_cluster_api_kamajis_change_is_in_the_terms_of_its_control_plane():
    above = owned_by("KamajiControlPlane", CONTROL_PLANES)
    (snippet,) = (await drafted("Kamaji", wished=wish("vault"), tenantcontrolplanes=above)).snippets
    (plain,) = first(plane_of("Kamaji"), wish("vault")).snippets
    same = yaml.safe_load(plain.text)["spec"]["controlPlane"]["deployment"]
    assert snippet.how.startswith("Add this to KamajiControlPlane top,")
    assert yaml.safe_load(snippet.text)["spec"] == {
        "apiServer": {
            "extraArgs": same["extraArgs"]["apiServer"],
            "extraVolumeMounts": same["additionalVolumeMounts"]["apiServer"],
        },
        "deployment": {
            "extraInitContainers": same["additionalInitContainers"],
            "extraVolumes": same["additionalVolumes"],
        },
    }


K0S = owned_by("K0smotronControlPlane", CONTROL_PLANES, controller=False)
BY_CLUSTER = owned_by("Cluster", "cluster.x-k8s.io/v1beta2")


@pytest.mark.parametrize(
    ("shape", "labels", "objects", "said"),
    [
        ("k0smotron", {}, {"clusters": {}}, "to Cluster tenant, keeping what its lists hold already.$"),
        (
            "k0smotron",
            {},
            {"clusters": K0S, "k0smotroncontrolplanes": BY_CLUSTER},
            "K0smotronControlPlane top, [^.]*.$",
        ),
        (
            "k0smotron",
            {},
            {"clusters": K0S, "k0smotroncontrolplanes": {"labels": {"topology.cluster.x-k8s.io/owned": ""}}},
            "K0smotronControlPlane top is made from a ClusterClass",
        ),
        ("k0smotron", {CLUSTER_NAME: "prod"}, {}, "the K0smotronControlPlane of Cluster API's cluster prod"),
        ("Kamaji", {}, {"tenantcontrolplanes": None}, "forbidden. If a KamajiControlPlane"),
        ("Kamaji", {}, {"tenantcontrolplanes": owned_by("Tenant")}, "Tenant top manages TenantControlPlane"),
        ("vcluster", {}, {"vclusters": BY_CLUSTER}, "spec.helmRelease.values of VCluster tenant"),
        ("vcluster", {}, {"vclusters": None}, "the values of release tenant"),
    ],
)
async def test_the_change_is_addressed_to_the_topmost_owner(shape, labels, objects, said):
    (snippet,) = (await drafted(shape, {"labels": labels}, **objects)).snippets
    assert re.search(said, snippet.how)


def unmounted(it):
    it.plane.delete("secrets", RELOADED)
    it.plane.apply_workload(manifests.workload("Deployment", 1, None, reloads=False))
    it.start_pods_again()
    return it


@pytest.mark.parametrize("minor", [30, 34])
@pytest.mark.parametrize("key", [GENERATED, kms("a")], ids=["generated", "kms"])
def test_the_policy_that_a_reload_recipe_applies_first_passes_before_and_after_it_is_applied(
    start, key, minor
):
    it = unmounted(start(setup=Setup(reloads=True, minor=minor))).edit(key)
    for _ in range(2):
        plan = planned(it)
        assert (plan["ok"], "NotMounted" in told(plan, "warning")) == (True, True), plan["checks"]
        assert [step["action"] for step in plan["steps"]][-3:] == ["Deliver", "Deliver", "Sweep"]
        assert it.tick(2).says("NotMounted")


def test_the_blocker_says_that_the_mount_is_for_the_owner_to_add(start):
    it = unmounted(start(setup=Setup(reloads=True)))
    it.world.management.patch("deployments.apps", it.plane.namespace, NAME, {"metadata": owned_by("Karmada")})
    assert it.tick(2).says("NotMounted", "through Karmada top")


def test_that_hides_no_other_fault(start):
    it = unmounted(start(setup=Setup(reloads=True))).edit({"secretRef": {"name": "absent"}})
    it.plane.delete("secrets", "absent")
    assert "SecretNotFound" in told(planned(it), "failed")


def test_a_secret_that_lacks_the_keys_in_use_is_not_offered_for_mounting(start):
    it = start(setup=Setup(reloads=True))
    it.plane.apply_workload(manifests.workload("Deployment", 1, manifests.OWN_CONFIG, reloads=True))
    it.start_pods_again()
    assert not planned(it)["ok"]


def test_a_mount_that_is_lost_later_fails_the_plan(start):
    it = start(GENERATED, setup=Setup(reloads=True))
    it.plane.apply_workload(manifests.workload("Deployment", 1, None, reloads=False))
    assert "NotMounted" in told(planned(it), "failed")


def test_a_kms_key_whose_name_no_policy_can_have_is_kept_under_another(start):
    theirs = {"apiVersion": "v2", "name": "alias/cluster-key", "endpoint": "unix:///a.sock"}
    config = by_hand({"kms": theirs})
    made = first(plane_of("plain"), None, SecretFile("own", "c"), config)
    key = made.policy["spec"]["key"]
    it = start(config=config).edit(key)
    pod = it.plane.manifest["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "socket", "hostPath": {"path": "/run/a.sock"}})
    pod["containers"][0]["volumeMounts"].append({"name": "socket", "mountPath": "/a.sock"})
    it.plane.apply_workload(it.plane.manifest)
    assert told(planned(it), "failed") == ""
    assert it.finish().stored() == {key["kms"]["name"]}
    with pytest.raises(Impossible, match=r"spec\.key\.kms\.timeout"):
        first(plane_of("plain"), None, SecretFile("own", "c"), by_hand({"kms": theirs | {"timeout": "1h"}}))
