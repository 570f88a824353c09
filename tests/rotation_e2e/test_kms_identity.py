"""A key_id says neither that a key can decrypt nor which key it is."""

import pytest

from service.kube.resources import EVENTS
from tests.rotation_e2e import plugins, steps
from tests.rotation_e2e.steps import reasons
from tests.support import canary, eventually
from tests.support.rotation import GENERATED

pytestmark = pytest.mark.long

NO_DECRYPT = "this version may not decrypt"


async def said_to_be_no_new_key(plane, name):
    events = await plane.client.list(EVENTS, plane.namespace)
    messages = [each["message"] for each in events if each["reason"] == "KeyIDUnchanged"]
    return [message for message in messages if name in message]


def assert_its_age_starts_again(before, after):
    assert after["keyCreationTime"] > before["keyCreationTime"]
    assert after["lastRotationTime"] > before["lastRotationTime"]


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_new_version_that_cannot_decrypt_is_swept_only_once_it_can(
    sandbox, make_plane, start_controller, namespace, replicas
):
    plane = await make_plane(replicas=replicas)
    controller = await start_controller(args=canary.OFTEN)
    await plane.apply(key=plane.kms(namespace))
    await plane.policy.ready(completed=1)
    pods = await steps.restarts(plane)

    async def rotate_to_a_version_that_cannot_decrypt(version):
        stored = await plane.guest.stored("secrets/default")
        sandbox.refuse_kms(namespace, "Decrypt", NO_DECRYPT, version=version)
        sandbox.rotate_kms_key(namespace)

        async def rewritten():
            now = await plane.guest.stored("secrets/default")
            return [path for path, value in stored.items() if now[path] != value]

        async def noticed():
            return "DecryptFailed" in reasons(await plane.policy.status()) or await rewritten()

        await eventually(noticed, timeout=240, interval=0.5)
        await steps.after_another_look(plane, controller)
        assert await rewritten() == []
        await steps.stalled(plane.policy, "DecryptFailed", NO_DECRYPT)

    await rotate_to_a_version_that_cannot_decrypt(2)
    sandbox.refuse_kms(namespace, "Decrypt", None, version=2)
    await plane.policy.ready(completed=2, timeout=300)
    assert await canary.key_ids(plane.guest, namespace) == {f"{namespace}#2"}
    await plane.assert_all_under(f"kms:{namespace}")
    if replicas > 1:  # a lone pod reads its own writes from its cache, so it must restart to show anything
        assert await steps.restarts(plane) == pods

    await rotate_to_a_version_that_cannot_decrypt(3)
    await plane.policy.set(key=GENERATED)
    status = await plane.policy.ready(timeout=300)
    assert status["activeKey"]["provider"] == "secretbox"
    await plane.assert_all_under(status["activeKey"])


async def test_another_key_with_the_same_key_id_is_a_new_key(sandbox, make_plane, start_controller):
    plane = await make_plane()
    await start_controller(args=canary.OFTEN)
    await plane.apply(key=plugins.vault(sandbox, "one", name="first"))
    before = await plane.policy.ready(completed=1)

    await plane.policy.set(key=plugins.vault(sandbox, "two", name="second"))
    after = await plane.policy.ready(completed=2, timeout=300)
    await plane.assert_all_under("kms:second")
    assert await said_to_be_no_new_key(plane, "second") == []
    assert_its_age_starts_again(before, after)


async def test_a_revoked_key_gives_way_to_another_with_its_key_id_but_not_to_itself_renamed(
    sandbox, make_plane, start_controller
):
    plane = await make_plane()
    await start_controller(args=canary.OFTEN)
    await plane.apply(key=plugins.vault(sandbox, "one", name="leaked"))
    before = await plane.policy.ready(completed=1)

    await plane.policy.set(key=plugins.vault(sandbox, "one", name="renamed"), revokedKeys=["leaked"])
    await steps.stalled(plane.policy, "KeyRevoked", "renamed")
    assert set(await plane.stored_under()) == {"kms:leaked"}

    await plane.policy.set(key=plugins.vault(sandbox, "two", name="fresh"))
    after = await plane.policy.ready(completed=2, timeout=300)
    assert await steps.configured(plane) == ["fresh"]
    await plane.traffic.seed(1)
    await plane.assert_all_under("kms:fresh")
    assert await said_to_be_no_new_key(plane, "fresh") == []
    assert_its_age_starts_again(before, after)
