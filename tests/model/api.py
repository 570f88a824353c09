"""What the management cluster and the guest answer, given a state of the model.

`reply` gives a hashable summary of an answer, and a function that builds the real objects from it.
"""

import functools
import json
from functools import partial

import msgspec

from service.api import meta, workloads
from service.api.blockers import Blocker, Reason
from service.api.policy import EncryptionPolicy
from service.census.witness import Reading
from service.keys.canary import Proof
from service.rotation import ghosts
from service.rotation.facts import Answers
from service.rotation.ownership import Claim, Whereabouts
from service.rotation.sweep import SweepReport
from service.workloads.attestation import Attestation, Read
from service.workloads.replicas import Departure, Watched
from tests.model.controller import RENEWING
from tests.model.state import NAME, PENDING, READY, RELOADED, TERMINATING, UNREADY, Template

_KMS = {"name": "vault", "endpoint": "unix:///vault.sock"}
WISHES = {
    "kms": {"key": {"kms": _KMS}},
    "generated": {},
    "generated again": {"rotation": {"trigger": "again"}},
    "generated, keeping one": {"previousKeysLimit": 1},
    "generated, held": {"rotation": {"holdBefore": ["WritePromote", "Retiring"]}},
    "generated, held from the start": {"rotation": {"holdBefore": ["ReadOnlyDeploy"]}},
    "generated, revoking": {"previousKeysLimit": 1, "revokedKeys": [_KMS["name"]]},
    "plaintext": {"key": {"plaintext": {}}},
    "a missing key": {"key": {"secretRef": {"name": "missing"}}},
    "a clashing sidecar": {
        "key": {
            "kms": _KMS
            | {"name": "new", "endpoint": "unix:///new", "sidecars": [{"name": NAME, "image": "a"}]}
        }
    },
}
REFUSED = ("a missing key", "a clashing sidecar")


def manifest(bounds):
    container = {"name": NAME, "command": [NAME]}
    pod = {"containers": [container]}
    if bounds.reload:
        container["args"] = [
            "--encryption-provider-config=/c/config.yaml",
            "--encryption-provider-config-automatic-reload=true",
        ]
        container["volumeMounts"] = [{"name": "c", "mountPath": "/c"}]
        pod["volumes"] = [{"name": "c", "secret": {"secretName": RELOADED}}]
    return Template.of(json.dumps({"metadata": {}, "spec": {"template": {"spec": pod}}}))


def patched(template, patch):
    def merge(old, new):
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        merged = old | {name: merge(old.get(name), value) for name, value in new.items()}
        return {name: value for name, value in merged.items() if value is not None}

    return Template.of(json.dumps(merge(template.body, patch), sort_keys=True))


def policy(bounds, it):
    target = {"name": NAME, "kind": bounds.kind, "kubeconfig": {"secretName": "admin"}}
    spec = {"apiServer": target, "key": {"generated": {}}, "previousKeysLimit": 0, "paused": it.paused}
    if bounds.reload:
        spec["delivery"] = {"mode": "Reload", "reload": {"secretName": RELOADED}}
    if bounds.attestation == "Disabled":
        target["attestation"] = "Disabled"
    target["canary"] = "Auto" if bounds.canary else "Disabled"
    active, vanished = it.status.value if it.status else (None, ())
    body = {
        "metadata": {"name": "main", "annotations": {"planekeeper.io/approve": ",".join(it.approvals)}},
        "spec": spec | WISHES[it.wish],
        "status": {"activeKey": active and dict(active), "vanishedPods": msgspec.to_builtins(vanished)},
    }
    return msgspec.convert(body, EncryptionPolicy)


def counters(state):
    """They are part of the workload's resourceVersion."""
    workload = state.workload
    counted = [pod for pod in state.pods if pod.owned and pod.state in (PENDING, UNREADY, READY)]
    updated = sum(pod.template is workload.rolling_to for pod in counted)
    return len(counted), updated, sum(pod.state == READY for pod in counted)


def workload_version(state):
    workload = state.workload
    return workload and f"{workload.uid}.{workload.generation}.{workload.observed}.{counters(state)}"


