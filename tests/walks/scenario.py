"""Scripted scenarios in the walks' world: edit the policy, let time pass, and look at what a user could.

The oracle judges every tick, so each scenario also claims that no value is ever unreadable.
"""

import asyncio
import base64
import json
from contextlib import ExitStack
from random import Random

import anyio
import pytest
from structlog.testing import capture_logs

from tests.oracle import configs, values
from tests.support.clock import VirtualLoop
from tests.walks.steps import backups, blame
from tests.walks.world import manifests, wire
from tests.walks.world.controller import CHECK_SECONDS, MANAGEMENT
from tests.walks.world.etcd import is_sealed_with, sealed
from tests.walks.world.management import JOBS, POLICIES, as_manifest, secret
from tests.walks.world.manifests import NAME, OWN_CONFIG, POLICY, RELOADED
from tests.walks.world.pods import MISSING
from tests.walks.world.world import TICK_SECONDS, Setup, World

PHASES = IDLE, READ_ONLY, PROMOTE, MIGRATING, RETIRING = (
    "Idle",
    "ReadOnlyDeploy",
    "WritePromote",
    "Migrating",
    "Retiring",
)
GENERATED, PLAINTEXT = {"generated": {}}, {"plaintext": {}}
DATASTORE = {"endpoints": ["http://etcd.one:2379"]}
_ROTATION = ("trigger", "every", "holdBefore", "hooks", "window")
_FIRST_SWEPT = "/api/v1/namespaces/default/secrets/idle"
_QUIET_TICKS = 5  # longer than the waits for writes in flight, for a ghost's Lease and for a slow start
_PATIENCE_TICKS = 150
_HASTE = 30


def kms(name, socket=None, **settings):
    """The world has plugins at the sockets a, a2 (which reaches a's key), b and c."""
    return {"kms": {"name": name, "endpoint": f"unix:///{socket or name}.sock", **settings}}


def own(label, cipher="aescbc"):
    """A key in a Secret of the user's. The controller chooses its name, so tests know it by `label`."""
    return {"secretRef": {"name": f"own-{label}", "cipher": cipher}}


def bytes_of(label):
    return label.encode().ljust(32, b".")


def provider(label, name=None):
    """For `by_hand`."""
    if label == "plaintext":
        return {"identity": {}}
    key = {"name": name or label, "secret": base64.b64encode(bytes_of(label)).decode()}
    return {"aescbc": {"keys": [key]}}


def by_hand(*keys, sections=None):
    """A person's config: these keys for Secrets, or those of `sections`. Each is a label or a provider."""
    resources = [
        {"resources": [pattern], "providers": [provider(k) if isinstance(k, str) else k for k in providers]}
        for pattern, providers in (sections or {"secrets": keys}).items()
    ]
    header = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    return json.dumps(header | {"resources": resources}).encode()


def keys_in(config, resource="secrets"):
    """Their labels. The first one writes."""
    return [_label(key.kind, key.name, key.secret) for key in configs.providers(config, resource)]


def _label(kind, name, material):
    if kind == "identity":
        return "plaintext"
    if material.endswith(b"...."):
        return material.rstrip(b".").decode()
    return "generated" if material else name


class _WatchedWorld(World):
    """It passes each request and each reconcile by a scenario."""

    scenario = None

    def answer(self, server, credentials, request):
        return self.scenario.relay(server, request, lambda: World.answer(self, server, credentials, request))

    def tell(self, namespace, decision):
        super().tell(namespace, decision)
        if namespace == self.scenario.plane.namespace:
            self.scenario.told = decision.status
            self.scenario.events += [str(notice.reason) for notice in decision.status.notices]


