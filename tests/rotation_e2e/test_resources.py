"""Resources come and go, under local keys and under KMS, where a provider's name may stand only once."""

import pytest

from service.census.stored import key_of, resource_of
from service.kube.resources import CRDS, Resource
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import Objects
from tests.support import eventually
from tests.support.rotation import GENERATED, PLAINTEXT


async def custom(plane, plural, group):
    resource = Resource(group, "v1", plural, plural[:-1].title())
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"plural": plural, "kind": resource.kind},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    await plane.guest.client.create(CRDS, None, {"metadata": {"name": str(resource)}, "spec": spec})

    async def established():
        crd = await plane.guest.client.get(CRDS, None, str(resource))
        conditions = crd["status"].get("conditions") or []
        return ("Established", "True") in {(each["type"], each["status"]) for each in conditions}

    await eventually(established)
    return await Objects(plane, resource).seed()


async def test_plaintext_aescbc_kms_configmaps_secretbox_plaintext_keeps_every_value(
    make_plane, start_controller
):
    plane = await make_plane()
    maps = await Objects(plane).seed()
    await start_controller()
    async with plane.under_traffic():
        await plane.apply(key={"generated": {"cipher": "aescbc"}})
        await plane.policy.ready(completed=1)
    assert [name.partition(":")[0] for name in await plane.stored_under()] == ["aescbc"]

    async def change(completed, **spec):
        async with plane.under_traffic():
            await plane.policy.set(**spec)
            return (await plane.policy.ready(completed=completed))["activeKey"]

    await change(2, key=plane.kms("vault"))
    await plane.assert_all_under("kms:vault")
    await maps.assert_all_under("identity")

    await change(3, resources=["secrets", "configmaps"])
    await plane.assert_all_under("kms:vault")
    await maps.assert_all_under("kms:vault~2")

    key = await change(4, key=GENERATED)
    assert key["provider"] == "secretbox"
    await plane.assert_all_under(key)
    await maps.assert_all_under(key)

    await change(5, key=PLAINTEXT)
    await plane.assert_all_under("identity")
    await maps.assert_all_under("identity")
    assert steps.containers(await plane.guest.workload()) == {"kube-apiserver"}


@pytest.mark.long
async def test_resources_leave_a_kms_key_that_others_keep_and_come_back(make_plane, start_controller):
    plane = await make_plane()
    maps, widgets = await Objects(plane).seed(), await custom(plane, "widgets", "example.com")
    await start_controller()
    everything = ["secrets", "configmaps", "widgets.example.com", "absent.example.com"]
    await plane.apply(key=plane.kms("vault"), resources=everything)
    await plane.policy.ready(completed=1)
    await maps.assert_all_under("kms:vault")
    await widgets.assert_all_under("kms:vault")

    await plane.policy.set(resources=["secrets"])
    await plane.policy.ready(completed=2)
    # Two sections name configmaps now, and the apiserver has to join them.
    assert (await steps.config_bytes(plane)).count(b"configmaps") == 2
    await plane.assert_all_under("kms:vault")
    await maps.assert_all_under("identity")
    await widgets.assert_all_under("identity")

    await plane.policy.set(resources=["secrets", "widgets.example.com"], previousKeysLimit=0)
    await plane.policy.ready(completed=3)
    (name,) = await steps.configured(plane, "widgets.example.com")
    assert name.startswith("vault")
    await plane.assert_all_under("kms:vault")
    await widgets.assert_all_under(f"kms:{name}")
    await maps.assert_all_under("identity")


@pytest.mark.long
async def test_a_wildcard_leaves_a_kms_key_that_another_keeps(make_plane, start_controller):
    plane = await make_plane()
    widgets, gadgets = (
        await custom(plane, "widgets", "a.example"),
        await custom(plane, "gadgets", "b.example"),
    )
    await start_controller()
    await plane.apply(key=plane.kms("vault"), resources=["*.a.example", "*.b.example"])
    await plane.policy.ready(completed=1)
    (kept,) = await plane.stored_under("a.example")
    assert kept.startswith("kms:vault")

    await plane.policy.set(resources=["*.a.example"])
    await plane.policy.ready(completed=2)
    await widgets.assert_all_under(kept)
    await gadgets.assert_all_under("identity")


@pytest.mark.long
async def test_a_rotation_of_everything_leaves_nothing_under_the_old_key(make_plane, start_controller):
    plane = await make_plane()
    maps, widgets = await Objects(plane).seed(), await custom(plane, "widgets", "example.com")
    await start_controller()

    async def keys_in_etcd():
        found = {}
        for path, value in (await plane.guest.stored()).items():
            resource = resource_of(path.removeprefix(f"{plane.guest.etcd_prefix}/"))
            found.setdefault(str(key_of(value)), set()).add(resource)
        assert found.pop("identity", {None}) == {None}, "only the apiserver's bookkeeping is in plaintext"
        return found

    await plane.apply(resources=["*.*"], previousKeysLimit=0)
    old = (await plane.policy.ready(completed=1))["activeKey"]
    assert list(await keys_in_etcd()) == [f"secretbox:{old['name']}"]

    await plane.policy.set(key=plane.kms("vault"))
    await plane.policy.ready(completed=2)
    found = await keys_in_etcd()
    assert list(found) == ["kms:vault"]
    assert {"namespaces", "services", "customresourcedefinitions.apiextensions.k8s.io"} <= found["kms:vault"]
    assert await steps.configured(plane, "*.*") == ["vault"]
    await maps.assert_all_under("kms:vault")
    await widgets.assert_all_under("kms:vault")

    # Secrets would keep the name that the wildcard still has to read with.
    before = await steps.footprint(plane)
    await plane.policy.set(resources=["secrets"])
    await steps.stalled(plane.policy, "ConfigNotExpressible", "generated key")
    assert await steps.footprint(plane) == before

    await plane.policy.set(key=GENERATED, resources=["*.*"])
    await plane.policy.ready(completed=3)
    await plane.policy.set(resources=["secrets"])
    key = (await plane.policy.ready(completed=4))["activeKey"]
    await plane.assert_all_under(key)
    await maps.assert_all_under("identity")
    await widgets.assert_all_under("identity")
