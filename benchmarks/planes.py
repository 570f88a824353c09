"""What etcd holds for a control plane that has been rotated twice, and for its neighbours.

The pods have no processes. Keyrings, configs and templates come from the controller's own pure code.
"""

import asyncio
import gc
import itertools
import os
import signal
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import msgspec
import yaml

from benchmarks import machine
from service.api.meta import MANAGED_BY, Json, timestamp
from service.api.policy import EncryptionPolicy, EscrowSpec
from service.api.window import Schedule
from service.api.workloads import Workload
from service.keys import keyring_format, sealing
from service.keys.canary import Mark
from service.keys.escrow import Copy
from service.keys.key import Generated
from service.keys.keyring import Home, Keyring, Owner, workload_slug
from service.keys.revision import Revision, for_rollout
from service.kube import resources
from service.operations.preflight.forecast import Forecast
from service.reconcilers.encryption.store import DATA_KEY, KEYRING_LABEL, keyring_name
from service.reconcilers.encryptionpolicy.status import project
from service.rotation.intent import Intent
from service.rotation.status import Status
from service.sandbox import Sandbox, manifests
from service.workloads import template
from service.workloads.rollout import CONFIG_LABEL, PLUGINS_KEY
from tests.support import forecasts
from tests.support.escrow import RECIPIENT
from tests.support.rotation import policy_body

REPLICAS = 3
UNRELATED_PER_NAMESPACE = 20
# For planes whose pods cannot be asked anything.
UNVERIFIED = "--verify-interval=36500d"
_DISTINCT = 100  # keyrings, taken in turn: more than any cache of the controller holds
SLUG = workload_slug("Deployment", manifests.NAME)

GUEST_UID = "00000000-0000-4000-8000-000000000001"
MARK = Mark("bench", 1, done=True)
POD_NAMES = [f"{manifests.NAME}-6d4cf56db6-{each:05}" for each in range(REPLICAS)]

Stored = tuple[str, bytes]
Content = tuple[resources.Resource, str, Json]  # an object of no namespace yet


def name_of(number: int) -> str:
    return f"plane-{number:05}"


def uid_of(namespace: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, namespace))


def unrelated_name(number: int) -> str:
    return f"unrelated-{number:05}"


@asynccontextmanager
async def silent_server() -> AsyncIterator[int]:
    """Accepts connections and never answers, as a wedged apiserver does. Yields its port."""
    server = await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


def end_rollouts() -> None:
    """The controller-manager would make pods for every Deployment."""
    os.kill(machine.child_named("kube-controller-manager"), signal.SIGKILL)


async def store(sandbox: Sandbox, pairs: Iterable[Stored]) -> None:
    """Returns once the apiserver has taken them in."""
    await sandbox.etcd.put_all(pairs)
    await machine.quiet(sandbox.apiserver, sandbox.etcd.process)
    gc.freeze()  # the sandbox now knows every pod, and to collect those would pause whatever we time


