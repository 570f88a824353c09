"""One step of the state machine. Each of its rules takes a `Step`, and returns it with what it adds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime

from msgspec import structs

from service.api.blockers import Blocked, Blocker
from service.keys import collisions, wildcards
from service.keys.key import Key
from service.keys.keyring import Keyring, Phase, new_keyring
from service.keys.revision import Revision
from service.rotation.actions import Action
from service.rotation.adoption import Findings
from service.rotation.intent import Intent
from service.rotation.judge import Judgement
from service.workloads.hooks import Run

_REJECTION_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Waiting:
    """A wait that holds work up now."""

    blocker: Blocker
    before: Phase | None = None  # for a hold
    run: Run | None = None  # for a hook


@dataclass(frozen=True, slots=True)
class Step:
    # What it begins with.
    seen: Judgement
    before: Keyring  # the stored one, or an empty one at a first contact
    revision_before: Revision
    is_delivered: bool  # that revision
    found: Findings
    last_serial: int  # the highest that any config has had, so that no older one passes for a later keyring's

    # What the rules change.
    intent: Intent
    ring: Keyring
    blockers: tuple[Blocker, ...] = ()
    waits: tuple[Waiting, ...] = ()
    untried_settings: Key | None = None  # the wanted key, while its new settings are not in force
    renewed: bool = False  # new settings have made the key write with a new version
    deferred: bool = False  # a takeover has to wait, and so must write nothing
    wants_proof: bool = False
    wants_sweep: bool = False
    used_sweep: bool = False
    wants_erasure: bool = False
    opened: bool = False  # the gate has opened on a revision for the first time, so older ones can go

    # What follows from all that, once `machine.decide` has returned.
    delivers: bool = False
    awaits_gate: bool = False

    @classmethod
    def first(cls, seen: Judgement) -> "Step":
        """Raises `Blocked` if a server may have a key that is nowhere else."""
        intent, delivery = seen.intent, seen.delivery
        before = seen.ring or new_keyring(intent.owner, intent.trigger, seen.facts.now.wall)
        revision = seen.stored or delivery.render(before)
        is_delivered = seen.is_delivered if seen.stored else delivery.carries(revision)
        gone = seen.evidence.departures
        ring = structs.replace(before, owner=intent.owner, vanished=gone.untraceable)
        found = Findings.of(
            ring,
            delivery.configs,
            seen.servers,
            delivery.render,
            thorough=not is_delivered,
            has_ghost=gone.may_serve,
        )
        last_serial = max([before.serial, *(max(each.serial, each.header) for each in found.configs)])
        return cls(seen, before, revision, is_delivered, found, last_serial, intent, ring).blocked_by(
            intent.refusal
        )

    @property
    def now(self) -> datetime:
        return self.seen.facts.now.wall

    @property
    def is_first_contact(self) -> bool:
        return self.seen.ring is None

    @property
    def takes_over(self) -> bool:
        """A keyring that is rebuilt from our own configs is no new start: it may owe a repair."""
        return self.is_first_contact and not any(each.serial for each in self.found.configs)

    @property
    def is_missing(self) -> bool:
        """Whether there is a stored revision, and it is not in place."""
        return not (self.is_first_contact or self.is_delivered)

    @property
    def was_overwritten(self) -> bool:
        """Whether a Secret that is edited in place has lost the stored revision, rather than missed it."""
        return self.is_missing and self.seen.delivery.version != self.before.replaces

    @property
    def was_replaced(self) -> bool:
        """Whether the config in place is one that the keyring does not account for."""
        return self.is_missing and self.seen.delivery.config_hash not in self.before.issued

    @property
    def jobs(self) -> list[Action]:
        return [each.run.action for each in self.waits if each.run and each.run.action]

    @property
    def settled(self) -> bool:
        busy = self.awaits_gate or self.blockers or self.ring.sweep_owed or self.wants_erasure
        return self.ring.phase is Phase.IDLE and not busy

    def numbered(self) -> Keyring:
        """The keyring with the serial of its config. No config is delivered twice: see `for_reload`."""
        behind = self.last_serial > self.before.serial
        changed = behind or self.was_overwritten or _content(self.ring) != _content(self.before)
        spares_escrow = self.ring.spares_escrow or changed
        return structs.replace(self.ring, serial=self.last_serial + changed, spares_escrow=spares_escrow)

    def revision(self) -> Revision:
        ring = self.numbered()
        return self.revision_before if ring.serial == self.before.serial else self.seen.delivery.render(ring)

    def with_ring(self, ring: Keyring) -> "Step":
        return self if ring is self.ring else replace(self, ring=ring)

    def noting(self, **fields: object) -> "Step":
        """With these fields of the keyring changed."""
        return replace(self, ring=structs.replace(self.ring, **fields))

    def entering(self, phase: Phase) -> "Step":
        return self.with_ring(self.ring.entering(phase, self.now))

    def blocked_by(self, *blockers: Blocker | None) -> "Step":
        new = tuple(filter(None, blockers))
        return replace(self, blockers=self.blockers + new) if new else self

    def unless_refused(self, rule: "Rule") -> "Step":
        """Leaves out a change that no deliverable config can express, so that the rest goes on without it."""
        try:
            after = rule(self)
            if after.ring != self.ring:
                collisions.refuse_new_aescbc_namesakes(self.ring, after.ring)
                self.vet(after.revision())
        except Blocked as refusal:
            if self.takes_over:
                raise
            return self.blocked_by(refusal.blocker)
        return after

    def reading_like(self, ring: Keyring) -> "Step":
        """With the keys that `ring` has brought back, as far as a config can hold them."""
        if ring.resources != self.ring.resources:
            ring = wildcards.fitted(self.ring, ring, self.seen.delivery.render)
        return self.unless_refused(lambda step: step.with_ring(ring))

    def vet(self, revision: Revision) -> None:
        """Raises `Blocked` if it cannot be delivered."""
        self.seen.delivery.rehearse(revision)
        last, clock = self.seen.memory.rejection, self.seen.facts.now.clock
        if last and last.plugins == revision.encoded_plugins and clock - last.at < _REJECTION_SECONDS:
            raise Blocked(last.blocker.reason, last.blocker.message)


Rule = Callable[[Step], Step]


def _content(ring: Keyring) -> object:
    """All that a config is made of, but its serial."""
    return ring.providers(), ring.trial, ring.names_serial, ring.spares_escrow
