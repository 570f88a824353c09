"""Holds every moment to escrow's promise: a snapshot of it and one identity bring back every value.

A key is in use if a value is under it, a config writes with it, or the keyring has promoted it.

1. Where escrow is in force, the copy has every key in use, sealed to the present recipients.
2. A key in use leaves the copy only by the test's hand, whatever else is excused.
3. The copy gives no key away.

The test's hand excuses the keys of its moment, until they are sealed or there has been time for that.
A key that the controller promotes later is owed from the start. At a birth there is no apiserver to store the
copy, so unless escrow is Required, that key too has the time for a repair.
"""

import functools
import math

from tests.oracle import claims, configs, sealed, values
from tests.oracle.observation import Server, is_a_test
from tests.oracle.violation import Violation


class Custody:
    """Keys go by labels, such as `aescbc:name`."""

    def __init__(self, *, in_flight_seconds):
        """For so long, a reconcile may act on what it read before the test's hand changed that."""
        self._in_flight = in_flight_seconds
        self._recipients, self._copy, self._configs = frozenset(), b"", ()  # as last seen
        self._held, self._names = set(), set()  # those in use that it had, and the names of all that it had
        self._lacking = {}  # by label, what uses it
        self._lacks_unseen = False  # the key of a value that, by a stated risk, the controller cannot know of
        self._adoptable = set()  # the write keys of those configs, as last seen
        self._excused = {}  # when the test's hand last did so
        self._disturbed_at = self._tampered_at = -math.inf
        self._is_disturbed = self._is_tampered = False  # since the last look
        self._planted = set()  # names that the controller did not put in the copy, or could not see there
        self._forged = b""  # the copy as the test's hand left it, with such names

    # What the test tells it.

    def disturbed(self, time):
        """It has changed the keyring, a config or the data."""
        self._disturbed_at, self._is_disturbed = time, True

    def tampered(self, time):
        """It has changed the copy."""
        self._tampered_at, self._is_tampered = time, True
        self.disturbed(time)

    def excuse_nothing(self):
        self._lacking, self._excused, self._is_disturbed = {}, {}, False

    def is_behind(self, recipients):
        """Whether it has to look before the controller acts, to tell who did what."""
        return bool(recipients) and (self._is_disturbed or recipients != self._recipients)

    # What it decides.

    @property
    def is_in_force(self):
        return bool(self._recipients)

    @property
    def whole_copy(self):
        """As of the last look. Empty unless a snapshot of that would keep the promise."""
        is_whole = not (self._lacking or self._lacks_unseen) and self._copy != self._forged
        return self._copy if self.is_in_force and is_whole else b""

    def judge(self, seen, secrets, is_foreign):
        """Returns what awaits a repair, if anything. `is_foreign` takes a config, or a value's bytes."""
        escrow, copy = seen.escrow, sealed.stored_copy(seen.etcd)
        if copy != self._copy or escrow.recipients != self._recipients:
            self._check_the_copy(seen, copy, secrets)
        waiting = self._check_keys(seen, copy, is_foreign) if escrow.recipients else None
        self._recipients, self._copy = escrow.recipients, copy
        self._configs = [server.config for server in seen.readers]
        if escrow.forbidden:
            self._planted = set(self._names)
        self._is_disturbed = self._is_tampered = False
        return waiting

    def _check_the_copy(self, seen, copy, secrets):
        for name, known in secrets.items():
            if any(any(secret) and sealed.gives_away(copy, secret) for secret in known):
                raise Violation("sealed", f"the copy has the key {name} in the clear")
        names = {each.key.name for each in sealed.keys_in(copy, seen.escrow.identities)}
        self._planted = names & (self._planted | (names - self._names if self._is_tampered else set()))
        self._names, self._forged = names, copy if self._is_tampered and self._planted else b""
        if seen.escrow.recipients != self._recipients:
            self._held = set()
            self.disturbed(seen.time)

    def _check_keys(self, seen, copy, is_foreign):
        escrow = seen.escrow
        keys = [
            each.key for each in sealed.keys_in(copy, escrow.identities) if each.is_for(escrow.recipients)
        ]
        unseen = (value for value in seen.etcd if value.resource in seen.unseen)
        self._lacks_unseen = not all(_is_opened(seen, keys, value) for value in unseen)
        uses = list(_uses(seen, keys))
        lacking = {label: use for label, is_held, use, _ in uses if not is_held}
        if not self._is_tampered and seen.time - self._tampered_at > self._in_flight:
            for label in sorted(self._held & lacking.keys()) if copy != self._copy else ():
                raise Violation("stays sealed", f"{label} has left the copy, though {_why(lacking[label])}")
        self._held = {label for label, *_ in uses} - lacking.keys()

        self._excused = {each: at for each, at in self._excused.items() if seen.time - at <= self._in_flight}
        if self._is_disturbed:
            known = (repr(key) for config in self._configs for key in _real_keys(config))
            self._excused |= dict.fromkeys([*known, *lacking], self._disturbed_at)
        foreign = {label for label, is_held, _, source in uses if not is_held and is_foreign(source)}
        foreign |= self._adoptable
        self._adoptable = {repr(key) for each in escrow.adoptable for key in _real_keys(each, writing=True)}
        unborn = escrow.newborn and not seen.servers and not _is_required(seen)
        for label, use in lacking.items():
            if not (unborn or label in self._lacking or label in self._excused or label in foreign):
                raise Violation("escrowed", f"the copy lacks {label}, though {_why(use)}")
        self._lacking = lacking

        for name in self._planted & _revoked(seen):
            return f"the copy still has the revoked key {name}"
        return next((f"the copy lacks {label}, though {_why(use)}" for label, use in lacking.items()), None)

    def untrue(self, seen, secrets, is_foreign):
        """Yields each claim of the status about the copy that is not so, with why."""
        held = sealed.keys_in(self._copy, seen.escrow.identities)
        for name in _revoked(seen) if held else ():
            # With no identity, its bytes cannot be seen under a name that only a lost keyring knew.
            for each in (each for each in held if each.key.name in _revoked(seen)):
                if each.key.secret in secrets.get(name, ()) and each.key.name not in self._planted:
                    yield f"revokedKeys for {name}", "the sealed copy has it"
        if not claims.is_true(seen.policy, "Escrowed"):
            return
        has_keys = any(_real_keys(server.config) for server in seen.readers)
        if not seen.escrow.recipients and (has_keys or not seen.escrow.forbidden):
            yield "Escrowed", "escrow is not in force"
        readers = {each.key: each.readers for each in held}
        ours = (server.config for server in seen.upcoming[:1] if not is_foreign(server.config))
        for key in (key for config in ours for key in _real_keys(config)):
            if readers.get(_as_sealed(key)) != (seen.escrow.recipients if key.secret else frozenset()):
                yield "Escrowed", f"the copy does not have {key} for just the present recipients"