class Planes:
    """Every address in them is `port` on loopback."""

    def __init__(self, sandbox: Sandbox, port: int, deployment: Json, pod: Json) -> None:
        self._sandbox, self._port, self._deployment, self._pod = sandbox, port, deployment, pod
        self.rings: dict[str, Keyring] = {}  # by namespace
        # Beside its certificate, each has its namespace for a token, by which `stand_ins` tell them apart.
        kubeconfig = yaml.safe_load(sandbox.authority.kubeconfig(f"https://127.0.0.1:{port}"))
        kubeconfig["users"][0]["user"]["token"] = "TENANT"
        self._kubeconfig = yaml.safe_dump(kubeconfig).encode()
        self._at_rest = itertools.cycle(self._contents(rotating=False) for _ in range(_DISTINCT))

    @classmethod
    async def create(cls, sandbox: Sandbox, port: int) -> "Planes":
        """Has the apiserver make a Deployment and a Pod, so that copies carry defaults and managedFields."""
        client, namespace = sandbox.client, "specimens"
        await sandbox.create_namespace(namespace)
        flags = manifests.apiserver_flags("", "/registry", manifests.PKI_PATH, port)
        body = manifests.workload(
            namespace,
            kind="Deployment",
            replicas=0,
            grace=0,
            port=port,
            flags=[flag for flag in flags if not flag.startswith("--etcd-servers")],
            config=None,
            host_network=False,
        )
        deployment = await client.create(resources.DEPLOYMENTS, namespace, body)
        labels = {"pod-template-hash": "6d4cf56db6", "app.kubernetes.io/part-of": "control-plane"}
        pod = {
            "metadata": {"name": "specimen", "labels": labels},
            "spec": body["spec"]["template"]["spec"] | {"nodeName": "worker-1"},
        }
        await client.create(resources.PODS, namespace, pod)
        conditions = ("Initialized", "PodScheduled", "ContainersReady", "Ready")
        container = {"name": manifests.NAME, "ready": True, "state": {"running": {}}}
        status = {
            "phase": "Running",
            "podIP": "127.0.0.1",
            "conditions": [{"type": each, "status": "True"} for each in conditions],
            "containerStatuses": [container],
        }
        pod = await client.patch(
            resources.PODS, namespace, "specimen", {"status": status}, subresource="status"
        )
        return cls(sandbox, port, deployment, pod)

    def plane(self, namespace: str, *, rotating: bool = False) -> Iterator[Stored]:
        """With `rotating`, a third rotation's first config has been rolled out, and waits for the gate."""
        yield namespace_of(namespace)
        ring, contents = self._contents(rotating=True) if rotating else next(self._at_rest)
        self.rings[namespace], home = ring, Home(namespace, uid_of(namespace))
        encoded = keyring_format.encode(msgspec.structs.replace(ring, home=home))
        labels = MANAGED_BY | {KEYRING_LABEL: "true"}
        for resource, name, body in (
            *contents,
            _secret(
                "admin-kubeconfig",
                {"kubeconfig": self._kubeconfig.replace(b"TENANT", namespace.encode())},
                {},
            ),
            _secret(keyring_name("Deployment", manifests.NAME), {DATA_KEY: encoded}, labels),
        ):
            yield stored(resource, namespace, name, body)
        policy = policy_body(rotation={"trigger": "third" if rotating else "second", "every": "90d"})
        policy |= {} if rotating else {"status": _status(policy, namespace, ring)}
        yield stored(resources.ENCRYPTION_POLICIES, namespace, "main", policy)

    def _contents(self, *, rotating: bool) -> tuple[Keyring, list[Content]]:
        ring = _rotation(_rotation(None, "first").last, "second").last
        if rotating:
            ring = _rotation(ring, "third").stages[0].ring
        ring = msgspec.structs.replace(ring, guest=GUEST_UID, mark=MARK.id, witnessed={})
        ring = sealing.noted(ring, sealing.Found(sealed_copy(ring)))
        revision = for_rollout(ring)
        secret = f"planekeeper-config-{SLUG}-{revision.name}"
        deployment = self._carrying(revision, secret)
        pod_template = deployment["spec"]["template"]
        config = {template.CONFIG_KEY: revision.config, PLUGINS_KEY: revision.encoded_plugins}

        pod = merged(merged(self._pod, pod_template), {"spec": {"nodeName": "worker-1"}})
        return ring, [
            (resources.DEPLOYMENTS, manifests.NAME, deployment),
            *((resources.PODS, name, pod) for name in POD_NAMES),
            _secret(secret, config, MANAGED_BY | {CONFIG_LABEL: SLUG}),
        ]

    def unrelated(self, count: int) -> Iterator[Stored]:
        """`count` Pods, in workloads of three, and as many Secrets."""
        for number in range(count):
            namespace = unrelated_name(number // UNRELATED_PER_NAMESPACE)
            if number % UNRELATED_PER_NAMESPACE == 0:
                yield namespace_of(namespace)
            app, suffix = f"component-{number // 3}", f"{number // 3:010x}"
            labels = {"app": app, "app.kubernetes.io/name": app, "pod-template-hash": suffix}
            changes = {"metadata": {"labels": labels}, "spec": {"nodeName": f"worker-{number % 250}"}}
            yield stored(resources.PODS, namespace, f"{app}-{suffix}-{number:05}", merged(self._pod, changes))
            secrets, name, body = _secret(f"{app}-token-{number:05}", {"value": bytes(1024)}, {"app": app})
            yield stored(secrets, namespace, name, body)

    def _carrying(self, revision: Revision, secret: str) -> Json:
        workload = msgspec.convert(self._deployment, Workload)
        (container,) = workload.spec.template.spec.containers
        patch = template.rollout_patch(workload, container, template.Layout(), revision, secret)
        counters = dict.fromkeys(
            ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), REPLICAS
        )
        rolled_out = {"spec": {"replicas": REPLICAS}, "status": {"observedGeneration": 1, **counters}}
        return merged(merged(self._deployment, patch), rolled_out)


def sealed_copy(ring: Keyring) -> Copy:
    return sealing.wanted(ring, EscrowSpec((RECIPIENT,)), Copy(), prunes=True)


def _status(policy: Json, namespace: str, ring: Keyring) -> Json:
    """As a controller left it, so that the next one finds a fleet at rest."""
    schedule = Schedule.parse(policy["spec"]["rotation"]["every"], f"{namespace}/main")
    parsed = msgspec.convert(merged(policy, {"metadata": {"generation": 1}}), EncryptionPolicy)
    outcome = Status(ring, settled=True, next_start=schedule.start(ring.key_since, None))
    return msgspec.to_builtins(project(parsed, outcome, datetime.now(UTC)))


def _rotation(ring: Keyring | None, trigger: str) -> Forecast:
    intent = Intent(
        Owner(resources.ENCRYPTION_POLICIES.kind, "main"), key=Generated("secretbox"), trigger=trigger
    )
    return forecasts.ahead(intent, ring, datetime.now(UTC).replace(microsecond=0))


def merged(base: Json, patch: Json) -> Json:
    return base | {
        name: merged(base[name], value) if isinstance(base.get(name), dict) else value
        for name, value in patch.items()
    }


def namespace_of(name: str, labels: Json | None = None) -> Stored:
    body = {"metadata": {"labels": labels or {}}, "status": {"phase": "Active"}}
    return stored(resources.NAMESPACES, "", name, body)


def _secret(name: str, data: dict[str, bytes], labels: dict[str, str]) -> Content:
    return (resources.SECRETS, name, {"metadata": {"labels": labels}, "data": data})


def stored(resource: resources.Resource, namespace: str, name: str, body: Json) -> Stored:
    """An apiserver reads JSON from etcd as well as protobuf."""
    metadata = {
        "name": name,
        "namespace": namespace,
        "uid": uid_of(name) if resource == resources.NAMESPACES else str(uuid.uuid4()),
        "generation": 1,
        "resourceVersion": "",
        "creationTimestamp": timestamp(datetime.now(UTC)),
    }
    whole = merged(body, {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata})
    group = resource.group if "." in resource.group else ""
    key = "/".join(filter(None, ("/registry", group, resource.plural, namespace, name)))
    return key, msgspec.json.encode(whole)
