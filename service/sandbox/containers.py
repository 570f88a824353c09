"""One container of a pod, with the state that a kubelet would report for it."""

import secrets
from datetime import UTC, datetime

from service.sandbox.processes import Process
from service.sandbox.volumes import Json


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Container:
    def __init__(self, spec: Json, *, init: bool, reason: str) -> None:
        self.spec = spec
        self.name: str = spec["name"]
        self.init = init
        self.runs_once = init and spec.get("restartPolicy") != "Always"
        self.process: Process | None = None
        self.ready = False
        self.stay_down = False
        self.starts = 0
        self._id: str | None = None
        self._state: Json = {"waiting": {"reason": reason}}
        self._last_state: Json = {}

    @property
    def running(self) -> bool:
        return "running" in self._state

    @property
    def exit_code(self) -> int | None:
        code: int | None = self._state.get("terminated", {}).get("exitCode")
        return code

    def set_waiting(self, reason: str, message: str = "") -> None:
        self._enter({"waiting": {"reason": reason, "message": message}})

    def set_running(self) -> None:
        self.starts += 1
        self._id = f"sandbox://{secrets.token_hex(32)}"
        self._enter({"running": {"startedAt": now()}})

    def set_terminated(self, code: int, message: str = "") -> None:
        state = {
            "exitCode": code,
            "reason": "Error" if code else "Completed",
            "message": message,
            "startedAt": self._state.get("running", {}).get("startedAt"),
            "finishedAt": now(),
            "containerID": self._id,
        }
        self._state = {"terminated": state}
        self.ready = self.runs_once and code == 0

    def status(self) -> Json:
        return {
            "name": self.name,
            "image": self.spec["image"],
            "imageID": "",
            "containerID": self._id,
            "ready": self.ready,
            "started": self.running,
            "restartCount": max(self.starts - 1, 0),
            "state": self._state,
            "lastState": self._last_state,
        }

    def _enter(self, state: Json) -> None:
        if "terminated" in self._state:
            self._last_state = self._state
        self._state = state


class StatusReport:
    """Builds a pod's status, remembering when each condition last changed."""

    def __init__(self, containers: list[Container], address: str) -> None:
        self._containers = containers
        self._address = address
        self._started = now()
        self._conditions: dict[str, Json] = {}

    def build(self, *, finished: bool) -> Json:
        main = [container for container in self._containers if not container.init]
        init = [container for container in self._containers if container.init]
        if finished:
            phase = "Succeeded" if all(container.exit_code == 0 for container in main) else "Failed"
        else:
            phase = "Running" if all(container.starts for container in main) else "Pending"
        ready = all(container.ready for container in self._containers)
        for kind, holds in (
            ("PodScheduled", True),
            ("Initialized", all(container.starts for container in init)),
            ("ContainersReady", ready),
            ("Ready", ready),
        ):
            if self._conditions.get(kind, {}).get("status") != str(holds):
                self._conditions[kind] = {"type": kind, "status": str(holds), "lastTransitionTime": now()}
        return {
            "phase": phase,
            "podIP": self._address,
            "podIPs": [{"ip": self._address}],
            "hostIP": self._address,
            "hostIPs": [{"ip": self._address}],
            "startTime": self._started,
            "conditions": list(self._conditions.values()),
            "containerStatuses": [container.status() for container in main],
            "initContainerStatuses": [container.status() for container in init],
        }
