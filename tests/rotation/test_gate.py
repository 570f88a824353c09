import hashlib
from dataclasses import replace

import msgspec
import pytest

from service.api.meta import Selector
from service.api.policy import Vanished
from service.api.workloads import Pod, Workload
from service.rotation.gate import Evidence, Expectation, judge
from service.rotation.ghosts import Departures, IdentityLease
from service.workloads import attestation, versions
from service.workloads.attestation import Attestation
from service.workloads.delivery import Mode

HASH = "sha256:" + "a" * 64
REVISION = {"planekeeper.io/revision": "r2"}
ANSWER = Attestation(HASH, key_ids={"vault": "1"})


def pod(name, *, ready=True, phase="Running", restarts=0, **metadata):
    status = {
        "phase": phase,
        "conditions": [{"type": "Ready", "status": str(ready)}],
        "containerStatuses": [{"name": "kube-apiserver", "restartCount": restarts}],
    }
    metadata = {"name": name, "uid": name, "annotations": REVISION} | metadata
    return msgspec.convert({"metadata": metadata, "status": status}, Pod)


def workload(spec=None, **status):
    counters = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), 2)
    body = {
        "kind": "Deployment",
        "metadata": {"name": "kas", "generation": 7},
        "spec": {"selector": {}, "replicas": 2} | (spec or {}),
        "status": {"observedGeneration": 7} | counters | status,
    }
    return msgspec.convert(body, Workload)


A, B = pod("a"), pod("b")
LEASES = [IdentityLease("lease-a", "a", 0), IdentityLease("lease-b", "b", 0)]
ROLLOUT = Expectation(HASH, REVISION, frozenset({"vault"}), secrets_kms="vault")
OPEN = Evidence(workload(), [A, B], ROLLOUT, Departures(), {"a": ANSWER, "b": ANSWER}, LEASES, [A, B])
GHOST = [*LEASES, IdentityLease("lease-c", "c", 29)]
GONE = Vanished("c", "uid-c", "node-1")


def answering(answer):
    return {"attestations": {"a": ANSWER, "b": answer}}


def listing(*pods):
    return {"pods": pods, "pods_after": pods}


SHUT = [
    ("RolloutInProgress", "generation", {"workload": workload(observedGeneration=6)}),
    ("RolloutInProgress", "exactly 2", {"workload": workload(replicas=3)}),
    ("RolloutInProgress", "exactly 2", {"workload": workload(updatedReplicas=1)}),
    ("RolloutInProgress", "exactly 2", {"workload": workload(availableReplicas=1)}),
    ("RolloutInProgress", "exactly 2", listing()),
    ("ScaledToZero", "kas", {"workload": workload({"replicas": 0})}),
    ("PodTerminating", "old is", listing(A, B, pod("old", deletionTimestamp="now"))),
    ("PodTerminating", "old is", listing(A, B, pod("old", deletionTimestamp="now", phase="Failed"))),
    ("PodNotReady", "b is", listing(A, pod("b", ready=False))),
    ("PodOutdated", "stray is", listing(A, B, pod("stray", annotations={}))),
    (
        "UpdateStrategy",
        "OnDelete",
        {"workload": workload({"updateStrategy": {"type": "OnDelete"}})}
        | listing(A, pod("b", annotations={})),
    ),
    ("AttestationFailed", "b did not", answering("timed out")),
    ("AttestationFailed", "b did not", {"attestations": {"a": ANSWER}}),
    ("ConfigNotLoaded", "b reports no", answering(Attestation())),
    ("ConfigNotLoaded", "b is still", answering(replace(ANSWER, config_hash="sha256:b"))),
    ("KeyIDMismatch", "a, b do not", answering(replace(ANSWER, key_ids={"vault": "2"}))),
    ("KeyIDMismatch", "b has no", answering(replace(ANSWER, key_ids={}))),
    (
        "ConfigNotLoaded",
        "b is still on a config that is not ours",
        {"expected": replace(ROLLOUT, annotations={}, mode=Mode.RELOAD)}
        | answering(Attestation(version=(1, 33))),
    ),
    ("ConfigNotLoaded", "failed to reload", answering(Attestation("sha256:b", reload_failed=True))),
    (
        "KMSUnhealthy",
        "vault unhealthy: denied",
        answering(replace(ANSWER, unhealthy={"vault~canary": "denied"})),
    ),
    ("KeyIDMismatch", "b does not write", answering(replace(ANSWER, written_with={"vault": "0"}))),
    ("GuestUnreachable", "refused", {"leases": "refused"}),
    ("GhostAPIServer", "c has", {"leases": GHOST}),
    (
        "GhostAPIServer",
        "c has",
        {
            "leases": [*LEASES, IdentityLease("lease-c", "c", 0, renewed=True)],
            "departures": Departures(frozenset("c")),
        },
    ),
    ("GhostAPIServer", "c was not", {"departures": Departures(just_vanished=(GONE,))}),
    ("PodVanished", "node-1", {"departures": Departures(untraceable=(GONE,))}),
    ("WrongCluster", "of b", {"expected": replace(ROLLOUT, attest=False), "leases": LEASES[:1]}),
    ("PodsChanged", "c has just", {"departures": Departures(unseen=("c",))}),
    ("PodsChanged", "changed", {"pods_after": None}),
    ("PodsChanged", "changed", {"pods_after": [A, pod("b", uid="another")]}),
    ("PodsChanged", "changed", {"pods_after": [A, pod("b", restarts=1)]}),
]


