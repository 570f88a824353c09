"""Changes to the shipped code, each of which the model has to catch."""

from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from service.api.blockers import Blocked
from service.api.workloads import PodStatus
from service.keys import canary, recovery, retention, revision, revocation
from service.keys.keyring import Phase
from service.rotation import adoption, facts, gate, ghosts, judge, machine, reconcile, step, sweep
from service.rotation.actions import StoreKeyring
from tests.model.state import Bounds


class Mutant(NamedTuple):
    name: str
    bounds: Bounds
    finds: str  # a pattern for the counter-example
    edits: list


def around(owner, name, wrapper):
    """Replaces a function by `wrapper`, which is given the real one before its arguments."""

    def apply(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *given, **named: wrapper(real, *given, **named))

    return apply


def instead(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value)


def under(*kinds, **bounds):
    return Bounds(kinds=kinds, **{"faults": len(kinds)} | bounds, name=" and ".join(kinds) or "none")


def without_rule(rule, bounds, finds="Invariant"):
    return Mutant(f"no {rule}", bounds, finds, [instead(gate, rule, lambda evidence: ())])


def without_part(part, bounds, finds="Invariant"):
    return Mutant(
        f"a sweep outlasts a change of {part}", bounds, finds, [lambda it: it.delitem(sweep.CHANGES, part)]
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


def _void_but_for(**blind):
    """`why_void`, with these arguments changed by these functions."""

    def why_void(real, self, *given):
        named = dict(zip(("now", "replicas", "wrong", "report", "clock"), given, strict=True))
        return real(self, **named | {name: change(named[name]) for name, change in blind.items()})

    return around(sweep.Sweep, "why_void", why_void)


def _with_no_arrivals(replicas):
    return replace(replicas, watched=replace(replicas.watched, arrivals=()))


def _interrupted_but_for(**blind):
    return around(
        sweep.Sweep, "why_interrupted", lambda real, self, *given: real(replace(self, **blind), *given)
    )


def _marking_with_no_leases(real, self, ring, patterns, replicas, evidence):
    return real(self, ring, patterns, replicas, replace(evidence, leases=()))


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
        [_void_but_for(replicas=_with_no_arrivals)],
    ),
    Mutant(
        "a sweep outlasts a pod on another config",
        under("start a pod on a reverted copy of the Secret", reload=True),
        "Invariant",
        [_void_but_for(wrong=lambda wrong: ())],
    ),
    Mutant(
        "a sweep never grows old",
        under("let time pass", reload=True),
        "Invariant 3",
        [_void_but_for(report=lambda report: None)],
    ),
    Mutant(
        "a sweep outlasts a restart",
        under("restore etcd", reload=True),
        "Invariant|stuck",
        [_interrupted_but_for(servers=frozenset())],
    ),
    Mutant(
        "a sweep keeps its credentials",
        under("renew the kubeconfig", reload=True),
        "stuck",
        [around(sweep.Sweep, "why_interrupted", lambda real, self, replicas, _: real(self, replicas, None))],
    ),
    Mutant(
        "a new leader goes on from a mark whatever pod has been there",
        under(_STRAY, "crash", reload=True),
        "Invariant",
        [around(sweep.Sweep, "marking", _marking_with_no_leases)],
    ),
    Mutant(
        "a sweep that was voided is gone on from",
        under(_STRAY, reload=True, leases=False),
        "Invariant",
        [around(sweep.Sweep, "marking", lambda real, self, *given: real(replace(self, salt=""), *given))],
    ),
]


def _with_no_count_of_samples(real, *given, **named):
    return b"".join(
        line for line in real(*given, **named).splitlines(keepends=True) if b"# Canary" not in line
    )


def _by_any_serial(real, answers, ring, stored):
    def renamed(it):
        return replace(it, serial=canary.serial_name(ring)) if ring and getattr(it, "serial", "") else it

    return real({pod: renamed(it) for pod, it in answers.items()}, ring, stored)


_NOTHING_IS_PUT_BACK = instead(retention, "put_back", lambda ring, *_, **__: ring)
_TO_KMS = {"start": "generated", "wanted": "kms"}
CANARY = [
    Mutant(
        "a KMS key is promoted untried",
        under(reload=True, replicas=2, cannot_decrypt=True, **_TO_KMS),
        "Invariant 2",
        [instead(canary, "needs_trial", lambda ring: False)],
    ),
    Mutant(
        "a lone pod reads its own canary",
        under(cannot_decrypt=True, **_TO_KMS),
        "Invariant 2",
        [around(revision, "written", _with_no_count_of_samples)],
    ),
    Mutant(
        "any serial will do",
        under(reload=True, attestation="1.33"),
        "Invariant 2",
        [around(judge, "_by_serial", _by_any_serial)],
    ),
    Mutant(
        "a restore goes unnoticed",
        under("restore etcd", attestation="Disabled", wanted=_KEEPING),
        "Invariant 7",
        [instead(canary, "is_restored", lambda ring, mark: False)],
    ),
    Mutant(
        "no key is put back",
        under("restore etcd to a retired key", reload=True),
        "stuck",
        [_NOTHING_IS_PUT_BACK],
    ),
    Mutant(
        "a sweep goes on from any mark",
        under("change the spec", reload=True),
        "Invariant",
        [instead(canary.Marking, "may_resume", lambda *_: True)],
    ),
]


