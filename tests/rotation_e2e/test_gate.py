"""The bug that Planekeeper exists to prevent: a rollout that looks done while an old pod still serves."""

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import THEIR_CONFIG, reasons
from tests.support import eventually
from tests.support.proxy import Proxy, reply

# Python imports this in the controller's process before anything else, so the product needs no such switch.
COUNTERS_ALONE = """
from service.rotation import gate


def judge(evidence):
    blockers = tuple(gate.check_counters(evidence))
    return gate.Verdict(open=not blockers, blockers=blockers, config_hash=evidence.expected.config_hash)


gate.judge, gate.judge_objects = judge, lambda evidence: list(gate.check_counters(evidence))
"""


async def with_an_old_pod_that_lingers(make_plane):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    (old,) = plane.guest.servers()
    old.pod.hold()
    await plane.apply()
    return plane, old


async def write_through_the_new_pod(plane, old):
    await plane.guest.settled(terminating=True)
    (new,) = (server for server in plane.guest.servers() if not server.terminating)
    await plane.traffic.write(new, "secret-1")
    assert plane.traffic.writes == 1
    assert old.terminating


async def test_the_gate_waits_for_a_terminating_pod_and_for_a_pod_list_that_works(
    sandbox, make_plane, start_controller
):
    plane, old = await with_an_old_pod_that_lingers(make_plane)
    async with Proxy(sandbox.authority, sandbox.url) as proxy:
        controller = await start_controller(server=proxy.url)
        await plane.policy.blocked("PodTerminating", old.pod_name)
        await write_through_the_new_pod(plane, old)

        status = await steps.after_another_look(plane, controller)
        assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["PodTerminating"])
        assert await plane.traffic.read(old, "secret-1")
        held = await steps.footprint(plane)

        proxy.inject(reply(500), method="GET", path=r"/pods\?.*labelSelector=app", times=None)
        await plane.policy.blocked("PodListFailed")
        old.pod.release()
        await plane.guest.settled()
        status = await steps.after_another_look(plane, controller)
        assert (status["phase"], reasons(status)) == ("ReadOnlyDeploy", ["PodListFailed"])
        assert await steps.footprint(plane) == held
        await plane.assert_all_under("aescbc:key1")

        proxy.heal()
        await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
        await controller.stop()


async def test_a_gate_that_trusts_the_counters_promotes_early_and_breaks_the_old_pod(
    make_plane, start_controller, tmp_path
):
    plane, old = await with_an_old_pod_that_lingers(make_plane)
    (tmp_path / "sitecustomize.py").write_text(COUNTERS_ALONE)
    await start_controller(env={"PYTHONPATH": str(tmp_path)})

    async def promoted():
        return await steps.revision(plane) and (await steps.configured(plane))[0] != "key1"

    await eventually(promoted)
    await write_through_the_new_pod(plane, old)
    assert not await plane.traffic.read(old, "secret-1")
    assert "no matching" in plane.traffic.keyless_reads[0]
