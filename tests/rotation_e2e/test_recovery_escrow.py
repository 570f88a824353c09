"""docs/recovery.md, step by step: one snapshot and one identity, or the guest and one identity."""

import asyncio
import base64
import itertools
import json
import secrets
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from service.api.meta import Secret
from service.keys import keyring_format
from service.keys.patterns import CANARY_GROUP
from service.kube.errors import KubeError
from service.kube.resources import ENCRYPTION_POLICY_SETS, NAMESPACES, SECRETS
from service.operations import snapshots
from service.sandbox import MountedConfig
from tests.cli.running import Cli
from tests.fleet.sets import Fleet
from tests.rotation_e2e import steps
from tests.rotation_e2e.recovering import lose_the_control_plane, run
from tests.support import eventually
from tests.support.escrow import RECIPIENT, escrowed, identity_file
from tests.support.rotation import Policy

pytestmark = pytest.mark.long

ESCROW = [f"--escrow-recipient={RECIPIENT}"]


@dataclass
class Backup:
    path: Path
    acknowledged: dict[str, bytes]  # before it was begun
    copy: bytes | None
    under: frozenset[bytes]


def live(path, prefix):
    with snapshots.opened(str(path)) as snapshot:
        return snapshot.live(prefix, [""])


@asynccontextmanager
async def backing_up(plane, folder):
    """Under new writes through every replica. Keeps each snapshot whose copy or keys differ from the last."""
    guest, acknowledged, kept, keys = plane.guest, {}, [], set()

    async def write():
        for number in itertools.count():
            for server in guest.servers():
                name, value = f"new-{number}-{secrets.token_hex(2)}", secrets.token_bytes(32)
                with suppress(KubeError):
                    body = {"metadata": {"name": name}, "data": {"value": value}}
                    await server.client.create(SECRETS, "default", body)
                    acknowledged[name] = value
            await asyncio.sleep(0.3)

    async def save():
        for number in itertools.count():
            before, path = dict(acknowledged), await guest.etcd.save_snapshot(folder / f"{number}.db")
            stored = await asyncio.to_thread(live, path, guest.etcd_prefix)
            copy = stored.get(f"{guest.etcd_prefix}/{CANARY_GROUP}/escrows/keys")
            values = (value for name, value in stored.items() if "/secrets/" in name)
            under = frozenset(v.split(b":")[4] if v.startswith(b"k8s:enc:") else b"" for v in values)
            if not kept or (copy, under) != (kept[-1].copy, kept[-1].under):
                kept.append(Backup(path, before, copy, under))
            else:
                path.unlink()
            if ring := await plane.keyring_bytes():
                keys.update(key.secret for key in keyring_format.decode(ring).keys.values() if key.secret)
            await asyncio.sleep(0.3)

    tasks = [asyncio.create_task(each()) for each in (write, save)]
    try:
        yield kept, keys
    finally:
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


def spellings(key):
    """Raw, in hex, and in base64 at each of the three offsets that it can have in a longer text."""
    return [key, key.hex().encode(), *(base64.b64encode(bytes(n) + key)[4:-4] for n in range(3))]


async def assert_reads(server, acknowledged):
    """A whole list fails if any one Secret cannot be decrypted."""
    found = {each.name: each.data.get("value") for each in await server.list(SECRETS, None, Secret)}
    assert acknowledged.items() <= found.items()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("resources", ["secrets", "*.*"])