def can_be_stored(seen):
    """A config from before escrow may encrypt the copy too, and is not changed for that alone."""
    return all(
        configs.providers(each.config, sealed.RESOURCE)[0] == configs.IDENTITY for each in seen.readers
    )


def _uses(seen, keys):
    """Of each: the key's label, whether `keys` has it, what uses it, and the bytes that show so."""
    for value in seen.data:
        if not values.is_under(value.data, "identity"):
            yield values.label(value.data), _is_opened(seen, keys, value), value, value.data
    for server in seen.readers:
        for key in _real_keys(server.config, writing=True):
            yield repr(key), _as_sealed(key) in keys, server, server.config
    for key in seen.escrow.promoted:
        yield repr(key), key in keys, None, key


def _is_opened(seen, keys, value):
    fitting = (key for key in keys if values.is_under(value.data, key.kind, key.name))
    is_held = any(key.kind == "kms" or seen.escrow.opens(key, value.data) for key in fitting)
    return is_held or values.is_under(value.data, "identity")


def _why(use):
    if isinstance(use, Server):
        return f"{use.name} writes with it"
    return f"{use} is stored" if use else "the keyring has promoted it"


@functools.lru_cache(maxsize=1024)
def _real_keys(config, *, writing=False):
    named = dict.fromkeys(pattern for patterns, _ in configs.sections(config) for pattern in patterns)
    sections = (configs.section(config, pattern) for pattern in named if not is_a_test(pattern))
    return [key for keys in sections for key in keys[: 1 if writing else None] if key != configs.IDENTITY]


def _as_sealed(key):
    return key._replace(endpoint="") if key.endpoint else key


def _is_required(seen):
    """An edit in mid-reconcile comes too late for what that reconcile does."""
    spec, status, metadata = ((seen.policy or {}).get(part, {}) for part in ("spec", "status", "metadata"))
    is_late = metadata.get("generation", 1) != status.get("observedGeneration", 1)
    return spec.get("escrow", {}).get("mode") == "Required" and not is_late


def _revoked(seen):
    keys = (seen.policy or {}).get("status", {}).get("revokedKeys", ())
    return {key["name"] for key in keys if key["provider"] != "kms"}
