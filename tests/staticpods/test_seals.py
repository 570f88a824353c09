"""The controller's, the agents' and a command's sealing, on real files, in virtual time."""

import copy
import functools
import shutil
import stat
from contextlib import suppress
from datetime import UTC, datetime

import anyio
import msgspec
import pytest

from service.agent.courier import Courier
from service.agent.hostfile import HostFile, Unusable
from service.api.blockers import Blocked, Reason
from service.api.meta import ManagedMetadata, Secret
from service.keys import identities, keyring, keyring_format
from service.keys.identities import Identities
from service.keys.key import Key
from service.kube.errors import ApiError, Conflict, Details, KubeError, NotFound
from service.kube.resources import NODES, SECRETS
from service.reconcilers.encryption.keeper import Keeper
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.seals import CannotSeal, without_nulls
from service.reconcilers.encryption.store import DATA_KEY, KeyringStore, keyring_name, names_in_keyring
from service.workloads import seals
from service.workloads.hosts import ORDER_SECRET, REPORTS_SECRET, Order, Report
from service.workloads.seals import EXCHANGE_SECRET, Exchange, Published
from service.workloads.staticpods import NAMESPACE
from tests.staticpods.search import given_away
from tests.support.clock import run_virtually
from tests.support.rotation import config_text, local_provider

WORKLOAD = ("StaticPod", "kube-apiserver")
KEYRING = keyring_name(*WORKLOAD)
A, B, C = (Key("secretbox", name, (name * 32).encode()[:31] + b"\xff") for name in "abc")
NOW = datetime(2026, 1, 1, tzinfo=UTC)


def ring_of(*keys):
    return keyring.new_keyring(keyring.Owner("EncryptionPolicy", "main"), "", NOW).with_keys(list(keys), NOW)


def config_of(*keys):
    text = config_text(*(local_provider(key.provider, key.name, key.secret) for key in keys))
    return f"# Written by Planekeeper, serial {len(keys)}.\n{text}".encode()


class Api:
    """Secrets, with every value that was ever written, and the agents' Nodes and pods."""

    def __init__(self):
        self.secrets, self.history, self.nodes, self.pods, self.read_only = {}, [], set(), {}, False

    async def find(self, resource, namespace, name, into):
        return self.secrets.get(name)

    async def get(self, resource, namespace, name, into):
        if name not in self.secrets:
            raise NotFound(name, 404, "", Details(), 0)
        return self.secrets[name]

    async def list(self, resource, namespace, into, labels):
        if resource == NODES:
            return [msgspec.convert({"metadata": {"name": node}}, into) for node in self.nodes]
        pods = (
            {"metadata": {"name": node}, "spec": {"nodeName": node}, "status": {"podIP": address}}
            for node, address in self.pods.items()
        )
        return [msgspec.convert(pod, into) for pod in pods]

    async def create(self, resource, namespace, body):
        assert None not in body.get("data", {}).values()
        return self.put(body["metadata"]["name"], body.get("data", {}))

    async def patch(self, resource, namespace, name, body, if_version=None):
        if self.read_only:
            raise ApiError(name, 403, "", Details(), 0)
        old = await self.get(resource, namespace, name, Secret)
        if if_version not in (None, old.metadata.resource_version):
            raise Conflict(name, 409, "", Details(), 0)
        return self.put(name, without_nulls(old.data | body["data"]))

    def put(self, name, data):
        self.history.append(data)
        version = str(len(self.history))
        self.secrets[name] = Secret(ManagedMetadata(name, NAMESPACE, version), data)
        return {"metadata": {"resourceVersion": version}}


