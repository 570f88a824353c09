"""Planes that HyperShift set up, and specs that must change nothing."""

import hashlib
import json
from datetime import UTC, datetime, timedelta

import pytest

from service.api.meta import timestamp
from service.hypershift.sources import aescbc_key
from service.keys import config
from service.kube.resources import SECRETS, Resource
from tests.hostedcontrolplane.planes import (
    THEIR_IMAGES,
    TWINS,
    aescbc,
    azure,
    azure_key,
    chain,
    key,
)
from tests.rotation_e2e.steps import containers, until_a_pod_answers
from tests.support import eventually, upstream

ONE, TWO, THREE = (key(azure(version), THEIR_IMAGES) for version in "123")
REPLICA_SETS = Resource("apps", "v1", "replicasets", "ReplicaSet")


async def test_a_rotation_caught_at_promotion_waits_for_the_unknown_pod_then_finishes(make_hosted, start):
    hosted = await make_hosted(ONE, TWO)
    (old,) = hosted.guest.pods()
    old.hold()
    await hosted.hypershift_rolls_out(TWO, ONE)
    await hosted.guest.settled(terminating=True)
    from_, to = ({"provider": "Azure", "fingerprint": each.fingerprint} for each in (ONE, TWO))
    entry = {"from": from_, "to": to, "state": "WritePromote", "startedTime": "2026-01-01T00:00:00Z"}
    active, target = ({"provider": "Azure", "azure": azure_key(version)} for version in "12")
    theirs = {"activeKey": active, "targetKey": target, "history": [entry]}
    await hosted.create(azure("2"), status={"secretEncryption": theirs})
    await start()

    async with hosted.plane.under_traffic():
        assert await hosted.until("ReEncryptionFailed", f"{old.name} has loaded a config") == theirs
        assert (await hosted.generation(), await hosted.plane.keyring_bytes()) == (2, None)
        old.release()
        status = await hosted.done()

    assert chain(status) == [(ONE.fingerprint, TWO.fingerprint, "Completed")]
    assert (status["activeKey"], status["history"][0]["startedTime"]) == (target, entry["startedTime"])
    await hosted.assert_all_under(TWO)


async def test_nothing_restarts_for_a_collision_a_pause_or_a_removed_spec(make_hosted, start):
    old, twin = (aescbc_key(name, secret) for name, secret in zip(("old", "twin"), TWINS, strict=True))
    hosted = await make_hosted(old, crds=upstream.OWN)  # the current real one refuses the removal
    for name, secret in (("old", old.secret), ("twin", twin.secret), ("new", b"\xf2" * 32)):
        await hosted.plane.put_secret(name, key=secret)
    mirror = await hosted.mirror()
    await hosted.create(None)
    controller = await start()

    async def reconciled():
        return (await controller.metrics()).value("controller_runtime_reconcile_total", result="success")

    await eventually(reconciled)
    assert await hosted.plane.keyring_bytes() is None
    assert not (await hosted.get()).get("status", {}).get("conditions")

    await hosted.set(aescbc("old", backupKey={"name": "old"}))
    status = await hosted.done()
    await hosted.set(aescbc("twin"))
    assert await hosted.until("ReEncryptionFailed", f"both be named {old.name}") == status
    assert (await controller.metrics()).value("hypershift_encryption_migration_failures_total") == 1

    await hosted.patch({"spec": {"pausedUntil": "true", "secretEncryption": aescbc("new")}})
    await hosted.until("ReEncryptionWaitingForKASConvergence", "paused")
    await hosted.patch({"spec": {"pausedUntil": "soon"}})
    await hosted.until("ReEncryptionFailed", "spec.pausedUntil")
    await hosted.patch({"spec": {"pausedUntil": None, "secretEncryption": None}})
    assert await hosted.done() == status

    assert (await hosted.generation(), await hosted.mirror()) == (1, mirror)
    await hosted.assert_all_under(old)
    told = json.dumps([await hosted.get(), await hosted.events("KeyNameCollision")]) + controller.log()
    assert not any(secret.decode() in told for secret in TWINS)

    until = timestamp(datetime.now(UTC) + timedelta(seconds=3))
    await hosted.patch({"spec": {"pausedUntil": until, "secretEncryption": aescbc("new")}})
    assert (await hosted.done())["history"][0]["startedTime"] >= until