def reply(bounds, state, request, *, without=None):
    """`without` names an answer of the guest's that does not come."""
    match request:
        case ("find", "Secret", name):
            secret = state.secret(name)
            return secret, lambda: secret and _secret(secret)
        case ("find", _, _):
            key = state.workload and (state.workload, counters(state))
            return key, lambda: key and _workload(bounds, *key, workload_version(state))
        case ("list", "Secret", _):
            ours = tuple(each for each in state.secrets if each.name.startswith("planekeeper-config-"))
            return ours, lambda: [_secret(each) for each in ours]
        case ("list", "Pod", _):
            shown = tuple(map(_shown, state.listed))
            return shown, lambda: [_pod(each) for each in shown]
        case ("watch",):
            key = (
                tuple((_shown(d.pod), d.collected, d.at, d.watched) for d in state.departures),
                state.born,
                state.gaps,
            )
            return key, partial(_watched, *key)
        case ("kubeconfig",):
            # The tick seeds new keys, so that no two are alike.
            return (state.access, state.tick), lambda: (str(state.access).encode(), str(state.tick).encode())
        case ("sweep",):
            key = state.sweep and (state.sweep.ended_at, is_blocked(state), state.sweep.mark)
            return (
                key,
                lambda: (
                    key
                    and SweepReport(
                        key[0], [Blocker(Reason.SWEEP_BLOCKED, "")] * key[1], None, key[2], key[1]
                    )
                ),
            )
        case ("ask", asked):
            key = _answers(bounds, state, asked, without)
            return key, lambda: Answers(
                {name: _attestation(*it) for name, *it in key[0]}, key[1], mark=key[2], whereabouts=key[3]
            )
        case ("read", asked):
            running = {str(pod.uid): pod for pod in state.servers} if without != "list" else {}
            key = tuple((pod.name, _reading(state, running.get(pod.metadata.uid))) for pod in asked.pods)
            return key, lambda: dict(key)


def _reading(state, pod):
    if pod is None:
        return Reading(unknown="no answer")
    return Reading() if state.needed <= pod.loaded.keys else Reading("no matching key found", lacks_key=True)


def _counts(state, pod):
    """Its watch cache has read all that is stored now. What it read before only adds to each count."""
    reads = set()
    for key, _, key_id in (each.partition("#") for each in state.stored):
        if key in pod.loaded.keys:
            reads |= {Read(pod.loaded.names[key]), Read(pod.loaded.names[key], key_id=key_id)}
    return frozenset(reads), int(not state.needed <= pod.loaded.keys)


def is_blocked(state):
    """An object that cannot be decrypted cannot be rewritten."""
    through = [pod for pod in state.servers if (pod.uid, pod.restarts) in state.sweep.through]
    running = state.sweep.written is not None and not state.sweep.useless
    return running and any(not state.needed <= pod.loaded.keys for pod in through)


def _answers(bounds, state, asked, without):
    running = {str(pod.uid): pod for pod in state.servers}
    attestations = []
    for each in asked.pods:
        pod = running.get(each.metadata.uid) if without != "attestation" else None
        counts = _counts(state, pod) if pod and asked.thorough else None
        kms = pod and (
            pod.reported,
            pod.key_id if asked.write else None,
            asked.kms_health and pod.key_id != pod.reported,
        )
        attestations.append((each.name, pod and pod.loaded, kms, bounds.attestation, counts, asked.serial))
    leases = "no answer"
    if asked.gate and without != "leases" and any(pod.state == READY for pod in state.pods):
        live = {pod.name for pod in state.servers if pod.leased} if state.access >= 0 else ()
        dead = state.dead_leases.difference(live) if state.access >= 0 else ()
        leases = tuple(
            ghosts.IdentityLease(name, name, renew_time=time)
            for names, time in ((live, RENEWING), (dead, "stopped"))
            for name in sorted(names if bounds.leases else ())
        )
    reached = without != "mark" and bool(state.servers) and (asked.pods or asked.version or asked.gate)
    if not reached:
        return tuple(attestations), leases, None, Whereabouts()
    ours = asked.pods or state.access >= 0
    claim = (state.claim if ours else Claim()) if asked.mark else None
    found = Whereabouts(guest="guest" if ours else "another", claim=claim, tied=True if asked.pods else None)
    return tuple(attestations), leases, state.mark if asked.mark else None, found