class Cluster:
    def __init__(self, home):
        self.home, self.api, self.agents, self.keeper = home, Api(), {}, Keeper()
        self.api.put(REPORTS_SECRET, {})

    def file(self, node, suffix=""):
        return self.home / node / f"config.yaml{suffix}"

    def identities(self, node):
        return self.file(node, ".identities").read_bytes()

    def start(self, *nodes):
        for node in nodes:
            self.file(node).parent.mkdir(exist_ok=True)
            self.api.nodes.add(node)
            self.api.pods[node] = f"192.0.2.{ord(node)}"
            self.agents[node] = Courier(node, HostFile(self.file(node)), self.api.pods[node], 8081)

    def lose(self, *nodes):
        for node in nodes:
            del self.agents[node], self.api.pods[node]
            self.api.nodes.remove(node)
            shutil.rmtree(self.file(node).parent)

    async def run_agents(self):
        while True:
            for agent in list(self.agents.values()):
                with suppress(KubeError):
                    await agent.round(self.api)
            await anyio.sleep(5)

    async def ask_agent(self, http, file, path, query, seconds):
        agent = next(
            (self.agents.get(node) for node, at in self.api.pods.items() if at == file.address), None
        )
        return (await agent.vouch(None)).text.encode() if agent else "no answer"

    async def reconcile(self, *, restarted=False):
        """As far as the keyring's read."""
        await anyio.sleep(6)
        self.keeper = Keeper() if restarted else self.keeper
        await self.keeper.settle(self.api, KEYRING)
        return await KeyringStore.read(Reader(self.api, NAMESPACE, seals=self.keeper), *WORKLOAD)

    async def reports(self, reader=None):
        reader = reader or Reader(self.api, NAMESPACE, seals=self.keeper)
        data = (await reader.find(SECRETS, REPORTS_SECRET, Secret)).data
        return {node: Report.decode(report) for node, report in data.items()}

    async def rotate(self, *keys):
        await (await self.reconcile()).write(ring_of(*keys))
        await anyio.sleep(6)
        order = Order(config_of(*keys), {node: each.stamp for node, each in (await self.reports()).items()})
        data = await self.keeper.sealed(self.api, NAMESPACE, ORDER_SECRET, order.data)
        self.api.put(ORDER_SECRET, without_nulls(data))
        await anyio.sleep(6)
        assert {self.file(node).read_bytes() for node in self.agents} == {config_of(*keys)}

    def given_away(self, identities=b"", since=0):
        values = [value for data in self.api.history[since:] for value in data.values()]
        found = given_away(values, [key.secret for key in (A, B, C)], identities=identities)
        return [key for key in (A, B, C) if key.secret in found]

    def command(self):
        return Reader(self.api, NAMESPACE)


def scenario(test):
    """Runs it with the agents of nodes x, y and z."""

    def run(tmp_path, monkeypatch):
        async def at_once(function, *arguments):
            return function(*arguments)

        async def main():
            it = Cluster(tmp_path)
            it.patch = monkeypatch
            monkeypatch.setattr("anyio.to_thread.run_sync", at_once)
            monkeypatch.setattr("os.fsync", lambda descriptor: None)
            monkeypatch.setattr("service.guest.hosts._ask_agent", it.ask_agent)
            it.start(*"xyz")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(it.run_agents)
                await test(it)
                tasks.cancel_scope.cancel()

        run_virtually(main)

    return run


@scenario
async def test_a_copy_of_a_nodes_folder_opens_no_later_key(it):
    await it.rotate(A)
    leaked = it.identities("x")
    await it.rotate(B, A)
    assert (it.given_away(), it.given_away(leaked), it.given_away(it.identities("y"))) == ([], [A], [A, B])
    assert stat.S_IMODE(it.file("x", ".identities").stat().st_mode) == 0o600
    assert it.api.secrets[EXCHANGE_SECRET].data.keys() == {"recipient"}


@scenario
async def test_a_write_that_keeps_failing_costs_one_identity(it):
    await it.rotate(A)
    held = []
    for key in (B, C, B):
        await it.keeper.sealed(
            it.api, NAMESPACE, KEYRING, {"keyring.json": keyring_format.encode(ring_of(key, A))}
        )
        held.append(it.identities("x"))
    assert len(set(held)) == 1
    await it.rotate(B, A)
    await it.rotate(C, B, A)
    assert it.given_away(held[0]) == [A, B]


@scenario
async def test_at_rest_nothing_is_written(it):
    await it.rotate(A)
    writes = len(it.api.history)
    await (await it.reconcile()).write(ring_of(A))
    await it.reconcile()
    assert len(it.api.history) == writes + 1


@scenario
async def test_the_last_node_opens_the_keyring_though_it_joined_after_it_was_sealed(it):
    await it.rotate(A)
    it.start("w")
    await it.reconcile()
    it.lose(*"xyz")
    it.start("w")
    assert (await it.reconcile(restarted=True)).ring == ring_of(A)
    assert (await it.reports())["x"].content == config_of(A), "a node that left may have had other keys"
    await it.rotate(B, A)


@scenario
async def test_a_lost_or_damaged_file_of_identities_is_put_back(it):
    await it.rotate(A)
    whole = it.identities("x")
    it.file("x", ".identities").unlink()
    it.file("y", ".identities").write_bytes(b"\xff" + whole[100:])
    it.file("z", ".identities").unlink()
    it.start(*"yz")
    assert (await it.reconcile(restarted=True)).ring == ring_of(A)
    assert len({it.identities(node) for node in "xyz"}) == 1
    assert it.identities("z").startswith(whole[:100])


