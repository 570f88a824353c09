"""A lone, old apiserver, which by default encrypts everything by hand, our Secrets and Leases included.

The apiserver, the agent and the controller are real, with the chart's rights. The test writes the Node and
the mirror. tests/node has kubeadm and kubelets.
"""

import base64
import copy
import json
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import msgspec
import pytest

from service.api import crd_manifest
from service.census.stored import key_of, resource_of
from service.keys import config, keyring_format
from service.keys.key import PLAINTEXT, Key
from service.kube.client import connect
from service.kube.resources import ENCRYPTION_POLICIES, NODES, PODS, SECRETS
from service.sandbox import binaries, manifests
from service.sandbox.management import SERVICE_ACCOUNTS
from service.sandbox.network import free_port
from service.sandbox.pki import write_private
from service.workloads.hosts import ORDER_SECRET, REPORTS_SECRET
from service.workloads.installers import VOUCHED
from service.workloads.staticpods import CONTROL_PLANE, NAMESPACE
from tests.staticpods.objects import NAME, mirror, node_object
from tests.staticpods.search import given_away
from tests.support import eventually
from tests.support.controller import ROOT, Launcher, mint_token, render
from tests.support.escrow import RECIPIENT, escrowed, identity_file
from tests.support.rotation import Policy

pytestmark = pytest.mark.long


@pytest.fixture
def first_config():
    return {"*.*": (Key("aescbc", "by-hand", bytes(range(32))), PLAINTEXT)}


@pytest.fixture
async def cluster(sandbox, namespace, tmp_path, first_config):
    """Like `sandbox`, but for an apiserver of its own, which reloads `cluster.file`."""
    it = copy.copy(sandbox)
    it.port, it.prefix = free_port(it.address), f"/{namespace}/"
    it.url = f"https://{it.address}:{it.port}"
    it.kubeconfig = write_private(tmp_path / "admin", it.authority.kubeconfig(it.url))
    it.file = write_private(tmp_path / "encryption" / "config.yaml", config.write(first_config))
    flags = [
        *manifests.apiserver_flags(it.etcd_url, it.prefix.rstrip("/"), str(it.directory / "pki"), it.port),
        f"--bind-address={it.address}",
        f"--encryption-provider-config={it.file}",
        "--encryption-provider-config-automatic-reload=true",
    ]
    program = (await binaries.ensure(NAME, kubernetes="1.29"))[NAME]
    process = it.processes.spawn([program, *flags], tmp_path / "apiserver.log")

    async def restart():
        nonlocal process
        await process.stop()
        process = it.processes.spawn([program, *flags], tmp_path / "restarted.log")
        await process.until(lambda: it.node.probe(f"{it.url}/readyz"))

    it.restart = restart
    try:
        await process.until(lambda: it.node.probe(f"{it.url}/readyz"))
        async with connect(sandbox.client.transport.credentials) as client:
            it.client = client.at(it.url)
            await it.install_crds([crd_manifest()])
            node = msgspec.to_builtins(node_object("cp-1", it.address))
            node["metadata"]["labels"] = {CONTROL_PLANE: ""}
            await it.client.create(NODES, None, node)
            folder = str(it.file.parent)
            pod = msgspec.to_builtins(mirror("cp-1", flags, {"mountPath": folder}, folder))
            pod["spec"]["containers"][0]["image"] = NAME
            del pod["metadata"]["labels"], pod["metadata"]["uid"]  # as in a manifest that is not kubeadm's
            pod["metadata"]["annotations"][VOUCHED] = "true"
            await it.client.create(PODS, NAMESPACE, pod)
            await it.client.create(SECRETS, NAMESPACE, {"metadata": {"name": REPORTS_SECRET}})
            await create_agents_pod(it)
            yield it
    finally:
        await process.stop()