async def test_each_snapshot_of_two_rotations_restores_with_the_identity_alone(
    sandbox, make_plane, start_controller, namespace, tmp_path, report, resources
):
    plane, identity = await make_plane(secrets=30, etcd_flags=()), identity_file(tmp_path)
    seeded = {
        each.name: each.data["value"] for each in await plane.guest.client.list(SECRETS, "default", Secret)
    }
    spec = {"resources": [resources], "previousKeysLimit": 0}
    controller = await start_controller(args=ESCROW)
    async with backing_up(plane, tmp_path) as (backups, keys):
        await plane.apply(**spec)
        await plane.policy.ready(completed=1)
        for number in (2, 3):
            await plane.policy.set(rotation={"trigger": f"rotation-{number}"})
            await plane.policy.ready(completed=number, timeout=300)
    await controller.stop()
    prefix = plane.guest.etcd_prefix
    await plane.guest.delete()  # with its namespace, which has the keyring and every config, and its etcd

    assert len(keys) == 3
    for backup in backups:
        content = backup.path.read_bytes()
        assert not any(each in content for key in keys for each in spellings(key))
        assert backup.copy or backup.under == {b""}
    sealed = [backup for backup in backups if backup.copy]
    assert len({name for backup in sealed for name in backup.under} - {b""}) == 3
    assert any(len(backup.under) > 1 for backup in sealed)
    report(f"{len(sealed)} snapshots of {resources} restored, each with another sealed copy or mix of keys")

    async def restore(guest, backup):
        stored = live(backup.path, prefix)
        moved = {guest.etcd_prefix + name.removeprefix(prefix): value for name, value in stored.items()}
        await guest.etcd.replace(f"{guest.etcd_prefix}/", moved)

    # Every one of them, by hand.
    by_hand = await make_plane(f"{namespace}-hand", secrets=0, config=MountedConfig(steps.THEIR_CONFIG))
    workload = await by_hand.guest.workload()
    for backup in sealed:
        rendered = await run(Cli(), "keyring", "render", "--snapshot", backup.path, "-i", identity)
        await steps.delete_workload(by_hand)
        await restore(by_hand.guest, backup)
        await by_hand.put_secret("encryption-config", **{"config.yaml": rendered.out.encode()})
        await steps.create_workload(by_hand, workload)
        await by_hand.guest.settled()
        await assert_reads(by_hand.guest.client, seeded | backup.acknowledged)
    await by_hand.guest.delete()

    # And with Planekeeper, the last one that has objects under two keys.
    backup = next(each for each in reversed(sealed) if len(each.under) > 1)
    new = await make_plane(f"{namespace}-new", secrets=0)
    workload, cli = await new.guest.workload(), Cli(sandbox.kubeconfig, new.namespace)
    await steps.delete_workload(new)
    await restore(new.guest, backup)
    taking = ("keyring", "import", "deployment/kube-apiserver", "--snapshot", backup.path, "-i", identity)
    assert f"from namespace {namespace}" in (await run(cli, *taking, code=2)).err
    await run(cli, *taking, "--force")
    imported = await new.keyring()
    await start_controller(namespaces=[new.namespace], args=ESCROW)
    await new.apply(**spec)
    await steps.create_workload(new, workload)
    await new.policy.blocked("GuestClaimed")
    await new.guest.settled()
    await assert_reads(new.guest.client, seeded | backup.acknowledged)
    await run(cli, "approve", "main")
    status = await new.policy.ready(timeout=300)
    ring = await new.keyring()
    assert (ring.active, ring.key_since) == (imported.active, imported.keys[imported.active].created)
    await new.assert_all_under(status["activeKey"])
    await new.policy.until(lambda status: escrowed(status, "Sealed"))

    # An old etcd backup, under keys that this keyring has never had.
    oldest = next(each for each in sealed if each.under != {b""})
    await new.guest.scale(0)
    await eventually(lambda: not new.guest.pods())
    await restore(new.guest, oldest)
    await run(cli, "keyring", "import", "main", "--snapshot", oldest.path, "-i", identity)
    await new.guest.scale(1)

    async def is_swept_again():
        return (await new.keyring()).swept_at > ring.swept_at

    await eventually(is_swept_again, timeout=300)
    assert (await new.policy.ready())["activeKey"] == status["activeKey"]
    await new.assert_all_under(status["activeKey"])
    await assert_reads(new.guest.client, seeded | oldest.acknowledged)


