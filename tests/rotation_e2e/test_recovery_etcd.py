"""docs/recovery.md, step by step: an old etcd backup."""

import re
import subprocess

import pytest
from msgspec.structs import replace

from service.keys import keyring_format
from service.keys.key import Key
from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.recovering import recovered, rotate, run
from tests.rotation_e2e.steps import THEIR_CONFIG
from tests.support.controller import ROOT

pytestmark = pytest.mark.long


def keys_in(snapshot, folder):
    """By the page's own command."""
    (folder / "snapshot.db").write_bytes(b"".join(snapshot.values()))
    (command,) = re.findall(
        r"^ *\$ (grep .*snapshot\.db.*)$", (ROOT / "docs" / "recovery.md").read_text(), re.M
    )
    found = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, check=True)
    return [line.rpartition(":")[2] for line in found.stdout.split()]


def previous(status):
    return [key["name"] for key in status.get("previousKeys", [])]


async def pass_ten_rotations(plane):
    """Leaves the keyring as they would: with ten other retired keys, and none of those before."""
    ring, retired = await plane.keyring(), [Key("aescbc", f"since-{n}", bytes([n]) * 32) for n in range(10)]
    entry = replace(ring.resources["secrets"], earlier=tuple(key.id for key in retired))
    keys = {id_: key for id_, key in ring.keys.items() if id_ in (ring.active, "identity")}
    ring = replace(ring, keys=keys | {key.id: key for key in retired}, resources={"secrets": entry})
    await plane.put_secret(plane.keyring_name, **{"keyring.json": keyring_format.encode(ring)})


async def test_a_backup_from_more_than_ten_rotations_ago_reads_with_its_key_kept(
    cli, make_plane, start_controller, tmp_path
):
    plane, export = await make_plane(config=MountedConfig(THEIR_CONFIG)), tmp_path / "export"
    snapshot = await plane.guest.snapshot()
    controller = await start_controller()
    await plane.apply(previousKeysLimit=0)
    await plane.policy.ready(completed=1)
    await run(cli, "keyring", "export", "main", "-f", export)
    await pass_ten_rotations(plane)

    await plane.policy.set(keepKeys=keys_in(snapshot, tmp_path))
    await steps.stalled(plane.policy, "KeyNotFound", "key1")
    await run(cli, "keyring", "import", "main", "-f", export)
    assert previous(await recovered(cli, plane, controller)) == ["key1"]
    assert {f"since-{n}" for n in range(10)} <= {key.name for key in (await plane.keyring()).keys.values()}
    await plane.guest.restore(snapshot)
    await plane.guest.settled()
    await plane.assert_all_under("aescbc:key1")

    key = await rotate(cli, plane)
    assert await steps.configured(plane) == [key["name"], "key1"]
    await plane.assert_all_under(key)
    await plane.policy.set(keepKeys=[])
    assert previous(await recovered(cli, plane, controller)) == []


async def test_a_higher_limit_brings_a_retired_key_back_and_it_goes_only_after_a_sweep(
    cli, make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    snapshot = await plane.guest.snapshot()
    await start_controller()
    await plane.apply()
    await plane.policy.ready(completed=1)
    key = await rotate(cli, plane)
    assert "key1" not in await steps.configured(plane)

    await plane.policy.set(previousKeysLimit=2)
    assert "key1" in previous(await plane.policy.ready())
    await plane.guest.restore(snapshot)
    await plane.guest.settled()
    await plane.assert_all_under("aescbc:key1")

    await plane.policy.set(previousKeysLimit=0)
    await plane.policy.ready()
    assert await steps.configured(plane) == [key["name"]]
    await plane.assert_all_under(key)
