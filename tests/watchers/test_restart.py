import anyio
from prometheus_client import CollectorRegistry

from service.api import crd_manifest
from service.api.meta import Named
from service.kube.resources import CONFIG_MAPS, ENCRYPTION_POLICIES, LEASES
from service.runtime.manager import Manager, Settings
from service.sandbox import Sandbox
from tests.support.controller import Launcher
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

PATIENT = {"enabled": True, "leaseDuration": "1h", "renewDeadline": "30m", "retryPeriod": "200ms"}
SPEC = {"apiServer": {"name": "absent", "kubeconfig": {"secretName": "absent"}}, "key": {"generated": {}}}


async def test_an_apiserver_restart_and_a_compaction_lose_no_event_and_end_no_process(tmp_path):
    async with (
        Sandbox.start(tmp_path) as sandbox,  # its own, so that no other test sees the outage
        Proxy(sandbox.authority, sandbox.url, admin=True) as proxy,
        proxy.connect() as client,
        Launcher(sandbox, "tenant") as launcher,
        anyio.create_task_group() as tasks,
    ):

        async def create(name):
            await sandbox.client.create(CONFIG_MAPS, "tenant", {"metadata": {"name": name}})

        async def reconciled():
            return "status" in await sandbox.client.get(ENCRYPTION_POLICIES, "tenant", "main")

        async def renewed():
            (lease,) = await sandbox.client.list(LEASES, launcher.release_namespace)
            return lease["spec"]["renewTime"]

        await sandbox.install_crds([crd_manifest()])
        controller = await launcher.start(
            ["encryptionpolicy", "kubevirt"], values={"leaderElection": PATIENT}
        )
        await eventually(controller.leading)
        await create("doomed")
        registry, changes = CollectorRegistry(), []
        informer = Manager(client, registry, Settings(namespaces=["tenant"])).informer(CONFIG_MAPS, Named)
        informer.subscribe(lambda change: changes.append((change.latest.name, bool(change.new))))
        tasks.start_soon(informer.run)
        await eventually(lambda: changes)

        # The informer is cut off first, so what it misses is compacted before it can ask.
        proxy.stall()
        proxy.cut()
        await create("missed")
        await sandbox.client.delete(CONFIG_MAPS, "tenant", "doomed")
        await sandbox.stop_apiserver()
        await sandbox.compact_etcd()
        await eventually(lambda: "watch failed" in controller.log())
        assert await controller.get("/healthz") == (200, "ok")
        await sandbox.start_apiserver()
        await sandbox.client.create(
            ENCRYPTION_POLICIES, "tenant", {"metadata": {"name": "main"}, "spec": SPEC}
        )
        proxy.heal()

        await eventually(lambda: len(changes) == 3)
        await create("later")
        await eventually(lambda: len(changes) == 4)
        assert changes == [("doomed", True), ("doomed", False), ("missed", True), ("later", True)]
        expired = {"resource": "configmaps", "reason": "expired"}
        assert registry.get_sample_value("planekeeper_watch_restarts_total", expired) >= 1

        before = await renewed()

        async def renewing():
            return await renewed() != before

        await eventually(renewing)
        await eventually(reconciled)
        assert await controller.leading()
        assert await controller.stop() == 0
        tasks.cancel_scope.cancel()