def _attestation(loaded, kms, version, counts, asked_for_serial):
    if loaded is None:
        return "no answer"
    reported, written, unhealthy = kms
    return Attestation(
        loaded.hash if version == "1.34" else "",
        key_ids=dict.fromkeys(loaded.kms, str(reported)),
        version=(1, 33) if version == "1.33" else None,
        reads=counts and dict.fromkeys(counts[0], 1),
        failed_reads=counts[1] if counts else 0,
        unhealthy=dict.fromkeys(loaded.kms if unhealthy else (), "Encrypt fails"),
        written_with=None if written is None else dict.fromkeys(loaded.kms, str(written)),
        serial=loaded.serial if asked_for_serial and version == "1.33" else "",
    )


def tried(state, trial):
    """The next state and the proof. A process reads what it wrote from its cache, until it reloads."""
    running = {str(pod.uid): (pod.uid, pod.restarts, pod.loaded) for pod in state.servers}
    processes = [running.get(pod.metadata.uid) for pod in trial.pods]
    if None in processes:
        return state, Proof(Blocker(Reason.CANARY_FAILED, "no answer"))
    proof = Proof(None if state.decrypts else Blocker(Reason.DECRYPT_FAILED, "denied"))
    if len(processes) > 1 and not trial.compares:
        return state, proof
    if state.sample and state.sample[0] == trial.read:
        return state, Proof() if state.sample[1] == processes[0] else proof
    return state._replace(sample=(trial.leave, processes[0])), Proof(sampled=True)


def _shown(pod):
    return pod.uid, pod.name, pod.state, pod.template, pod.restarts


def pod_version(pod):
    return f"{pod.uid}.{pod.state}.{pod.restarts}"


@functools.cache
def _pod(shown, into=workloads.Pod, collected=False):
    uid, name, state, template, restarts = shown
    body = template.body["spec"]["template"]
    metadata = body.get("metadata", {}) | {
        "name": name,
        "uid": str(uid),
        "resourceVersion": f"{uid}.{state}.{restarts}",
        "labels": {"controller-revision-hash": "any"},
        "deletionTimestamp": "soon" if state == TERMINATING else None,
    }
    container = {
        "name": NAME,
        "restartCount": restarts,
        "state": {"waiting" if state == PENDING else "running": {}},
    }
    status = {
        "phase": "Failed" if collected else "Running",
        "podIP": "127.0.0.1",
        # A terminating pod stays Ready until its probe has failed often enough.
        "conditions": [{"type": "Ready", "status": str(state in (READY, TERMINATING))}],
        "containerStatuses": [container],
    }
    return msgspec.convert(
        {"metadata": metadata, "spec": body["spec"] | {"nodeName": "node"}, "status": status}, into
    )


def _watched(departures, born, gaps):
    summaries = [
        (_pod(pod, workloads.PodSummary, collected), at, seen) for pod, collected, at, seen in departures
    ]
    gone = [Departure(pod, at) for pod, at, seen in summaries if seen]
    return Watched(
        [pod for pod, _, seen in summaries if not seen], gone, [str(uid + 1) for uid in range(born)], gaps
    )


@functools.cache
def _secret(secret):
    metadata = {"name": secret.name, "resourceVersion": str(secret.version), "uid": str(secret.uid)}
    return msgspec.convert(
        {"metadata": secret.content.metadata | metadata, "data": secret.content.data}, meta.Secret
    )


@functools.cache
def _workload(bounds, workload, counters, version):
    total, updated, ready = counters
    body = workload.template.body
    metadata = {
        "name": NAME,
        "uid": str(workload.uid),
        "generation": workload.generation,
        "resourceVersion": version,
    }
    strategy = {"type": "OnDelete" if bounds.on_delete else "RollingUpdate"}
    return msgspec.convert(
        {
            "kind": bounds.kind,
            "metadata": body["metadata"] | metadata,
            "spec": {"replicas": bounds.replicas}
            | body["spec"]
            | {"selector": {}, "updateStrategy": strategy},
            "status": {
                "observedGeneration": workload.observed,
                "replicas": total,
                "updatedReplicas": updated,
                "readyReplicas": ready,
                "availableReplicas": ready,
            },
        },
        workloads.Workload,
    )
