"""Whole rotations on real apiservers, judged by etcd's bytes and by reading every value back."""

import json
from contextlib import suppress

import pytest

from service.hypershift.rendering import HASH_ANNOTATION
from service.hypershift.sources import aescbc_key
from service.keys import config
from service.keys.key import PLAINTEXT
from service.kube.errors import Conflict
from service.kube.resources import SECRETS
from tests.hostedcontrolplane.planes import THEIR_IMAGES, aescbc, aws, azure, azure_key, chain, ibm, key
from tests.support import eventually, meanwhile


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.long)])
async def test_an_azure_key_version_is_changed_twice(make_hosted, start, replicas):
    one, two, three = (key(azure(version)) for version in "123")
    hosted = await make_hosted(key(azure("1"), THEIR_IMAGES), replicas=replicas, grace=1)
    guest, pods, serving = hosted.guest, hosted.guest.pods(), []
    await hosted.create(azure("1"))
    controller = await start()

    assert await hosted.done() == {"activeKey": {"provider": "Azure", "azure": azure_key("1")}}
    assert (await hosted.generation(), guest.pods()) == (1, pods), "an idle plane is not restarted"

    async def count_configs():
        volumes = (volume for server in guest.servers() for volume in server.pod.spec["volumes"])
        serving.append(len({v["secret"]["secretName"] for v in volumes if "encryption" in v["name"]}))

    # HyperShift's sidecars exit on SIGTERM, so a terminating pod may fail a read although it has the key.
    async with hosted.plane.under_traffic(strict=False), meanwhile(count_configs, 0.05):
        for version in "23":
            await hosted.set(azure(version))
            status = await hosted.done()

    assert max(serving) == 2
    assert chain(status) == [
        (two.fingerprint, three.fingerprint, "Completed"),
        (one.fingerprint, two.fingerprint, "Completed"),
    ]
    assert status["activeKey"]["azure"] == azure_key("3")
    assert "targetKey" not in status
    await hosted.assert_all_under(three)

    mirror, template = await hosted.mirror(), (await guest.workload())["spec"]["template"]
    assert template["metadata"]["annotations"][HASH_ANNOTATION] == config.digest(mirror)
    assert [each.id for each in config.parse(mirror)["secrets"]] == [three.id, PLAINTEXT.id]
    assert [c["name"] for c in await hosted.containers()] == ["kube-apiserver", "azure-kms-provider-active"]
    metrics = await controller.metrics()
    states = metrics.select("hypershift_encryption_migration_state", namespace=hosted.namespace, name="main")
    assert [sample.labels["state"] for sample in states if sample.value] == ["idle"]
    assert metrics.value("hypershift_encryption_migration_duration_seconds") > 0
    assert metrics.value("hypershift_encryption_migration_failures_total") == 0


@pytest.mark.long
async def test_aws_is_enabled_once_it_has_credentials_then_rotated(make_hosted, start):
    hosted = await make_hosted(cloud=True)
    await hosted.client.delete(SECRETS, hosted.namespace, "kms-creds")
    await hosted.create(aws("one"))
    await start()
    await hosted.until("ReEncryptionFailed", "Secret kms-creds")
    assert (await hosted.generation(), await hosted.plane.keyring_bytes()) == (1, None)

    async with hosted.plane.under_traffic():
        await hosted.plane.put_secret("kms-creds", credentials=b"[default]")
        assert await hosted.done() == {"activeKey": {"provider": "AWS", "aws": {"arn": "arn:one"}}}
        await hosted.set(aws("two"))
        status = await hosted.done()

    assert chain(status) == [(key(aws("one")).fingerprint, key(aws("two")).fingerprint, "Completed")]
    await hosted.assert_all_under(key(aws("two")))


