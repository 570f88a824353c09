"""When a guest is due for a check, and what it is asked."""

from collections.abc import Sequence
from dataclasses import dataclass

from service.api.workloads import Pod
from service.census import coverage, witness
from service.keys import canary, plugins
from service.keys.key import Key
from service.keys.keyring import Keyring, Phase
from service.rotation import gate, pacing
from service.rotation.actions import AskPods, ReadAll
from service.rotation.intent import Intent
from service.rotation.memory import Memory
from service.rotation.snapshot import Request
from service.rotation.view import View
from service.workloads.delivery import Delivery, Mode


def state(request: Request, pods: Sequence[Pod], delivery: Delivery, ring: Keyring | None) -> str:
    """A digest of what a check is about."""
    processes = sorted((witness.process(pod), pod.ready) for pod in pods if not pod.status.finished)
    keys = ring and (ring.serial, ring.phase, ring.swept_at, ring.settled)
    return canary.digest(request.generation, processes, delivery.config_hash, keys)


@dataclass(frozen=True, slots=True)
class Asking:
    view: View
    intent: Intent
    container: str
    memory: Memory
    clock: float

    @property
    def ring(self) -> Keyring | None:
        return self.view.snapshot.ring

    @property
    def may_open(self) -> bool:
        return not gate.judge_objects(self.view.evidence)

    @property
    def is_around_a_sweep(self) -> bool:
        return self.ring is not None and self.ring.phase not in (Phase.READ_ONLY_DEPLOY, Phase.WRITE_PROMOTE)

    @property
    def long_unready(self) -> list[Pod]:
        uids = {uid for uid, since in self.memory.unready if self.clock - since >= pacing.START_UP_SECONDS}
        return [pod for pod in self.view.evidence.pods if pod.metadata.uid in uids]

    @property
    def check_is_due(self) -> bool:
        """A restore of etcd restarts every apiserver, so new ones are checked as soon as they are Ready."""
        view = self.view
        if self.ring is None or self.clock >= (self.memory.next_check or 0):
            return self.ring is not None
        now = state(view.snapshot.request, view.evidence.pods, view.delivery, self.ring)
        return view.at_rest and self.memory.checked != now and self.may_open

    def pods(self, *, thorough: bool, decrypts: bool = False, sweeping: bool = False) -> AskPods:
        ring, view, request, may_open = self.ring, self.view, self.view.snapshot.request, self.may_open
        running = [pod for pod in view.evidence.active if pod.status.pod_ip and pod.runs(self.container)]
        uses_canary = request.canary != "Disabled"
        writes = uses_canary and not (request.previewing or request.paused) and ring is not None
        sweeps_next = bool(ring and ring.phase is Phase.MIGRATING and ring.sweep_owed and not sweeping)
        discovers = thorough and may_open and (sweeps_next or self.check_is_due)
        return AskPods(
            running if request.attest and (may_open or thorough) else [],
            gate=may_open,
            thorough=thorough,
            version=thorough and not request.attest,
            kms_health=(may_open or thorough) and self._health_matters(),
            resources=[
                *((self.intent.resources or ()) if decrypts else ()),
                *(coverage.switchable(ring) if ring and discovers else ()),
            ],
            wake=discovers and view.at_rest,
            whereabouts=may_open or thorough,
            canary=uses_canary,
            mark=uses_canary,
            serial=writes and bool(ring and ring.names_serial) and view.delivery.mode is Mode.RELOAD,
            write=writes and may_open and self.is_around_a_sweep and bool(view.evidence.expected.secrets_kms),
        )

    def suspects(self) -> ReadAll | None:
        """For the pods that may be unable to read something. One with no config counts nothing."""
        ring, view, memory = self.ring, self.view, self.memory
        stale = ring and view.at_rest and view.witnessed.since(ring) and self.check_is_due
        uncounted = ring and view.at_rest and not witness.sees_all(ring)
        pods = [
            pod
            for pod, answer in view.counted
            if stale
            or memory.unreadable
            or pod in self.long_unready
            or (
                (answer.failed_reads or not answer.reads or uncounted)
                and (witness.process(pod), answer.failed_reads) not in memory.read_all
            )
        ]
        configured = (pattern for each in view.delivery.configs for pattern in each.providers)
        patterns = list(dict.fromkeys(ring.resources if ring else configured)) or ["secrets"]
        return ReadAll(pods, patterns) if pods else None

    def _health_matters(self) -> bool:
        """A dead plugin makes the answer slow, and one that only reads may be on its way out."""
        ring, view, wish = self.ring, self.view, self.intent.key
        redirected = ring and isinstance(wish, Key) and plugins.redirected(ring, wish)
        if view.evidence.expected.kms_names or redirected:
            return True
        keys = (key for each in view.delivery.configs for keys in each.providers.values() for key in keys)
        return any(key.kms for key in keys) and bool(self.long_unready or not view.carried)
