"""The parts of the world together, and how time passes in it."""

import hashlib
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import anyio

from tests.oracle import claims, configs, tenancy
from tests.oracle.observation import Observation
from tests.oracle.oracle import Oracle
from tests.oracle.violation import Violation
from tests.walks.world import escrow, guest_api, manifests
from tests.walks.world.clock import Clock
from tests.walks.world.controller import CHECK_SECONDS, MANAGEMENT, Controller, Watch
from tests.walks.world.guest import Guest
from tests.walks.world.hosted import HostedPlane
from tests.walks.world.kms import Kms
from tests.walks.world.management import Management, secret
from tests.walks.world.manifests import OWN_CONFIG, RELOADED
from tests.walks.world.plane import Plane
from tests.walks.world.pods import MISSING
from tests.walks.world.static_pods import StaticPlane

TICK_SECONDS = 20
# A pod hears of a new key_id, and a controller of anything, only at a tick.
CLAIM_SECONDS = CHECK_SECONDS + 3 * TICK_SECONDS
REPAIR_SECONDS = 1800  # the controller waits out a run of reverts before it repairs another
_LEASE_SECONDS = 3600
KEYS = {
    "generated": {"generated": {}},
    "kms": {"kms": {"name": "kms-a", "endpoint": "unix:///a.sock"}},
    "secretRef": {"secretRef": {"name": "key-1"}},
}


@dataclass(frozen=True)
class Setup:
    reloads: bool = False
    kind: str = "Deployment"  # or "StatefulSet", "StaticPod" or "HostedControlPlane"
    replicas: int = 1
    key: str = "generated"
    former_key: str = ""  # the kind of key that it has rotated away from before the walk
    resources: tuple = ()
    previous_keys: int = 1
    disabled: str = ""  # "attestation" or "canary"
    datastore: bool = False
    minor: int = 34
    like_vault: bool = False
    encrypted: bool = False  # with a config of the user's own, before there is a policy
    managed: bool = True  # the walk starts at rest, and not with the first contact
    newborn: bool = False  # the first tenant has no Secrets yet, and its pods are waiting to start
    neighbour: bool = False  # the second tenant has a policy too, and the two share one slot
    escrow: bool = False  # the controller has a default recipient


class Backup(NamedTuple):
    secrets: dict
    workload: dict | None
    keyring: bytes | None
    etcd: tuple
    whole_copy: bytes  # the sealed copy, if the oracle has found that it has every key in use


