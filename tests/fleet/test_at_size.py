"""Five real guests, and a thousand workloads."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import anyio
import pytest

from service.api import crd_manifest, set_crd_manifest
from service.kube.resources import DEPLOYMENTS, ENCRYPTION_POLICIES, ENCRYPTION_POLICY_SETS, NAMESPACES
from service.sandbox import Sandbox
from tests.cli.running import Cli
from tests.cli.running import report as write_status
from tests.fleet.sets import SETS, Fleet, workload
from tests.support import eventually
from tests.support.controller import Launcher
from tests.support.proxy import Proxy
from tests.support.rotation import Policy, condition

pytestmark = pytest.mark.long


async def test_five_guests_rotate_in_three_waves_and_a_broken_key_reaches_only_the_first(
    sandbox, fleet, cli, make_plane, start_controller, report
):
    planes = [await make_plane(f"{fleet.name}-{letter}", secrets=10, grace=1) for letter in "abcde"]
    for plane in planes:
        labelled = {"metadata": {"labels": fleet.labels}}
        await sandbox.client.patch(NAMESPACES, None, plane.namespace, labelled)
        await sandbox.client.patch(DEPLOYMENTS, plane.namespace, "kube-apiserver", labelled)
        plane.policy = Policy(sandbox.client, plane.namespace, "kube-apiserver")
    await start_controller([*SETS, "encryptionpolicy"], [])

    async def generations():
        policies = await fleet.policies()
        workloads = [await plane.guest.workload() for plane in planes]
        return [
            [o["metadata"]["generation"] for o in pair]
            for pair in zip(policies.values(), workloads, strict=True)
        ]

    async with AsyncExitStack() as stack:
        for plane in planes:
            await stack.enter_async_context(plane.under_traffic(0.5))
        await fleet.create(
            {"apiServer": {"kubeconfig": {"secretName": "admin-kubeconfig"}}}, waves=[1, "60%", "100%"]
        )
        status = await fleet.until("UpToDate", ready=5, timeout=500)
        assert status["wave"] == {"number": 3, "count": 3, "size": 5}
        policies = await fleet.policies()
        made = {name: each["metadata"]["creationTimestamp"] for name, each in policies.items()}
        ready = {
            name: condition(each["status"], "Ready")["lastTransitionTime"] for name, each in policies.items()
        }
        for earlier, later in (("a", "bc"), ("bc", "de")):
            assert max(map(ready.get, earlier)) <= min(map(made.get, later))
            assert max(map(made.get, later)) < min(map(ready.get, later))
        before = await generations()

        sandbox.refuse_kms(fleet.name, "Decrypt", "permission denied")
        await fleet.set(key=planes[0].kms(fleet.name))
        (holdup,) = (await fleet.until("Halted", updated=1, timeout=200))["holdups"]
        assert (holdup["namespace"], holdup["reason"]) == (planes[0].namespace, "DecryptFailed")
        assert (await cli("status", f"set/{fleet.name}")).code == 1

        await fleet.set(key={"generated": {}})
        await fleet.until("UpToDate", ready=5, timeout=200)
        assert (await generations())[1:] == before[1:]

    for plane, earlier in zip(planes, policies.values(), strict=True):
        key = (await plane.policy.ready())["activeKey"]
        assert key == earlier["status"]["activeKey"]
        await plane.assert_all_under(key)
        listed = await cli("report", "-n", plane.namespace, "--max-key-age=1h", "-ojson")
        (entry,) = listed.json["apiservers"]
        reasons = [each["reason"] for each in entry["findings"]]
        assert (listed.code, entry["encrypted"], entry["key"], reasons) == (
            0,
            ["secrets"],
            key["name"],
            ["NotEscrowed"],  # this controller has no recipient
        )
    report(f"set of five guests: {sum(plane.traffic.reads for plane in planes)} reads, none failed")


async def test_a_set_of_a_thousand_is_silent_when_idle_and_the_report_makes_five_lists(tmp_path, report):
    # A cluster of its own: later tests should not have to list all this.
    async with AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(Sandbox.start(tmp_path / "sandbox"))
        launcher = await stack.enter_async_context(Launcher(sandbox, "thousand"))
        proxy = await stack.enter_async_context(Proxy(sandbox.authority, sandbox.url, admin=True))
        await sandbox.install_crds([crd_manifest(), set_crd_manifest()])
        (tmp_path / "kubeconfig").write_bytes(sandbox.authority.kubeconfig(proxy.url))
        fleet, client = Fleet(sandbox, "thousand"), sandbox.client

        async def lists(expected):
            proxy.requests.clear()
            assert (
                len((await Cli(tmp_path / "kubeconfig")("report", "-ojson")).json["apiservers"]) == expected
            )
            return [each.path for each in proxy.requests if "continue" not in each.query]

        async def add(number):
            await sandbox.create_namespace(f"t{number}", fleet.labels)
            bodies = (workload(f"kas-{each}", fleet.labels) for each in range(10))
            await asyncio.gather(*(client.create(DEPLOYMENTS, f"t{number}", body) for body in bodies))

        await add(0)
        few = await lists(10)
        for number in range(1, 100):
            await add(number)
        controller = await launcher.start(SETS, [], values={"log": {"level": "info"}})
        await fleet.create()
        for size in (1, 100, 1000):
            await fleet.until("WaveInProgress", total=1000, updated=size, timeout=300)
            policies = await client.list(ENCRYPTION_POLICIES)
            assert len(policies) == size
            for each in policies:
                if each["status"]["observedGeneration"] < 0:
                    await write_status(
                        Policy(client, each["metadata"]["namespace"], each["metadata"]["name"]), "Ready"
                    )
        await fleet.until("UpToDate", ready=1000)
        assert (await lists(1000), len(few)) == (few, 5)
        pages = len(proxy.requests)

        async def requests():
            counted = Counter()
            for sample in (await controller.metrics()).select("rest_client_requests_total"):
                counted[sample.labels["method"]] += sample.value
            return counted

        async def reconciles():
            return (await controller.metrics()).value("controller_runtime_reconcile_time_seconds_count")

        await controller.stop()
        controller = await launcher.start(SETS, [], values={"log": {"level": "info"}})
        for number in range(5):
            done = await eventually(reconciles)
            poke = {"metadata": {"annotations": {"poke": str(number)}}}
            await client.patch(ENCRYPTION_POLICY_SETS, None, fleet.name, poke)

            async def ran_again(done=done):
                return await reconciles() > done

            await eventually(ran_again)
        await anyio.sleep(5)
        assert set(await requests()) == {"GET"}
        metrics = await controller.metrics()
        assert metrics.value("planekeeper_set_workloads", state="ready") == 1000
        seconds = metrics.value("controller_runtime_reconcile_time_seconds_sum") / await reconciles()
        memory = metrics.value("process_resident_memory_bytes") / 2**20
        report(
            f"set of 1,000: no write in {await reconciles():.0f} reconciles of {seconds:.2f} s, "
            f"{memory:.0f} MiB; report: 5 lists in {pages} requests"
        )
