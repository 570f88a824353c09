"""A keyring belongs to one guest, and a guest to one keyring. In doubt, no key is added or promoted."""

import pytest

from service.kube.resources import PODS, SECRETS
from service.sandbox import MountedConfig
from service.sandbox.network import free_port
from service.sandbox.scheduler import POOL_LABEL
from tests.rotation_e2e import steps, witnessing
from tests.rotation_e2e.steps import THEIR_KEY, reasons
from tests.support import canary
from tests.support.rotation import condition, config_text, local_provider

AGAIN = {"trigger": "again"}


def unattested(sandbox):
    """Nothing listens on this port, so the pods' addresses are as good as unreachable."""
    return {"attestation": "Disabled", "port": free_port(sandbox.address)}


async def use_kubeconfig_of(other, plane):
    await plane.put_secret("admin-kubeconfig", kubeconfig=other.guest.kubeconfig.read_bytes())


async def what_we_could_write(plane):
    stored = await plane.guest.snapshot()
    return {key: value for key, value in stored.items() if "/secrets/" in key or "planekeeper" in key}


async def values(plane):
    listed = await plane.guest.client.list(SECRETS, "default")
    return {each["metadata"]["name"]: each["data"] for each in listed}


async def restore_as(name, original, make_plane):
    """As a backup tool would, but for the certificates: those and the kubeconfig lead to the copy's pods."""
    await original.sandbox.create_namespace(name)
    for secret in await original.client.list(SECRETS, original.namespace):
        if secret["metadata"]["name"].startswith("planekeeper-"):
            await original.client.create(SECRETS, name, steps.manifest_of(secret))
    saved = steps.manifest_of(await original.guest.workload())
    copy = await make_plane(name, kind="StatefulSet", secrets=0, edit=lambda workload: workload.update(saved))
    copy.guest.etcd_prefix = original.guest.etcd_prefix
    return copy


@pytest.mark.long
async def test_a_copy_of_a_namespace_rotates_only_once_it_is_approved_to_take_the_guest_over(
    make_plane, start_controller, namespace
):
    original = await make_plane(kind="StatefulSet", secrets=5)
    expected = await values(original)
    controller = await start_controller(namespaces=[namespace, f"{namespace}-copy"], args=canary.OFTEN)
    await original.apply()
    key = (await original.policy.ready(completed=1))["activeKey"]
    await canary.verified(original.policy, "True")

    copy = await restore_as(f"{namespace}-copy", original, make_plane)
    keys = await steps.configured(copy)
    await copy.apply(rotation=AGAIN)
    moved = await copy.policy.blocked("KeyringMoved")
    assert "targetKey" not in await steps.after_another_look(copy, controller)
    assert (await copy.keyring()).keys.keys() == (await original.keyring()).keys.keys()
    assert await steps.configured(copy) == keys
    await original.assert_all_under(key)
    await original.policy.ready()

    await copy.policy.approve(moved["approval"])
    new = (await copy.policy.ready(completed=2))["activeKey"]
    assert new != key
    await copy.assert_all_under(new)
    assert await values(copy) == expected
    status = await original.policy.until(lambda status: "GuestClaimed" in reasons(status))
    assert [condition(status, kind)["status"] for kind in ("Stalled", "Ready")] == ["True", "False"]


@pytest.mark.long
async def test_without_attestation_a_namesakes_kubeconfig_is_refused_at_first_contact(
    sandbox, make_plane, start_controller
):
    plane = await make_plane(kind="StatefulSet", secrets=5)
    theirs = config_text(local_provider("aescbc", "key1", THEIR_KEY), {"identity": {}})
    stranger = await make_plane(kind="StatefulSet", secrets=0, config=MountedConfig(theirs))
    # In plaintext, so that a sweep would rewrite it.
    stale = (await plane.guest.stored("secrets"))[witnessing.path(plane, "secrets", "secret-0")]
    await stranger.guest.etcd.put(witnessing.path(stranger, "secrets", "secret-0"), stale)
    untouched = await what_we_could_write(stranger)

    await use_kubeconfig_of(stranger, plane)
    controller = await start_controller(args=canary.OFTEN)
    await plane.apply(unattested(sandbox))
    await steps.stalled(plane.policy, "WrongCluster")
    status = await steps.after_another_look(plane, controller)
    assert status.get("phase") in (None, "Idle", "ReadOnlyDeploy")
    await plane.guest.settled()
    await plane.traffic.seed(1)
    await plane.assert_all_under("identity")

    await use_kubeconfig_of(plane, plane)
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
    assert await what_we_could_write(stranger) == untouched


@pytest.mark.long
async def test_without_attestation_a_kubeconfig_that_is_swapped_for_a_namesakes_stops_the_rotation(
    sandbox, make_plane, start_controller
):
    plane, stranger = await make_plane(kind="StatefulSet"), await make_plane(kind="StatefulSet")
    controller = await start_controller(namespaces=[plane.namespace, stranger.namespace], args=canary.OFTEN)
    for each in (plane, stranger):
        await each.apply(unattested(sandbox))
    key = (await plane.policy.ready(completed=1))["activeKey"]
    await stranger.policy.ready(completed=1)
    untouched = await what_we_could_write(stranger)

    await use_kubeconfig_of(stranger, plane)
    await plane.policy.set(rotation=AGAIN)
    await plane.policy.until(lambda status: {"WrongCluster", "GuestClaimed"} & set(reasons(status)))
    status = await steps.after_another_look(plane, controller)
    assert [condition(status, kind)["status"] for kind in ("Stalled", "Ready")] == ["True", "False"]
    assert (await steps.configured(plane))[0] == key["name"]
    await plane.guest.settled()
    await plane.assert_all_under(key)

    await use_kubeconfig_of(plane, plane)
    await plane.assert_all_under((await plane.policy.ready(completed=2))["activeKey"])
    assert await what_we_could_write(stranger) == untouched
    await stranger.policy.ready(completed=1)


async def test_a_guest_whose_etcd_was_wiped_is_another_guest_until_that_is_approved(
    make_plane, start_controller
):
    plane = await make_plane(secrets=0)
    controller = await start_controller(args=canary.OFTEN)
    await plane.apply()
    key = (await plane.policy.ready(completed=1))["activeKey"]
    await canary.verified(plane.policy, "True")

    await plane.guest.restore({})
    await plane.guest.settled()
    await plane.traffic.seed(5)
    await steps.stalled(plane.policy, "WrongCluster")
    await plane.policy.approve((await plane.policy.blocked("WrongCluster"))["approval"])
    assert (await witnessing.ready_and_verified(plane, controller))["activeKey"] == key
    await plane.assert_all_under(key)


@pytest.mark.long
async def test_a_reload_secret_that_another_apiserver_mounts_gets_no_key(make_plane, start_controller):
    plane = await make_plane(secrets=3, config=MountedConfig(steps.THEIR_CONFIG, reload=True))
    spec = steps.pod_spec(await plane.guest.workload()) | {"nodeSelector": {POOL_LABEL: "none"}}
    await plane.client.create(PODS, plane.namespace, {"metadata": {"name": "another"}, "spec": spec})
    await start_controller()
    await plane.apply(delivery=steps.RELOAD)
    await steps.stalled(plane.policy, "WorkloadClaimed", "another", "encryption-config")
    assert await steps.configured(plane) == ["key1"]

    await plane.client.delete(PODS, plane.namespace, "another")
    await plane.policy.phase("ReadOnlyDeploy")