@pytest.mark.long
async def test_a_backup_key_is_swept_out_before_a_target_takes_its_socket(make_hosted, start):
    hosted = await make_hosted(ONE)
    await hosted.hypershift_rolls_out(TWO, ONE)
    await hosted.guest.settled()
    await hosted.create(azure("3", backupKey=azure_key("1")))
    await start()
    async with hosted.plane.under_traffic():
        status = await hosted.done()

    assert chain(status) == [(TWO.fingerprint, THREE.fingerprint, "Completed")]
    await hosted.assert_all_under(THREE)
    sets = await hosted.client.list(REPLICA_SETS, hosted.namespace)
    assert max(len(containers(each)) for each in sets) == 3


@pytest.mark.long
@pytest.mark.parametrize("provider", ["aescbc", "azure"])
async def test_a_backup_key_is_honoured_though_hypershift_has_set_its_active_key(
    make_hosted, start, provider
):
    """HyperShift copies the spec's key into an empty status with no sweep, and then leaves backupKey out."""
    if provider == "azure":
        old, new, spec = ONE, TWO, azure("2", backupKey=azure_key("1"))
        active = {"provider": "Azure", "azure": azure_key("2")}
    else:
        old, new = aescbc_key("old", b"\xf1" * 32), aescbc_key("new", b"\xf2" * 32)
        spec = aescbc("new", backupKey={"name": "old"})
        source = {"secret": {"name": "new"}, "dataHash": hashlib.sha256(new.secret).hexdigest()}
        active = {"provider": "AESCBC", "aescbc": source}
    hosted = await make_hosted(old)
    for name, each in (("old", old), ("new", new)):
        await hosted.plane.put_secret(name, key=each.secret)
    await hosted.create(spec, status={"secretEncryption": {"activeKey": active}}, pausedUntil="true")
    await start()
    await hosted.until("ReEncryptionWaitingForKASConvergence", "paused")
    await hosted.guest.scale(0)
    await hosted.guest.settled()
    await hosted.hypershift_rolls_out(new)
    await hosted.guest.scale(1)
    await until_a_pod_answers(hosted.plane)

    await hosted.patch({"spec": {"pausedUntil": None}})
    await hosted.done()
    await hosted.assert_all_under(new)
    assert old.name.encode() not in await hosted.mirror()


@pytest.mark.long
async def test_the_mirror_waits_for_the_gate_and_a_lost_keyring_costs_no_key(make_hosted, start):
    hosted = await make_hosted(ONE)
    mirror, (old,) = await hosted.mirror(), hosted.guest.pods()
    old.hold()
    await hosted.create(azure("2"))
    controller = await start()
    async with hosted.plane.under_traffic():
        status = await hosted.until("ReadOnlyRolloutInProgress", f"{old.name} is terminating")
        assert status["targetKey"]["azure"] == azure_key("2")
        assert chain(status) == [(ONE.fingerprint, TWO.fingerprint, "ReadOnlyDeploy")]
        assert await hosted.mirror() == mirror

        await controller.stop()
        await hosted.client.delete(SECRETS, hosted.namespace, hosted.plane.keyring_name)
        await start()
        await eventually(hosted.plane.keyring_bytes)
        old.release()
        status = await hosted.done()

    assert chain(status) == [(ONE.fingerprint, TWO.fingerprint, "Completed")]
    assert config.parse(await hosted.mirror())["secrets"][0].name == TWO.name
    await hosted.assert_all_under(TWO)
