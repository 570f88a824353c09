"""The commands against a real apiserver, with the test playing the controller."""

import json
import os
import signal
import stat
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import yaml
from msgspec.structs import replace

from service.keys import keyring, keyring_format
from service.keys.key import Key
from service.keys.keyring import Entry, Owner, Vanished
from service.kube.resources import ENCRYPTION_POLICIES, HOSTED_CONTROL_PLANES
from service.operations import backups, imports
from service.operations.destinations import Destination
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import KeyringStore
from service.sandbox import OWN_CRDS, binaries
from tests.cli.running import Cli, finished, report
from tests.support.rotation import Policy

NOW = datetime(2026, 1, 1, tzinfo=UTC)
A, B, C = (Key("aescbc", name, name.encode() * 32) for name in "abc")


def ring_with(key, kind="EncryptionPolicy"):
    ring = keyring.new_keyring(Owner(kind, "main"), "", NOW).with_keys([key], NOW)
    return replace(ring, resources={"secrets": Entry(key.id)}, active=key.id)


async def store_in(sandbox, namespace):
    return await KeyringStore.read(Reader(sandbox.client, namespace), "Deployment", "kube-apiserver")


def test_help_imports_no_command():
    script = "import sys, service.cli as c; c.main(['-h'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "audit" in printed
    assert not {"anyio", "rich", "aiohttp", "yaml"} & set(printed)


async def test_status_lists_a_namespace_or_all_and_fails_on_a_stall(cli, policy, sandbox, namespace):
    await report(policy, "Ready", phase="Idle", activeKey={"provider": "kms", "name": "vault-1"})
    await sandbox.create_namespace(f"{namespace}-b")
    other = await Policy(sandbox.client, f"{namespace}-b", "other").create()
    await report(other, "Stalled")

    here, everywhere = await cli("status"), await cli("status", "-A")
    assert (here.code, here.rows[1:]) == (0, [["main", "Ready", "Idle", "kms:vault-1", "-", "-"]])
    assert everywhere.code == 1
    assert [other.namespace, "other", "Stalled"] in [row[:3] for row in everywhere.rows]
    as_yaml = yaml.safe_load((await cli("status", "encpol/main", "-oyaml")).out)
    assert as_yaml["status"]["activeKey"]["name"] == "vault-1"


async def test_a_piped_watch_prints_each_change_and_ends_quietly_on_ctrl_c(cli, policy):
    async with cli.start("status", "--watch") as process:
        assert b"STATE" in await process.stdout.readline()
        assert b"Pending" in await process.stdout.readline()
        await report(policy, "Ready")
        assert b"Ready" in await process.stdout.readline()
        process.send_signal(signal.SIGINT)
        done = await finished(process)
    assert (done.code, done.out, done.err) == (130, "", "")


async def test_a_closed_pipe_is_no_error_to_print(cli, policy):
    reading, writing = os.pipe()
    os.close(reading)
    done = await cli("status", "main", stdout=writing)
    os.close(writing)
    assert (done.code, done.err) == (141, "")


async def test_mistakes_and_outages_have_exit_codes_of_their_own(cli, policy, sandbox, tmp_path, dead_port):
    missing = await cli("rotate", "mian")
    assert missing.code == 2
    assert f"no EncryptionPolicy mian in namespace {policy.namespace}" in missing.err
    context = await cli("status", "--context", "prod")
    assert context.code == 2
    assert "no context named 'prod'" in context.err
    (tmp_path / "down").write_bytes(sandbox.authority.kubeconfig(f"https://127.0.0.1:{dead_port}"))
    down = await cli("status", "--kubeconfig", tmp_path / "down")
    assert down.code == 3
    assert f"127.0.0.1:{dead_port}" in down.err


async def test_it_works_as_a_kubectl_plugin(policy, sandbox):
    kubectl = (await binaries.ensure("kubectl"))["kubectl"]
    done = await Cli(sandbox.kubeconfig)("planekeeper", "-n", policy.namespace, "status", program=kubectl)
    assert done.rows[1][:2] == ["main", "Pending"]


async def test_bash_completes_the_names_of_policies(policy, sandbox):
    script = f"""
        source <(planekeeper completion bash)
        COMP_WORDS=(planekeeper -n {policy.namespace} rotate m) COMP_CWORD=4
        _planekeeper_completion planekeeper; echo "${{COMPREPLY[@]}}"
    """
    assert (await Cli(sandbox.kubeconfig)("-c", script, program="bash")).out == "main\n"


async def test_rotate_does_not_take_the_last_ready_for_the_next(cli, policy):
    await report(policy, "Ready")
    done = await cli("rotate", "main", "--timeout", "1s")
    assert done.code == 5
    assert "Ready:" not in done.out


async def test_rotate_stops_waiting_at_a_stall(cli, policy):
    async with cli.start("rotate", "main", "--wait") as process:
        assert b"asked for a new secretbox key" in await process.stdout.readline()
        await report(policy, "Stalled", "Secret my-key does not exist")
        done = await finished(process)
    assert (done.code, done.err) == (1, "Error: Stalled: Secret my-key does not exist\n")


