"""Whole rotations with Rollout delivery, judged by etcd's bytes and by reading every value back."""

from service.kube.resources import EVENTS, SECRETS
from service.sandbox import MountedConfig
from tests.support import eventually
from tests.support.rotation import condition, config_text, local_provider


async def test_two_kms_rotations_complete_in_a_row_and_change_no_value(make_plane, start_controller):
    plane = await make_plane(replicas=2, grace=1, secrets=60)
    controller = await start_controller()
    async with plane.under_traffic():
        await plane.apply(key=plane.kms("one"))
        await plane.policy.ready(completed=1)
        await plane.policy.set(key=plane.kms("two"))
        status = await plane.policy.ready(completed=2)

    await plane.assert_all_under("kms:two")
    second, first = status["history"]
    assert (first["from"]["provider"], first["to"]["name"], second["to"]["name"]) == (
        "identity",
        "one",
        "two",
    )
    assert first["to"] == second["from"]
    assert status["activeKey"] == second["to"]
    assert status["previousKeys"] == [first["to"]]
    assert not {"targetKey", "progress", "blockers"} & status.keys()
    assert [c["status"] for c in status["conditions"][:4]] == ["True", "False", "False", "True"]

    names = [each["metadata"]["name"] for each in await plane.client.list(SECRETS, plane.namespace)]
    assert len([name for name in names if name.startswith("planekeeper-config-")]) == 1
    reasons = {event["reason"] for event in await plane.client.list(EVENTS, plane.namespace)}
    assert {"ReadOnlyDeploy", "WritePromote", "Migrating", "Retiring", "RotationCompleted"} <= reasons
    assert (await controller.metrics()).value("planekeeper_rotation_duration_seconds_count") == 2

    before = await plane.guest.workload(), await plane.keyring_bytes()
    await plane.policy.delete()

    async def its_series_are_gone():
        return not (await controller.metrics()).select("planekeeper_ready")

    await eventually(its_series_are_gone)
    assert (await plane.guest.workload(), await plane.keyring_bytes()) == before


async def test_an_existing_config_is_adopted_and_its_secret_kept(make_plane, start_controller):
    old = config_text(local_provider("aescbc", "key1", b"1" * 32), resources=["secrets", "configmaps"])
    plane = await make_plane(config=MountedConfig(old))
    await plane.put_secret("my-key", key=b"\xfe" * 32)
    await start_controller()
    async with plane.under_traffic():
        await plane.apply(key={"secretRef": {"name": "my-key"}}, previousKeysLimit=0)
        first = await plane.policy.ready(completed=1)
        assert first["history"][0]["from"]["name"] == "key1"
        assert "previousKeys" not in first

        await plane.put_secret("my-key", key=b"\xfd" * 32)
        second = await plane.policy.ready(completed=2)

    assert second["activeKey"]["name"] != first["activeKey"]["name"]
    await plane.assert_all_under(second["activeKey"])
    await plane.assert_all_under(second["activeKey"], "configmaps")
    assert condition(second, "EtcdDataEncryptionUpToDate")["reason"] == "ReEncryptionCompleted"
    assert await plane.client.find(SECRETS, plane.namespace, "encryption-config")
    assert {b"1" * 32, b"\xfe" * 32} <= {key.secret for key in (await plane.keyring()).keys.values()}