@scenario
async def test_with_every_identity_lost_no_file_is_taken_for_missing_and_the_keyring_is_left(it):
    await it.rotate(A)
    for node in "xyz":
        it.file(node, ".identities").unlink()
    it.start(*"xyz")
    sealed = it.api.secrets[KEYRING]
    with pytest.raises(Blocked, match="delete the Secret") as raised:
        await it.reconcile(restarted=True)
    assert (raised.value.blocker.reason, it.api.secrets[KEYRING]) == (Reason.KEYRING_UNREADABLE, sealed)
    assert {(each.stamp, each.sealed) for each in (await it.reports()).values()} == {("", True)}
    del it.api.secrets[KEYRING]
    assert (await it.reconcile()).ring is None
    assert {each.content for each in (await it.reports()).values()} == {config_of(A)}
    await it.rotate(B, A)


@scenario
async def test_with_no_agent_a_new_controller_waits_and_an_old_one_stores_no_new_key(it):
    await it.rotate(A)
    it.agents.clear()
    with pytest.raises(CannotSeal):
        await (await it.reconcile()).write(ring_of(A, B))
    with pytest.raises(Blocked, match="no agent has opened it") as raised:
        await it.reconcile(restarted=True)
    assert not raised.value.blocker.reason.stalls
    it.start("y")
    assert (await it.reconcile()).ring == ring_of(A)


@scenario
async def test_an_agent_that_was_down_seals_nothing_to_its_old_identity_and_catches_up(it):
    await it.rotate(A)
    leaked = it.identities("z")
    del it.agents["z"]
    await it.rotate(B, A)
    assert (await it.reports())["z"].content == config_of(A)
    it.file("z").write_bytes(config_of(B, A))  # by hand
    it.start("z")
    await it.reconcile()
    assert ((await it.reports())["z"].content, it.given_away(leaked)) == (config_of(B, A), [A])


@scenario
async def test_a_restore_brings_back_a_keyring_that_opens_and_no_leaked_identity(it):
    await it.rotate(A)
    leaked, backup = it.identities("x"), copy.copy(it.api.secrets)
    await it.rotate(B, A)
    it.api.secrets = backup
    it.start(*"xyz")
    assert (await it.reconcile(restarted=True)).ring == ring_of(A)
    assert {each.content for each in (await it.reports()).values()} == {config_of(B, A)}
    await (await it.reconcile()).write(ring_of(A, B))
    assert it.given_away(leaked) == [A]


@scenario
async def test_reports_that_were_deleted_do_not_lock_a_new_controller_out(it):
    await it.rotate(A)
    del it.api.secrets[REPORTS_SECRET]
    with suppress(Blocked):
        await it.reconcile(restarted=True)
    assert (await it.reconcile()).ring == ring_of(A)


@scenario
async def test_two_controllers_that_overlap_open_each_others_keyrings(it):
    await it.rotate(A)
    first = it.keeper
    await (await it.reconcile(restarted=True)).write(ring_of(A, B))
    second, it.keeper = it.keeper, first
    await (await it.reconcile()).write(ring_of(A, B, C))
    it.keeper = second
    assert (await it.reconcile()).ring == ring_of(A, B, C)


@scenario
async def test_an_entry_that_no_agent_of_the_control_plane_published_is_given_nothing_and_not_believed(it):
    await it.rotate(A)
    theirs = Identities.new(10**12)

    async def keep_writing():
        while True:
            exchange = Exchange("", b"", Exchange.of(it.api.secrets[EXCHANGE_SECRET]).borrowers)
            entries = {
                node: Published.of(Report("/", "s", address=at), theirs.recipient, theirs, exchange).encode()
                for node, at in {"x": it.api.pods["x"], "y": it.api.pods["w"], "v": "192.0.2.1"}.items()
            }
            await it.api.patch(SECRETS, NAMESPACE, REPORTS_SECRET, {"data": entries})
            await anyio.sleep(0.3)

    it.start("w")
    it.api.nodes.remove("w")  # a pod with the agents' label, on a worker
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_writing)
        await (await it.reconcile(restarted=True)).write(ring_of(A, B))
        tasks.cancel_scope.cancel()
    assert it.given_away(theirs.encode() + it.identities("w")) == []
    assert (await it.reconcile()).ring == ring_of(A, B)


