"""When a KMS plugin counts as dead, so that new settings apply untried."""

from types import SimpleNamespace

import msgspec
import pytest

from service.api.workloads import Pod
from service.rotation import health
from service.workloads.attestation import Attestation
from tests.rotation.test_plugins import with_sidecar
from tests.rotation.test_recovery import through

RING = through(with_sidecar()).ring
RUNNING, CRASHING = {"ready": True, "state": {"running": {}}}, {"state": {"waiting": {"reason": "Error"}}}


@pytest.mark.parametrize(
    ("sidecar", "answer", "is_dead"),
    [
        (RUNNING, Attestation(unhealthy={"a": "denied"}), True),
        (CRASHING, None, True),
        (RUNNING, None, False),  # the apiserver is down for a reason of its own
        ({"state": {"waiting": {"reason": "PodInitializing"}}}, None, False),
        (RUNNING, Attestation(unhealthy={"a~canary": "the settings on trial"}), False),
        (RUNNING, Attestation(reload_failed=True), False),
    ],
)
def test_a_plugin_is_dead_only_on_evidence_about_itself(sidecar, answer, is_dead):
    status = {"initContainerStatuses": [{"name": "kms"} | sidecar]}
    pod = msgspec.convert({"metadata": {"name": "pod", "uid": "1"}, "spec": {}, "status": status}, Pod)
    workload = SimpleNamespace(metadata=SimpleNamespace(generation=1))
    view = SimpleNamespace(
        snapshot=SimpleNamespace(ring=RING, answers=True),
        evidence=SimpleNamespace(answers={"pod": answer} if answer else {}, active=[pod], workload=workload),
        verdict=SimpleNamespace(key_ids={}),
        proven={"1"},
        carried=True,
        readings={},
    )
    assert bool(health.of_plugins(view, [pod]).dead) == is_dead
