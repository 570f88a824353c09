"""The invariants hold in every state, and each safeguard is needed for that."""

import dataclasses
import gc

import pytest

from service.rotation import gate, sweep
from tests.model import mutants
from tests.model.faults import KINDS
from tests.model.search import CounterExample, explore
from tests.model.state import Bounds

BOTH = (False, True)
_APART = ("lose or roll back", "lose the namespace", "name another cluster", "depose the leader")
ANY = {"kinds": tuple(kind for kind in KINDS if not kind.startswith(_APART)), "name": "any"}
RECOVERY = {"kinds": ("lose or roll back",), "name": "recovery"}
DEPOSED = {"kinds": ("depose the leader",), "name": "a deposed leader"}
GHOSTS = {"kinds": ("force-delete a pod", "delete a pod's Node", "pause", "restart"), "name": "ghosts"}
REVERTS = {"kinds": ("revert", "ask for a key that is refused"), "name": "reverts and refusals"}
_OF_THE_CONTROLLER = ("crash", "restart", "stall", "fail a request", "let time pass")
# An apiserver's whole life between two requests of one reconcile is a risk that remains.
_VISITS = (
    "revert and undo",
    "run a stray pod on a reverted template",
    "run a reverted pod in a gap of the watch",
)
_OF_THE_WORLD = tuple(kind for kind in ANY["kinds"] if kind not in (*_OF_THE_CONTROLLER, *_VISITS))
MIDWAY = {"kinds": _OF_THE_WORLD, "name": "the world's", "midway": True}
RACES = MIDWAY | {"kinds": ("revert", "restore etcd", "restart a pod", "change the key_id"), "name": "races"}

QUICK = [
    *(Bounds(reload, **ANY) for reload in BOTH),
    Bounds(True, **DEPOSED),
    Bounds(True, **RACES),
    Bounds(True, start=None, **ANY),
    Bounds(kind="StatefulSet", **GHOSTS),
    *(
        Bounds(reload, wanted="generated, held", kinds=("lose the namespace",), name="a lost namespace")
        for reload in BOTH
    ),
]
LONG = [
    Bounds(True, **RECOVERY),
    Bounds(kinds=("lose or roll back one",), name="one object's recovery"),
    Bounds(True, wanted="generated, held", **RECOVERY),
    Bounds(**DEPOSED),
    Bounds(start=None, **ANY),
    Bounds(True, replicas=2, **ANY),
    Bounds(replicas=2, kind="StatefulSet", **ANY),
    Bounds(True, start="generated, keeping one", wanted="kms", **ANY),
    Bounds(True, wanted="generated, held", **ANY),
    Bounds(True, start=None, wanted="generated, held from the start", **ANY),
    *(Bounds(reload, wanted="generated, revoking", **ANY) for reload in BOTH),
    Bounds(attestation="1.33", **ANY),
    Bounds(True, attestation="1.33", **ANY),
    Bounds(True, canary=False, **ANY),
    Bounds(start="generated", wanted="kms", cannot_decrypt=True, **ANY),
    *(Bounds(reload, **MIDWAY) for reload in BOTH),
    Bounds(True, faults=2, kinds=("stall", "revert"), name="stalls and reverts"),
    Bounds(True, faults=3, **REVERTS),
    Bounds(True, faults=2, kind="StatefulSet", **GHOSTS),
    *(mutant.bounds for mutant in mutants.ALL),
]


@pytest.fixture(autouse=True)
def _few_collections():
    """A search keeps millions of objects, and the collector would walk them again and again."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "bounds", [*QUICK, *(pytest.param(each, marks=pytest.mark.long) for each in dict.fromkeys(LONG))], ids=str
)
@pytest.mark.timeout(1500)
def test_no_interleaving_breaks_an_invariant_and_every_run_finishes(bounds, report):
    states = explore(bounds)
    report(f"model: {bounds}: {states:,} states, no violation")
    assert states > 5


@pytest.mark.parametrize("mutant", mutants.ALL, ids=lambda mutant: mutant.name)
def test_each_mutant_gives_a_counter_example(mutant, monkeypatch):
    for apply in mutant.edits:
        apply(monkeypatch)
    with pytest.raises(CounterExample, match=mutant.finds):
        explore(mutant.bounds)


def test_every_gate_rule_and_every_part_of_a_sweeps_basis_has_its_mutant():
    names = {mutant.name for mutant in mutants.ALL}
    assert {f"no {rule}" for rule in vars(gate) if rule.startswith("check_")} <= names
    parts = {field.name for field in dataclasses.fields(sweep.Basis)}
    assert {f"a sweep outlasts a change of {part}" for part in parts} <= names
