"""A guest on which every rollout and sweep finishes at once, for tables of scenarios.

It checks each delivery against the invariants, per resource, from the bytes of the config.
"""

import random
from dataclasses import replace
from datetime import UTC, datetime

import yaml

from service.keys import config, keyring, patterns
from service.keys.key import Generated, Key, Kms
from service.keys.keyring import Owner
from service.keys.revision import NO_CONFIG, FoundConfig, Revision, for_rollout, short
from service.rotation.adoption import Server
from service.rotation.gate import Verdict
from service.rotation.intent import Intent
from service.rotation.machine import Observed, decide

START = datetime(2026, 1, 1, tzinfo=UTC)
RESOURCES = ("secrets", "configmaps", "pods", "jobs.batch", "widgets.example.com")
GENERATED = Generated("secretbox")


def kms(name, **settings):
    return Key("kms", name, kms=Kms(f"unix:///{name}.sock", **settings))


def local(name, cipher="aescbc"):
    return Key(cipher, name, name.encode().ljust(32, b"."))


def assert_an_apiserver_accepts(content):
    """Its rules: only KMS v1 repeats a name, and nothing stands beside or after a wildcard over it."""
    sections = yaml.load(content, yaml.CSafeLoader)["resources"]
    providers = [each["kms"] for section in sections for each in section["providers"] if "kms" in each]
    for number, provider in enumerate(providers):
        assert provider["apiVersion"] == "v1" or provider["name"] not in [
            p["name"] for p in providers[:number]
        ]
    wildcards = []
    for section in sections:
        for resource in section["resources"]:
            assert not set(wildcards) & set(patterns.coverers(resource))
            assert not any(patterns.masks(other, resource) for other in section["resources"])
        wildcards += filter(patterns.is_wildcard, section["resources"])


class Simulation:
    def __init__(self, providers=None):
        self.intent = Intent(Owner("EncryptionPolicy", "main"), key=GENERATED)
        self.now = START
        self.ring = None
        self.key_ids = {}
        self.rollouts = self.sweeps = 0
        self.phases = []
        self._entropy = random.Random(0).randbytes
        self._swept = False
        self.revert_to(providers and Revision(config.write(providers)))
        self.stored = {resource: {self.found.keys_of(resource)[0]} for resource in RESOURCES}

    def revert_to(self, revision):
        self.revision = revision
        self.found = (
            FoundConfig(revision.config_hash, config.parse(revision.config)) if revision else NO_CONFIG
        )

    def want(self, key=None, **changes):
        self.intent = replace(self.intent, **({"key": key} if key else {}), **changes)
        return self

    def names(self, resource="secrets"):
        keys = patterns.lookup(self.found.providers, resource, ())
        return ["generated" if key.name.startswith("key-") else key.name or "plaintext" for key in keys]

    def decide(self, *, gate_open=True, old_pods=(), **seen):
        verdict = Verdict(gate_open, config_hash=self.found.hash, key_ids=self.key_ids if gate_open else {})
        configs = [self.found, *old_pods]
        servers = [Server("pod", short(each.hash)) for each in old_pods or configs]
        observed = Observed(self.now, configs, lambda it: it == self.revision, verdict, servers, self._swept)
        return decide(
            self.intent,
            self.ring,
            replace(observed, **{"reads_all": True} | seen),
            for_rollout,
            self._entropy,
        )

    def step(self, *, crash_before_delivery=False, **seen):
        step, swept = self.decide(**seen), self._swept
        self.ring, self._swept = keyring.decode(keyring.encode(step.ring)), step.sweep
        if self.phases[-1:] != [self.ring.phase]:
            self.phases.append(self.ring.phase)
        if step.sweep:
            self.sweeps += 1
            for resource in RESOURCES:
                if any(coverer in self.ring.swept_patterns() for coverer in patterns.coverers(resource)):
                    self.stored[resource] = {self.found.keys_of(resource)[0]}
        if step.deliver and not crash_before_delivery:
            self._deliver(step.revision, swept)
        return step

    def until(self, phase):
        for _ in range(20):
            if self.step().ring.phase is phase:
                return self
        raise AssertionError(f"never reached {phase}")

    def settle(self):
        """Runs until there is nothing more to do, and returns the last step."""
        self.rollouts, self.sweeps, self.phases = 0, 0, []
        for _ in range(40):
            before, step = self.ring, self.step()
            if step.ring == before and not (step.deliver or step.sweep):
                return step
        raise AssertionError("never settled")

    def _deliver(self, revision, swept):
        assert_an_apiserver_accepts(revision.config)
        old = self.found
        self.revert_to(revision)
        self.rollouts += 1
        for resource in RESOURCES:
            before, after = old.keys_of(resource), self.found.keys_of(resource)
            assert self.stored[resource] <= set(after), f"1, readable: {resource}"
            assert before[0] in after, f"1, readable while old pods write: {resource}"
            assert after[0] in before or before[0] not in self.stored[resource], f"2: {resource}"
            wrote = set(self.ring.entry(resource).earlier)
            assert swept or not wrote & set(before) - set(after), f"3, whole sweep: {resource}"
            assert set(after) <= self.ring.keys.keys(), "4, stored before used"
            self.stored[resource].add(after[0])
