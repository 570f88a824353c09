"""A HostedControlPlane that Planekeeper manages, with HyperShift's operators stopped.

Steps and the person speak of a policy. So this plane writes what it can express of a policy's spec to its
HostedControlPlane, and shows that object's status and Events as a policy's status.
"""

import hashlib
import json
import re

from tests.oracle import configs, hypershift
from tests.walks.world import manifests
from tests.walks.world.kms import NO_PLUGIN, SOCKETS
from tests.walks.world.management import HOSTED, POLICIES, data_of, secret
from tests.walks.world.manifests import MIRROR, POLICY
from tests.walks.world.plane import Plane
from tests.walks.world.pods import Pod

_KUBECONFIG = "service-network-admin-kubeconfig"
_KEYS_BY_HASH = {}  # of every plane, as a clone may name a key that its original has overwritten
_PHASES = {
    "ReadOnlyRolloutInProgress": "ReadOnlyDeploy",
    "WritePromotionInProgress": "WritePromote",
    "ReEncryptionInProgress": "Migrating",
    "ReEncryptionCompleted": "Idle",
}
_APPROVABLE = (
    "WrongCluster",
    "KeyringMoved",
    "GuestClaimed",
)  # by `planekeeper approve`, as are vanished pods
_CLOUD_KEYS = {
    "a": {"arn": "arn:a"},
    "b": {"arn": "arn:b"},
    "c": {"keyVaultName": "vault", "keyName": "c", "keyVersion": "1"},
}
KEYS = {
    **{name: {"secretRef": {"name": name, "cipher": "aescbc"}} for name in ("key-1", "key-2")},
    **{
        name: {"kms": {"name": hypershift.kms_name(key), "endpoint": f"unix:///{name}.sock"}}
        for name, key in _CLOUD_KEYS.items()
    },
}


class HostedPod(Pod):
    def advance(self):
        """An ordinary container gets SIGTERM with the apiserver, which serves on for a while."""
        ordinary = _sockets(self.template["spec"]["containers"]).values()
        if self.terminating and self.process and not self.process.lost_plugins and ordinary:
            self.process.lost_plugins = set(ordinary)
            return True
        return super().advance()


