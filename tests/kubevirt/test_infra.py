import copy

import msgspec
import pytest

from service.api.kubevirt import PLACEMENT_ANNOTATION, KubeVirt
from service.api.nodes import Node, RoleLabels, signals_of, workers_of
from service.documents import DocumentError
from service.reconcilers.kubevirt.infra import decide
from tests.support import upstream

SELECTOR = {"nodeSelector": {"infra": "yes"}}


def labels(*nodes):
    return [{f"node-role.kubernetes.io/{role}": "" for role in node.split()} for node in nodes]


def cluster(control_planes=0, workers=0, arbiters=0):
    """With one node of no role, since a cluster without nodes has no signals."""
    return labels("", *["control-plane"] * control_planes, *["worker"] * workers, *["arbiter"] * arbiters)


def signals(nodes):
    return signals_of(msgspec.convert(nodes, list[RoleLabels]))


def kubevirt(infra=None, *, marked=False):
    metadata = {"name": "kubevirt", "annotations": {PLACEMENT_ANNOTATION: "true"} if marked else {}}
    return {"metadata": metadata, "spec": {} if infra is None else {"infra": infra}}


def merge(target, patch):
    if not isinstance(patch, dict):
        return patch
    merged = copy.deepcopy(target or {})
    for name, value in patch.items():
        merged[name] = merge(merged.get(name), value)
    return {name: value for name, value in merged.items() if value is not None}


def decision(before, nodes):
    return decide(msgspec.convert(before, KubeVirt), signals(nodes))


def settled(before, nodes):
    after = merge(before, decision(before, nodes).patch)
    assert decision(after, nodes).patch == {}
    return after


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (labels("control-plane master worker"), (False, False, True, False)),
        (labels("control-plane", "master"), (False, True, True, False)),
        (labels("control-plane", "master", "arbiter"), (True, True, True, False)),
        (labels("control-plane", "arbiter", "arbiter"), (False, False, True, False)),
        (labels("master worker", "master worker", "master"), (True, True, True, True)),
        (labels("worker", "worker"), (False, False, False, True)),
        ([{"node-role.kubevirt.io/control-plane": ""}], (False, False, False, False)),
    ],
)
def test_signals_count_nodes_by_role(nodes, expected):
    assert msgspec.structs.astuple(signals(nodes)) == expected


def test_no_nodes_give_no_signals():
    assert signals([]) is None


@pytest.mark.parametrize(
    ("nodes", "before", "after"),
    [
        (cluster(1, 3), kubevirt(), kubevirt({"replicas": 1})),
        (cluster(1), kubevirt({"replicas": 0}), kubevirt({"replicas": 1})),
        (cluster(2), kubevirt({"replicas": 1}), kubevirt()),
        (cluster(2), kubevirt({}), kubevirt({})),
        (cluster(2), kubevirt({"replicas": 1, "future": 7}), kubevirt({"future": 7})),
        (cluster(3), kubevirt({"replicas": 5}), kubevirt({"replicas": 5})),
        (cluster(0, 1), kubevirt(), kubevirt({"replicas": 1, "nodePlacement": {}}, marked=True)),
        (cluster(0, 2), kubevirt({"replicas": 1}), kubevirt({"nodePlacement": {}}, marked=True)),
        (cluster(0, 2), kubevirt(marked=True), kubevirt({"nodePlacement": {}}, marked=True)),
        (cluster(2), kubevirt({"nodePlacement": {}}, marked=True), kubevirt()),
        (cluster(2), kubevirt(marked=True), kubevirt()),
    ],
)
def test_infra_follows_the_topology(nodes, before, after):
    assert settled(before, nodes) == after


@pytest.mark.parametrize("placement", [{}, SELECTOR])
def test_a_users_placement_outlives_every_topology(placement):
    state = kubevirt({"nodePlacement": placement})
    for nodes in (cluster(0, 1), cluster(1), cluster(0, 2), cluster(3)):
        state = settled(state, nodes)
    assert state == kubevirt({"nodePlacement": placement})


def test_our_placement_becomes_the_users_once_they_fill_it():
    before = kubevirt({"nodePlacement": SELECTOR}, marked=True)
    assert settled(before, cluster(0, 2)) == kubevirt({"nodePlacement": SELECTOR})


@pytest.mark.parametrize(
    ("nodes", "placement", "warns"),
    [
        (cluster(1, 3), None, True),
        (cluster(1, 3), SELECTOR, False),
        (cluster(0, 1), SELECTOR, True),
        (cluster(2), None, False),
    ],
)
def test_a_users_count_stays_with_a_warning_if_it_cannot_spread(nodes, placement, warns):
    decided = decision(kubevirt({"replicas": 2, "nodePlacement": placement}), nodes)
    assert (decided.patch, bool(decided.cannot_spread)) == ({}, warns)


def tainted(key, effect="NoSchedule"):
    return {"spec": {"taints": [{"key": key, "effect": effect}]}}


def with_role(role):
    return {"metadata": {"name": "b", "labels": labels(role)[0]}}


@pytest.mark.parametrize(
    ("second", "spreads"),
    [
        ({}, True),
        (with_role("worker"), True),
        (with_role("agent"), True),
        (tainted("node.kubernetes.io/not-ready"), True),
        (tainted("CriticalAddonsOnly"), True),
        (tainted("gpu", "PreferNoSchedule"), True),
        (tainted("gpu"), False),
        ({"spec": {"unschedulable": True}}, False),
        (with_role("arbiter"), False),
    ],
)
def test_a_schedulable_node_with_no_role_is_a_worker_for_the_replicas_alone(second, spreads):
    nodes = msgspec.convert([{"metadata": {"name": "a"}} | each for each in ({}, second)], list[Node])
    said = signals_of(node.metadata.labels for node in nodes)
    assert not said.infrastructure_highly_available
    for before in (kubevirt(), kubevirt({"replicas": 1})):
        decided = decide(msgspec.convert(before, KubeVirt), said, workers_of(node.traits for node in nodes))
        assert merge(before, decided.patch)["spec"]["infra"].get("replicas") == (None if spreads else 1)


def test_a_malformed_count_is_named():
    with pytest.raises(DocumentError, match="replicas"):
        decision(kubevirt({"replicas": "two"}), cluster(1))


@pytest.mark.parametrize("case", upstream.cases("topology", "cases", "extra"))
def test_the_hyperconverged_operator_agrees(case):
    nodes = case.get("nodeLabels") or cluster(case["controlPlanes"], case["workers"], case["arbiters"])
    placement, expected, said = case["infraPlacement"], case["infra"], case["signals"]
    if placement is not None and said["infrastructureHighlyAvailable"] and not said["controlPlaneNodeExists"]:
        # The vectors predate upstream's fix for this case.
        assert expected == {"nodePlacement": placement, "replicas": 1}
        expected = {"nodePlacement": placement}
    before = kubevirt(None if placement is None else {"nodePlacement": placement})
    assert signals(nodes).by_name() == said
    assert settled(before, nodes)["spec"].get("infra") == expected