class World:
    def __init__(self, setup):
        self.setup, self.clock, self.kms = setup, Clock(), Kms(like_vault=setup.like_vault)
        self.management = Management(self.clock)
        self.guests, self.planes = {}, {}
        self.ambush = None  # how many requests from now, and what happens then
        self.controller = self.tasks = None
        self.log = None
        self.default_recipients = escrow.DEFAULT if setup.escrow else ()
        self._drawn = 0
        for name in ("one", "two"):
            self._add_tenant(name)
        self.stir(Random(0), 20)
        if setup.newborn:
            self.tenants[0].apply_workload(self.tenants[0].manifest)
            self.tenants[0].roll()
        for plane in self.tenants:
            self.back_up(plane)
            plane.apply_policy(plane.spec)

    def __getstate__(self):
        return vars(self) | {"controller": None, "tasks": None}

    def _add_tenant(self, name):
        setup = self.setup
        oracle = Oracle(
            claim_seconds=CLAIM_SECONDS, repair_seconds=REPAIR_SECONDS, reconcile_seconds=TICK_SECONDS / 2
        )
        guest = self.guests[name] = Guest(name, (1, setup.minor), self.clock, self.kms, oracle)
        kind = "Deployment" if setup.kind not in manifests.WORKLOADS and self.planes else setup.kind
        own_key = manifests.HOSTED_KEY if kind == "HostedControlPlane" else manifests.OWN_KEY
        newborn = setup.newborn and not self.planes
        guest.populate(None if newborn else own_key if setup.encrypted else configs.IDENTITY)
        if kind == "HostedControlPlane":
            plane = self.planes[name] = HostedPlane(self.management, name, guest, "Deployment")
        elif kind == "StaticPod":
            plane = self.planes["kube-system"] = StaticPlane(self.management, "kube-system", guest, kind)
        else:
            plane = self.planes[name] = Plane(self.management, name, guest, kind)
        plane.spec = {
            "apiServer": manifests.api_server(kind),
            "delivery": manifests.delivery(kind, reloads=setup.reloads),
            "key": KEYS[setup.key],
            "previousKeysLimit": setup.previous_keys,
        } | ({"resources": list(setup.resources)} if setup.resources else {})
        if setup.datastore:
            plane.spec["datastore"] = {"endpoints": [f"http://etcd.{name}:2379"]}
        if setup.disabled and not plane.reloads:
            plane.spec["apiServer"][setup.disabled] = "Disabled"
        self.furnish(plane)
        if kind == "StaticPod":
            plane.install(setup.replicas, self.first_config)
            return
        if plane.is_hosted:
            plane.install(setup.replicas, encrypted=setup.encrypted)
            return
        config = RELOADED if setup.reloads else OWN_CONFIG if setup.encrypted else None
        plane.manifest = manifests.workload(kind, setup.replicas, config, reloads=setup.reloads)
        if newborn:
            return
        if setup.reloads:
            plane.put("secrets", secret(RELOADED, {"config.yaml": self.first_config}))
        plane.apply_workload(plane.manifest)

    @property
    def first_config(self):
        return manifests.own_config() if self.setup.encrypted else manifests.plain_config()

    def furnish(self, plane):
        """What the workload and the policy refer to."""
        plane.put("secrets", manifests.kubeconfig(plane.guest.name))
        plane.put("secrets", secret(OWN_CONFIG, {"config.yaml": manifests.own_config()}))
        plane.put("secrets", manifests.own_key("key-1", plane.guest.name))
        plane.put("cronjobs.batch", manifests.cron_job("backup"))
        if plane.is_hosted:
            plane.furnish()

    @property
    def tenants(self):
        """The planes that are judged. A copy of one is not."""
        return list(self.planes.values())[: 1 + self.setup.neighbour]

    @property
    def time(self):
        return self.clock.monotonic()

    # The controller.

    def start_controller(self, *, has_watched=True):
        watch = self.controller.watch if self.controller and has_watched else Watch(self)
        if self.controller:
            self.controller.kill()
        self.controller = Controller(self, watch, self.tasks)

    def entropy(self, size):
        self._drawn += 1
        return hashlib.shake_128(b"%d" % self._drawn).digest(size)

    def before_a_request(self):
        """Returns "request" or "reply" if that is to be lost."""
        if not self.ambush:
            return None
        left, happen = self.ambush
        self.ambush = (left - 1, happen) if left else None
        return None if left else happen()

    def answer(self, server, credentials, request):
        """None if nothing answers there."""
        if server == MANAGEMENT:
            return self.management.handle(request)
        for plane in self.planes.values():
            if plane.guest.reachable and credentials.trusts == f"https://{plane.guest.name}":
                for pod in plane.pods:
                    behind_service = (
                        server == credentials.trusts and not plane.inherited and pod.ready and not pod.ghost
                    )
                    if pod.process and (behind_service or server == f"https://{pod.address}:6443"):
                        plane.guest.sweeping = self.controller.is_sweeping(plane.namespace)
                        return guest_api.handle(pod.process, request)
        return None

    def tell(self, namespace, decision):
        if plane := self.planes.get(namespace):
            plane.meddlings = 0
        if self.log:
            self.log.reconciled(self, namespace, decision)

    # Time.

    async def tick(self, random, *, haste):
        """`haste` is how many things each pod may do in it."""
        if any(
            plane.guest.oracle.escrow.is_behind(escrow.recipients(plane, self.default_recipients))
            for plane in self.tenants
        ):
            self.judge()
        await anyio.sleep(TICK_SECONDS)
        for plane in self.planes.values():
            plane.guest.sweeping = self.controller.is_sweeping(plane.namespace)
            self._keep_running(plane, random)
        self.stir(random, haste)
        for plane in self.tenants:
            plane.avoid_unseen_writes()
        await self.controller.work()
        self.judge()
        for plane in self.tenants:
            self.back_up(plane)

    def _keep_running(self, plane, random):
        plane.run_jobs()
        for pod in (pod for pod in plane.pods if pod.process):
            pod.renew_lease()
            pod.process.ask_plugins()
            if not self.kms.is_well:
                pod.process.serve_reads()
        leases = plane.guest.etcd.leases
        for hostname in [name for name, time in leases.items() if self.time - time > _LEASE_SECONDS]:
            del leases[hostname]
        if plane.policy and (pod := random.choice([None, None, *plane.pods])):
            self.use(pod, random)

    def use(self, pod, random):
        # A clone with the same hostnames is a stated risk. Only counts of encrypted reads show its writes.
        tenant = self.tenants[0]
        unseen = (pod.plane not in self.tenants and pod.plane.kind == "StatefulSet") and (
            tenant.spec.get("apiServer", {}).get("attestation") == "Disabled"
            or any(each["key"]["provider"] == "identity" for each in tenant.status.get("resources", ()))
        )
        if pod.process and pod.process.synced and not unseen:
            pod.plane.guest.write_through(pod.process, random)

    def stir(self, random, haste):
        """Lets Kubernetes and the pods go on, each at a pace of its own."""
        for _ in range(haste):
            moved = False
            for plane in self.planes.values():
                moved |= plane.roll()
                for pod in list(plane.pods):
                    if haste < 4 and random.random() < 0.3:
                        moved = True
                    elif pod.advance():
                        moved = True
                        if random.random() < 0.4:
                            self.use(pod, random)
                        if pod.process and pod.process.lost_plugins:  # its clients turn to another
                            self.use(random.choice(plane.pods), random)
            if not moved:
                return
            self.judge()

    def back_up(self, plane, *, anyway=False):
        """There is a backup of everything, and an export, from every state of the keyring."""
        last, keyring = plane.backups[-1] if plane.backups else None, plane.keyring
        if anyway or not last or last.keyring != keyring:
            whole = b"" if anyway else plane.guest.oracle.escrow.whole_copy  # else it has not just looked
            plane.backups.append(
                Backup(plane.secrets, plane.workload, keyring, plane.guest.etcd.snapshot(), whole)
            )

    # The oracle.

    def judge(self):
        for plane in self.tenants:
            if not self.kms.is_well:
                plane.guest.excuse_the_kms()
            if plane.damaged and plane.delivered == MISSING:
                plane.excuse_what_its_keyring_missed()
            is_watched = plane.policy and self.controller and self.controller.alive
            if not is_watched or (plane.damaged and not plane.has_access):
                plane.guest.oracle.prolong(self.time)
            if plane.is_hosted and plane.meddled_at == self.time:
                plane.excuse_the_mirror()
            plane.guest.oracle.judge(self._observed(plane))
            if plane.is_ready:
                claims.check_the_key(plane.spec["key"], plane.status)
        self._judge_tenancy()

    def _judge_tenancy(self):
        for guest in self.guests.values():
            if guest.writes and all(plane.guest is not guest for plane in self.tenants):
                raise Violation("own guest", f"{guest.name} has no policy, yet {guest.writes[0]} was written")
        if self.setup.neighbour:
            tenancy.judge([plane.guest.oracle for plane in self.tenants], shared={manifests.OWN_KEY.secret})

    def _observed(self, plane):
        return Observation(
            self.time,
            list(plane.guest.etcd.values.values()),
            [pod.process.as_seen() for pod in plane.pods if pod.process],
            plane.next_servers(),
            plane.policy,
            plane.copies() if "revokedKeys" in plane.status else {},
            unseen=plane.guest.out_of_sight,
            attended=bool(self.controller and self.controller.alive),
            hindered=self._is_hindered(plane),
            escrow=escrow.observed(plane, self.default_recipients),
        )

    def _is_hindered(self, plane):
        """By a fault that lasts, or by a person who has yet to do what status asks."""
        return bool(
            not (plane.policy and plane.is_installed and plane.guest.reachable and plane.has_access)
            or plane.spec.get("paused")
            or plane.policy["spec"].get("pausedUntil", "") > self.clock.timestamp()
            or plane.spec["apiServer"].get("attestation") == "Disabled"
            or f"{plane.namespace}-copy" in self.planes
            or any(pod.ghost for pod in plane.pods)
            or not (plane.replicas and plane.has_agents and self.kms.is_well)
            or claims.is_true(plane.policy, "Stalled")
            or any("approval" in each for each in plane.status.get("blockers", ()))
        )
