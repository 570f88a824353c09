"""A control plane of static pods, with the shipped agent's decisions on each node.

Its keyring lies in the management cluster like any other, and not in the etcd that it encrypts.
"""

import yaml

from service.agent.agent import Agent
from service.api.meta import ManagedMetadata, Secret
from service.workloads.hosts import ORDER_SECRET, REPORTS_SECRET, Order, Report
from tests.oracle import configs
from tests.walks.world.apiserver import Apiserver
from tests.walks.world.management import data_of, secret
from tests.walks.world.manifests import CONFIG_FLAG, HOST_FOLDER, HOST_PATH, NAME, RELOAD_FLAG
from tests.walks.world.plane import Plane
from tests.walks.world.pods import MISSING

FLAGS = (CONFIG_FLAG + HOST_PATH, RELOAD_FLAG)
MIRROR = "kubernetes.io/config.mirror"
BY_KUBEADM = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"


class HostFile:
    def __init__(self, etcd, content):
        self._etcd, self.past = etcd, []
        self.write(content)

    def write(self, content):
        self.content, self.stamp = content, f"stamp-{self._etcd.number()}"
        self.past += [content] if content else []

    def look(self):
        return Report(HOST_PATH, self.stamp, self.content)

    def replace(self, stamp, content):
        if stamp != self.stamp:
            return None
        self.write(content)
        return self.look()


class Node:
    """It stands where a `Pod` does in other planes. It is a ghost once its Node object has gone."""

    def __init__(self, plane, number, content):
        self.plane, self.hostname, self.address = plane, f"cp-{number}", f"192.0.2.{number}"
        self.name, self.file = f"{NAME}-{self.hostname}", HostFile(plane.guest.etcd, content)
        self.process, self.ghost, self.is_on = None, False, True
        self.flags = FLAGS
        self.elsewhere = None  # the config, if its manifest mounts another folder than the agent's
        self.start_agent()
        metadata = {"name": self.hostname, "labels": {"node-role.kubernetes.io/control-plane": ""}}
        status = {
            "addresses": [{"type": "InternalIP", "address": self.address}],
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        plane.management.put("nodes", "", {"metadata": metadata, "status": status})
        self.delete()

    @property
    def mounted(self):
        if not self.flags:
            return None
        content = self.elsewhere or self.file.content or MISSING
        try:
            configs.sections(content)
        except yaml.YAMLError:
            return MISSING  # no apiserver starts with it, and one that runs keeps what it has
        return content

    @property
    def ready(self):
        return bool(self.process and self.process.ready)

    def start_agent(self):
        self.agent = Agent(self.hostname, self.file, self.address, 8081)

    def rewire(self, flags=FLAGS, elsewhere=None):
        """Someone edits its manifest."""
        self.flags, self.elsewhere = flags, elsewhere
        self.stop()
        self.delete()

    def switch_off(self):
        """Its mirror goes on saying that it is Ready."""
        self.is_on, self.agent = False, None
        self.stop()

    def switch_on(self):
        self.is_on = True
        self.start_agent()

    def advance(self):
        process = self.process
        if self._run_agent():
            return True
        if self.mounted == MISSING or not self.is_on:
            return False
        if not process:
            self.process = Apiserver(self.plane.guest, self.hostname, self.mounted, self.flags, ())
            self.plane.guest.processes.append(self.process)
            self.renew_lease()
            return True
        if process.config != self.mounted and process.reload(self.mounted):
            return True
        synced = process.synced
        process.fill_cache()
        return process.synced != synced

    def _run_agent(self):
        reports = self.plane.secret(REPORTS_SECRET)
        if self.ghost or not (self.agent and reports):
            return False
        order = Order.of(Secret(ManagedMetadata(ORDER_SECRET), data_of(self.plane.secret(ORDER_SECRET))))
        last = Report.decode(data_of(reports).get(self.hostname, b""))
        if (report := self.agent.carry_out(order, last)) == last:
            return False
        data = secret(REPORTS_SECRET, {self.hostname: report.encode()})["data"]
        self.plane.management.patch("secrets", self.plane.namespace, REPORTS_SECRET, {"data": data})
        return True

    def renew_lease(self):
        self.plane.guest.etcd.leases[self.hostname] = self.plane.guest.clock.monotonic()

    def stop(self):
        if self.process:
            self.plane.guest.processes.remove(self.process)
            self.process = None
        if self.ghost:
            self.plane.pods.remove(self)

    def delete(self):
        """The mirror comes back with another uid, and the process is left alone."""
        container = {
            "name": NAME,
            "command": [NAME, *self.flags],
            "volumeMounts": [{"name": "c", "mountPath": HOST_FOLDER}],
        }
        spec = {
            "nodeName": self.hostname,
            "hostNetwork": True,
            "containers": [container],
            "volumes": [{"name": "c", "hostPath": {"path": "/elsewhere" if self.elsewhere else HOST_FOLDER}}],
        }
        metadata = {
            "name": self.name,
            "labels": {"component": NAME},
            "annotations": {MIRROR: "x", BY_KUBEADM: f"{self.address}:6443"},
        }
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self.plane.delete("pods", self.name)
        self.plane.put("pods", {"metadata": metadata, "spec": spec, "status": status})

    def force_delete(self, *, node_deleted):
        if not node_deleted:
            self.delete()
        elif len(self.plane.listed) > 1:
            self.plane.management.delete("nodes", "", self.hostname)
            self.plane.delete("pods", self.name)
            self.ghost = True
            if not self.process:
                self.stop()


class StaticPlane(Plane):
    is_installed = True
    workload = None
    _joined = 0

    @property
    def replicas(self):
        return len(self.listed)

    @property
    def has_agents(self):
        return all(node.agent for node in self.listed)

    @property
    def delivered(self):
        return data_of(self.secret(ORDER_SECRET)).get("config.yaml", MISSING)

    def install(self, replicas, config):
        self.put("secrets", secret(REPORTS_SECRET, {}))
        for _ in range(replicas):
            self.join(config)

    def join(self, content):
        self._joined += 1
        self.pods.append(Node(self, self._joined, content))
        return self.pods[-1]

    def upcoming(self):
        return [config for config in dict.fromkeys(node.mounted for node in self.pods) if config != MISSING]

    def roll(self):
        return False
