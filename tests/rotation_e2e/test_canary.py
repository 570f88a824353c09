"""A KMS key is trusted for what each pod has really done with it."""

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG, THEIR_KEY, states
from tests.support import canary, eventually
from tests.support.rotation import condition

NO_DECRYPT, NO_ENCRYPT = "this role may not decrypt", "this role may not encrypt"
THEIRS = {"secretRef": {"name": "my-key", "cipher": "aescbc"}}


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.long)])
async def test_a_key_that_cannot_decrypt_is_promoted_only_once_it_can(
    sandbox, make_plane, start_controller, namespace, replicas
):
    plane = await make_plane(replicas=replicas, config=MountedConfig(THEIR_CONFIG))
    sandbox.refuse_kms(namespace, "Decrypt", NO_DECRYPT)
    await start_controller()
    async with plane.under_traffic():
        await plane.apply(key=plane.kms(namespace))
        status = await steps.stalled(plane.policy, "DecryptFailed", NO_DECRYPT)
        assert status["phase"] == "ReadOnlyDeploy"
        assert await steps.configured(plane) == ["key1", namespace]
        assert set(await plane.stored_under()) == {"aescbc:key1"}

        sandbox.refuse_kms(namespace, "Decrypt", None)
        await plane.policy.ready(completed=1)
    await plane.assert_all_under(f"kms:{namespace}")
    await eventually(lambda: canary.is_removed(plane.guest))


@pytest.mark.long
async def test_an_unreadable_canary_harms_neither_the_guest_nor_a_later_rotation(
    sandbox, make_plane, start_controller, namespace
):
    # Up to 1.31, one resource that cannot be listed stops the whole garbage collector.
    plane = await make_plane(version="1.29", config=MountedConfig(THEIR_CONFIG))
    await plane.put_secret("my-key", key=THEIR_KEY)
    sandbox.refuse_kms(namespace, "Decrypt", NO_DECRYPT)
    await start_controller()
    await plane.apply(key=plane.kms(namespace))
    await steps.stalled(plane.policy, "DecryptFailed", NO_DECRYPT)
    assert any(key.startswith("kms:") for key in await plane.stored_under(canary.GROUP))
    await canary.assert_it_tidies_up(plane.guest, "1.29")

    await plane.policy.set(key=THEIRS)
    assert states(await plane.policy.ready()) == ["Interrupted"]
    assert await steps.configured(plane) == ["key1"]
    assert b"kms" not in await steps.config_bytes(plane)
    assert steps.containers(await plane.guest.workload()) == {"kube-apiserver"}
    await plane.assert_all_under("aescbc:key1")
    await canary.assert_it_tidies_up(plane.guest, "1.29")

    await plane.policy.set(key=plane.kms("another"), resources=["*.*"])
    await plane.policy.ready(completed=1, timeout=300)
    await plane.assert_all_under("kms:another")
    ring = await plane.keyring()
    await plane.assert_all_under(f"kms:{ring.keys[ring.entry('*.*').write].name}", "configmaps")
    await canary.assert_it_tidies_up(plane.guest, "1.29")


@pytest.mark.long
async def test_a_key_id_that_is_reported_but_cannot_encrypt_is_swept_only_once_it_can(
    sandbox, make_plane, start_controller, namespace
):
    def ready_whatever_its_plugin_says(workload):
        steps.apiserver(workload)["readinessProbe"]["httpGet"]["path"] = "/livez"

    plane = await make_plane(edit=ready_whatever_its_plugin_says)
    await start_controller(args=canary.OFTEN)
    await plane.apply(key=plane.kms(namespace))
    await plane.policy.ready(completed=1)

    sandbox.refuse_kms(namespace, "Encrypt", NO_ENCRYPT)
    new = sandbox.rotate_kms_key(namespace)
    status = await canary.says(plane.policy, "KMSUnhealthy", NO_ENCRYPT)
    assert states(status).count("Completed") == 1
    assert "False" in (condition(status, "Ready")["status"], condition(status, "Verified")["status"])
    assert await canary.key_ids(plane.guest, namespace) == {f"{namespace}#1"}

    sandbox.refuse_kms(namespace, "Encrypt", None)

    async def all_under_the_new_one():
        return await canary.key_ids(plane.guest, namespace) == {new}

    await eventually(all_under_the_new_one, timeout=240, interval=1)
    await plane.policy.ready()
    await plane.assert_all_under(f"kms:{namespace}")
