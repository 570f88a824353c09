"""The guest's namespace in the management cluster."""

import copy
import json
import time

from service.kube.errors import ApiError
from tests.chaos.world.clients import CRON_JOB
from tests.chaos.world.loop import call
from tests.chaos.world.pods import Pod, Process
from tests.walks.world import manifests, plane
from tests.walks.world.management import JOBS, POLICIES, data_of, secret
from tests.walks.world.manifests import CONFIG_FLAG, POLICY, RELOAD_FLAG

_INVALID = 422
SAFEGUARDS = ("attestation", "canary")


class Plane(plane.Plane):
    def __init__(self, management, guest, kubeconfigs):
        """`kubeconfigs` are by the name of the tenant that they reach."""
        super().__init__(management, guest.real.namespace, guest, guest.real.kind)
        self._kubeconfigs = [
            (manifests.kubeconfig(tenant), secret("admin", {"kubeconfig": content}))
            for tenant, content in kubeconfigs.items()
        ]

    def create_namespace(self):
        """The sandbox has."""

    # Its objects.

    def put(self, resource, body):
        """The walks' kubeconfigs and CronJobs are too bare for a real cluster."""
        if resource == "cronjobs.batch":
            body = body | CRON_JOB
        super().put(resource, self._real(body))

    def _real(self, body):
        return next((real for simulated, real in self._kubeconfigs if body == simulated), body)

    @property
    def has_access(self):
        given = {name: value for name, value in self.spec["apiServer"].items() if name not in SAFEGUARDS}
        right = self._real(manifests.kubeconfig(self.guest.name))
        return given == manifests.api_server(self.kind) and data_of(self.secret("admin")) == data_of(right)

    def apply_policy(self, spec):
        if self.policy:
            patch = [{"op": "replace", "path": "/spec", "value": spec}]
            try:
                self.management.patch(POLICIES, self.namespace, POLICY, patch)
            except ApiError as error:
                if error.code != _INVALID:
                    raise
                print(f"         The CRD refuses that: {error.cause}")
                return
        else:
            self.put(POLICIES, {"metadata": {"name": POLICY}, "spec": spec})
        self.spec = spec

    def copies(self):
        def is_ours(metadata):
            managers = {each["manager"] for each in metadata.get("managedFields", ())}
            return "planekeeper" in managers or metadata["name"].startswith("planekeeper-")

        def content(each):
            return b" ".join([*data_of(each).values(), *_applied_data(each)])

        return {name: content(each) for name, each in self.secrets.items() if is_ours(each["metadata"])}

    # What Kubernetes does, and the sandbox does not.

    def run_jobs(self):
        endings = ("FailureTarget", "Failed") if self.failing_jobs else ("SuccessCriteriaMet", "Complete")
        for name, job in self.management.all(JOBS, self.namespace).items():
            if not job["status"]:
                now = job["metadata"]["creationTimestamp"]
                status = {
                    "startTime": now,
                    "conditions": [{"type": each, "status": "True"} for each in endings],
                }
                status |= {"failed": 1} if self.failing_jobs else {"completionTime": now, "succeeded": 1}
                self.management.patch(JOBS, self.namespace, name, {"status": status}, "status")

    def follow_pods(self):
        real, known = self.guest.real, {pod.real: pod for pod in self.pods}
        pods, servers = call(lambda: (real.pods(), {each.pod: each for each in real.processes()}))
        self.pods = [known.get(each) or Pod(each, real, self.management) for each in pods]
        for pod in self.pods:
            server = servers.get(pod.real)
            if not (pod.process and pod.process.server is server):
                pod.process = server and Process(pod, server)
            if pod.release_at and time.monotonic() > pod.release_at:
                call(pod.real.release)


def _applied_data(body):
    applied = body["metadata"].get("annotations", {}).get(plane.LAST_APPLIED, "{}")
    return data_of(json.loads(applied)).values()


def with_config(workload, config_secret, *, reloads):
    """A copy of a workload that has no config, with this one mounted."""
    workload = copy.deepcopy(workload)
    pod = workload["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "config", "secret": {"secretName": config_secret}})
    pod["containers"][0]["volumeMounts"].append({"name": "config", "mountPath": "/config"})
    pod["containers"][0]["args"] += [f"{CONFIG_FLAG}/config/config.yaml", *[RELOAD_FLAG] * reloads]
    return workload
