"""Control-plane nodes in memory, on a virtual clock, under the shipped shell, gate and agent."""

import dataclasses
import hashlib
import itertools
import random
from datetime import UTC, datetime, timedelta

import msgspec

from service.agent.agent import Agent
from service.api.meta import ManagedMetadata, Secret
from service.api.policy import EncryptionPolicy
from service.api.workloads import ControlPlaneNode, Pod
from service.census.witness import Reading
from service.guest import hosts as questions
from service.keys import config, keyring
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Home
from service.reconcilers.encryption.cluster import Cluster
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.shell import run_once
from service.reconcilers.encryption.store import DATA_KEY, keyring_name
from service.reconcilers.encryptionpolicy.subject import subject_of
from service.rotation import actions
from service.rotation.ghosts import IdentityLease
from service.rotation.memory import Memory
from service.rotation.ownership import Whereabouts
from service.rotation.snapshot import Answers, Intervals, Now, SweepReport
from service.workloads import writes
from service.workloads.attestation import Attestation
from service.workloads.hosts import ORDER_SECRET, REPORTS_SECRET, Order, Report
from service.workloads.kubeadm import HOST_PATH
from service.workloads.replicas import Watched
from service.workloads.staticpods import MIRROR, NAMESPACE, Process

NAME, FOLDER = "kube-apiserver", "/etc/kubernetes/encryption"
KEYRING = keyring_name("StaticPod", NAME)
FLAGS = [f"--encryption-provider-config={HOST_PATH}", "--encryption-provider-config-automatic-reload=true"]
TICK = 10
_serials = itertools.count(1)


def by_hand(*names):
    keys = [Key("aescbc", name, name.encode().ljust(32, b".")) for name in names]
    return config.write({"secrets": tuple(keys)})


def keys_in(content):
    """The first one writes."""
    return [key.name or key.provider for key in config.parse(content)["secrets"]] if content else ["identity"]


def mirror(node, flags=FLAGS, mount=None, host=FOLDER, **spec):
    container = {
        "name": NAME,
        "command": [NAME, *flags],
        "volumeMounts": [{"name": "c", "mountPath": FOLDER} | (mount or {})],
    }
    volumes = [{"name": "c", "hostPath": {"path": host}}]
    metadata = {"name": f"{NAME}-{node}", "uid": f"uid-{next(_serials)}", "annotations": {MIRROR: "x"}}
    return msgspec.convert(
        {
            "metadata": metadata | {"labels": {"component": NAME}},
            "spec": {"nodeName": node, "hostNetwork": True, "containers": [container], "volumes": volumes}
            | spec,
            # What a mirror goes on saying, whatever becomes of its process.
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        },
        Pod,
    )


def node_object(name, address, *, ready=True):
    status = {
        "addresses": [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}],
        "conditions": [{"type": "Ready", "status": str(ready)}],
    }
    return msgspec.convert({"metadata": {"name": name}, "status": status}, ControlPlaneNode)


class File:
    def __init__(self, content):
        self.past = []
        self.write(content)

    def write(self, content):
        self.content, self.stamp = content, f"stamp-{next(_serials)}"
        self.past += [content] if content else []

    def look(self):
        return Report(HOST_PATH, self.stamp, self.content)

    def replace(self, stamp, content):
        assert stamp == self.stamp
        self.write(content)
        return self.look()


class Node:
    def __init__(self, number, content, flags):
        self.name, self.address = f"cp-{number}", f"192.0.2.{number}"
        self.file, self.mirror = File(content), mirror(self.name, flags)
        self.registered = self.on = self.reloads = True
        self.damaged = False  # by a person, and not yet mended
        self.renewed = 0
        self.start_agent()
        self.restart()

    def start_agent(self):
        self.agent = Agent(self.name, self.file, self.address, 8081)

    def restart(self):
        uses_file = FLAGS[0] in self.mirror.spec.containers[0]["command"]
        self.loaded = self.file.content if uses_file else None
        self.started = next(_serials) if self.loaded or not uses_file else None

    def rewire(self, flags=FLAGS):
        self.mirror = mirror(self.name, flags)
        self.restart()

    @property
    def serving(self):
        return self.on and self.started is not None


