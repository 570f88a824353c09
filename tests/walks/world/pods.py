"""A pod, as its kubelet runs it."""

from tests.walks.world import manifests
from tests.walks.world.apiserver import Apiserver
from tests.walks.world.manifests import NAME

MISSING = b""  # a config whose Secret is not there


class Pod:
    def __init__(self, plane, name, template, revision):
        self.plane, self.name, self.template, self.revision = plane, name, template, revision
        self.process = self._reported = None
        self.mounted = MISSING
        self.restarts = 0
        self.ghost = False
        metadata = template["metadata"] | {"name": name}
        metadata["labels"] = metadata["labels"] | {"controller-revision-hash": revision}
        body = {"metadata": metadata, "spec": template["spec"] | {"nodeName": "node"}}
        self.uid = plane.management.put("pods", plane.namespace, body)["metadata"]["uid"]
        self.address = f"{self.uid}.pod"
        self._report()

    @property
    def body(self):
        return None if self.ghost else self.plane.management.get("pods", self.plane.namespace, self.name)

    @property
    def spec(self):
        return self.template["spec"]

    @property
    def terminating(self):
        return not self.ghost and "deletionTimestamp" in self.body["metadata"]

    @property
    def ready(self):
        return bool(self._reported and self._reported[1])

    def advance(self):
        """One thing that it does by itself. Returns whether there was any."""
        process, delivered = self.process, self.plane.config_for(self.template)
        if self.terminating:
            self._exit()
            return True
        if not self.ghost and delivered not in (MISSING, self.mounted):
            self.mounted = delivered
            return True
        if not process:
            return self.mounted != MISSING and self._start()
        if process.reloads and process.config != self.mounted and process.reload(self.mounted):
            return True
        process.fill_cache()
        return self._report()

    def _start(self):
        self.process = Apiserver(
            self.plane.guest, self.name, self.mounted, manifests.flags(self.template), self.plane.inherited
        )
        self.plane.guest.processes.append(self.process)
        self.renew_lease()
        self._report()
        return True

    def renew_lease(self):
        self.plane.guest.etcd.leases[self.name] = self.plane.guest.clock.monotonic()

    def stop(self):
        """Its container is started again, unless it has no pod."""
        if self.process:
            self.plane.guest.processes.remove(self.process)
            self.process, self.restarts = None, self.restarts + 1
        if self.ghost:
            self.plane.pods.remove(self)
        else:
            self._report()

    def delete(self):
        self.plane.management.terminate(self.plane.namespace, self.name)

    def force_delete(self, *, node_deleted):
        """The pod garbage collector calls it Failed, and leaves the rest of its status as it was."""
        collected = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
        failed = {"phase": "Failed", "conditions": [*self.body["status"]["conditions"], collected]}
        self._vanish(failed if node_deleted else {})

    def _exit(self):
        containers = [{"name": NAME, "state": {"terminated": {}}}]
        self._vanish({"phase": "Succeeded", "conditions": [], "containerStatuses": containers})
        if self.process:
            self.stop()

    def _vanish(self, last_status):
        """Its process, if it has one, runs on."""
        management, namespace = self.plane.management, self.plane.namespace
        management.put("pods", namespace, self.body | {"status": self.body["status"] | last_status})
        management.delete("pods", namespace, self.name)
        self.ghost = True
        if not self.process:
            self.stop()

    def _report(self):
        running, ready = bool(self.process), bool(self.process and self.process.ready)
        if self.ghost or self._reported == (running, ready, self.restarts):
            return False
        self._reported = (running, ready, self.restarts)
        state = {"running" if running else "waiting": {}}
        status = {
            "phase": "Running" if running or self.restarts else "Pending",
            "podIP": self.address,
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [
                {"name": NAME, "ready": ready, "restartCount": self.restarts, "state": state}
            ],
        }
        self.plane.management.put("pods", self.plane.namespace, self.body | {"status": status})
        return True