@scenario
async def test_nothing_is_sealed_to_an_identity_that_no_disk_has_taken(it):
    def full(*arguments):
        raise Unusable("it cannot be replaced: no space left on device")

    await it.rotate(A)
    it.patch.setattr(HostFile, "replace", full)
    with pytest.raises(CannotSeal):
        await (await it.reconcile()).write(ring_of(A, B))
    await (await it.reconcile()).write(ring_of(A))
    it.start(*"xyz")
    assert (await it.reconcile(restarted=True)).ring == ring_of(A)


@scenario
async def test_what_an_earlier_release_stored_is_sealed_once_its_last_agent_is_gone(it):
    del it.agents["z"]
    it.file("x").write_bytes(config_of(A))
    old = msgspec.structs.replace(HostFile(it.file("x")).look(), placed=True)
    order = Order(config_of(A), {"x": "earlier"})
    it.api.put(REPORTS_SECRET, {"x": old.encode(), "z": old.encode()})
    it.api.put(KEYRING, {DATA_KEY: keyring_format.encode(ring_of(A))})
    it.api.put(ORDER_SECRET, order.data)
    assert ((await it.reconcile()).ring, it.api.secrets[KEYRING].data.keys()) == (ring_of(A), {DATA_KEY})
    assert Report.decode(it.api.secrets[REPORTS_SECRET].data["x"]) is None, (
        "or its file would pass for missing"
    )
    reports = await it.reports()
    assert (reports["z"], reports["x"].stamp, reports["x"].placed) == (old, old.stamp, True)

    it.start("z")
    assert (await it.reconcile()).ring == ring_of(A)
    assert Order.of(await it.keeper.opened(it.api, it.api.secrets[ORDER_SECRET])) == order
    it.api.history = [secret.data for secret in it.api.secrets.values()]
    assert (it.given_away(), HostFile(it.file("x")).look().stamp) == ([], old.stamp)


@scenario
async def test_a_command_reads_and_writes_the_keyring_with_no_controller(it):
    await it.rotate(A)
    store = await KeyringStore.read(it.command(), *WORKLOAD)
    assert store.ring == ring_of(A)
    await store.write(ring_of(A, B))
    del it.api.secrets[KEYRING]
    await (await KeyringStore.read(it.command(), *WORKLOAD)).write(ring_of(A, B, C))
    assert (it.given_away(), it.api.secrets[EXCHANGE_SECRET].data.keys()) == ([], {"recipient"})
    assert (await it.reconcile(restarted=True)).ring == ring_of(A, B, C)


@scenario
async def test_a_keyring_that_could_not_be_read_again_is_not_stored(it):
    await it.rotate(A)
    store = await KeyringStore.read(it.command(), *WORKLOAD)
    with pytest.raises(keyring_format.UnreadableKeyring, match="a key that it does not hold"):
        await store.write(msgspec.structs.replace(store.ring, active=B.id))
    assert (await it.reconcile(restarted=True)).ring == ring_of(A)


@scenario
async def test_before_any_policy_a_command_reads_the_files_and_stores_no_keyring(it):
    it.file("x").write_bytes(config_of(A))
    await anyio.sleep(6)
    assert [each.content for each in (await it.reports(it.command())).values()] == [config_of(A), None, None]
    with pytest.raises(CannotSeal, match="policy is applied"):
        await (await KeyringStore.read(it.command(), *WORKLOAD)).write(ring_of(A))
    assert it.given_away() == []


@scenario
async def test_who_may_only_read_gets_the_keys_names_and_no_keyring(it):
    await it.rotate(A)
    it.api.read_only = True
    with pytest.raises(Blocked, match=f"right to patch Secret kube-system/{EXCHANGE_SECRET}"):
        await KeyringStore.read(it.command(), *WORKLOAD)
    outline = (await names_in_keyring(it.command(), *WORKLOAD)).ring
    assert (outline.keys[A.id].ref, outline.keys[A.id].secret) == (A.ref, b"")
    with pytest.raises(keyring_format.UnreadableKeyring):
        keyring_format.decode(it.api.secrets[KEYRING].data[seals.OUTLINE])


def test_identities_merge_in_any_order_and_only_the_oldest_are_dropped():
    many = [Identities.new(generation // 2) for generation in range(identities.LIMIT + 4)]
    merged = functools.reduce(Identities.__or__, many)
    assert merged == functools.reduce(Identities.__or__, reversed(many)) == Identities.parse(merged.encode())
    assert set(merged.recipients) == {each.recipient for each in many[4:]}
    assert merged.renewed(now=0).recipients[1] == merged.recipient
    assert "AGE" not in repr(merged)
