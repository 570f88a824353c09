"""The parts of the world together, and how time passes in it."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

import anyio
from anyio import from_thread

from service.api import crd_manifest
from service.kube.errors import Conflict, NotFound
from tests.chaos.trace import Trace
from tests.chaos.world import kms
from tests.chaos.world.controller import CHECK_SECONDS, Controller
from tests.chaos.world.guest import Guest
from tests.chaos.world.judge import Judge
from tests.chaos.world.loop import call
from tests.chaos.world.management import Management
from tests.chaos.world.plane import Plane, with_config
from tests.chaos.world.words import Words
from tests.cli.running import Cli
from tests.oracle.oracle import Oracle
from tests.walks.world import escrow, manifests
from tests.walks.world.management import secret
from tests.walks.world.manifests import OWN_CONFIG, RELOADED
from tests.walks.world.world import KEYS

NAMESPACE = "tenant"
LOOK_SECONDS = 2
# A check may wait for a reconcile that runs into its limit of 60 s, and then take as long itself.
CLAIM_SECONDS = CHECK_SECONDS + 2 * 60
REPAIR_SECONDS = 900
_GRACE_SECONDS = 2
_ATTEMPTS = 10  # of a step, whose objects Kubernetes may change under it


class Backup(NamedTuple):
    secrets: dict
    workload: dict | None
    keyring: bytes | None
    spec: dict
    etcd: dict
    whole_copy: bytes


class Clock:
    def __init__(self):
        self._started = time.monotonic()

    def monotonic(self):
        return time.monotonic() - self._started

    def now(self):
        return datetime.now(UTC)

    def timestamp(self):
        return self.now().isoformat()


class World:
    def __init__(self, setup, sandbox, launcher, tasks):
        self.setup, self.sandbox, self.clock = setup, sandbox, Clock()
        self.default_recipients = escrow.DEFAULT if setup.escrow else ()
        self.management, self.controller = (
            Management(sandbox.client),
            Controller(launcher, self.default_recipients),
        )
        self.kms = kms.Kms(sandbox, like_vault=setup.like_vault)
        self.cli = Cli(sandbox.kubeconfig, NAMESPACE)
        self.kms.apply()
        call(sandbox.install_crds, [crd_manifest()])
        self.plane = plane = self._create_plane()
        self.planes, self.guests, self.tenants = {NAMESPACE: plane}, {NAMESPACE: plane.guest}, [plane]
        self.words = Words(sandbox, plane.guest.real)
        self.judge, self.trace = Judge(self, plane), Trace(self)
        self._install(plane)
        call(plane.guest.clients.seed)
        from_thread.run_sync(tasks.start_soon, plane.guest.clients.run)
        plane.spec = self._first_spec()
        self.look()
        self.start_controller()
        plane.apply_policy(plane.spec)

    def _create_plane(self):
        """With no replicas, as it has yet to get its config."""

        def keep(workload):
            pod = workload["spec"]["template"]["spec"]
            pod["volumes"].append({"name": "kms", "hostPath": {"path": str(self.kms.folder)}})
            pod["containers"][0]["volumeMounts"].append({"name": "kms", "mountPath": kms.MOUNT})
            self._bare_workload = workload | {"spec": workload["spec"] | {"replicas": self.setup.replicas}}

        real = call(
            self.sandbox.create_guest,
            NAMESPACE,
            replicas=0,
            kind=self.setup.kind,
            grace=_GRACE_SECONDS,
            extra_args=["--runtime-config=batch/v1=true"],
            edit=keep,
            etcd_flags=[],
        )
        oracle = Oracle(claim_seconds=CLAIM_SECONDS, repair_seconds=REPAIR_SECONDS)
        guest = Guest(real, self.clock, self.kms, oracle)
        kubeconfigs = {"one": real.kubeconfig.read_bytes(), "two": self.sandbox.kubeconfig.read_bytes()}
        return Plane(self.management, guest, kubeconfigs)

    def _install(self, plane):
        plane.put("secrets", manifests.kubeconfig(plane.guest.name))
        plane.put("secrets", secret(OWN_CONFIG, {"config.yaml": manifests.own_config()}))
        plane.put("secrets", manifests.own_key("key-1", plane.guest.name))
        plane.put("cronjobs.batch", manifests.cron_job("backup"))
        if self.setup.reloads:
            plane.put("secrets", secret(RELOADED, {"config.yaml": self.first_config}))
        plane.manifest = self.manifest(reloads=self.setup.reloads)
        plane.apply_workload(plane.manifest)
        call(plane.guest.real.settled, timeout=600)

    def _first_spec(self):
        setup = self.setup
        spec = {
            "apiServer": manifests.api_server(setup.kind),
            "delivery": manifests.delivery(setup.kind, reloads=setup.reloads),
            "key": KEYS[setup.key],
            "previousKeysLimit": setup.previous_keys,
        }
        spec |= {"resources": list(setup.resources)} if setup.resources else {}
        spec |= {"datastore": {"endpoints": ["http://etcd.one:2379"]}} if setup.datastore else {}
        return self.words.real(spec)

    def manifest(self, *, reloads):
        """The workload, as its user writes it."""
        config = RELOADED if reloads else OWN_CONFIG if self.setup.encrypted else None
        return with_config(self._bare_workload, config, reloads=reloads) if config else self._bare_workload

    @property
    def first_config(self):
        return manifests.own_config() if self.setup.encrypted else manifests.plain_config()

    def start_controller(self, *, has_watched=False):
        """There is no standby, so a new one has never watched."""
        self.controller.start()

    def act(self, function, *arguments, **options):
        """The controller stands still meanwhile, so that what the function does is told from what it does."""
        with self.controller.frozen():
            for attempts_left in reversed(range(_ATTEMPTS)):
                self.refresh()
                try:
                    function(self, self.plane, *arguments, **options)
                    break
                except (Conflict, NotFound):
                    if not attempts_left:
                        raise
            self.kms.apply()
            self.judge.acted()

    # Time.

    @property
    def time(self):
        return self.clock.monotonic()

    def refresh(self):
        self.management.refresh()
        self.plane.follow_pods()

    def look(self):
        self.controller.check()
        try:
            self.judge.look()
        finally:
            self.trace.looked()
        self.back_up(self.plane)

    def tick(self):
        call(anyio.sleep, LOOK_SECONDS)
        self.look()
        self.plane.run_jobs()

    def wait(self, seconds, until=lambda: False):
        deadline = self.time + seconds
        self.tick()
        while self.time < deadline and not until():
            self.tick()

    def back_up(self, plane, *, anyway=False):
        """There is a backup of everything, and an export, from every state of the keyring that was seen."""
        if anyway or not plane.backups or plane.backups[-1].keyring != plane.keyring:
            etcd, whole = plane.guest.etcd.snapshot, plane.guest.oracle.escrow.whole_copy
            plane.backups.append(
                Backup(plane.secrets, plane.workload, plane.keyring, plane.spec, etcd, whole)
            )
