"""Changes to the shipped code, each of which the model has to catch."""

import inspect
import sys
import textwrap
from typing import NamedTuple

from service.api.workloads import PodStatus
from service.rotation import adoption, gate, ghosts, machine, reconcile, recovery, sweeps
from tests.model.state import Bounds


class Mutant(NamedTuple):
    name: str
    bounds: Bounds
    finds: str  # a pattern for the counter-example
    edits: list


def edit(function, old, new):
    """Compiles the function again, with `old` in its source replaced."""

    def apply(patch):
        target = inspect.unwrap(getattr(function, "fget", getattr(function, "__func__", function)))
        source = textwrap.dedent(inspect.getsource(target))
        assert source.count(old) == 1, f"{target.__qualname__} no longer has `{old}`"
        source, scope = source[source.index("def ") - 6 * inspect.iscoroutinefunction(target) :], {}
        exec(source.replace(old, new), vars(sys.modules[target.__module__]), scope)
        patch.setattr(target, "__code__", scope[target.__name__].__code__)

    return apply


def under(*kinds, **bounds):
    return Bounds(kinds=kinds, **{"faults": len(kinds)} | bounds, name=" and ".join(kinds) or "none")


def without_rule(rule, bounds, finds="Invariant"):
    return Mutant(f"no {rule}", bounds, finds, [lambda patch: patch.setattr(gate, rule, lambda evidence: ())])


def without_part(part, bounds, finds="Invariant"):
    return Mutant(
        f"a sweep outlasts a change of {part}", bounds, finds, [lambda it: it.delitem(sweeps.CHANGES, part)]
    )


_KEEPING = "generated, keeping one"
GATE_RULES = [
    without_rule("check_termination", under(attestation="1.33"), "Invariant 2"),
    without_rule("check_pods", under("orphan a pod", attestation="1.33"), "Invariant 2"),
    without_rule("check_counters", under("revert", start=_KEEPING, wanted=_KEEPING)),
    without_rule("check_update_strategy", under(kind="StatefulSet", on_delete=True), "stuck"),
    without_rule("check_departures", under("force-delete a pod", kind="StatefulSet"), "Invariant 2"),
    without_rule("check_attestations", under(reload=True), "Invariant 2"),
    without_rule("check_leases", under("delete a pod's Node"), "Invariant 2"),
    without_rule("check_cluster", under("name another cluster", attestation="Disabled")),
    without_rule("check_same_pods", under("stall", "restore etcd", reload=True)),
]
SWEEP_PARTS = [
    without_part("target", under("revert and undo", reload=True)),
    without_part("pods", under("restore etcd", reload=True)),
    without_part("arrivals", under("run a stray pod on a reverted template", start=None)),
    without_part("key_ids", under("change the key_id", reload=True, start="generated", wanted="kms")),
    without_part("access", under("renew the kubeconfig", reload=True), "stuck"),
    Mutant(
        "a sweep never grows old",
        under("let time pass", reload=True),
        "Invariant 3",
        [edit(sweeps.why_void, "report.whole_at is not None and", "False and")],
    ),
]

_THE_DELIVERED_CONFIG_DECIDES = edit(
    adoption._write_key,
    "    if any(each.keys_of(pattern)[0] == write for each in working):",
    "    writers = [each.keys_of(pattern)[0] for each in found.configs if each.in_use]\n"
    "    if writers and write not in writers and not entry.promoting:\n"
    "        return writers[0]\n"
    "    if writers:",
)
MENDS_UNDONE = [
    Mutant(
        "a Failed pod has exited",
        under("delete a pod's Node"),
        "Invariant 2",
        [edit(PodStatus.exited, "reasons = {", "return self.finished\n    reasons = {")],
    ),
    Mutant(
        "a pod that vanished in a pause is forgotten",
        under("pause", "force-delete a pod", kind="StatefulSet", reload=True),
        "(?s)pause.*time passes.*Invariant 2",
        [
            edit(
                ghosts.Departures.of,
                "sorted(watched.departures,",
                "sorted((d for d in watched.departures if clock - d.at < 7200),",
            ),
            edit(reconcile._Reconcile.departures, ", *self.request.vanished)", ",)"),
        ],
    ),
    Mutant(
        "an imported target has not written",
        under("lose the namespace", wanted="generated, held"),
        "(?s)ReadOnlyDeploy is imported",
        [
            edit(
                recovery.restore,
                "    whole = ring is None or",
                "    if ring is None:\n        return backup\n    whole =",
            ),
            edit(adoption.adopt, "if entry.target and not", "if False and not"),
            _THE_DELIVERED_CONFIG_DECIDES,
            lambda patch: patch.setattr("tests.model.invariants.superseded", lambda state: frozenset()),
        ],
    ),
    Mutant(
        "reverted bytes choose the write key",
        under("revert", reload=True),
        "Invariant [26]",
        [_THE_DELIVERED_CONFIG_DECIDES],
    ),
    Mutant(
        "a reinstalled workload chooses the write key",
        under("reinstall"),
        "Invariant 6",
        [_THE_DELIVERED_CONFIG_DECIDES],
    ),
    Mutant(
        "a refusal stops a repair",
        under("revert", wanted="a clashing sidecar"),
        "Invariant 1.*never repaired",
        [edit(machine._Decision._unless_refused, "if self.first_contact:", "if True:")],
    ),
]
OTHERS = [
    Mutant(
        "no ReadOnlyDeploy",
        under(start=None),
        "Invariant 2",
        [
            edit(
                machine._Decision._deploy_read_only,
                "ring.entering(Phase.READ_ONLY_DEPLOY,",
                "ring.promoted().entering(Phase.WRITE_PROMOTE,",
            )
        ],
    ),
    Mutant(
        "the delivery comes before the keyring",
        under(),
        "Invariant 4",
        [
            edit(
                reconcile._Rotation._writes, "actions += delivery.deliver(", "actions[:0] = delivery.deliver("
            )
        ],
    ),
    Mutant(
        "a list of Leases that fails is an empty one",
        under("fail a request", reload=True),
        "Invariant 5",
        [
            edit(
                gate.check_leases,
                "        yield Blocker(Reason.GUEST_UNREACHABLE",
                "        Blocker(Reason.GUEST_UNREACHABLE",
            )
        ],
    ),
    Mutant(
        "a pod with no Lease needs no approval",
        under("force-delete a pod", leases=False),
        "Invariant 2",
        [edit(ghosts.Departures.of, "(leaseless or ", "(")],
    ),
]
ALL = [*GATE_RULES, *SWEEP_PARTS, *MENDS_UNDONE, *OTHERS]