class World(Cluster):
    def __init__(self, monkeypatch, files=(None, None, None), *, seed=0, old=False, **spec):
        super().__init__(_Reader(self, NAMESPACE))
        monkeypatch.setattr(questions, "_process", self._process)
        monkeypatch.setattr(questions, "_why_unconfirmed", self._why_unconfirmed)
        self.random, self.clock, self.memory = random.Random(seed), 1000.0, Memory()
        self.old, self.has_leases, self.approvals = old, True, []
        self.nodes = [Node(n, content, FLAGS if content else []) for n, content in enumerate(files, 1)]
        self.secrets, self.arrivals = {}, []
        self.put(REPORTS_SECRET, {})
        self.stored = dict.fromkeys(range(12), keys_in(files[0])[0])  # each object's key
        self.spec = {"key": {"generated": {}}, "previousKeysLimit": 0} | spec
        self.sweeping, self.sweeps = None, 0

    # What a test does and asks.

    def join(self, content=None, flags=FLAGS):
        self.nodes.append(node := Node(len(self.nodes) + 1, content, flags))
        self.arrivals.append(node.mirror.metadata.uid)
        return node

    def rotate(self):
        self.spec["rotation"] = {"trigger": str(next(_serials))}

    def put(self, name, data):
        old = self.secrets.get(name)
        metadata = ManagedMetadata(name, NAMESPACE, str(next(_serials)), uid=name)
        self.secrets[name] = Secret(metadata, (old.data if old else {}) | dict(data))

    @property
    def order(self):
        return Order.of(self.secrets.get(ORDER_SECRET))

    @property
    def ring(self):
        return keyring.decode(self.secrets[KEYRING].data[DATA_KEY]) if KEYRING in self.secrets else None

    @property
    def phase(self):
        return self.ring and self.ring.phase

    def says(self, reason, text=""):
        return any(each.reason == reason and text in each.message for each in self.status.blockers)

    async def until(self, check, ticks=150):
        for _ in range(ticks):
            await self.tick()
            if check():
                return
        raise AssertionError((self.phase, self.status.blockers))

    async def ready(self):
        await self.until(lambda: self.status.settled)
        assert set(self.stored.values()) == {self.ring.keys[self.ring.active].name or "identity"}
        assert {(n.file.content, n.loaded) for n in self.nodes if n.registered} == {(self.order.config,) * 2}

    async def stays(self, ticks=15):
        phase = self.phase
        for _ in range(ticks):
            await self.tick()
            assert (self.phase, self.status.settled) == (phase, False)

    async def tick(self):
        self.clock += TICK
        for node in self.random.sample(self.nodes, len(self.nodes)):
            self._run(node)
        self._go_on_sweeping()
        self._check()
        decision = await run_once(subject_of(self._policy()), self, self.memory, Intervals(600, 300))
        self.memory, self.status = decision.memory, decision.status
        self._check()

    def _check(self):
        needed = set(self.stored.values())
        if self.order.config and self.ring:
            assert needed <= set(keys_in(self.order.config)), "a key that is needed was dropped"
            assert set(keys_in(self.order.config)) <= {k.name or k.provider for k in self.ring.keys.values()}
        for node in self.nodes:
            node.damaged &= not (node.file.content == node.loaded == self.order.config)
            if node.serving and not node.damaged:
                assert needed <= set(keys_in(node.loaded)), node.name
            if node.registered and node.file.content and not node.damaged:
                assert needed <= set(keys_in(node.file.content)), f"{node.name} could not start again"

    def _run(self, node):
        if node.on and node.agent and node.registered and REPORTS_SECRET in self.secrets:
            last = Report.decode(self.secrets[REPORTS_SECRET].data.get(node.name, b""))
            if (report := node.agent.carry_out(self.order, last)) != last:
                self.put(REPORTS_SECRET, {node.name: report.encode()})
        if node.on and node.started is None:
            node.restart()
        if node.serving:
            if node.loaded and node.file.content and node.reloads and self.random.random() < 0.5:
                node.loaded = node.file.content
            node.renewed = self.clock
            self.stored[self.random.randrange(4)] = keys_in(node.loaded)[0]

    def _go_on_sweeping(self):
        sweep = self.sweeping
        if not sweep or sweep["whole_at"] or self.clock < sweep["from"]:
            return
        if through := [node for node in sweep["through"] if node.serving]:
            for name in [sweep["left"].pop(0) for _ in range(4)]:
                self.stored[name] = keys_in(self.random.choice(through).loaded)[0]
            for name in list(self.secrets):  # our own are among those that it rewrites
                self.put(name, {})
            sweep["whole_at"] = None if sweep["left"] else self.clock

    def _policy(self):
        spec = {
            "apiServer": {"kind": "StaticPod", "name": NAME, "canary": "Disabled"},
            "delivery": {"mode": "Reload", "reload": {"hostPath": HOST_PATH}},
        }
        metadata = {"name": "main", "annotations": {"planekeeper.io/approve": ",".join(self.approvals)}}
        return msgspec.convert({"metadata": metadata, "spec": spec | self.spec}, EncryptionPolicy)

    # What the shell asks.

    def now(self):
        return Now(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=self.clock), self.clock)

    def entropy(self, size):
        return self.random.randbytes(size)

    async def sweep(self):
        return self.sweeping and SweepReport(self.sweeping["whole_at"])

    async def pods(self, workload):
        return await self.reader.pods(workload), Watched(arrivals=tuple(self.arrivals))

    async def reach(self, spec, container):
        self.guest = True
        return b""

    def _at(self, address):
        return next(node for node in self.nodes if node.address == address)

    async def _process(self, guest, pod):
        node = self._at(pod.status.pod_ip)
        return Process(node.started, True) if node.serving else "connection refused"

    async def _why_unconfirmed(self, http, file):
        node = self._at(file.address)
        return "" if node.on and node.agent and node.file.stamp == file.stamp else "no answer"

    async def _ask_guest(self, guest, asked):
        def attestation(node):
            if self.old:
                return Attestation(version=(1, 33))
            id_hash = f"sha256:{hashlib.sha256(node.name.encode()).hexdigest()}"
            return Attestation(config.digest(node.loaded), id_hash) if node.loaded else Attestation()

        leased = [node for node in self.nodes if node.renewed and self.has_leases]
        leases = [IdentityLease(node.name, node.name, renew_time=str(node.renewed)) for node in leased]
        answers = {pod.name: attestation(self._at(pod.status.pod_ip)) for pod in asked.pods}
        if asked.thorough:
            answers = {pod: dataclasses.replace(answer, reads={}) for pod, answer in answers.items()}
        found = Whereabouts(Home("kube-system"), "guest", tied=True)
        return Answers(
            answers, leases if asked.gate else "not asked", leases_at=self.clock, whereabouts=found
        )

    async def locate(self, found, replicas):
        return found

    async def read_all(self, asked):
        return {pod.name: Reading() for pod in asked.pods}

    async def perform(self, action, spec):
        def is_at(name, version):
            return (self.secrets[name].metadata.resource_version if name in self.secrets else None) == version

        match action:
            case actions.StoreKeyring(ring, version):
                assert is_at(KEYRING, version)
                self.put(KEYRING, {DATA_KEY: keyring.encode(ring)})
            case writes.WriteSecret(name, data, version):
                assert is_at(name, version)
                self.put(name, data)
            case writes.Confirm(_, name, version):
                assert is_at(name, version)
            case actions.StartSweep(pods, _, delay):
                through = [self._at(pod.status.pod_ip) for pod in pods]
                self.sweeps += 1
                self.sweeping = {"through": through, "from": self.clock + delay, "whole_at": None}
                self.sweeping["left"] = list(self.stored)
            case actions.CancelSweep():
                self.sweeping = None


class _Reader(Reader):
    """Its client is the world."""

    async def find(self, resource, name, into):
        return self.client.secrets.get(name) if resource.kind == "Secret" else None

    async def list(self, resource, into, labels=""):
        if resource.kind == "Secret":
            return list(self.client.secrets.values())
        nodes = [node for node in self.client.nodes if node.registered]
        if resource.kind == "Node":
            return [node_object(node.name, node.address) for node in nodes]
        return [node.mirror for node in nodes if node.mirror]


def with_another_key(content, name):
    providers = config.parse(content)
    extra = PLAINTEXT if name == "identity" else Key("aescbc", name, name.encode().ljust(32, b"."))
    return config.write({"secrets": (*providers["secrets"], extra)})