class HostedPlane(Plane):
    is_hosted = True
    pod_class = HostedPod

    def __init__(self, *arguments):
        self.extras = {}  # what no policy has a field for: a "backupKey", a "mode" and "pausedUntil"
        self.events = []  # the blockers of the latest reconcile
        self._warning = []
        self._shown = (None, None)
        super().__init__(*arguments)

    def install(self, replicas, *, encrypted):
        """As HyperShift leaves it."""
        self.manifest = manifests.workload(self.kind, replicas, MIRROR if encrypted else None, reloads=False)
        pod = self.manifest["spec"]["template"]["spec"]
        pod["volumes"] = [*pod.get("volumes", ()), {"name": "localhost-kubeconfig", "emptyDir": {}}]
        if encrypted:
            self.put("secrets", secret(MIRROR, {"config.yaml": manifests.own_config(manifests.HOSTED_KEY)}))
        self.apply_workload(self.manifest)

    def furnish(self):
        self.put("secrets", secret("key-0", {"key": manifests.HOSTED_KEY.secret}))
        self.put("secrets", manifests.own_key("key-2", self.guest.name))
        self.put("secrets", secret("kms-creds", {"credentials": b"made up"}))
        self.put("secrets", secret("azure-kms-config", {"cloud.conf": b"{}"}))

    def put(self, resource, body):
        if resource == "secrets" and (key := data_of(body).get("key")):
            _KEYS_BY_HASH[hashlib.sha256(key).hexdigest()] = key
        if (resource, body["metadata"]["name"]) == ("secrets", "admin"):
            super().put(resource, body | {"metadata": {"name": _KUBECONFIG}})
        return super().put(resource, body)

    def delete(self, resource, name):
        super().delete(HOSTED if resource == POLICIES else resource, name)

    # The spec.

    def apply_policy(self, spec):
        canary = spec["apiServer"].get("canary")
        self.spec = {
            "apiServer": manifests.api_server(self.kind) | ({"canary": canary} if canary else {}),
            "delivery": manifests.delivery(self.kind, reloads=False),
            "key": _nearest_key(spec),
            "previousKeysLimit": 0,
        } | {name: spec[name] for name in ("paused", "escrow") if spec.get(name)}
        escrow = spec.get("escrow", {})
        self.guest.safeguarded &= canary != "Disabled"
        old = self._object or {"kind": "HostedControlPlane", "metadata": {"name": POLICY}}
        metadata = old["metadata"] | {
            "labels": {"planekeeper.io/mode": self.extras.get("mode", "manage")},
            "annotations": old["metadata"].get("annotations", {})
            | {
                "planekeeper.io/canary": canary or "Auto",
                "planekeeper.io/escrow": escrow.get("mode", "Auto"),
                "planekeeper.io/escrow-recipients": ",".join(escrow.get("recipients", ())),
            },
        }
        wanted = {
            "secretEncryption": _encryption(self.spec["key"], self.extras.get("backupKey")),
            "pausedUntil": "true" if spec.get("paused") else self.extras.get("pausedUntil", ""),
        }
        self.put(HOSTED, old | {"metadata": metadata, "spec": wanted})

    # The status.

    @property
    def _object(self):
        return self.management.get(HOSTED, self.namespace, POLICY)

    @property
    def policy(self):
        body = self._object
        if not body or self.extras.get("mode", "manage") != "manage":
            return None
        version = (body["metadata"]["resourceVersion"], self.events, self.secret(self.keyring_name))
        if version != self._shown[0]:
            self._shown = (version, body | {"status": self._status(body.get("status", {}))})
        return self._shown[1]

    def _status(self, status):
        reason = next((each["reason"] for each in status.get("conditions", ())), "")
        return hypershift.as_a_policy_status(status, _KEYS_BY_HASH) | {
            "phase": _PHASES.get(reason),
            "blockers": self.events,
            "vanishedPods": json.loads(self.keyring or "{}").get("vanished", ()),
        }

    def hear(self, outcome):
        """Where no blocker says why the condition is Unknown, the last Warning does."""
        self._warning = [each for each in outcome.notices if each.warning][-1:] or self._warning
        self.events = [
            {"reason": each.reason.value, "message": each.message}
            | ({"approval": each.approval} if each.approval and each.reason.value in _APPROVABLE else {})
            for each in outcome.blockers
        ]
        if outcome.ready is None and not self.events:
            self.events = [{"reason": str(each.reason), "message": each.message} for each in self._warning]

    # Its pods.

    def excuse_the_mirror(self):
        """A reconcile under way may yet update it, under a template that a person has just put there."""
        template = self.workload and self.workload["spec"]["template"]
        if template and (manifests.config_file(template) or [None])[0] == MIRROR:
            self.guest.oracle.excuse(self.meddled_at, configs=[self.delivered])

    def config_for(self, template):
        """With the world's socket for each key, as a pod's own sockets go by role and its sidecars decide."""
        config, spec = super().config_for(template), template["spec"]
        if not (config and any(each.endpoint for each in configs.every_provider(config))):
            return config
        sockets = _sockets([*spec["containers"], *spec.get("initContainers", ())])
        text = re.sub(r"unix://([\w/.]+)", lambda found: sockets.get(found[1], NO_PLUGIN), config.decode())
        self.guest.on_disk[text.encode()] = config
        return text.encode()


def _sockets(containers):
    """By the path that a sidecar listens at, the world's socket for its key."""
    found = {}
    for container in containers:
        flags = dict(each.partition("=")[::2] for each in container.get("args", ()))
        if path := flags.get("--listen") or flags.get("--listen-addr"):
            key = flags.get("--key-name") or flags["--key"].removeprefix("arn:")
            found[path.removeprefix("unix://")] = f"unix:///{key}.sock"
    return found


def _nearest_key(spec):
    """A trigger picks any other key."""
    if trigger := spec.get("rotation", {}).get("trigger"):
        others = [key for key in KEYS.values() if key != spec["key"]]
        return others[sum(trigger.encode()) % len(others)]
    if spec["key"] in KEYS.values():
        return spec["key"]
    return KEYS[SOCKETS.get(spec["key"].get("kms", {}).get("endpoint"), "key-1")]


def _encryption(key, backup):
    """A backup key has to be of the active one's provider."""
    if "secretRef" in key:
        keys = {"activeKey": {"name": key["secretRef"]["name"]}}
        keys |= {"backupKey": {"name": backup}} if backup and backup not in _CLOUD_KEYS else {}
        return {"type": "aescbc", "aescbc": keys}
    active, other = _CLOUD_KEYS[SOCKETS[key["kms"]["endpoint"]]], _CLOUD_KEYS.get(backup, {})
    keys = {"activeKey": active} | ({"backupKey": other} if other.keys() == active.keys() else {})
    if "arn" in active:
        return {"type": "kms", "kms": {"provider": "AWS", "aws": keys | {"region": "us-east-1"}}}
    return {"type": "kms", "kms": {"provider": "Azure", "azure": keys}}
