"""What etcd holds for a control plane that has been rotated twice, and for its neighbours.

The pods have no processes. Keyrings, configs and templates come from the controller's own pure code.
"""

import uuid
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from service.api.meta import MANAGED_BY, Json, timestamp
from service.api.workloads import Workload
from service.kube import resources
from service.reconcilers.encryption.store import DATA_KEY, KEYRING_LABEL, keyring_name
from service.rotation import keyring, template
from service.rotation.adoption import NO_CONFIG, FoundConfig
from service.rotation.delivery.rollout import CONFIG_LABEL, PLUGINS_KEY
from service.rotation.gate import Verdict
from service.rotation.intent import Intent
from service.rotation.keyring import Owner, workload_slug
from service.rotation.keys import Generated
from service.rotation.machine import Observed, Step, decide
from service.rotation.revision import Revision, for_rollout
from service.sandbox import Sandbox, manifests
from tests.support.rotation import policy_body

REPLICAS = 3
_UNRELATED_PER_NAMESPACE = 20
_SLUG = workload_slug("Deployment", manifests.NAME)

Stored = tuple[str, bytes]


class Planes:
    """Every address in them is `port` on loopback."""

    def __init__(self, sandbox: Sandbox, port: int, deployment: Json, pod: Json) -> None:
        self._sandbox, self._port, self._deployment, self._pod = sandbox, port, deployment, pod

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
        step = _rotated(_rotated(None, "first"), "second")
        if rotating:
            step = _step(step, "third")
        revision, secret = step.revision, f"planekeeper-config-{_SLUG}-{step.revision.name}"
        deployment = self._carrying(revision, secret)
        pod_template = deployment["spec"]["template"]
        kubeconfig = self._sandbox.authority.kubeconfig(f"https://127.0.0.1:{self._port}")
        config = {template.CONFIG_KEY: revision.config, PLUGINS_KEY: revision.encoded_plugins}

        yield _namespace(namespace)
        yield _stored(resources.DEPLOYMENTS, namespace, manifests.NAME, deployment)
        pod = _merged(_merged(self._pod, pod_template), {"spec": {"nodeName": "worker-1"}})
        for number in range(REPLICAS):
            yield _stored(resources.PODS, namespace, f"{manifests.NAME}-6d4cf56db6-{number:05}", pod)
        yield _secret(namespace, "admin-kubeconfig", {"kubeconfig": kubeconfig}, {})
        yield _secret(namespace, secret, config, MANAGED_BY | {CONFIG_LABEL: _SLUG})
        yield _secret(
            namespace,
            keyring_name("Deployment", manifests.NAME),
            {DATA_KEY: keyring.encode(step.ring)},
            MANAGED_BY | {KEYRING_LABEL: "true"},
        )
        policy = policy_body(rotation={"trigger": "third" if rotating else "second", "every": "90d"})
        yield _stored(resources.ENCRYPTION_POLICIES, namespace, "main", policy)

    def unrelated(self, count: int) -> Iterator[Stored]:
        """`count` Pods, in workloads of three, and as many Secrets."""
        for number in range(count):
            namespace = f"unrelated-{number // _UNRELATED_PER_NAMESPACE:05}"
            if number % _UNRELATED_PER_NAMESPACE == 0:
                yield _namespace(namespace)
            app, suffix = f"component-{number // 3}", f"{number // 3:010x}"
            labels = {"app": app, "app.kubernetes.io/name": app, "pod-template-hash": suffix}
            changes = {"metadata": {"labels": labels}, "spec": {"nodeName": f"worker-{number % 250}"}}
            yield _stored(
                resources.PODS, namespace, f"{app}-{suffix}-{number:05}", _merged(self._pod, changes)
            )
            yield _secret(namespace, f"{app}-token-{number:05}", {"value": bytes(1024)}, {"app": app})

    def _carrying(self, revision: Revision, secret: str) -> Json:
        workload = msgspec.convert(self._deployment, Workload)
        (container,) = workload.spec.template.spec.containers
        patch = template.rollout_patch(workload, container, template.Layout(), revision, secret)
        counters = dict.fromkeys(
            ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), REPLICAS
        )
        rolled_out = {"spec": {"replicas": REPLICAS}, "status": {"observedGeneration": 1, **counters}}
        return _merged(_merged(self._deployment, patch), rolled_out)


def _rotated(step: Step | None, trigger: str) -> Step:
    while not (step := _step(step, trigger)).settled:
        pass
    return step


def _step(last: Step | None, trigger: str) -> Step:
    """The next one, where every gate opens and every sweep is whole."""
    found = FoundConfig(last.revision.config_hash, last.ring.providers()) if last else NO_CONFIG
    seen = Observed(
        now=datetime.now(UTC).replace(microsecond=0),
        configs=[found],
        carries=lambda revision: revision.config_hash == found.hash,
        verdict=Verdict(open=True, config_hash=found.hash),
        swept=True,
    )
    intent = Intent(
        Owner(resources.ENCRYPTION_POLICIES.kind, "main"), Generated("secretbox"), trigger=trigger
    )
    return decide(intent, last.ring if last else None, seen, for_rollout)


def _merged(base: Json, patch: Json) -> Json:
    return base | {
        name: _merged(base[name], value) if isinstance(base.get(name), dict) else value
        for name, value in patch.items()
    }


def _namespace(name: str) -> Stored:
    return _stored(resources.NAMESPACES, "", name, {"status": {"phase": "Active"}})


def _secret(namespace: str, name: str, data: dict[str, bytes], labels: dict[str, str]) -> Stored:
    return _stored(resources.SECRETS, namespace, name, {"metadata": {"labels": labels}, "data": data})


def _stored(resource: resources.Resource, namespace: str, name: str, body: Json) -> Stored:
    """An apiserver reads JSON from etcd as well as protobuf."""
    metadata = {
        "name": name,
        "namespace": namespace,
        "uid": str(uuid.uuid4()),
        "generation": 1,
        "resourceVersion": "",
        "creationTimestamp": timestamp(datetime.now(UTC)),
    }
    whole = _merged(body, {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata})
    group = resource.group if "." in resource.group else ""
    key = "/".join(filter(None, ("/registry", group, resource.plural, namespace, name)))
    return key, msgspec.json.encode(whole)
