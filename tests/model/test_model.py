"""The five invariants hold in every state, and each safeguard is needed for that."""

from dataclasses import replace

import pytest

from service.rotation import gate, machine
from service.rotation.keyring import Phase
from service.rotation.witness import Witness
from tests.model.search import CounterExample, explore
from tests.model.world import KEYRING_FAULTS, Bounds

BOTH = (False, True)
RECOVERY = (*KEYRING_FAULTS, "change the spec")

QUICK = [
    *(Bounds(reload, replicas=2, start=start) for reload in BOTH for start in ("kms", None)),
    *(Bounds(reload, replicas=2, kinds=KEYRING_FAULTS) for reload in BOTH),
    *(Bounds(reload, replicas=1, start="generated, keep one", wanted="kms") for reload in BOTH),
]
LONG = [
    *(Bounds(reload, replicas=3, faults=1, start=start) for reload in BOTH for start in ("kms", None)),
    *(Bounds(reload, replicas=2, faults=2) for reload in BOTH),
    *(Bounds(reload, replicas=1, faults=2, kinds=RECOVERY) for reload in BOTH),
]


@pytest.mark.parametrize(
    "bounds", [*QUICK, *(pytest.param(bounds, marks=pytest.mark.long) for bounds in LONG)], ids=str
)
@pytest.mark.timeout(3600)
def test_no_interleaving_breaks_an_invariant_and_every_run_finishes(bounds, report):
    states = explore(bounds)
    report(f"model: {bounds}: {states:,} states, no violation")
    assert states > 100


def ignore_terminating_pods(patch):
    patch.setattr(gate, "check_termination", lambda evidence: ())
    patch.setattr(gate.Evidence, "active", property(lambda it: [p for p in it.pods if not p.terminating]))


def skip_attestation(patch):
    patch.setattr(gate, "check_attestations", lambda evidence: ())


def skip_the_ghost_check(patch):
    patch.setattr(gate, "check_leases", lambda evidence: ())


def skip_read_only_deploy(patch):
    deploy = machine._Decision._deploy_read_only

    def promote_at_once(decision, key, changes):
        deploy(decision, key, changes)
        decision.ring = decision._promoted().entering(Phase.WRITE_PROMOTE, decision.now)

    patch.setattr(machine._Decision, "_deploy_read_only", promote_at_once)


def accept_a_void_sweep(patch):
    patch.setattr(Witness, "voids", lambda now, start: False)


ONE = Bounds(replicas=1, faults=0)
MUTANTS = [
    (ignore_terminating_pods, ONE, "Invariant 2"),
    (skip_attestation, replace(ONE, reload=True), "Invariant 2"),
    (skip_the_ghost_check, replace(ONE, faults=1, kinds=("force-delete a pod",)), "Invariant 2"),
    (skip_read_only_deploy, replace(ONE, start=None), "Invariant 2"),
    (accept_a_void_sweep, replace(ONE, faults=2, kinds=("revert the target",)), "Invariant 3"),
]


@pytest.mark.parametrize(("mutate", "bounds", "broken"), MUTANTS, ids=[each[0].__name__ for each in MUTANTS])
def test_each_mutant_gives_a_counter_example(mutate, bounds, broken, monkeypatch):
    explore(bounds)
    mutate(monkeypatch)
    with pytest.raises(CounterExample, match=broken):
        explore(bounds)


def test_unconditional_writes_give_a_counter_example():
    bounds = replace(ONE, faults=1, kinds=("depose the leader",))
    explore(bounds)
    with pytest.raises(CounterExample, match=r"(?s)depose the leader.*Invariant"):
        explore(replace(bounds, conditional_writes=False))
