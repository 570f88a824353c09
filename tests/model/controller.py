"""The shipped decision code, called as a reconcile calls it, on the model's values.

Configs and keyrings are interned, so that a state is a small tuple and each decision is computed once.
"""

import functools
import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from service.api.workloads import Pod, Workload
from service.rotation import config, gate, keyring, machine
from service.rotation.adoption import NO_CONFIG, FoundConfig
from service.rotation.attestation import Attestation
from service.rotation.blockers import Blocked
from service.rotation.gate import Evidence, Expectation, IdentityLease
from service.rotation.intent import Intent
from service.rotation.keyring import Owner
from service.rotation.keys import PLAINTEXT, Generated, Key, Kms
from service.rotation.revision import Revision, for_reload, for_rollout
from service.rotation.template import REVISION_ANNOTATION
from service.rotation.witness import Witness

NOW = datetime(2026, 1, 1, tzinfo=UTC)
UNREADY, READY, TERMINATING, GHOST = "unready", "ready", "terminating", "force-deleted"


def wish(key, limit=0, trigger=""):
    return Intent(Owner("EncryptionPolicy", "main"), key, previous_keys_limit=limit, trigger=trigger)


WISHES = {
    "kms": wish(Key("kms", "vault", kms=Kms("unix:///vault.sock"))),
    "generated": wish(Generated("secretbox")),
    "generated, again": wish(Generated("secretbox"), trigger="again"),
    "generated, keep one": wish(Generated("secretbox"), limit=1),
    "plaintext": wish(PLAINTEXT),
}


@dataclass(frozen=True, eq=False)
class Config:
    """As an apiserver understands it: parsed back from the bytes that were delivered."""

    revision: Revision | None
    found: FoundConfig
    write: str
    keys: frozenset
    number: int

    def __lt__(self, other):
        return self.number < other.number

    def __repr__(self):
        names = [key.name or "plaintext" for key in self.found.providers.get("secrets", [PLAINTEXT])]
        return f"[{', '.join(names)}]"


class Server(NamedTuple):
    """A running apiserver. Each state serves."""

    state: str
    loaded: Config
    mounted: Config  # what it would load next; in Reload the kubelet changes this under it


class Stored:
    def __init__(self, ring):
        self.ring = ring

    def __repr__(self):
        return f"keyring in {self.ring.phase}"


class TargetRead(NamedTuple):
    config: Config
    version: int
    counters: tuple | None  # replicas, updated, ready; None until the generation is observed


class Decision(NamedTuple):
    store: Stored | None = None
    deliver: Config | None = None
    sweep: bool = False
    settled: bool = False
    advanced: bool = False  # it promoted a key, completed a sweep or dropped a key


class Controller:
    def __init__(self, reload, replicas):
        self.reload, self.replicas = reload, replicas
        self.render = for_reload if reload else for_rollout
        self._configs, self._rings = {}, {}
        self.decide = functools.cache(self._decide)
        self.voids = functools.cache(self._voids)
        self.initial = self.config(Revision(config.write({})) if reload else None)

    def config(self, revision):
        content = revision and revision.config
        if content not in self._configs:
            found = FoundConfig(revision.config_hash, config.parse(content)) if revision else NO_CONFIG
            keys = found.keys_of("secrets")
            self._configs[content] = Config(revision, found, keys[0], frozenset(keys), len(self._configs))
        return self._configs[content]

    def _stored(self, ring):
        encoded = keyring.encode(ring)
        if encoded not in self._rings:
            self._rings[encoded] = Stored(keyring.decode(encoded))
        return self._rings[encoded]

    def _decide(self, wanted, target, stored, servers, *, swept, pods_changed=False, blind=None):
        """`blind` names the piece of evidence that could not be had."""
        ring = stored and stored.ring
        verdict = gate.judge(self._evidence(target, ring, servers, pods_changed, blind))
        in_use = [] if self.reload else [server.loaded for server in servers if server.state != GHOST]
        seen = machine.Observed(
            NOW,
            configs=[each.found for each in dict.fromkeys([target.config, *in_use])],
            carries=lambda revision: self.config(revision) is target.config,
            verdict=verdict,
            swept=swept,
            opaque_pods=self.reload,
            target_version=str(target.version) if self.reload else "",
        )
        seed = repr((wanted, ring and ring.serial, target.config.found.hash)).encode()
        try:
            step = machine.decide(
                WISHES[wanted], ring, seen, self.render, lambda size: hashlib.shake_128(seed).digest(size)
            )
        except Blocked:
            return Decision()
        moved = ring and step.ring.phase is not ring.phase
        return Decision(
            store=self._stored(step.ring) if step.ring != ring else None,
            deliver=self.config(step.revision) if step.deliver else None,
            sweep=step.sweep,
            settled=step.settled,
            advanced=step.opened
            or bool(moved and step.ring.phase in ("WritePromote", "Retiring"))
            or bool(ring and ring.sweep_owed and not step.ring.sweep_owed),
        )

    def _evidence(self, target, ring, servers, pods_changed, blind):
        total, updated, ready = target.counters or (0, 0, 0)
        workload = {
            "kind": "Deployment",
            "metadata": {"name": "kube-apiserver", "generation": 2},
            "spec": {"selector": {}, "replicas": self.replicas},
            "status": {
                "observedGeneration": 2 if target.counters else 1,
                "replicas": total,
                "updatedReplicas": updated,
                "readyReplicas": ready,
                "availableReplicas": ready,
            },
        }
        named = {f"pod-{number}": server for number, server in enumerate(servers)}
        listed = {name: server for name, server in named.items() if server.state != GHOST}
        pods = [self._pod(name, server) for name, server in listed.items()]
        kms_names = ring.kms_names() if ring else frozenset()
        attestations = {
            name: Attestation(server.loaded.found.hash, key_ids=dict.fromkeys(kms_names, "1"))
            for name, server in listed.items()
        }
        if blind == "attestation" and listed:
            attestations[next(iter(listed))] = "no answer"
        return Evidence(
            msgspec.convert(workload, Workload),
            pods,
            Expectation(target.config.found.hash, self._annotations(target.config), kms_names),
            attestations=attestations,
            leases="no answer" if blind == "leases" else [IdentityLease(name, name, 0) for name in named],
            pods_after=None if blind == "second list" else [] if pods_changed else pods,
        )

    def _pod(self, name, server):
        metadata = {"name": name, "uid": name, "annotations": self._annotations(server.loaded) or {}}
        if server.state == TERMINATING:
            metadata["deletionTimestamp"] = "soon"
        # A terminating pod stays Ready until its probe has failed often enough.
        status = {"conditions": [{"type": "Ready", "status": str(server.state != UNREADY)}]}
        return msgspec.convert({"metadata": metadata, "status": status}, Pod)

    def _annotations(self, of):
        if self.reload:
            return None
        return {REVISION_ANNOTATION: of.revision.name} if of.revision else {}

    def _voids(self, changed):
        """Whether a sweep is void once this part of its witness has moved on."""

        def witness(moved):
            def at(part):
                return int(part == moved)

            generation, secret = (0, at("target")) if self.reload else (at("target"), 0)
            pods = frozenset({("pod", at("pods"))})
            return Witness(("uid", generation), str(secret), str(at("keyring")), pods, 0, {})

        return witness(changed).voids(witness(None))
