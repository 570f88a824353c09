"""A controller process: the shipped shell, sweeper, slots and pod tracker, with a plain loop for a queue."""

import contextlib
from functools import partial

import anyio
import msgspec

from service.api.hypershift import HostedControlPlane
from service.api.meta import MODE_LABEL, ObjectKey
from service.api.policy import EncryptionPolicy, approvals
from service.api.workloads import PodSummary
from service.guest.sweeper import Sweeper
from service.kube.client import Client
from service.kube.errors import Fenced, KubeError
from service.kube.resources import ENCRYPTION_POLICIES, HOSTED_CONTROL_PLANES
from service.kube.transport import Options
from service.reconcilers.encryption.cluster import ControlledCluster
from service.reconcilers.encryption.outcome import Past
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.seals import Seals
from service.reconcilers.encryption.shell import run_once
from service.reconcilers.encryption.slots import Slots
from service.reconcilers.encryptionpolicy import status
from service.reconcilers.encryptionpolicy.subject import subject_of
from service.reconcilers.hostedcontrolplane import status as hosted_status
from service.reconcilers.hostedcontrolplane.subject import Images, Translation
from service.rotation.facts import Intervals, Now
from service.watchers.informer import Change
from service.watchers.pods import PodTracker
from tests.walks.world.management import HOSTED, POLICIES
from tests.walks.world.manifests import POLICY
from tests.walks.world.wire import Transport

CHECK_SECONDS = 180
MANAGEMENT = "https://management"
_RESYNC_SECONDS = 3600


class Watch:
    """The informers of pods and of policies, as a `PodTracker` needs them. A standby has them too."""

    synced, lists = None, 0

    def __init__(self, world):
        self._management, self._pods, self._handlers = world.management, {}, []
        self._management.pod_events.clear()
        self.tracker = PodTracker(self, _Policies(world.management), lambda key: None)
        for namespace in world.planes:
            for pod in self._management.all("pods", namespace).values():
                self._tell(None, pod, initial=True)

    def catch_up(self):
        while self._management.pod_events:
            self._tell(*self._management.pod_events.pop(0))

    def _tell(self, old, new, *, initial=False):
        uid = (new or old)["metadata"]["uid"]
        change = Change(self._pods.pop(uid, None), new and msgspec.convert(new, PodSummary), initial)
        self._pods |= {uid: change.new} if new else {}
        for handle in self._handlers:
            handle(change)

    def subscribe(self, handler):
        self._handlers.append(handler)

    def in_namespace(self, namespace):
        return [pod for pod in self._pods.values() if pod.metadata.namespace == namespace]

    async def is_complete(self, namespace, within):
        return True

    def keep(self, wanted, known):
        pass

    def review(self, namespace):
        pass


class _Policies:
    synced = None

    def __init__(self, management):
        self._management = management

    def in_namespace(self, namespace):
        return self._management.all(POLICIES, namespace) or self._management.all(HOSTED, namespace)

    def subscribe(self, handler):
        pass


class _InTheClear(Seals):
    """No keyring here lies in the etcd that it encrypts. tests/staticpods/test_seals.py has the sealing."""

    async def sealed(self, client, namespace, name, data):
        return dict(data)


class _Cluster(ControlledCluster):
    def __init__(self, world, *arguments):
        super().__init__(*arguments)
        self._world = world

    def now(self):
        return Now(self._world.clock.now().replace(microsecond=0), anyio.current_time())

    def entropy(self, size):
        return self._world.entropy(size)


class _PolicyKind:
    resource, model = ENCRYPTION_POLICIES, EncryptionPolicy

    def subject(self, policy, recipients):
        return subject_of(policy, recipients)

    def status_patch(self, policy, outcome, now):
        wanted = status.project(policy, outcome, now)
        return wanted != policy.status and status.merge_patch(policy.status, wanted)


class _HostedKind:
    resource, model = HOSTED_CONTROL_PLANES, HostedControlPlane

    def subject(self, plane, recipients):
        managed = plane.metadata.labels.get(MODE_LABEL) == "manage"
        return managed and Translation(plane, Images("azure", "aws", "ibm", "minter"), recipients).subject

    def status_patch(self, plane, outcome, now):
        return hosted_status.merge_patch(plane, outcome, now)