def _the_delivered_write_key(real, ring, pattern, found, **named):
    entry, writers = ring.entry(pattern), [each.keys_of(pattern)[0] for each in found.configs if each.in_use]
    if not (ring.issued and writers) or any(each.serial > ring.serial for each in found.configs):
        return real(ring, pattern, found, **named)
    return entry.write if entry.write in writers or entry.promoting else writers[0]


def _only_recent_departures(real, self, leaseless):
    replicas = self.replicas
    if replicas:
        recent = [each for each in replicas.watched.departures if self.now.clock - each.at < 7200]
        replicas = replace(replicas, watched=replace(replicas.watched, departures=recent))
    return real(replace(self, replicas=replicas, request=replace(self.request, vanished=())), leaseless)


def _adopting_no_target(real, ring, found, now):
    after = real(ring, found, now)

    def without(entry, target):
        read, earlier = (tuple(id_ for id_ in ids if id_ != target) for ids in (entry.read, entry.earlier))
        return structs.replace(entry, read=read, earlier=earlier)

    resources = {name: without(entry, ring.entry(name).target) for name, entry in after.resources.items()}
    return structs.replace(after, resources=resources)


def _raising_its_refusal(real, self, rule):
    after = real(self, rule)
    for refusal in after.blockers[len(self.blockers) :] if after.ring == self.ring else ():
        raise Blocked(refusal.reason, refusal.message)
    return after


_THE_DELIVERED_CONFIG_DECIDES = around(adoption, "_write_key", _the_delivered_write_key)
MENDS_UNDONE = [
    Mutant(
        "a Failed pod has exited",
        under("delete a pod's Node"),
        "Invariant 2",
        [instead(PodStatus, "exited", PodStatus.finished)],
    ),
    Mutant(
        "a pod that vanished in a pause is forgotten",
        under("pause", "force-delete a pod", kind="StatefulSet", reload=True),
        "(?s)pause.*time passes.*Invariant 2",
        [around(facts.Facts, "departures", _only_recent_departures)],
    ),
    Mutant(
        "an imported target has not written",
        under("lose the namespace", wanted="generated, held"),
        "(?s)ReadOnlyDeploy is imported",
        [
            around(
                recovery,
                "restore",
                lambda real, ring, backup, *rest, **named: (
                    real(ring, backup, *rest, **named) if ring else backup
                ),
            ),
            around(adoption, "adopt", _adopting_no_target),
            _THE_DELIVERED_CONFIG_DECIDES,
            instead(retention, "with_written_target", lambda ring, *_: ring),
            _NOTHING_IS_PUT_BACK,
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
        [around(step.Step, "unless_refused", _raising_its_refusal)],
    ),
]


def _promoting_at_once(real, *given):
    after = real(*given)
    return after.with_ring(after.ring.promoted()).entering(Phase.WRITE_PROMOTE)


def _with_the_keyring_last(real, *given, **named):
    return sorted(real(*given, **named), key=lambda action: isinstance(action, StoreKeyring))


OTHERS = [
    Mutant(
        "no ReadOnlyDeploy",
        under(start=None),
        "Invariant 2",
        [around(machine, "_deploy_read_only", _promoting_at_once)],
    ),
    Mutant(
        "the delivery comes before the keyring",
        under(),
        "Invariant 4",
        [around(reconcile, "_writes", _with_the_keyring_last)],
    ),
    Mutant(
        "a list of Leases that fails is an empty one",
        under("fail a request", reload=True),
        "Invariant 5",
        [around(gate, "check_leases", lambda real, it: () if isinstance(it.leases, str) else real(it))],
    ),
    Mutant(
        "a pod with no Lease needs no approval",
        under("force-delete a pod", leases=False),
        "Invariant 2",
        [instead(ghosts, "leaseless", lambda *_: [])],
    ),
]
REVOCATION = [
    Mutant(
        "the limit keeps a revoked key",
        under(wanted="generated, revoking"),
        "Invariant 7",
        [
            around(
                retention, "_kept", lambda real, ring, *rest: real(structs.replace(ring, revoked=()), *rest)
            )
        ],
    ),
    Mutant(
        "a revoked key stays in the keyring",
        under(reload=True, wanted="generated, revoking"),
        "Invariant 7",
        [instead(revocation, "forgettable", lambda ring: set())],
    ),
]
ALL = [*GATE_RULES, *SWEEP_PARTS, *CANARY, *MENDS_UNDONE, *OTHERS, *REVOCATION]