async def test_a_paused_policy_is_not_rotated(cli, policy, sandbox):
    await policy.set(paused=True)
    assert (await cli("rotate", "main")).code == 4
    assert "rotation" not in (await sandbox.client.get(ENCRYPTION_POLICIES, policy.namespace, "main"))["spec"]


async def test_approve_adds_to_earlier_approvals_and_needs_something_to_approve(cli, policy, sandbox):
    assert (await cli("approve", "main")).code == 1
    await policy.approve("Retiring-1")
    blockers = [{"reason": "PodVanished", "message": "kas-0 vanished", "approval": "uid-0"}]
    await report(policy, "Reconciling", blockers=[*blockers, {"reason": "PodNotReady", "message": "kas-1"}])
    done = await cli("approve", "main")
    assert done.out == "encryptionpolicy/main: approved uid-0 (PodVanished: kas-0 vanished)\n"
    written = await sandbox.client.get(ENCRYPTION_POLICIES, policy.namespace, "main")
    assert written["metadata"]["annotations"] == {"planekeeper.io/approve": "Retiring-1,uid-0"}


async def test_a_hosted_control_plane_can_be_approved_and_backed_up(cli, sandbox, namespace, tmp_path):
    await sandbox.install_crds(path for path in OWN_CRDS if "hostedcontrolplanes" in path.name)
    await sandbox.create_namespace(namespace)
    await sandbox.client.create(HOSTED_CONTROL_PLANES, namespace, {"metadata": {"name": "main"}, "spec": {}})
    ring = replace(ring_with(A, "HostedControlPlane"), vanished=(Vanished("kas-0", "uid-0", "node-1"),))
    await (await store_in(sandbox, namespace)).write(ring)

    assert "kas-0, which vanished from node node-1" in (await cli("approve", "hostedcontrolplane/main")).out
    plane = await sandbox.client.get(HOSTED_CONTROL_PLANES, namespace, "main")
    assert plane["metadata"]["annotations"] == {"planekeeper.io/approve": "uid-0"}
    await cli("keyring", "export", "hcp/main", "-f", tmp_path / "backup")
    assert keyring_format.decode((tmp_path / "backup").read_bytes()) == backups.with_home(ring, namespace)


async def test_an_export_is_private_and_replaces_a_file_only_when_told_to(cli, policy, sandbox, tmp_path):
    await (await store_in(sandbox, policy.namespace)).write(ring_with(A))
    new, old = tmp_path / "new", tmp_path / "old"
    old.write_text("an earlier backup")
    old.chmod(0o644)

    assert (await cli("keyring", "export", "main", "-f", old)).code == 2
    assert old.read_text() == "an earlier backup"
    for arguments in ([new], [old, "--force"]):
        done = await cli("keyring", "export", "main", "-f", *arguments)
        assert done.out.startswith("Wrote 1 key of")
        assert stat.S_IMODE(arguments[0].stat().st_mode) == 0o600
        assert keyring_format.decode(arguments[0].read_bytes()) == backups.with_home(
            ring_with(A), policy.namespace
        )
    assert sorted(tmp_path.iterdir()) == [new, old]


async def test_an_import_stores_a_first_keyring_and_after_that_only_adds(cli, policy, sandbox):
    def backup(ring):
        return cli("keyring", "import", "main", "-f", "-", stdin=keyring_format.encode(ring).decode())

    await backup(ring_with(A))
    first = (await store_in(sandbox, policy.namespace)).ring
    assert (first.keys, first.resources) == (ring_with(A).keys, ring_with(A).resources)
    assert (await backup(ring_with(B))).out.endswith(": aescbc key b\n")
    store = await store_in(sandbox, policy.namespace)
    assert store.ring.entry("secrets").configured == (A.id, B.id)

    assert "already" in (await backup(ring_with(B))).out
    assert (await backup(ring_with(C, "HostedControlPlane"))).code == 2
    assert (await store_in(sandbox, policy.namespace)).version == store.version


async def test_an_import_keeps_a_key_that_the_controller_adds_meanwhile(policy, sandbox, monkeypatch):
    theirs = await store_in(sandbox, policy.namespace)
    await theirs.write(ring_with(A))
    read = Destination.store

    async def read_and_be_overtaken(destination):
        store = await read(destination)
        await theirs.write(theirs.ring.with_keys([C], NOW))
        monkeypatch.undo()
        return store

    monkeypatch.setattr(Destination, "store", read_and_be_overtaken)
    destination = Destination(Reader(sandbox.client, policy.namespace), "Deployment", "kube-apiserver")
    await imports.restore(destination, backups.Backup(ring_with(B), "a file"))
    assert {A.id, B.id, C.id} <= (await store_in(sandbox, policy.namespace)).ring.keys.keys()


@pytest.mark.parametrize("text", ['{"version": 1, "keys": "hunter2"}', json.dumps("hunter2")[:-1]])
async def test_a_damaged_backup_is_refused_without_being_quoted(text):
    done = await Cli()("keyring", "import", "main", "-f", "-", stdin=text)
    assert done.code == 2
    assert "not an exported keyring" in done.err
    assert "hunter2" not in done.err