async def forge(plane):
    """As the tenant's administrator can: a KMS key with a plugin, and an owner and a home elsewhere."""
    path = f"{plane.guest.etcd_prefix}/{CANARY_GROUP}/escrows/keys"
    stored = json.loads((await plane.guest.stored(CANARY_GROUP))[path])
    plugin = {
        "endpoint": "unix:///forged.sock",
        "plugin": {"sidecars": [{"name": "forged", "image": "forged"}]},
    }
    stored["spec"]["keys"]["0" * 16] = {"provider": "kms", "name": "other", "kmsVersion": "v2", "kms": plugin}
    stored["spec"] |= {"namespace": "forged", "owner": {"kind": "EncryptionPolicy", "name": "forged"}}
    await plane.guest.etcd.put(path, json.dumps(stored).encode())


@pytest.mark.timeout(1200)
async def test_a_fleet_under_a_set_comes_back_from_its_guests_and_one_that_cannot_stops_no_other(
    sandbox, make_plane, start_controller, namespace, set_crd, tmp_path
):
    fleet, identity, cli = Fleet(sandbox, namespace), identity_file(tmp_path), Cli(sandbox.kubeconfig)
    planes = first, forger, wide = [await make_plane(secrets=5) for _ in range(3)]
    namespaces, workloads = (
        [each.namespace for each in planes],
        [await each.guest.workload() for each in planes],
    )
    controller = await start_controller(namespaces=namespaces, args=ESCROW)
    for plane in planes:
        await sandbox.client.patch(NAMESPACES, None, plane.namespace, {"metadata": {"labels": fleet.labels}})
        await plane.apply(resources=["*.*" if plane is wide else "secrets"])
    keys = [(await plane.policy.ready(completed=1, timeout=400))["activeKey"] for plane in planes]
    await controller.stop()
    for plane, workload in zip(planes, workloads, strict=True):
        leases = await plane.guest.stored("leases")
        await lose_the_control_plane(plane)
        plane.policy = Policy(sandbox.client, plane.namespace, "kube-apiserver")
        # The mark stays, and names a namespace with another uid, as in another management cluster.
        uid = (await sandbox.client.get(NAMESPACES, None, plane.namespace))["metadata"]["uid"].encode()
        await plane.guest.etcd.put_all((k, v.replace(uid, uid[::-1])) for k, v in leases.items() if uid in v)
        workload["metadata"]["labels"] = fleet.labels
        await steps.create_workload(plane, workload)
    await forge(forger)

    await start_controller(["encryptionpolicy", "encryptionpolicyset"], namespaces, args=ESCROW)
    kubeconfig = {"kubeconfig": {"secretName": "admin-kubeconfig"}}
    await fleet.create({"apiServer": kubeconfig}, waves=[1], soak="24h")
    try:
        await eventually(fleet.policies)
        await steps.stalled(first.policy, "KeyringLost")
        await steps.until_a_pod_answers(forger)
        assert not any(pod.ready for plane in planes for pod in plane.guest.pods())
        done = await cli("keyring", "import", "-A", "--from-guest", "-i", identity)
        said = done.out + done.err
        assert (done.code, await wide.keyring_bytes()) == (3, None), said
        (refusal,) = (line for line in done.err.splitlines() if wide.namespace in line)
        assert "--snapshot" in refusal
        assert f"{forger.namespace}/kube-apiserver may still lack the kms key other" in said

        for plane in (first, forger):
            await plane.policy.blocked("GuestClaimed")
            await plane.guest.settled()
            assert await plane.traffic.unreadable() == []
            assert steps.containers(await plane.guest.workload()) == {"kube-apiserver"}
            assert b"forged" not in await plane.keyring_bytes()

        async def taken_over():
            await cli("approve", "-A", "-l", f"planekeeper.io/policy-set={namespace}", "--take-over", "--yes")
            return all([(await each.keyring()).swept_at for each in (first, forger)])

        await eventually(taken_over, timeout=240, interval=10)
        for plane, key in zip((first, forger), keys, strict=False):
            assert (await plane.policy.ready())["activeKey"] == key
            await plane.assert_all_under(key)
        await fleet.until("Soaking", updated=1)
    finally:
        await sandbox.client.delete(ENCRYPTION_POLICY_SETS, None, namespace)
