"""One namespace of the management cluster, with the controllers of its workload and its Jobs."""

import base64
import zlib

import msgspec

from tests.oracle import claims, values
from tests.oracle.configs import covers
from tests.oracle.observation import Server
from tests.walks.world import manifests
from tests.walks.world.management import HOSTED, JOBS, OURS, POLICIES, data_of
from tests.walks.world.manifests import NAME, POLICY, WORKLOADS
from tests.walks.world.pods import MISSING, Pod

KEYRING_PREFIX, CONFIG_PREFIX = "planekeeper-keyring-", "planekeeper-config-"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class Plane:
    has_agents = True  # it needs none
    is_hosted = False
    pod_class = Pod

    def __init__(self, management, namespace, guest, kind):
        self.management, self.namespace, self.guest, self.kind = management, namespace, guest, kind
        self.pods = []
        self.spec = None  # the policy's, as it was last applied
        self.manifest = None  # the workload, as its user wrote it
        self.failing_jobs = False
        self.backups = []
        self.damaged = False  # its keyring has been lost or rolled back since it was last at rest
        self.before_a_revert = self.meddled_at = None
        self.meddlings = 0  # since its last reconcile
        self.needs_attestation = False  # until it is at rest
        self.inherited = ()  # in a copy of another namespace, the keys that came with it
        self.create_namespace()

    def create_namespace(self):
        self.management.delete("namespaces", "", self.namespace)
        self.management.put("namespaces", "", {"metadata": {"name": self.namespace}})

    # Its objects.

    def put(self, resource, body):
        return self.management.put(resource, self.namespace, body)

    def delete(self, resource, name):
        self.management.delete(resource, self.namespace, name)

    def secret(self, name):
        return self.management.get("secrets", self.namespace, name)

    @property
    def secrets(self):
        return self.management.all("secrets", self.namespace)

    @property
    def keyring_name(self):
        return f"{KEYRING_PREFIX}{self.kind.lower()}-{NAME}"

    @property
    def keyring(self):
        return data_of(self.secret(self.keyring_name)).get("keyring.json")

    @property
    def workload(self):
        return self.management.get(WORKLOADS[self.kind], self.namespace, NAME)

    @property
    def is_installed(self):
        return self.workload is not None

    @property
    def replicas(self):
        return self.workload["spec"]["replicas"]

    @property
    def delivered(self):
        return self.config_for(self.workload["spec"]["template"]) if self.workload else MISSING

    @property
    def policy(self):
        return self.management.get(POLICIES, self.namespace, POLICY)

    @property
    def status(self):
        return (self.policy or {}).get("status", {})

    @property
    def reloads(self):
        return self.spec["delivery"]["mode"] == "Reload"

    @property
    def is_ready(self):
        current = (
            self.policy and self.status.get("observedGeneration") == self.policy["metadata"]["generation"]
        )
        return bool(current) and claims.is_true(self.policy, "Ready")

    @property
    def has_access(self):
        """Whether the policy says correctly how to reach the guest."""
        given = {
            name: value
            for name, value in self.spec["apiServer"].items()
            if name not in ("attestation", "canary")
        }
        kubeconfig = (self.secret("admin") or {}).get("data")
        return (
            given == manifests.api_server(self.kind)
            and kubeconfig == manifests.kubeconfig(self.guest.name)["data"]
        )

    def backup(self, ago):
        return self.backups[max(0, len(self.backups) - 1 - ago)]

    def wipe(self):
        """The namespace is deleted, and its pods end."""
        self._terminate(self.listed)
        for pod in self.listed:
            pod.advance()
        for ghost in list(self.pods):
            ghost.stop()
        for resource in ("secrets", POLICIES, HOSTED, JOBS, WORKLOADS[self.kind]):
            for name in self.management.all(resource, self.namespace):
                self.delete(resource, name)

    def apply_policy(self, spec):
        self.spec = spec
        self.put(POLICIES, (self.policy or {"metadata": {"name": POLICY}}) | {"spec": spec})
        api_server = spec["apiServer"]
        self.guest.safeguarded &= "Disabled" not in (api_server.get("canary"), api_server.get("attestation"))

    def avoid_unseen_writes(self):
        """It is a stated risk that only attestation shows what a config wrote that came and went unseen."""
        if self.meddlings > 1 and any(self.guest.oracle.is_foreign(each.data) for each in self.guest.data()):
            self.needs_attestation = True
        if self.needs_attestation and self.policy and self.spec["apiServer"].get("attestation") == "Disabled":
            self.apply_policy(self.spec | {"apiServer": self.spec["apiServer"] | {"attestation": "Auto"}})

    def apply_workload(self, body):
        self.put(WORKLOADS[self.kind], body | {"status": (self.workload or {}).get("status", {})})

    def config_for(self, template):
        if not (file := manifests.config_file(template)):
            return None
        return base64.b64decode((self.secret(file[0]) or {}).get("data", {}).get(file[1], ""))

    # What the oracle sees.

    def upcoming(self):
        """The configs that a process could load next."""
        templates = [self.workload["spec"]["template"]] if self.workload else []
        # A kubelet brings a mounted Secret up to date.
        templates += [{"spec": pod.spec} for pod in self.listed]
        found = [*map(self.config_for, templates), *(pod.mounted for pod in self.pods)]
        return [config for config in dict.fromkeys(found) if config != MISSING]

    def next_servers(self):
        return [Server("the next pod", config, self.guest.opens) for config in self.upcoming()]

    def excuse_what_its_keyring_missed(self):
        """While no config tells of them either, nothing shows what a key wrote after it was saved."""
        ring = msgspec.json.decode(self.keyring or b"{}")

        def writers(resource):
            entries = (each for name, each in ring.get("resources", {}).items() if covers(name, resource))
            ids = (id_ for each in entries for id_ in (each.get("write"), each.get("target")))
            return {ring["keys"].get(id_, {}).get("name") for id_ in ids}

        missed = [it.data for it in self.guest.data() if values.key_name(it.data) not in writers(it.resource)]
        self.guest.oracle.excuse(self.guest.clock.monotonic(), values=missed, disturbs=False)

    def copies(self):
        def content(secret):
            applied = secret["metadata"].get("annotations", {}).get(LAST_APPLIED, "{}")
            return b" ".join([*data_of(secret).values(), *data_of(msgspec.json.decode(applied)).values()])

        ours = (each for each in self.secrets.values() if each["metadata"].get("managedFields") == OURS)
        return {each["metadata"]["name"]: content(each) for each in ours}

    # What Kubernetes does.

    @property
    def listed(self):
        return [pod for pod in self.pods if not pod.ghost]

    def run_jobs(self):
        for name, job in self.management.all(JOBS, self.namespace).items():
            if "status" not in job:
                condition = {"type": "Failed" if self.failing_jobs else "Complete", "status": "True"}
                self.management.patch(JOBS, self.namespace, name, {"status": {"conditions": [condition]}})

    def roll(self):
        """One step of the workload's controller. Returns whether there was any."""
        before, workload = self.management.version, self.workload
        counted = [pod for pod in self.listed if not pod.terminating]
        if not workload:
            self._terminate(counted)
            return self.management.version != before
        template, replicas = workload["spec"]["template"], workload["spec"]["replicas"]
        revision = f"{zlib.crc32(msgspec.json.encode(template, order='sorted')):08x}"
        outdated = [pod for pod in counted if pod.revision != revision]
        choose = self._stateful_set if self.kind == "StatefulSet" else self._deployment
        name, leaving = choose(replicas, counted, outdated)
        self._terminate(leaving)
        counted = [pod for pod in counted if pod not in leaving]
        if name:
            counted.append(self.pod_class(self, name, template, revision))
            self.pods.append(counted[-1])
        ready, updated = sum(pod.ready for pod in counted), sum(pod.revision == revision for pod in counted)
        status = workload.get("status", {}) | {
            "observedGeneration": workload["metadata"]["generation"],
            "replicas": len(counted),
            "updatedReplicas": updated,
            "readyReplicas": ready,
            "availableReplicas": ready,
        }
        status |= {"currentRevision": revision} if ready == updated == len(counted) else {}
        self.put(WORKLOADS[self.kind], workload | {"status": status})
        return self.management.version != before

    def _deployment(self, replicas, counted, outdated):
        """It adds one pod before it takes one away."""
        room = len(counted) - len(outdated) < replicas and len(counted) <= replicas
        spare = sum(pod.ready for pod in counted) > replicas
        leaving = [pod for pod in outdated if not pod.ready] or outdated[:1] * spare
        if not outdated and len(counted) > replicas:
            leaving = [min(counted, key=lambda pod: pod.ready)]
        return room and f"{NAME}-{self.management.version}", leaving

    def _stateful_set(self, replicas, counted, outdated):
        """It waits for an unready pod for ever."""
        names = [f"{NAME}-{number}" for number in range(replicas)]
        free = [name for name in names if name not in (pod.name for pod in self.listed)]
        surplus = [pod for pod in counted if pod.name not in names]
        whole = sum(pod.ready for pod in counted) == replicas
        return next(iter(free), None), surplus or outdated[-1:] * whole

    def _terminate(self, pods):
        for pod in pods:
            pod.delete()
