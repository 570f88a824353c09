"""The state machine: one function from what is wanted, stored and observed to the next step.

    Idle ──► ReadOnlyDeploy ──► WritePromote ──► Migrating ──► Retiring ──► Idle
      │            │ another key is wanted           ▲  │ nothing to drop     ▲
      │            └─► Idle (Interrupted)            │  └─────────────────────┤
      └──────────────── a sweep is all it takes ─────┘

The caller reads the delivery's target, then the keyring. It stores `Step.ring` and then, if asked, delivers
`Step.revision`, each only if the object has not changed since that read.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from service.rotation import retention, targets
from service.rotation.adoption import NO_CONFIG, FoundConfig, adopt
from service.rotation.blockers import Blocked, Blocker, Reason
from service.rotation.gate import Verdict
from service.rotation.intent import Intent
from service.rotation.keyring import COMPLETED, HISTORY_LIMIT, Keyring, Phase, Rotation, Vanished, new_keyring
from service.rotation.keys import PLAINTEXT, Entropy, Key
from service.rotation.revision import Renderer, Revision, short


@dataclass(frozen=True, slots=True)
class Observed:
    now: datetime
    configs: Sequence[FoundConfig]  # the delivered one first
    carries: Callable[[Revision], bool]  # whether that is the revision that has been delivered
    verdict: Verdict = field(default_factory=Verdict)  # on the delivered revision; shut if nobody asked
    swept: bool = False  # a whole sweep has just ended, and nothing has voided it
    may_start: bool = True  # the limit on rotations at once leaves room
    scaled_to_zero: bool = False
    vanished: tuple[Vanished, ...] = ()
    # Only attestation can show that a pod runs with no config, as its spec does not name one in any case.
    opaque_pods: bool = False
    # The resourceVersion of a config Secret that is edited in place. Empty where each config is a new one.
    target_version: str = ""


@dataclass(frozen=True, slots=True)
class Step:
    ring: Keyring
    revision: Revision
    deliver: bool = False
    opened: bool = False  # the gate has opened on a revision for the first time: older ones can go
    sweep: bool = False  # a sweep should be running
    awaits_gate: bool = False
    blockers: tuple[Blocker, ...] = ()

    @property
    def settled(self) -> bool:
        return self.ring.phase is Phase.IDLE and not (
            self.awaits_gate or self.blockers or self.ring.sweep_owed
        )


def decide(
    intent: Intent, stored: Keyring | None, seen: Observed, render: Renderer, entropy: Entropy = os.urandom
) -> Step:
    """Raises `Blocked` where nothing may be written."""
    return _Decision(intent, stored, seen, render, entropy).step()


class _Decision:
    def __init__(
        self, intent: Intent, stored: Keyring | None, seen: Observed, render: Renderer, entropy: Entropy
    ) -> None:
        self.intent, self.seen, self.now, self.entropy = intent, seen, seen.now, entropy
        self.first_contact = stored is None
        self.stored = stored or new_keyring(intent.owner, intent.trigger, seen.now)
        self.ring = replace(self.stored, owner=intent.owner, vanished=seen.vanished)
        self.blockers: list[Blocker] = []
        self.sweep = False
        self._reissue = False
        self._render = render
        self._stored_providers = self.stored.providers()
        self._stored_revision = render(self.stored)

    def step(self) -> Step:
        self._catch_up()
        self._repair()
        if self.ring.phase is Phase.READ_ONLY_DEPLOY and self._target_is_unwanted():
            self.ring = self.ring.interrupted(self.now)
        if self.ring.phase is Phase.IDLE:
            self._start()

        revision = self._revision()
        is_open = self.seen.verdict.open and self.seen.carries(revision)
        opened = is_open and not self._has_settled_on(revision)
        if opened:
            self.ring = replace(self.ring, settled=revision.name, issued=(self.seen.verdict.config_hash,))
        if is_open and self.intent.key is not None:
            self._ON_OPEN_GATE[self.ring.phase](self)
            revision = self._revision()

        deliver = not self.seen.carries(revision)
        if deliver:
            issued = tuple(dict.fromkeys([*self.ring.issued, revision.config_hash]))
            self.ring = replace(self.ring, issued=issued, replaces=self.seen.target_version)
        self.ring = self._numbered()
        awaits_gate = deliver or self.ring.phase is not Phase.IDLE or not self._has_settled_on(revision)
        if deliver:
            self.blockers.append(
                Blocker(Reason.ROLLOUT_IN_PROGRESS, f"Revision {revision.name} is on its way")
            )
        elif awaits_gate:
            self.blockers += self.seen.verdict.blockers
        return Step(self.ring, revision, deliver, opened, self.sweep, awaits_gate, tuple(self.blockers))

    def _revision(self) -> Revision:
        ring = self._numbered()
        return self._stored_revision if ring.serial == self.stored.serial else self._render(ring)

    def _numbered(self) -> Keyring:
        changed = self._reissue or self.ring.providers() != self._stored_providers
        return replace(self.ring, serial=self.stored.serial + changed)

    def _has_settled_on(self, revision: Revision) -> bool:
        return self.ring.settled == revision.name and len(self.ring.issued) == 1

    # What applies in any phase.

    def _catch_up(self) -> None:
        """Makes the keyring account for everything that is out there."""
        loaded, configs = self.seen.verdict.loaded, list(self.seen.configs)
        known = {None, NO_CONFIG.hash, *self.stored.issued, *(config.hash for config in configs)}
        for pod, config_hash in loaded.items():
            if config_hash and config_hash not in known:
                message = f"{pod} has loaded a config ({short(config_hash)}) that cannot be found"
                raise Blocked(Reason.UNKNOWN_CONFIG, f"{message}; put it back where the pod read it")
        if self.first_contact:
            for blocker in self.seen.verdict.unanswered:
                raise Blocked(blocker.reason, blocker.message)
        else:
            if self._stored_revision.config_hash in loaded.values():
                configs.append(FoundConfig(self._stored_revision.config_hash, self._stored_providers))
            if self.seen.opaque_pods and NO_CONFIG.hash in loaded.values():
                configs.append(NO_CONFIG)
            if not self.seen.carries(self._stored_revision):
                self._distrust_the_past([config for config in configs if config.in_use])
        self.ring = adopt(self.ring, configs, self.now)

    def _distrust_the_past(self, in_use: list[FoundConfig]) -> None:
        """The stored revision was reverted or never delivered, so an earlier gate or sweep proves nothing."""
        ring = self.ring.unretired(self.now)
        if ring.phase is Phase.WRITE_PROMOTE and not self.seen.verdict.open and in_use:
            waiting = [
                pattern
                for pattern, entry in ring.resources.items()
                if entry.earlier and all(config.keys_of(pattern)[0] != entry.write for config in in_use)
            ]
            ring = ring.unpromoted(waiting, self.now) if waiting else ring
        if ring.settled == self._stored_revision.name:
            ring = replace(ring, sweep_owed=True, settled="")
        self.ring = ring
        # The same bytes must not be delivered a second time: see `for_reload`.
        self._reissue = self.seen.target_version != ring.replaces

    def _repair(self) -> None:
        wish = self.intent.key
        if wish is None:
            return
        if isinstance(wish, Key) and wish.name:
            mended = {
                id_: replace(key, kms=wish.kms, fingerprint=wish.fingerprint, source=wish.source)
                for id_, key in self.ring.keys.items()
                if key.base.id == wish.id
            }
            self.ring = replace(self.ring, keys=self.ring.keys | mended)
        self.ring = retention.retained(self.ring, self.intent, self.now)

    def _target_is_unwanted(self) -> bool:
        if self.intent.key is None:
            return False
        ring = self.ring
        key = targets.wanted_key(ring, self.intent.key, self.entropy)
        wanted = {p: new.base.id for p, new in targets.changes(ring, self.intent, key).items()}
        under_way = {p: ring.keys[e.target].base.id for p, e in ring.resources.items() if e.target}
        moving = {p: id_ for p, id_ in under_way.items() if id_ != ring.keys[ring.entry(p).write].base.id}
        return key.id != ring.target or wanted != moving

    # Leaving Idle.

    def _start(self) -> None:
        ring, intent = self.ring, self.intent
        if intent.key is None:
            return
        due = intent.trigger != ring.trigger or self._is_scheduled()
        key = targets.wanted_key(ring, intent.key, self.entropy, renew=due)
        changes = targets.changes(ring, intent, key)
        key_ids = self.seen.verdict.key_ids
        due |= self.seen.verdict.open and bool(key_ids) and bool(ring.swept_at) and key_ids != ring.key_ids
        if not (changes or due or ring.sweep_owed or retention.has_excess(ring, intent)):
            return

        if not self.seen.may_start and self.stored.phase is Phase.IDLE:
            blocked = Blocked(Reason.AWAITING_SLOT, "The limit on rotations at once has been reached")
            if self.first_contact:
                raise blocked
            self.blockers.append(blocked.blocker)
        elif changes and not self._needs_room_for(key):
            self._deploy_read_only(key, changes)
        else:
            if due and not changes:
                self.ring = replace(self._recorded(key), trigger=intent.trigger)
            self.ring = replace(self.ring, sweep_owed=True).entering(Phase.MIGRATING, self.now)

    def _is_scheduled(self) -> bool:
        schedule = self.intent.schedule
        return bool(schedule and self.now >= schedule.due(self.ring) and not self.seen.scaled_to_zero)

    def _needs_room_for(self, key: Key) -> bool:
        others = {other.id for other in self.ring.previous_keys()} - {key.id, PLAINTEXT.id}
        return self.intent.fixed_layout and bool(others) and retention.has_excess(self.ring, self.intent)

    def _recorded(self, key: Key) -> Keyring:
        ring = self.ring.with_keys([key], self.now)
        rotation = Rotation(ring.keys[ring.active].ref, key.ref, ring.phase, self.now)
        return replace(ring, target=key.id, history=(rotation, *ring.history)[:HISTORY_LIMIT])

    def _deploy_read_only(self, key: Key, changes: dict[str, Key]) -> None:
        ring = self._recorded(key)
        if not self.intent.fixed_layout:
            changes = targets.named(ring, changes)
        resources = dict(ring.resources)
        for pattern, new in changes.items():
            entry = ring.entry(pattern)
            # A key that has written before is not dropped without a sweep, even if this is interrupted.
            entry = entry.reading(new.id) if new.id in entry.earlier else entry
            resources[pattern] = replace(entry, target=new.id)
        ring = ring.with_keys(list(changes.values()), self.now)
        ring = replace(ring, resources=resources, pending_trigger=self.intent.trigger)
        self.ring = ring.entering(Phase.READ_ONLY_DEPLOY, self.now)
        self._render(self._promoted())  # a rotation that could not go on is refused before it begins

    # The gate is open on this phase's config.

    def _promote(self) -> None:
        if blocker := self._hold(Phase.WRITE_PROMOTE):
            self.blockers.append(blocker)
        else:
            self.ring = self._promoted().entering(Phase.WRITE_PROMOTE, self.now)

    def _promoted(self) -> Keyring:
        ring = self.ring
        resources = {}
        for pattern, entry in ring.resources.items():
            key = entry.target or entry.write
            counts = key != entry.write or (key == PLAINTEXT.id and ring.target != ring.active)
            resources[pattern] = entry.writing(key) if counts else replace(entry, target=None)
        return replace(ring, resources=resources, trigger=ring.pending_trigger, pending_trigger="")

    def _migrate(self) -> None:
        self.ring = replace(self.ring, sweep_owed=True).entering(Phase.MIGRATING, self.now)

    def _finish_sweep(self) -> None:
        excess = retention.has_excess(self.ring, self.intent)
        hold = self._hold(Phase.RETIRING) if excess else None
        if hold and not self.ring.sweep_owed:
            self.blockers.append(hold)  # approval brings a new sweep, as this one will be old by then
            return
        if not self.seen.swept:
            self.sweep = True
            return
        ring = replace(
            self.ring, sweep_owed=False, swept_at=self.now, key_ids=dict(self.seen.verdict.key_ids)
        )
        if ring.target:
            ring = replace(ring.closing(COMPLETED, self.now), active=ring.target, rotated_at=self.now)
        if hold:
            self.blockers.append(hold)
        elif excess:
            ring = retention.without_excess(ring, self.intent).entering(Phase.RETIRING, self.now)
        self.ring = ring
        if not excess:
            self._rest()

    def _rest(self) -> None:
        if self.ring.phase is not Phase.IDLE:
            self.ring = retention.archived(self.ring).entering(Phase.IDLE, self.now)
            self._start()  # so that Ready is never reported while another key waits its turn

    def _hold(self, phase: Phase) -> Blocker | None:
        # Tied to this config, so that an approval left on the object does not pass the next rotation.
        occasion = f"{self._numbered().serial}/{self._revision().name}"
        token = f"{phase}-{hashlib.sha256(occasion.encode()).hexdigest()[:8]}"
        if phase not in self.intent.hold_before or token in self.intent.approvals:
            return None
        return Blocker(Reason.AWAITING_APPROVAL, f"{phase} waits for `planekeeper approve`", token)

    _ON_OPEN_GATE: dict[Phase, Callable[["_Decision"], None]] = {
        Phase.READ_ONLY_DEPLOY: _promote,
        Phase.WRITE_PROMOTE: _migrate,
        Phase.MIGRATING: _finish_sweep,
        Phase.RETIRING: _rest,
        Phase.IDLE: _rest,
    }
