"""Judges a control plane by what can be seen of it from outside, with no help from the controller's code.

1. Every stored value can be decrypted by every apiserver that runs, and by one that would start now.
2. Every write that a client was told of is there.
3. What the status claims is true, or is withdrawn within a check's interval.
4. A snapshot carries its own keys, sealed: see `escrow`.

A test may do harm by its own hand, and says so with `excuse`. That covers only the values and the configs
that it names. It ends once they have been harmless for a moment, or when the controller has had time to
repair them.
"""

from tests.oracle import claims, configs, escrow, values
from tests.oracle.violation import Violation

IN_FLIGHT_SECONDS = 45  # a reconcile that began before the harm may yet act on what it read


class Oracle:
    def __init__(self, *, claim_seconds, repair_seconds, reconcile_seconds=IN_FLIGHT_SECONDS):
        self.escrow = escrow.Custody(in_flight_seconds=reconcile_seconds)
        self._claim_seconds, self._repair_seconds = claim_seconds, repair_seconds
        self._acknowledged = {}
        self._values, self._configs = {}, {}  # those that are excused, and when each last did harm
        self._disturbed_at = self._unsealed_since = 0
        self._untrue_since = {}
        self._secrets = {}

    # What the test tells it.

    def acknowledged(self, resource, name, revision):
        self._acknowledged[resource, name] = revision

    def rolled_back(self, etcd):
        """The test has restored etcd, or deleted from it. Only what is there now is owed."""
        owed = self._acknowledged
        self._acknowledged = {(v.resource, v.name): v.revision for v in etcd if (v.resource, v.name) in owed}

    def excuse(self, time, *, values=(), configs=(), disturbs=True):
        """`values` are bytes in etcd. What an apiserver on one of `configs` reads or writes is excused."""
        self._values |= dict.fromkeys(values, time)
        self._configs |= dict.fromkeys(configs, time)
        if disturbs:
            self.disturbed(time)

    def prolong(self, time):
        """For as long as nothing could learn of them, the values that are excused stay so, even if read."""
        self._values = dict.fromkeys(self._values, time)

    def excuses(self, config):
        return config in self._configs

    def excuse_nothing(self):
        self._values, self._configs = {}, {}
        self.escrow.excuse_nothing()

    def disturbed(self, time):
        """The time for a repair starts again."""
        self._disturbed_at = time

    # What it decides.

    @property
    def keys_seen(self):
        """By its bytes, the name of every local key that a config has had."""
        return {secret: name for name, secrets in self._secrets.items() for secret in secrets}

    def judge(self, seen):
        readers = seen.readers
        self._learn(readers)
        harm = [(server, value) for server in readers for value in seen.data if not server.reads(value)]
        self._check_harm(seen, harm)
        self._check_writes(seen)
        self._check_escrow(seen)
        running = (_cannot_read(*each) for each in harm if _can_be_noticed(seen, *each))
        self._check_claims(seen, next(running, None))
        self._end_excuses(seen.time, readers, harm)

    def _learn(self, readers):
        for server in readers:
            try:
                keys = configs.every_provider(server.config)
            except configs.Refused as refusal:
                raise Violation("valid config", f"{server.name} cannot start, as {refusal}") from None
            for key in (key for key in keys if key.secret):
                self._secrets.setdefault(key.name, set()).add(key.secret)

    def _check_harm(self, seen, harm):
        if seen.hindered or not seen.attended:
            self.disturbed(seen.time)
        for server, value in harm:
            if server.config not in self._configs and value.data not in self._values:
                raise Violation("readable", _cannot_read(server, value))
        if harm and seen.time - self._disturbed_at > self._repair_seconds:
            raise Violation("repaired", f"after {self._repair_seconds} s, {_cannot_read(*harm[0])}")

    def _check_writes(self, seen):
        stored = {(value.resource, value.name): value.revision for value in seen.etcd}
        for (resource, name), revision in self._acknowledged.items():
            if stored.get((resource, name), -1) < revision:
                raise Violation("durable", f"the write of {resource} {name} at revision {revision} is lost")

    def _check_escrow(self, seen):
        waiting = self.escrow.judge(seen, self._secrets, self.is_foreign)
        if not waiting or seen.escrow.hindered or not escrow.can_be_stored(seen):
            self._unsealed_since = seen.time
        elif seen.time - max(self._unsealed_since, self._disturbed_at) > self._repair_seconds:
            raise Violation("sealed again", f"after {self._repair_seconds} s, {waiting}")

    def is_foreign(self, config_or_value):
        return config_or_value in self._configs or config_or_value in self._values

    def _check_claims(self, seen, unreadable):
        untrue = {}
        if seen.attended:
            untrue.update(claims.untrue(seen, unreadable, self._secrets))
            untrue.update(self.escrow.untrue(seen, self._secrets, self.is_foreign))
        self._untrue_since = {claim: self._untrue_since.get(claim, seen.time) for claim in untrue}
        for claim, since in self._untrue_since.items():
            if seen.time - since > self._claim_seconds:
                why = f"{claim} has stood for {seen.time - since:.0f} s, though {untrue[claim]}"
                raise Violation(f"true {claim.split()[0]}", why)

    def _end_excuses(self, time, readers, harm):
        """A config stays foreign for as long as it is in use, as it may miss the next key.

        A value has not been harmless while there was no apiserver, nor a config for one.
        """
        self._configs = _renewed(self._configs, {server.config for server in readers}, time)
        self._values = _renewed(
            self._values, {value.data for _, value in harm} if readers else self._values, time
        )


def _can_be_noticed(seen, server, value):
    """It is a stated limit that a KMS's failure shows only in a read, and only to attestation."""
    if claims.is_overlooked(seen.policy, value.resource):
        return False
    unasked = (seen.policy or {}).get("spec", {}).get("apiServer", {}).get("attestation") == "Disabled"
    plugins = (key for key in configs.providers(server.config, value.resource) if key.endpoint)
    its_plugin_fails = any(values.is_under(value.data, key.kind, key.name) for key in plugins)
    return server in seen.servers and not (
        its_plugin_fails and (unasked or not server.serves(value.resource))
    )


def _renewed(excused, harmful, time):
    latest = {each: time if each in harmful else last for each, last in excused.items()}
    return {each: last for each, last in latest.items() if time - last <= IN_FLIGHT_SECONDS}


def _cannot_read(server, value):
    return f"{server.name}, on {list(configs.providers(server.config, value.resource))}, cannot read {value}"
