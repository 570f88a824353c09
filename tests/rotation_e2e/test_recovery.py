"""The procedures of docs/recovery.md."""

import pytest

from service.kube.resources import SECRETS
from service.reconcilers.encryption.store import DATA_KEY
from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG, states
from tests.support import eventually
from tests.support.rotation import GENERATED


async def rotate(plane, trigger, completed):
    await plane.policy.set(rotation={"trigger": trigger})
    return (await plane.policy.ready(completed=completed))["activeKey"]


async def holds_and_is_ready(plane, secrets):
    """Status may still be that of the keyring before, so this asks the keyring first."""

    async def at_rest():
        ring = await plane.keyring_bytes() and await plane.keyring()
        assert ring
        assert secrets <= {key.secret for key in ring.keys.values()}
        return ring.phase == "Idle" and not ring.sweep_owed and ring.settled == await steps.revision(plane)

    await eventually(at_rest, timeout=300)
    return await plane.policy.ready()


async def material(plane):
    return {key.secret for key in (await plane.keyring()).keys.values()} - {b""}


@pytest.mark.long
async def test_a_snapshot_from_two_rotations_ago_reads_again_and_its_key_goes_only_after_a_sweep(
    make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    snapshot = await plane.guest.snapshot()
    await start_controller()
    await plane.apply()
    await plane.policy.ready(completed=1)
    key = await rotate(plane, "again", 2)
    assert "key1" not in await steps.configured(plane)

    await plane.policy.set(previousKeysLimit=2)
    assert "key1" in [each["name"] for each in (await plane.policy.ready())["previousKeys"]]
    await plane.guest.restore(snapshot)
    await plane.guest.settled()
    await plane.assert_all_under("aescbc:key1")

    await plane.policy.set(previousKeysLimit=0)
    await plane.policy.ready()
    assert await steps.configured(plane) == [key["name"]]
    await plane.assert_all_under(key)


@pytest.mark.long
async def test_a_keyring_restored_from_an_older_copy_or_lost_loses_no_key(make_plane, start_controller):
    plane = await make_plane()
    await start_controller()
    await plane.apply()
    await plane.policy.ready(completed=1)
    older = await plane.keyring_bytes()
    await rotate(plane, "again", 2)
    secrets = await material(plane)

    async with plane.under_traffic():
        await plane.put_secret(plane.keyring_name, **{DATA_KEY: older})
        status = await holds_and_is_ready(plane, secrets)
    await plane.assert_all_under(status["activeKey"])

    in_config = {key.secret for key in (await plane.keyring()).providers()["secrets"]}
    async with plane.under_traffic():
        await plane.client.delete(SECRETS, plane.namespace, plane.keyring_name)
        status = await holds_and_is_ready(plane, in_config)
    await plane.assert_all_under(status["activeKey"])


async def test_a_lost_keyring_gets_its_kms_key_and_sidecar_back_from_the_config(make_plane, start_controller):
    plane = await make_plane()
    await start_controller()
    await plane.apply(key=plane.kms("vault"))
    await plane.policy.ready(completed=1)
    await plane.policy.delete()
    await plane.put_secret(plane.keyring_name, **{DATA_KEY: b"{"})
    before = await steps.footprint(plane)
    await plane.apply(key=GENERATED)
    await steps.stalled(plane.policy, "KeyringUnreadable", plane.keyring_name)
    assert await steps.footprint(plane) == before

    async with plane.under_traffic():
        await plane.client.delete(SECRETS, plane.namespace, plane.keyring_name)
        status = await plane.policy.ready(completed=1)
    assert [key["name"] for key in status["previousKeys"]] == ["vault"]
    assert "kms-vault" in steps.containers(await plane.guest.workload())
    await plane.assert_all_under(status["activeKey"])


@pytest.mark.long
async def test_a_dead_kms_key_that_wrote_before_can_be_dropped(sandbox, make_plane, start_controller):
    plane = await make_plane()
    await start_controller()
    image = f"planekeeper.local/{plane.namespace}"
    dead = plane.kms("old", image=image)
    await plane.apply(key=dead)
    await plane.policy.ready(completed=1)
    await plane.policy.set(key=GENERATED)
    key = (await plane.policy.ready(completed=2))["activeKey"]

    sandbox.node.unpullable.add(image)
    await plane.guest.delete_pod(plane.guest.pods()[0].name)

    def overlook_kms(workload):
        steps.apiserver(workload)["readinessProbe"]["httpGet"]["path"] = "/readyz?exclude=kms-providers"

    await steps.edit_workload(plane, overlook_kms)
    await plane.policy.set(key={"kms": {"name": "old", "endpoint": dead["kms"]["endpoint"]}})
    await plane.policy.blocked("KeyIDMismatch", "no key_id", phase="ReadOnlyDeploy")
    assert steps.containers(await plane.guest.workload()) == {"kube-apiserver"}
    await plane.policy.set(key=GENERATED)
    await plane.policy.ready()
    assert await steps.configured(plane) == [key["name"], "old"]

    await plane.policy.set(previousKeysLimit=0)
    status = await plane.policy.ready()
    assert (status["activeKey"], states(status)) == (key, ["Interrupted", "Completed", "Completed"])
    assert await steps.configured(plane) == [key["name"]]
    await plane.assert_all_under(key)