async def create_agents_pod(cluster):
    await cluster.client.create(SERVICE_ACCOUNTS, NAMESPACE, {"metadata": {"name": "default"}})
    objects = await render({"staticPods": {"enabled": True}})
    (template,) = (each["spec"]["template"] for each in objects if each["kind"] == "DaemonSet")
    spec = {"nodeName": "cp-1", "containers": [{"name": "agent", "image": "agent"}]}
    await cluster.client.create(
        PODS, NAMESPACE, {"metadata": template["metadata"] | {"name": "agent"}, "spec": spec}
    )
    status = {"status": {"podIP": cluster.address, "podIPs": [{"ip": cluster.address}]}}
    await cluster.client.patch(PODS, NAMESPACE, "agent", status, subresource="status")


async def start_agent(cluster, tmp_path, checkout=ROOT):
    token = await mint_token(cluster, NAMESPACE, "planekeeper-agent")
    kubeconfig = write_private(tmp_path / "agent", cluster.authority.kubeconfig(cluster.url, token=token))
    flags = ["--node=cp-1", f"--host-path={cluster.file}", f"--kubeconfig={kubeconfig}", "--interval=1s"]
    address = [f"--address={cluster.address}", f"--port={free_port(cluster.address)}"]
    command = [sys.executable, "-m", "service", "agent", *flags, *address]
    return cluster.processes.spawn(
        command, tmp_path / "agent.log", env={"PYTHONPATH": str(checkout)}, cwd=checkout
    )


def policy_body(cluster):
    spec = {
        "apiServer": {"kind": "StaticPod", "name": NAME},
        "delivery": {"mode": "Reload", "reload": {"hostPath": str(cluster.file)}},
        "key": {"generated": {}},
    }
    kind = {"apiVersion": ENCRYPTION_POLICIES.api_version, "kind": ENCRYPTION_POLICIES.kind}
    return kind | {"metadata": {"name": "main"}, "spec": spec}


async def create_policy(cluster, namespace):
    await cluster.client.create(ENCRYPTION_POLICIES, namespace, policy_body(cluster))
    return Policy(cluster.client, namespace)