async def test_aescbc_rotates_while_another_controller_writes_its_own_conditions(make_hosted, start):
    old, new = aescbc_key("old", b"\xf1" * 32), aescbc_key("new", b"\xf2" * 32)
    hosted = await make_hosted(old)
    for name, each in (("old", old), ("new", new)):
        await hosted.plane.put_secret(name, key=each.secret)
    await hosted.create(aescbc("new"))  # only the Secrets themselves tell where the old key came from
    count, lost = 0, []

    async def count_up():
        nonlocal count
        plane = await hosted.get()
        conditions = plane.get("status", {}).get("conditions", [])
        others = [each for each in conditions if each["type"] != "Available"]
        shown = next((int(each["message"]) for each in conditions if each not in others), 0)
        lost.extend([(count, shown)] if shown != count else [])
        ours = {"type": "Available", "status": "True", "reason": "Counted", "message": str(count + 1)}
        status = {"conditions": [ours | {"lastTransitionTime": "2026-01-01T00:00:00Z"}, *others]}
        with suppress(Conflict):
            version = plane["metadata"]["resourceVersion"]
            await hosted.patch({"status": status}, subresource="status", if_version=version)
            count += 1

    await start()
    async with hosted.plane.under_traffic(), meanwhile(count_up, 0.2):
        status = await hosted.done()

    assert count > 1
    assert lost == []
    assert chain(status) == [(old.fingerprint, new.fingerprint, "Completed")]
    assert status["activeKey"]["aescbc"]["secret"] == {"name": "new"}
    await hosted.assert_all_under(new)


async def test_an_ibm_list_rolls_out_behind_the_gate_and_loses_an_entry_only_after_a_sweep(
    make_hosted, start
):
    hosted = await make_hosted(key(ibm(1), THEIR_IMAGES))
    await hosted.create(ibm(1))
    await start()
    await hosted.done()

    async def versions():
        env = {each["name"]: each["value"] for each in (await hosted.containers())[1]["env"]}
        return sorted(json.loads(env["KP_DATA_JSON"]))

    async def written_with():
        stored = (await hosted.guest.stored("secrets")).values()
        return {version for value in stored for version in (1, 2) if b"instance-1/%d#" % version in value}

    await hosted.set(ibm(2))
    await hosted.until("ReEncryptionFailed", "keyVersion 1, which writes")
    assert await hosted.generation() == 1

    (old,) = hosted.guest.pods()
    old.hold()
    await hosted.set(ibm(2, 1))
    await hosted.until("ReEncryptionWaitingForKASConvergence", f"{old.name} is terminating")
    await hosted.set(ibm(2))
    await hosted.until("ReEncryptionWaitingForKASConvergence", f"{old.name} is terminating")
    assert (await versions(), await written_with()) == (["1", "2"], {1})

    old.release()

    async def it_is_dropped():
        return await versions() == ["2"]

    await eventually(it_is_dropped, timeout=240)
    assert await written_with() == {2}
    await hosted.guest.settled()
    status = await hosted.done()
    assert chain(status) == [(key(ibm(1)).fingerprint, key(ibm(2)).fingerprint, "Completed")]
    await hosted.assert_all_under(key(ibm(2)))


@pytest.mark.long
async def test_a_plane_moves_from_aescbc_to_a_managed_hsm_and_back(make_hosted, start):
    local = aescbc_key("local", b"\xf1" * 32)
    hsm = azure("1", keyVaultType="ManagedHSM")
    hosted = await make_hosted(local, cloud=True)
    await hosted.plane.put_secret("local", key=local.secret)
    await hosted.create(hsm)
    await start()
    async with hosted.plane.under_traffic():
        await hosted.done()
        assert set(await hosted.plane.stored_under()) == {f"kms:{key(hsm).name}"}
        await hosted.set(aescbc("local"))
        status = await hosted.done()

    there, back = (local.fingerprint, key(hsm).fingerprint), (key(hsm).fingerprint, local.fingerprint)
    assert chain(status) == [(*back, "Completed"), (*there, "Completed")]
    await hosted.assert_all_under(local)
    await hosted.plane.assert_all_under("identity", "configmaps")
    assert [container["name"] for container in await hosted.containers()] == ["kube-apiserver"]
