"""The commands beside the real controller."""

from tests.cli.running import manifest
from tests.support.rotation import policy_body


async def test_a_rotation_goes_as_planned_and_the_audit_finds_one_stale_object(
    cli, make_plane, start_controller
):
    plane = await make_plane()
    guest, spec = plane.guest, {"rotation": {"holdBefore": ["WritePromote"]}}
    stale_path, stale_value = (await guest.stored("secrets")).popitem()

    async def plan():
        text = manifest(policy_body(**spec))
        return (await cli("plan", "-f", "-", "-ojson", stdin=text)).json["plans"][0]

    async def generation():
        return (await guest.workload())["metadata"]["generation"]

    planned, before = await plan(), await generation()
    assert [step["action"] for step in planned["steps"]] == ["Deliver", "Hold", "Deliver", "Sweep"]
    await start_controller()
    await plane.apply(**spec)
    await plane.policy.blocked("AwaitingApproval")
    shown = await cli("status", "main")
    assert "Held: WritePromote waits" in shown.out
    assert guest.pods()[-1].name in shown.out
    assert (await cli("approve", "main", "--wait")).code == 0
    assert await generation() - before == planned["restarts"]
    first = (await plane.policy.status())["activeKey"]["name"]

    held = await cli("rotate", "main", "--wait")
    assert held.code == 4
    assert held.out.splitlines()[-1].startswith("Held: WritePromote")
    planned, before = await plan(), await generation()
    assert (await cli("approve", "main", "--wait")).code == 0
    assert await generation() - before == planned["restarts"]
    active = (await plane.policy.status())["activeKey"]
    assert active["name"] != first
    await plane.assert_all_under(active)
    assert (await plan())["steps"] == []

    audit = ("audit", "main", "--endpoints", guest.etcd_url, "-ojson")
    clean = await cli(*audit)
    assert (clean.code, clean.json["checked"]) == (0, 20)
    await guest.etcd.put(stale_path, stale_value)
    found = await cli(*audit)
    assert found.code == 1
    assert found.json["offenders"] == [
        {"path": stale_path, "key": "plaintext", "expected": f"secretbox:{active['name']}"}
    ]