async def planekeeper(cluster, *words):
    command = [sys.executable, "-m", "service", *words, f"--kubeconfig={cluster.kubeconfig}", "-n", NAMESPACE]
    done = await anyio.run_process(command, cwd=ROOT, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.decode()


async def test_a_cluster_rotates_the_key_that_its_own_keyring_is_under(cluster, namespace, tmp_path):
    policy, tenants = await create_policy(cluster, NAMESPACE), await create_policy(cluster, "default")
    async with Launcher(cluster, namespace) as launcher:
        without_rights = await launcher.start(namespaces=[], wait=False)  # waiting fails at the first denial
        await policy.blocked("InvalidSpec", "staticPods.enabled")
        await without_rights.stop()

        patient = {"enabled": True, "leaseDuration": "60s", "renewDeadline": "45s"}
        static = {"enabled": True, "hostPath": str(cluster.file), "resources": ["*.*"]}
        controller = await launcher.start(
            namespaces=[], values={"staticPods": static, "leaderElection": patient}
        )
        await tenants.blocked("InvalidSpec", "must stand in kube-system")
        await policy.blocked("AttestationFailed", "No agent has reported from node cp-1")
        agent = await start_agent(cluster, tmp_path)
        try:
            key = (await policy.ready(completed=1, timeout=600))["activeKey"]["name"]
            stored = await cluster.etcd.read(cluster.prefix)
            objects = {
                path: it for path, it in stored.items() if resource_of(path.removeprefix(cluster.prefix))
            }
            assert Counter(str(key_of(it)) for it in objects.values()).keys() == {f"secretbox:{key}"}
            assert sum("/planekeeper-" in path for path in objects) > 4
            assert (controller.running, controller.denials()) == (True, set())
            assert "sweep void" not in controller.log()

            content = cluster.file.read_bytes()
            cluster.file.unlink()
            await eventually(cluster.file.exists, timeout=60)
            assert config.parse(cluster.file.read_bytes()) == config.parse(content)

            manifest = tmp_path / "policy.json"
            manifest.write_text(json.dumps(policy_body(cluster)))
            planned = await planekeeper(cluster, "plan", "-f", str(manifest))
            assert "StaticPod kube-apiserver has 1 of 1 replica ready" in planned
            assert "kube-apiserver-cp-1" in await planekeeper(cluster, "status", "main")

            export = tmp_path / "export.json"
            await planekeeper(cluster, "keyring", "export", "main", "-f", str(export))
            assert {"by-hand", key} < {
                each.name for each in keyring_format.decode(export.read_bytes()).keys.values()
            }
            assert "already" in await planekeeper(cluster, "keyring", "import", "main", "-f", str(export))
            assert all(json.loads(line)["level"] == "info" for line in agent.log.read_text().splitlines())
            agent.terminate()
            assert await agent.wait() == 0
        finally:
            await agent.stop()
            print(agent.log_tail(), controller.process.log_tail(60))


@asynccontextmanager
async def rotated_and_escrowed(cluster, namespace, tmp_path):
    """Yields the controller. It and the agent end with the block."""
    policy = await create_policy(cluster, NAMESPACE)
    async with Launcher(cluster, namespace) as launcher:
        static = {"enabled": True, "hostPath": str(cluster.file), "resources": ["*.*"]}
        controller = await launcher.start(
            namespaces=[], values={"staticPods": static}, args=[f"--escrow-recipient={RECIPIENT}"]
        )
        agent = await start_agent(cluster, tmp_path)
        try:
            await policy.ready(completed=1, timeout=600)
            await policy.until(lambda status: escrowed(status, "Sealed"))
            yield controller
        finally:
            await agent.stop()


async def test_the_host_file_alone_starts_a_released_cluster(cluster, namespace, tmp_path):
    async def ours():
        marks = ("canary.planekeeper.io", "planekeeper-mark", "planekeeper-keyring", ORDER_SECRET)
        stored = await cluster.etcd.read(cluster.prefix)
        return {mark for mark in marks if any(mark in key for key in stored)}

    async with rotated_and_escrowed(cluster, namespace, tmp_path) as controller:
        content = cluster.file.read_bytes()
        assert len(await ours()) == 4
        await planekeeper(cluster, "release", "main", "--yes", "--wait", "--delete-keyring")
        assert (await ours(), cluster.file.read_bytes(), controller.denials()) == (set(), content, set())
    secrets = await cluster.client.list(SECRETS)
    await cluster.restart()
    assert await cluster.client.list(SECRETS) == secrets


async def test_a_snapshot_and_the_identity_start_the_cluster_without_its_host_file(
    cluster, namespace, tmp_path
):
    flags = ("-i", str(identity_file(tmp_path)))
    async with rotated_and_escrowed(cluster, namespace, tmp_path) as controller:
        await controller.stop()
        snapshot = await cluster.etcd.save_snapshot(tmp_path / "snapshot.db")
        assert "already" in await planekeeper(cluster, "keyring", "import", "main", "--from-guest", *flags)
    secrets = await cluster.client.list(SECRETS)  # an import writes the keyring

    cluster.file.unlink()
    flags += ("--snapshot", str(snapshot), "--prefix", cluster.prefix)
    write_private(cluster.file, (await planekeeper(cluster, "keyring", "render", *flags)).encode())
    await cluster.restart()
    assert await cluster.client.list(SECRETS) == secrets
    assert config.parse(cluster.file.read_bytes())["*.*"][0].provider == "secretbox"


def write_key(cluster, pattern="secrets"):
    return config.parse(cluster.file.read_bytes())[pattern][0]


async def files_of_etcd(cluster, tmp_path):
    """A snapshot, with its history and free pages, and the WAL."""
    snapshot = await cluster.etcd.save_snapshot(tmp_path / "searched.db")
    logs = list(cluster.directory.glob("etcd/member/wal/*.wal"))
    assert logs
    return [[path.read_bytes().rstrip(b"\0") for path in paths] for paths in ([snapshot], logs)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("first_config", [{}], ids=["plaintext"])
async def test_no_snapshot_or_wal_leads_to_a_key_after_a_first_encryption_or_a_revocation(
    cluster, namespace, tmp_path
):
    policy, identities = await create_policy(cluster, NAMESPACE), cluster.file.with_suffix(".yaml.identities")
    async with Launcher(cluster, namespace) as launcher:
        values = {"staticPods": {"enabled": True, "hostPath": str(cluster.file)}}
        controller = await launcher.start(namespaces=[], values=values)
        agent = await start_agent(cluster, tmp_path)
        try:
            await policy.ready(completed=1, timeout=400)
            leaked, leaked_identities = write_key(cluster), identities.read_bytes()
            for files in await files_of_etcd(cluster, tmp_path):
                assert given_away(files, [leaked.secret]) == set()
                assert given_away(files, [leaked.secret], identities=leaked_identities), "the search is blind"

            await controller.kill()
            await planekeeper(cluster, "revoke", "main", leaked.name)
            controller = await launcher.start(namespaces=[], values=values)
            await policy.ready(completed=2, timeout=400)
            new = write_key(cluster).secret
            for files in await files_of_etcd(cluster, tmp_path):
                assert given_away(files, [new], [leaked.secret], leaked_identities) == set()
                assert given_away(files, [new], [leaked.secret], identities.read_bytes()), (
                    "the search is blind"
                )

            export = tmp_path / "export.json"
            await planekeeper(cluster, "keyring", "export", "-A", "-f", str(export))
            assert base64.b64encode(new) in export.read_bytes()
            assert base64.b64encode(leaked.secret) not in export.read_bytes()
            await agent.stop()
            snapshot = ("--snapshot", str(tmp_path / "searched.db"), "--prefix", cluster.prefix)
            await planekeeper(cluster, "audit", "main", *snapshot)
            assert controller.denials() == set()
        finally:
            await agent.stop()
            print(agent.log_tail(), controller.process.log_tail(60))


@pytest.mark.timeout(900)
async def test_an_upgrade_seals_the_keyring_and_touches_no_file(cluster, namespace, tmp_path):
    async def data_keys():
        listed = await cluster.client.list(SECRETS, NAMESPACE)
        return {key for secret in listed for key in secret.get("data", {})}

    async def is_sealed():
        return not {"keyring.json", "config.yaml"} & await data_keys()

    (old := tmp_path / "old").mkdir()
    subprocess.run(f"git -C {ROOT} archive fd7000b | tar -x", shell=True, cwd=old, check=True)
    policy = await create_policy(cluster, NAMESPACE)
    async with Launcher(cluster, namespace) as launcher:
        values = {"staticPods": {"enabled": True, "hostPath": str(cluster.file), "resources": ["*.*"]}}
        controller = await launcher.start(
            namespaces=[], values=values, checkout=old, env={"PYTHONPATH": str(old)}
        )
        agent = await start_agent(cluster, tmp_path, old)
        try:
            before = await policy.ready(completed=1, timeout=400)
            file = cluster.file.stat()
            await controller.stop()
            controller = await launcher.start(namespaces=[], values=values)
            await policy.set(rotation={"every": "3000h"})  # so that the status is the new controller's
            await policy.ready(completed=1)
            assert {"keyring.json", "config.yaml"} <= await data_keys()

            await agent.stop()
            agent = await start_agent(cluster, tmp_path)
            await eventually(is_sealed, interval=1)
            await policy.set(rotation={"every": "4000h"})
            assert (await policy.ready(completed=1))["history"] == before["history"]
            assert cluster.file.stat().st_ctime_ns == file.st_ctime_ns
            await policy.set(rotation={"trigger": "upgraded"})
            await policy.phase("Migrating", 300)
            assert write_key(cluster, "*.*").name != before["activeKey"]["name"]
        finally:
            await agent.stop()
            print(agent.log_tail(), controller.process.log_tail(60))
