"""Changes to the shipped code, each of which the model has to catch."""

import inspect
import sys
import textwrap
from typing import NamedTuple

from service.api.workloads import PodStatus
from service.keys import canary, recovery, retention, revision, revocation
from service.rotation import adoption, gate, ghosts, machine, reconcile, sweeps, view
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
    without_rule("check_counters", under("revert", start=_KEEPING, wanted=_KEEPING, attestation="Disabled")),
    without_rule("check_update_strategy", under(kind="StatefulSet", on_delete=True), "stuck"),
    without_rule("check_departures", under("force-delete a pod", kind="StatefulSet"), "Invariant 2"),
    without_rule("check_attestations", under(reload=True), "Invariant 2"),
    without_rule(
        "check_kms",
        under("change the key_id while Encrypt fails", reload=True, start="generated", wanted="kms"),
        "Invariant 7",
    ),
    without_rule("check_leases", under("delete a pod's Node"), "Invariant 2"),
    without_rule("check_cluster", under("name another cluster", attestation="Disabled")),
    without_rule("check_same_pods", under("stall", "restore etcd", reload=True)),
]
_STRAY = "run a stray pod on a reverted template"
_WHY_VOID, _WHY_INTERRUPTED = sweeps.Sweep.why_void, sweeps.Sweep.why_interrupted
SWEEP_PARTS = [
    without_part("target", under("revert and undo", reload=True)),
    without_part("gaps", under("run a reverted pod in a gap of the watch", reload=True, leases=False)),
    without_part(
        "key_ids", under("change the key_id", reload=True, replicas=2, start="generated", wanted="kms")
    ),
    Mutant(
        "a sweep outlasts a pod that came and went",
        under(_STRAY, reload=True, leases=False),
        "Invariant",
        [edit(_WHY_VOID, "if set(replicas", "if False and set(replicas")],
    ),
    Mutant(
        "a sweep outlasts a pod on another config",
        under("start a pod on a reverted copy of the Secret", reload=True),
        "Invariant",
        [edit(_WHY_VOID, "for name in wrong", "for name in ()")],
    ),
    Mutant(
        "a sweep never grows old",
        under("let time pass", reload=True),
        "Invariant 3",
        [edit(_WHY_VOID, "if report and", "if False and")],
    ),
    Mutant(
        "a sweep outlasts a restart",
        under("restore etcd", reload=True),
        "Invariant|stuck",
        [edit(_WHY_INTERRUPTED, "if not self.servers <=", "if False and self.servers <=")],
    ),
    Mutant(
        "a sweep keeps its credentials",
        under("renew the kubeconfig", reload=True),
        "stuck",
        [edit(_WHY_INTERRUPTED, "if access not in", "if False and access in")],
    ),
    Mutant(
        "a new leader goes on from a mark whatever pod has been there",
        under(_STRAY, "crash", reload=True),
        "Invariant",
        [edit(sweeps.Sweep.marking, "sorted(servers(replicas)), leases)", "sorted(servers(replicas)))")],
    ),
    Mutant(
        "a sweep that was voided is gone on from",
        under(_STRAY, reload=True, leases=False),
        "Invariant",
        [edit(sweeps.Sweep.marking, "self.salt, ", "")],
    ),
]
_TO_KMS = {"start": "generated", "wanted": "kms"}
CANARY = [
    Mutant(
        "a KMS key is promoted untried",
        under(reload=True, replicas=2, cannot_decrypt=True, **_TO_KMS),
        "Invariant 2",
        [edit(canary.needs_trial, "return kms is not None", "return False")],
    ),
    Mutant(
        "a lone pod reads its own canary",
        under(cannot_decrypt=True, **_TO_KMS),
        "Invariant 2",
        [edit(revision.written, "samples.encode() + ", "")],
    ),
    Mutant(
        "any serial will do",
        under(reload=True, attestation="1.33"),
        "Invariant 2",
        [edit(view._by_serial, "it.serial == name", "it.serial")],
    ),
    Mutant(
        "a restore goes unnoticed",
        under("restore etcd", attestation="Disabled", wanted=_KEEPING),
        "Invariant 7",
        [edit(canary.is_restored, "return bool(", "return False and bool(")],
    ),
    Mutant(
        "no key is put back",
        under("restore etcd to a retired key", reload=True),
        "stuck",
        [edit(retention.put_back, "entry.reading(*needed)", "entry")],
    ),
    Mutant(
        "a sweep goes on from any mark",
        under("change the spec", reload=True),
        "Invariant",
        [edit(canary.Marking.may_resume, "return mark.sweep in", "return True or mark.sweep in")],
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
            edit(view.departures, ", *snapshot.request.vanished)", ",)"),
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
            lambda patch: patch.setattr(retention, "with_written_target", lambda ring, *_: ring),
            lambda patch: patch.setattr(retention, "put_back", lambda ring, *_, **__: ring),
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
REVOCATION = [
    Mutant(
        "the limit keeps a revoked key",
        under(wanted="generated, revoking"),
        "Invariant 7",
        [edit(retention._kept, "if not ring.is_revoked(", "if True or ring.is_revoked(")],
    ),
    Mutant(
        "a revoked key stays in the keyring",
        under(reload=True, wanted="generated, revoking"),
        "Invariant 7",
        [edit(revocation.forgettable, "not in materials}", "in ()}")],
    ),
]
ALL = [*GATE_RULES, *SWEEP_PARTS, *CANARY, *MENDS_UNDONE, *OTHERS, *REVOCATION]
