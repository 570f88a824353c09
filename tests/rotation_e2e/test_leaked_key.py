"""docs/leaked-key.md and docs/datastore.md, on a real etcd."""

import base64
import re
import shlex
import textwrap
from collections import Counter
from pathlib import Path

import anyio
import pyrage
import pytest
import yaml

from service.census.stored import key_of
from service.etcd.snapshot import SnapshotFile
from service.kube.resources import CRON_JOBS, SECRETS
from service.sandbox import MountedConfig, binaries
from service.sandbox.etcd_cluster import secret_data
from tests.rotation_e2e import steps
from tests.rotation_e2e.hooking import EXAMPLE, finish, next_job
from tests.support.controller import ROOT

pytestmark = pytest.mark.long
RUNBOOK = (ROOT / "docs" / "leaked-key.md").read_text()


def in_snapshot(path, guest):
    """Live, in history or in free pages."""
    with path.open("rb") as file:
        return Counter(str(key_of(it.value)) for _, it in SnapshotFile(file, f"{guest.etcd_prefix}/secrets/"))


async def run_here(job, cluster, folder):
    """The Job's own command and variables, with its volumes as folders. Returns the snapshot."""
    (container,) = job["spec"]["template"]["spec"]["containers"]
    for name, content in secret_data(cluster.access).items():
        (folder / name).write_bytes(content)

    def local(text):
        return re.sub("^/(client|backups)", str(folder), text).replace("$(POD)", "hook")

    env = {each["name"]: local(each["value"]) for each in container["env"] if "value" in each}
    program, *arguments = map(local, container["command"])
    command = [(await binaries.ensure(program))[program], *arguments]
    await anyio.run_process(command, env=env | {"ETCDCTL_ENDPOINTS": cluster.urls[0]})
    return Path(arguments[-1])


async def test_the_runbook_leaves_nothing_under_the_key_and_its_bytes_nowhere(
    sandbox, make_plane, start_controller, cli, tmp_path, monkeypatch, report
):
    monkeypatch.chdir(tmp_path)
    identity = pyrage.x25519.Identity.generate()
    async with sandbox.etcd_cluster() as cluster:
        plane = await make_plane(etcd=cluster, replicas=2)
        controller = await start_controller()
        await plane.apply()
        await plane.policy.ready(timeout=400)
        ring = await plane.keyring()
        leaked = ring.keys[ring.active]
        before = in_snapshot(await cluster.save_snapshot(tmp_path / "before.db"), plane.guest)
        assert min(before["identity"], before[f"secretbox:{leaked.name}"]) >= 20
        assert (await cli("keyring", "export", "main", "-f", "earlier.json")).code == 0
        await plane.put_secret("etcd-client", **secret_data(cluster.access))
        await plane.client.create(CRON_JOBS, plane.namespace, steps.manifest_of(EXAMPLE))

        async def hook():
            job = await next_job(plane)
            backups.append(await run_here(job, cluster, tmp_path))
            await finish(plane, job)

        backups, variables = [], {"$KEY": leaked.name, "$RECIPIENT": str(identity.to_public())}
        (settings,) = re.findall(r"```yaml\n(.*?) *```", RUNBOOK, re.S)
        datastore = yaml.safe_load(textwrap.dedent(settings))["spec"]["datastore"]
        async with plane.under_traffic() as traffic, anyio.create_task_group() as tasks:
            hooks = [{"before": "Retiring", "cronJob": EXAMPLE["metadata"]["name"]}]
            await plane.policy.set(
                datastore=datastore | {"endpoints": cluster.urls}, rotation={"hooks": hooks}
            )
            tasks.start_soon(hook)
            for line in re.findall(r"^ *\$ (.*)", RUNBOOK, re.M):
                program, *arguments = (variables.get(word, word) for word in shlex.split(line))
                if program == "etcdctl":
                    await cluster.ctl(*arguments)
                    continue
                done = await cli(*arguments)
                assert done.code == 0, (line, done)
                if arguments[0] == "revoke":
                    assert "stop being restorable" in done.out.splitlines()[0]

        status = await plane.policy.ready()
        assert [key["name"] for key in status["revokedKeys"]] == [leaked.name]
        assert status["datastore"]["erasedTime"] >= status["history"][0]["completionTime"]
        after = in_snapshot(tmp_path / "after.db", plane.guest)
        assert set(after) == {f"secretbox:{status['activeKey']['name']}"}
        assert f":{leaked.name}:".encode() not in (tmp_path / "after.db").read_bytes()
        await steps.event(plane, "KeyForgotten", leaked.name)

        imported = await cli("keyring", "import", "main", "-f", "earlier.json")
        assert (imported.code, "revoked" in imported.out + imported.err) == (0, True)
        ours = await plane.client.list(SECRETS, plane.namespace)
        places = [base64.b64decode(value) for each in ours for value in each.get("data", {}).values()]
        places += [
            pyrage.decrypt((tmp_path / "keyring.age").read_bytes(), [identity]),
            controller.log().encode(),
        ]
        assert not any(base64.b64encode(leaked.secret) in each for each in places)
        await plane.assert_all_under(status["activeKey"])
        report(f"leaked key: {traffic.reads} reads, 0 failed; before {dict(before)}, after {dict(after)}")

        # The hook's backup is from before the key left, and needs only the new one.
        await plane.policy.set(datastore=datastore | {"endpoints": cluster.urls, "erase": False})
        await plane.guest.scale(1)
        async with plane.guest.stopped():
            await cluster.restore_snapshot(*backups)
        await plane.guest.settled()
        restored = await plane.guest.client.list(SECRETS, "default")
        assert len([each for each in restored if each["data"]["value"]]) == len(traffic)


async def test_a_key_stays_while_etcd_holds_what_no_sweep_can_see(make_plane, start_controller):
    plane = await make_plane(config=MountedConfig(steps.THEIR_CONFIG))
    guest, etcd = plane.guest, plane.guest.etcd
    value = next(iter((await guest.stored("secrets")).values()))
    hidden = [
        f"{guest.etcd_prefix}/{path}/default/a" for path in ("route.example.com/routes", "resourceclaims")
    ]
    await etcd.put_all((path, value) for path in hidden)
    await start_controller()

    datastore = {"endpoints": [etcd.url]}
    await plane.apply(revokedKeys=["key1", "typo"], datastore=datastore | {"prefix": "/registry"})
    await steps.stalled(plane.policy, "DatastoreUnreadable", "not the guest's", "prefix")
    await steps.event(plane, "UnknownRevokedKey", "typo")
    async with plane.sandbox.etcd_cluster() as other:
        await plane.put_secret("other", **secret_data(other.access))
        await other.put_all((await guest.stored("namespaces")).items())
        await plane.policy.set(datastore={"endpoints": other.urls, "secretName": "other"})
        await steps.stalled(plane.policy, "DatastoreUnreadable", "not the guest's", "endpoints")

    await plane.policy.set(datastore=datastore)
    for path in hidden:
        await plane.policy.blocked("KeyStillInUse", path)
    assert "key1" in await steps.configured(plane)
    await etcd.delete_all(hidden)
    status = await plane.policy.ready(timeout=300)
    assert await steps.configured(plane) == [status["activeKey"]["name"]]
    assert (status["revokedKeys"][0]["name"], status["datastore"].get("notes")) == ("key1", None)
    await plane.assert_all_under(status["activeKey"])