@pytest.mark.parametrize(("reason", "naming", "change"), SHUT, ids=[f"{r}-{n}" for r, n, _ in SHUT])
def test_the_gate_is_shut_and_says_why(reason, naming, change):
    verdict = judge(replace(OPEN, **change))
    assert not verdict.open
    assert verdict.blockers[0].reason == reason
    assert naming in verdict.blockers[0].message


BY_ID = replace(ANSWER, id_hash="sha256:" + hashlib.sha256(b"lease-b").hexdigest())


@pytest.mark.parametrize(
    "change",
    [
        {},
        listing(A, B, pod("evicted", ready=False, phase="Failed", annotations={})),
        answering(Attestation(version=(1, 33))),
        answering(replace(ANSWER, key_ids={"vault": "1", "retired": "9"})),
        answering(replace(ANSWER, unhealthy={"retired": "dead"}, written_with={"vault": "1"})),
        {"leases": [*LEASES, IdentityLease("lease-c", "c", 30)]},
        {"leases": GHOST, "departures": Departures(exited=frozenset({"c"}))},
        {"leases": [LEASES[0], IdentityLease("lease-b", "some-node", 0)]} | answering(BY_ID),
    ],
)
def test_the_gate_is_open(change):
    verdict = judge(replace(OPEN, **change))
    assert (verdict.open, verdict.blockers, verdict.key_ids) == (True, (), {"vault": "1"})


def test_evidence_that_was_never_gathered_does_not_open_the_gate():
    assert not judge(Evidence(workload(), [A, B], replace(ROLLOUT, attest=False))).open


def with_containers(init, main):
    def statuses(states):
        return [
            {
                "name": name,
                "ready": state is True,
                "restartCount": 1,
                "state": STATES.get(state) or {"waiting": {"reason": state}},
            }
            for name, state in states.items()
        ]

    status = {"initContainerStatuses": statuses(init), "containerStatuses": statuses(main)}
    return msgspec.convert({"metadata": {"name": "b", "annotations": REVISION}, "status": status}, Pod)


STATES = {True: {"running": {}}, False: {"running": {}}}


@pytest.mark.parametrize(
    ("init", "main", "named"),
    [
        ({"old": True, "new": "ErrImagePull"}, {"kas": "PodInitializing"}, "new is in ErrImagePull"),
        (
            {"new": "ImagePullBackOff", "old": "PodInitializing"},
            {"kas": "PodInitializing"},
            "new is in Image",
        ),
        ({"new": False}, {"kas": "PodInitializing", "old": "PodInitializing"}, "new is not ready"),
        ({"old": True}, {"kas": False, "new": "CrashLoopBackOff"}, "new is in CrashLoopBackOff"),
        ({"old": True}, {"kas": False}, "kas is not ready"),
    ],
)
def test_a_blocker_names_the_container_that_is_really_failing(init, main, named):
    unready = with_containers(init, main)
    assert f"container {named}" in judge(replace(OPEN, **listing(A, unready))).blockers[0].message
    assert unready.restarts == len(init) + len(main)


def test_the_newest_key_id_of_each_provider_is_the_current_one():
    status = attestation.KEY_ID_STATUS
    lines = [
        f'{attestation.CONFIG_INFO}{{apiserver_id_hash="sha256:id",hash="{HASH}"}} 1',
        f'{status}{{key_id_hash="new",provider_name="vault"}} 1.7672256e+09',
        f'{status}{{key_id_hash="old",provider_name="vault"}} 1.7672255e+09',
    ]
    assert attestation.parse(line.encode() for line in lines) == Attestation(
        HASH, "sha256:id", {"vault": "new"}
    )


@pytest.mark.parametrize(
    ("version", "old"), [("v1.33.9+k0s", True), ("v1.34.0", False), ("v1.100.0", False), ("", False)]
)
def test_only_a_version_that_is_known_to_be_old_excuses_a_pod(version, old):
    assert Attestation(version=versions.parse(version)).too_old is old


def test_a_selector_keeps_its_expressions():
    expressions = [
        {"key": "tier", "operator": "In", "values": ["a", "b"]},
        {"key": "role", "operator": "NotIn", "values": ["job"]},
        {"key": "canary", "operator": "DoesNotExist"},
    ]
    selector = msgspec.convert({"matchLabels": {"app": "kas"}, "matchExpressions": expressions}, Selector)
    assert str(selector) == "app=kas,tier in (a,b),role notin (job),!canary"
    assert selector.matches({"app": "kas", "tier": "a"})
    for extra in ({"tier": "c"}, {"role": "job"}, {"canary": ""}, {"app": "other"}):
        assert not selector.matches({"app": "kas", "tier": "a"} | extra)
