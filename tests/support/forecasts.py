"""The state machine's own forecasts, for a workload that is nowhere."""

from service.api.meta import ManagedMetadata, Selector
from service.api.workloads import Workload, WorkloadSpec
from service.keys.revision import NO_CONFIG, FoundConfig, for_rollout
from service.operations.preflight.forecast import forecast
from service.rotation.facts import Facts, Intervals, Memory, Now, OwnerRequest
from service.rotation.judge import judge
from service.workloads.delivery import Delivery
from service.workloads.replicas import Replicas

_WORKLOAD = Workload(ManagedMetadata("it"), "Deployment", WorkloadSpec(Selector(), replicas=2))


class _InPlace(Delivery):
    deliver = confirm = None

    def __init__(self, ring, render):
        self._render, self._revision = render, ring and render(ring)
        self.configs = [FoundConfig(self._revision.config_hash, ring.providers()) if ring else NO_CONFIG]
        self.config_hash = self.configs[0].hash

    def render(self, ring):
        return self._render(ring)

    def carries(self, revision):
        return revision == self._revision


def ahead(intent, ring, now, render=for_rollout, answers=None):
    """From `ring`, whose config has been delivered."""
    replicas, delivery = Replicas(_WORKLOAD, {"name": "it"}, []), _InPlace(ring, render)
    facts = Facts(
        OwnerRequest(), Intervals(), Memory(), Now(now, 0), ring=ring, replicas=replicas, answers=answers
    )
    return forecast(intent, judge(facts, replicas, delivery, intent))