class Controller:
    def __init__(self, world, watch, tasks):
        self._world, self.watch = world, watch
        self._client = Client(Transport(world, None, Options(fence=self._fence)), MANAGEMENT)
        self._sweeper, self._slots = Sweeper(2, 4, lambda: None), Slots(1)
        self._pasts, self._due, self._seen, self._uids = {}, {}, {}, {}
        self._life = anyio.CancelScope()
        self.alive = True
        tasks.start_soon(self._sweep)

    async def _sweep(self):
        with self._life:
            await self._sweeper.run()

    def _fence(self):
        if not self.alive:
            raise Fenced("the process is dead")

    def kill(self):
        """A reconcile that is under way goes on to its end, but can write and start nothing."""
        self.alive = False
        self._sweeper.begin = lambda *_: None
        self._life.cancel()

    def is_sweeping(self, namespace):
        return self.alive and self._sweeper.report(_owner(ObjectKey(namespace, POLICY))) is not None

    async def work(self):
        """Reconciles each policy that is due, or in whose namespace something has changed."""
        management = self._world.management
        for key in [key for key in self._uids if key.namespace not in self._world.planes]:
            self._forget(key)
        for namespace in list(self._world.planes):
            self.watch.catch_up()
            changed = management.changed_at.get(namespace) != self._seen.get(namespace)
            if self.alive and (changed or anyio.current_time() >= self._due.get(namespace, 0)):
                self._seen[namespace], self._due[namespace] = management.changed_at.get(namespace), 0
                with contextlib.suppress(KubeError):
                    await self._reconcile(ObjectKey(namespace, POLICY))

    async def _reconcile(self, key):
        world, tracker, wake = self._world, self.watch.tracker, partial(self._seen.pop, key.namespace, None)
        plane = world.planes.get(key.namespace)
        kind = _HostedKind() if plane and plane.is_hosted else _PolicyKind()
        policy = await self._client.find(kind.resource, *key, kind.model)
        subject = policy and kind.subject(policy, world.default_recipients)
        if self._uids.get(key) not in (None, subject and policy.metadata.uid):
            self._forget(key)
        if not subject:
            self._due[key.namespace] = anyio.current_time() + _RESYNC_SECONDS
            return
        self._uids[key] = policy.metadata.uid
        tracker.dismiss(key.namespace, approvals(policy))
        reader = Reader(self._client, key.namespace, seals=_InTheClear())
        cluster = _Cluster(world, reader, _owner(key), tracker, self._sweeper, self._slots, wake)
        past, intervals = self._pasts.get(key, Past()), Intervals(CHECK_SECONDS, CHECK_SECONDS)
        outcome = await run_once(subject, cluster, past, intervals)
        self._pasts[key] = outcome.past
        world.tell(key.namespace, outcome)
        if outcome.stale:
            return
        self._slots.settle(_owner(key), outcome.slot, wake)
        if plane.is_hosted:
            plane.hear(outcome.status)
        if patch := kind.status_patch(policy, outcome.status, world.clock.now()):
            quiet = world.management.changed_at.get(key.namespace) == self._seen.get(key.namespace)
            written = await self._client.patch(
                kind.resource, *key, patch, subresource="status", if_version=policy.metadata.resource_version
            )
            if quiet and key.namespace in self._seen:  # its own status does not wake it
                self._seen[key.namespace] = int(written["metadata"]["resourceVersion"])
        if not outcome.requeue.retry:
            self._due[key.namespace] = anyio.current_time() + (outcome.requeue.after or _RESYNC_SECONDS)

    def _forget(self, key):
        del self._uids[key]
        self._pasts.pop(key, None)
        self._sweeper.cancel(_owner(key))
        self._slots.release(_owner(key))
        self.watch.tracker.forget(key)


def _owner(key):
    return ENCRYPTION_POLICIES.kind, key