class Scenario:
    """One control plane. A method that acts returns the scenario, so that steps can be chained."""

    def __init__(self, setup, seed=0):
        self.random = Random(seed)
        self.loses = lambda request: False  # whether one of the controller's is lost on its way
        self._amid_sweep = None
        self._runner = asyncio.Runner(loop_factory=VirtualLoop)
        self._runner.run(self._build(setup))
        self.run(anyio.sleep, 1)
        self.count_afresh()

    async def _build(self, setup):
        world = self.world = _WatchedWorld(setup)
        self.plane, world.scenario = world.tenants[0], self
        self.guest, self.kms = self.plane.guest, world.kms
        world.clock.monotonic = asyncio.get_running_loop().time  # a test reads it while the loop stands still
        self._host = asyncio.create_task(self._host_the_controller())

    async def _host_the_controller(self):
        async with anyio.create_task_group() as self.world.tasks:
            self.world.start_controller()
            await anyio.sleep_forever()

    def run(self, main, *arguments, **options):
        """Runs an async function, whose clients reach this world."""
        with pytest.MonkeyPatch.context() as patch, capture_logs() as logged:
            wire.install(patch, self.world)
            result = self._runner.run(main(*arguments, **options))
        assert not self._host.done(), self._host.exception()
        assert not [line for line in logged if line.get("exc_info")]
        return result

    def close(self):
        async def end():
            self.world.controller.kill()
            await anyio.sleep(1)

        with self._runner:
            self.run(end)

    # What is counted.

    def count_afresh(self):
        """Each `edit` does this too."""
        self.phases = []  # each that the stored keyring has entered
        self.deliveries = []  # each config that the controller has delivered, be it with a new sidecar only
        self.sweeps = 0  # how often one has passed the first Secret
        self.events = []  # their reasons
        return self

    def relay(self, server, request, answer):
        if self.loses(request):
            return None
        if request.method == "GET":
            return answer()
        if server != MANAGEMENT:
            reply = answer()
            if (request.method, request.path) == ("PATCH", _FIRST_SWEPT) and self._is_ours(server):
                self.sweeps += 1
                happen, self._amid_sweep = self._amid_sweep, None
                if happen:
                    happen()
            return reply
        phase, template, config = self.phase, self.template, self.config
        reply = answer()
        if self.phase != phase:
            self.phases.append(self.phase)
        if (self.template, self.config) != (template, config) and self.config != MISSING:
            self.deliveries.append(self.config)
            self._check_delivery(config)
        return reply

    def _is_ours(self, server):
        return any(name in server for name in (self.guest.name, *(pod.address for pod in self.plane.pods)))

    @property
    def template(self):
        return self.plane.workload and self.plane.workload["spec"]["template"]

    def _check_delivery(self, before):
        """What the oracle would see only if a client happened to write at the wrong moment."""
        for resource in {value.resource for value in self.guest.data()}:
            keys = configs.providers(self.config, resource)
            assert all(self.holds(key.secret) for key in keys if key.secret), "stored before used"
            running = [pod.process.config for pod in self.plane.pods if pod.process]
            if before in running and not self.guest.oracle.excuses(before):
                old = [(key.kind, key.name) for key in configs.providers(before, resource)]
                new = [(key.kind, key.name) for key in keys]
                assert new[0] in old, f"read before write, for {resource}"
                assert old[0] in new, f"readable while the old pods write, for {resource}"

    # What people do.

    def edit(self, key=None, **fields):
        """A field of `spec.rotation` is given like one of `spec`. None takes a field out."""
        rotation = {name: fields.pop(name) for name in _ROTATION if name in fields}
        fields["rotation"] = _without_none(self.plane.spec.get("rotation", {}) | rotation) or None
        if name := (key or {}).get("secretRef", {}).get("name"):
            self.plane.put("secrets", secret(name, {"key": bytes_of(name.removeprefix("own-"))}))
        self.plane.apply_policy(_without_none(self.plane.spec | fields | ({"key": key} if key else {})))
        return self.count_afresh()

    def edit_api_server(self, **fields):
        return self.edit(apiServer=_without_none(self.plane.spec["apiServer"] | fields))

    def rotate(self):
        return self.edit(trigger=f"at-{self.world.management.version}")

    def annotate(self, name, value):
        patch = {"metadata": {"annotations": {f"planekeeper.io/{name}": value}}}
        self.world.management.patch(POLICIES, self.plane.namespace, POLICY, patch)
        return self

    def approve(self, *tokens):
        """Adds these, or else those that status asks for, to the ones given before."""
        given = self.plane.policy["metadata"].get("annotations", {}).get("planekeeper.io/approve", "")
        tokens = tokens or self.tokens
        assert tokens, self.blockers
        return self.annotate("approve", ",".join(filter(None, [given, *tokens])))

    def begin_with(self, config):
        """Before the first contact: the apiservers run this config, and all that is stored is under it."""
        plane = self.plane
        if plane.kind == "StaticPod":
            for node in plane.pods:
                node.file.write(config)
        else:
            self._mount(config)
        self.start_pods_again()
        server = plane.pods[0].process
        for value in self.guest.data():
            body = self.guest.etcd.bodies[value.resource, value.name]
            self.guest.etcd.put(value.resource, value.name, server.encrypt(value.resource), body)
        self.start_pods_again()
        return self

    def _mount(self, config):
        plane = self.plane
        name = RELOADED if plane.reloads else OWN_CONFIG
        self._write_secret(name, {"config.yaml": config})
        plane.manifest = manifests.workload(plane.kind, plane.replicas, name, reloads=plane.reloads)
        plane.apply_workload(plane.manifest)

    def _write_secret(self, name, data):
        new = secret(name, data)
        self.plane.put("secrets", (self.plane.secret(name) or new) | {"data": new["data"]})

    def start_pods_again(self):
        """On what has been delivered, at once and unjudged."""
        for pod in self.plane.pods:
            pod.stop()
        while self.plane.roll() + sum(pod.advance() for pod in list(self.plane.pods)):
            for process in self.guest.processes:
                process.synced = True  # or a rollout would wait for what is yet to be rewritten

    def revert(self, config=None):
        """Puts the workload back as its user wrote it, or on a config of theirs."""
        with self.meddling():
            if config:
                self._mount(config)
            else:
                self.plane.apply_workload(self.plane.manifest)
        return self

    def restore_workload(self, backup):
        """With the Secrets that it needs, but not the keyring."""
        with self.meddling():
            name, _ = manifests.config_file(backup.workload["spec"]["template"])
            self.plane.put("secrets", as_manifest(backup.secrets[name]))
            self.plane.apply_workload(as_manifest(backup.workload))
        return self

    def restore_keyring(self, content):
        """None loses it."""
        plane = self.plane
        with self.meddling():
            plane.damaged = True
            if content is None:
                plane.delete("secrets", plane.keyring_name)
            else:
                self._write_secret(plane.keyring_name, {"keyring.json": content})
        return self

    def restore_etcd(self, backup):
        """The apiservers are stopped for it."""
        for pod in list(self.plane.pods):
            pod.stop()
        self.guest.etcd.restore(backup.etcd)
        self.guest.oracle.rolled_back(self.guest.etcd.values.values())
        self.guest.oracle.escrow.tampered(self.world.time)
        self.guest.oracle.excuse(self.world.time, values=[value.data for value in self.guest.data()])
        return self

    def import_keyring(self, export, *, with_revoked=False):
        backups.run_import(self.world, self.plane, export, with_revoked=with_revoked)
        return self

    def back_up(self):
        self.world.back_up(self.plane, anyway=True)
        return self.plane.backups[-1]

    def meddling(self):
        return blame.meddling(self.world, self.plane)

    def store(self, data, resource="secrets", name="default/stray"):
        """Writes to etcd as another apiserver would, with bytes from `under` or from a backup."""
        value = self.guest.etcd.put(resource, name, data, {})
        self.guest.oracle.excuse(self.world.time, values=[data])
        for process in self.guest.processes:
            process.notice(value)
        return self

    def under(self, label):
        """A value under a local key that the keyring has."""
        key = self.key(label)
        material = base64.b64decode(key.get("secret", ""))
        return sealed(
            configs.Provider(key["provider"], key.get("name", ""), material), None, self.guest.etcd.number()
        )

    def restart_controller(self):
        async def restart():
            self.world.start_controller()

        self.run(restart)
        return self

    def take_the_only_slot(self):
        """With `Setup(neighbour=True)`: the neighbour begins a rotation whose rollout never ends."""
        neighbour = self.world.tenants[1]
        self.until(lambda: neighbour.is_ready)
        neighbour.roll = lambda: False
        neighbour.apply_policy(neighbour.spec | {"rotation": {"trigger": "stuck"}})
        return self.until(lambda: neighbour.status["phase"] == READ_ONLY)

    # Time.

    def tick(self, count=1, *, frozen=False):
        """Each has at most one reconcile. While `frozen`, no pod starts, ends or reloads."""
        for _ in range(count):
            self.run(self.world.tick, self.random, haste=0 if frozen else _HASTE)
        return self

    def skip(self, span):
        """Nothing happens meanwhile."""
        self.run(anyio.sleep, span.total_seconds())
        return self

    def until(self, goal, *, ticks=_PATIENCE_TICKS, frozen=False):
        """`goal` is a phase or a function. The pods have yet to act on the reconcile that reached it."""
        for _ in range(ticks):
            self.tick(frozen=frozen)
            if goal() if callable(goal) else self.phase == goal:
                return self
        raise AssertionError(f"it is still in {self.phase}, with {self.blockers}")

    def amid_the_next_sweep(self, happen):
        """Runs until `happen` has been called, just after the first Secret was rewritten."""
        self._amid_sweep = happen
        return self.until(lambda: self._amid_sweep is None)

    def settle(self):
        """Runs until it is Ready, or has long stood still."""
        states = []

        def is_still():
            states.append((self.keyring, self.config, self.reasons, [pod.name for pod in self.plane.pods]))
            return self.ready or states[-_QUIET_TICKS:] == states[-1:] * _QUIET_TICKS

        return self.until(is_still)

    def finish(self):
        """Runs until it is Ready."""
        return self.until(lambda: self.ready)

    def await_a_check(self):
        """Nothing wakes the controller for what happens in a guest or a KMS."""
        return self.tick(CHECK_SECONDS // TICK_SECONDS + 1)

    # What can be seen.

    @property
    def now(self):
        return self.world.clock.now()

    @property
    def status(self):
        return self.plane.status

    @property
    def ready(self):
        return self.plane.is_ready

    def condition(self, kind):
        return next(each for each in self.status["conditions"] if each["type"] == kind)

    @property
    def blockers(self):
        return self.status.get("blockers", [])

    @property
    def reasons(self):
        return [each["reason"] for each in self.blockers]

    @property
    def tokens(self):
        return list(dict.fromkeys(each["approval"] for each in self.blockers if each.get("approval")))

    def says(self, reason, text=""):
        return any(each["reason"] == reason and text in each["message"] for each in self.blockers)

    @property
    def history(self):
        """The state of each rotation, newest first."""
        return [each["state"] for each in self.status.get("history", ())]

    @property
    def active(self):
        return self.status["activeKey"]["name"]

    @property
    def jobs(self):
        return self.world.management.all(JOBS, self.plane.namespace)

    @property
    def keyring(self):
        return self.plane.keyring

    @property
    def phase(self):
        return json.loads(self.keyring).get("phase", IDLE) if self.keyring else None

    def _held(self):
        for key in json.loads(self.keyring)["keys"].values():
            yield _label(key["provider"], key.get("name"), base64.b64decode(key.get("secret", ""))), key

    @property
    def held(self):
        """The labels of the keyring's keys."""
        return {label for label, _ in self._held()}

    def key(self, label):
        """As the keyring has it, by its label or its name."""
        return next(key for each, key in self._held() if label in (each, key.get("name")))

    def name_of(self, label):
        return self.key(label)["name"]

    def holds(self, material):
        """Whether any Secret that the controller has written has these bytes."""
        return any(
            base64.b64encode(material) in copy
            for copy in [self.keyring or b"", *self.plane.copies().values()]
        )

    @property
    def config(self):
        """The one that has been delivered."""
        return self.plane.delivered

    def configured(self, resource="secrets"):
        return keys_in(self.config, resource)

    @property
    def sidecars(self):
        pod = self.template["spec"]
        return [each for each in (*pod.get("initContainers", ()), *pod["containers"]) if each["name"] != NAME]

    def stored(self, resource="secrets"):
        """The labels of the keys that etcd's values are under."""
        return {self._label_of(value.data) for value in self.guest.etcd.of(resource)}

    def _label_of(self, data):
        for label, key in self._held() if self.keyring else ():
            if key.get("secret") and is_sealed_with(data, base64.b64decode(key["secret"])):
                return label
        return values.label(data).rpartition(":")[2]

    @property
    def key_ids(self):
        """Those that the stored Secrets are under."""
        return {values.key_id(value.data) for value in self.guest.etcd.of("secrets")}


def _without_none(fields):
    return {name: value for name, value in fields.items() if value is not None}


@pytest.fixture
def start():
    """Makes a scenario that has come to rest on each of `keys` in turn. With none, it has yet to begin."""

    def make(*keys, setup=None, config=None, seed=0, **spec):
        it = Scenario(setup or Setup(), seed)
        stack.callback(it.close)
        if config:
            it.begin_with(config)
        it.edit(**spec)
        for key in keys:
            it.edit(key).finish()
        return it.count_afresh()

    with ExitStack() as stack:
        yield make
