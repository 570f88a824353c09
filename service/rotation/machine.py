"""The state machine: one function from what is wanted, stored and observed to the next step.

Idle ──► ReadOnlyDeploy ──► WritePromote ──► Migrating ──► Retiring ──► Idle
  │            │ another key is wanted           ▲  │ nothing to drop     ▲
  │            └─► Idle (Interrupted)            │  └─────────────────────┤
  └──────────────── a sweep is all it takes ─────┘

"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import Json
from service.api.policy import Vanished
from service.census import coverage, datastore
from service.census.datastore import Census
from service.census.witness import Witnessed
from service.keys import canary, collisions, plugins, retention, revocation, targets
from service.keys.canary import Mark, Proof
from service.keys.key import PLAINTEXT, Entropy, Generated, Key
from service.keys.keyring import HISTORY_LIMIT, Keyring, Phase, Rotation, new_keyring
from service.keys.plugins import Plugins
from service.keys.revision import FoundConfig, Renderer, Revision
from service.rotation import adoption, takeback, trials, waits
from service.rotation.adoption import Server
from service.rotation.gate import Verdict
from service.rotation.intent import Intent
from service.rotation.ownership import Standing


@dataclass(frozen=True, slots=True)
class Observed:
    now: datetime
    configs: Sequence[FoundConfig]  # the delivered one first
    carries: Callable[[Revision], bool]  # whether that is the revision that has been delivered
    verdict: Verdict = field(default_factory=Verdict)  # on the delivered revision; shut if nobody asked
    servers: Sequence[Server] = ()
    swept: bool = False  # a whole sweep has just ended, and nothing has voided it
    may_start: bool = True  # the limit on rotations at once leaves room
    scaled_to_zero: bool = False
    vanished: tuple[Vanished, ...] = ()
    # The resourceVersion of a config Secret that is edited in place. Empty where each config is a new one.
    target_version: str = ""
    canary: bool = False  # it may be used
    proof: Proof | None = None  # of the target, by the pods that the verdict is on
    needs_serial: bool = False  # a pod can show which config it has loaded only through the canary
    new_mark: str = ""  # the one that the sweep left
    mark: Mark | None = None  # the one in the guest, if it was read
    lacks_key: bool = False  # the delivered config cannot read something that is stored
    unserved: Sequence[str] | None = ()  # of the wanted resources; None if that is not known
    served: Sequence[str] = ()
    reads_all: bool = False  # the pods were asked, and there is nothing that they cannot read
    witnessed: Witnessed | None = None  # None if they were not asked for their counts
    standing: Standing | None = None  # None if the guest was not asked
    plugins: Plugins = field(default_factory=Plugins)
    census: Census | None = None  # the one that the sweep ended with
    erasure_left: str | None = None  # what an erasure that has ended could not remove
    vet: Callable[[Revision], object] = lambda revision: None  # raises `Blocked` if it cannot be delivered


@dataclass(frozen=True, slots=True)
class Step:
    ring: Keyring
    revision: Revision
    deliver: bool = False
    opened: bool = False  # the gate has opened on a revision for the first time: older ones can go
    sweep: bool = False  # a sweep should be running
    used_sweep: bool = False
    awaits_gate: bool = False
    blockers: tuple[Blocker, ...] = ()
    wants_proof: bool = False
    doubted: bool = False  # whether the guest is ours
    erase: bool = False  # an erasure should be running
    jobs: tuple[Json, ...] = ()  # to create

    @property
    def settled(self) -> bool:
        return self.ring.phase is Phase.IDLE and not (
            self.awaits_gate or self.blockers or self.ring.sweep_owed or self.erase
        )


def decide(
    intent: Intent, stored: Keyring | None, seen: Observed, render: Renderer, entropy: Entropy = os.urandom
) -> Step:
    """Raises `Blocked` where nothing may be written. A wish that is refused is among the step's blockers."""
    return _Decision(intent, stored, seen, render, entropy).step()


def _content(ring: Keyring) -> object:
    """All that a config is made of, but its serial."""
    return ring.providers(), ring.trial, ring.names_serial


class _Decision:
    def __init__(
        self, intent: Intent, stored: Keyring | None, seen: Observed, render: Renderer, entropy: Entropy
    ) -> None:
        self.intent, self.seen, self.now, self.entropy = intent, seen, seen.now, entropy
        self.first_contact = stored is None
        self.stored = stored or new_keyring(intent.owner, intent.trigger, seen.now)
        self.ring = replace(self.stored, owner=intent.owner, vanished=seen.vanished)
        self.blockers: list[Blocker] = [intent.refusal] if intent.refusal else []
        self.waits = waits.Waits(intent, seen.now)
        self.sweep = self.used_sweep = self.wants_proof = False
        self._last_serial = max(self.stored.serial, *(config.serial for config in seen.configs), 0)
        self._reissue = False
        self._in_use: set[str] = set()  # the keys of the configs that the pods run, or would start with
        self._redirect: Key | None = None  # the wanted key, while its new settings are not in force
        self._doubts = seen.standing.doubts if seen.standing else []
        self._render = render
        self._stored_content = _content(self.stored)
        self._stored_revision = render(self.stored)

    def step(self) -> Step:
        self.ring = waits.with_hooks_done(self.ring, self.intent)
        self._catch_up()
        self._repair()
        self._take_back()
        if self.ring.phase is Phase.READ_ONLY_DEPLOY and self._target_is_unwanted():
            self.ring = self.ring.interrupted(self.now)
        if self.ring.phase is Phase.MIGRATING and self._escapes():
            self.ring = replace(self.ring.interrupted(self.now), active=self.ring.target or self.ring.active)
        if self.ring.phase is Phase.IDLE:
            self._start()

        revision = self._revision()
        is_open = self.seen.verdict.open and self.seen.carries(revision)
        opened = is_open and not self._has_settled_on(revision)
        if opened:
            issued: tuple[str, ...] = (self.seen.verdict.config_hash,)
            self.ring = replace(self.ring, settled=revision.name, issued=issued, adding=())
        if is_open and self._may_advance():
            self._ON_OPEN_GATE[self.ring.phase](self)
            revision = self._revision()

        deliver = not self.seen.carries(revision)
        if deliver:
            issued = tuple(dict.fromkeys([*self.ring.issued, revision.config_hash]))
            adding = takeback.adding(self.ring, self._in_use) if self.seen.target_version else ()
            self.ring = replace(self.ring, issued=issued, replaces=self.seen.target_version, adding=adding)
        erase = self._erase()
        self.ring = self._numbered()
        idle = self.ring.phase is Phase.IDLE
        at_rest = idle and not (revocation.forgettable(self.ring) or self._redirect or self._tries_again())
        awaits_gate = deliver or not (at_rest and self._has_settled_on(revision))
        # A keyring that has only moved may stay where it is until there is work for it.
        waits_for_owner = not (at_rest and not self.ring.sweep_owed) or any(
            d.reason.stalls for d in self._doubts
        )
        self.blockers += [*(self._doubts if waits_for_owner else ()), *self.waits.blockers]
        if deliver:
            self.blockers.append(
                Blocker(Reason.ROLLOUT_IN_PROGRESS, f"Revision {revision.name} is on its way")
            )
        elif awaits_gate:
            self.blockers += self.seen.verdict.blockers
        blockers = tuple(dict.fromkeys(self.blockers))
        return Step(
            self.ring,
            revision,
            deliver,
            opened,
            self.sweep,
            self.used_sweep,
            awaits_gate,
            blockers,
            self.wants_proof,
            self._is_doubted(),
            erase,
            tuple(self.waits.jobs),
        )

    def _revision(self) -> Revision:
        ring = self._numbered()
        return self._stored_revision if ring.serial == self.stored.serial else self._render(ring)

    def _numbered(self) -> Keyring:
        behind = self._last_serial > self.stored.serial
        changed = behind or self._reissue or _content(self.ring) != self._stored_content
        return replace(self.ring, serial=self._last_serial + changed)

    def _has_settled_on(self, revision: Revision) -> bool:
        return self.ring.settled == revision.name and len(self.ring.issued) == 1

    def _is_doubted(self) -> bool:
        """Work that is running outlasts a read that failed."""
        return bool(self._doubts and self.seen.standing and not self.seen.standing.unread)

    def _may_advance(self) -> bool:
        intent = self.intent
        if self._doubts or (intent.refusal and intent.refusal.reason is Reason.CANARY_UNAVAILABLE):
            return False
        return intent.key is not None or bool(
            intent.refusal and self.ring.phase is not Phase.READ_ONLY_DEPLOY
        )

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        """Takes back a change that no deliverable config can express, so that the rest goes on without it."""
        before = self.ring
        try:
            yield
            if self.ring != before:
                collisions.refuse_new_aescbc_namesakes(before, self.ring)
                self.seen.vet(self._revision())
        except Blocked as refusal:
            if self.first_contact:
                raise
            self.ring = before
            self.blockers.append(refusal.blocker)

    # What applies in any phase.

    def _catch_up(self) -> None:
        """Makes the keyring account for everything that is out there."""
        seen, ring = self.seen, self.ring
        carried = seen.carries(self._stored_revision)
        found = adoption.Findings.of(ring, seen.configs, seen.servers, self._render, thorough=not carried)
        self._last_serial = max([self._last_serial, *(config.serial for config in found.configs)])
        if not (self.first_contact or carried):
            ring = self._distrusting_the_past(ring, found)
        ring = revocation.noted(adoption.adopt(ring, found, self.now), self.intent.revoked_keys, self.now)
        ring = coverage.noted(
            ring, seen.served, seen.mark, self.intent.approvals, first_contact=self.first_contact
        )
        self._in_use = {
            id_ for each in found.configs if each.in_use for p in each.providers for id_ in each.keys_of(p)
        }
        if (standing := seen.standing) and not standing.unread:
            doubts = {each.approval: each.message for each in standing.doubts if each.approval}
            ring = replace(ring, guest=standing.guest, home=standing.home, doubts=doubts)
        if ring.witnessed is None and ring.phase is Phase.IDLE and seen.witnessed and seen.verdict.open:
            ring = replace(ring, witnessed=seen.witnessed.counts)
        ring = retention.with_written_target(ring, seen.mark, seen.witnessed.keys if seen.witnessed else ())
        self.ring = replace(ring, names_serial=True) if seen.needs_serial else ring
        read = seen.witnessed.since(ring) if seen.witnessed else ()
        with self._unless_refused():
            self.ring = retention.put_back(self.ring, seen.mark, read, self.now, lacks_key=seen.lacks_key)

    def _distrusting_the_past(self, ring: Keyring, found: adoption.Findings) -> Keyring:
        """The stored revision was reverted or never delivered, so an earlier gate or sweep proves nothing."""
        untouched = self.seen.target_version == ring.replaces
        # The same bytes must not be delivered a second time: see `for_reload`.
        self._reissue = not untouched
        ring = ring.unretired(self.now)
        gate_stands = self.seen.verdict.open and not ring.imported
        if waiting := found.not_yet_promoted(ring, gate_stands=gate_stands, delivered=not untouched):
            ring = ring.unpromoted(waiting, self.now)
        if ring.settled == self._stored_revision.name:
            ring = replace(ring, sweep_owed=True, settled="")
        return ring

    def _repair(self) -> None:
        self._refuse_a_revoked_wish()
        intent = self.intent
        if isinstance(intent.key, Key) and intent.key.name:
            with self._unless_refused():
                self._mend(intent.key)
        on_trial = self.ring.trial and self.ring.trial.settings
        if on_trial and on_trial != (self._redirect and self._redirect.kms):
            self.ring = replace(self.ring, trial=None)
        if intent.key is not None or intent.refusal:
            with self._unless_refused():
                self.ring = retention.retained(self.ring, intent, self.now)
        for name in retention.missing(self.ring, intent):
            if name in (each.ref.name for each in self.ring.revoked):
                why = "has been revoked; take it out"
            else:
                why = "the keyring does not hold; import an export that has it"
            self.blockers.append(Blocker(Reason.KEY_NOT_FOUND, f"keepKeys names {name}, which {why}"))
        settings = (intent.window, intent.datastore and intent.datastore.access)
        self.blockers += [each for each in settings if isinstance(each, Blocker)]

    def _mend(self, wish: Key) -> None:
        """Settings that may reach another key are first tried beside the old ones, while those work."""
        ring = self.ring
        held = None if self._takes_over else plugins.redirected(ring, wish)
        token = f"Settings-{canary.digest(held and held.kms, wish.kms)[:8]}"
        if held and token not in self.intent.approvals and held.name not in self.seen.plugins.dead:
            self._redirect = wish
            if obstacle := self._obstacle_to(canary.with_another_trial(ring, held.id, wish.kms)):
                message = (
                    f"The new settings of {held.ref} may reach another key, and cannot be tried beside the "
                    f"old ones: {obstacle.message}. If it is the same key, approve; if not, change kms.name"
                )
                self.blockers.append(Blocker(obstacle.reason, message, token))
            return
        self.ring = targets.mended(ring, wish, first_contact=self.first_contact)
        if ring.phase is Phase.READ_ONLY_DEPLOY and self.ring.keys != ring.keys:  # it may be another key now
            self.ring = replace(self.ring, same_key=None)
            if ring.trial and ring.trial.against:
                self.ring = canary.with_another_trial(self.ring)

    def _obstacle_to(self, on_trial: Keyring) -> Blocker | None:
        try:
            self.seen.vet(self._render(canary.with_sample(on_trial)))
        except Blocked as refusal:
            return refusal.blocker
        if not self.seen.canary:
            return Blocker(Reason.CANARY_UNAVAILABLE, "that needs the canary and attestation")
        stuck = self.seen.plugins.stuck
        return Blocker(Reason.POD_NOT_READY, f"{stuck} is not ready") if stuck else None

    def _take_back(self) -> None:
        seen = self.seen
        if self._tries_again() and seen.verdict.open and seen.carries(self._stored_revision):
            self.ring = replace(self.ring, taken_back=None)
        self.ring = takeback.applied(self.ring, self.intent, seen.plugins, self.now)
        if self.ring.taken_back:
            self.blockers.append(takeback.blocker(self.ring.taken_back))

    def _tries_again(self) -> bool:
        return takeback.is_worth_another_try(self.ring, self.intent, self.seen.plugins)

    def _escapes(self) -> bool:
        """From a key whose new key_id has yet to pass its trial, and perhaps never will."""
        ring, wish = self.ring, self.intent.key
        if wish is None or not self._has_untried_key_id():
            return False
        key = targets.wanted_key(ring, wish, self.entropy)
        return key.id != (ring.target or ring.active) and not self._needs_room_for(key)

    def _refuse_a_revoked_wish(self) -> None:
        if isinstance(wish := self.intent.key, Key):
            try:
                revocation.refuse(self.ring, wish, self.intent.revoked_keys)
            except Blocked as refusal:
                if self.first_contact:
                    raise
                self.intent = self.intent.refused(refusal.blocker)
                self.blockers.append(refusal.blocker)

    def _target_is_unwanted(self) -> bool:
        ring = self.ring
        if self.intent.key is None:
            return ring.is_revoked(ring.keys[ring.target or PLAINTEXT.id])
        key = targets.wanted_key(ring, self.intent.key, self.entropy)
        wanted = {p: new.base.id for p, new in targets.changes(ring, self.intent, key).items()}
        under_way = {p: ring.keys[e.target].base.id for p, e in ring.resources.items() if e.target}
        moving = {p: id_ for p, id_ in under_way.items() if id_ != ring.keys[ring.entry(p).write].base.id}
        return key.id != ring.target or wanted != moving

    # Leaving Idle.

    def _start(self) -> None:
        intent, seen = self.intent, self.seen
        stale = seen.verdict.open and seen.witnessed and seen.witnessed.since(self.ring)
        restored = canary.is_restored(self.ring, seen.mark)
        if stale or restored or datastore.wants_a_census(self.ring, intent.datastore):
            self.ring = replace(self.ring, sweep_owed=True)
        if intent.key is None and not intent.refusal:
            return
        if intent.key is not None and not (self._redirect or takeback.holds_back(self.ring, intent.key)):
            with self._unless_refused():
                self._start_rotation(intent.key)
        ring = self.ring
        if ring.phase is not Phase.IDLE or not (ring.sweep_owed or retention.has_excess(ring, intent)):
            return
        if self._escapes():
            return
        owed = ring.sweep_owed or any(ring.is_revoked(key) for key in ring.previous_keys())
        if (owed and not (self._takes_over or self._doubts)) or self._may_begin(None):
            self._migrate()

    def _start_rotation(self, wish: Key | Generated) -> None:
        ring, intent, verdict = self.ring, self.intent, self.seen.verdict
        due = intent.trigger != ring.trigger or self._is_scheduled()
        key = targets.wanted_key(ring, wish, self.entropy, renew=due)
        changes = targets.changes(ring, intent, key)
        # The KMS has changed the key under us, so a sweep is owed. A dropped target's key_id is no news.
        key_ids = {name: id_ for name, id_ in verdict.key_ids.items() if name in ring.kms_names()}
        new_key_id = bool(verdict.open and key_ids and ring.swept_at) and key_ids != ring.key_ids
        if changes and not self._needs_room_for(key):
            targets.refuse_namesake(ring, key)
            if self._may_begin(Phase.READ_ONLY_DEPLOY):
                self._deploy_read_only(key, changes)
                if key.id != PLAINTEXT.id and not intent.fixed_layout:
                    targets.refuse_to_decrypt_by_mistake(self.ring, self.seen.unserved)
        elif changes:
            if self._may_begin(None):
                self._migrate()
        elif (new_key_id and not self._doubts) or (due and self._may_begin(Phase.MIGRATING)):
            self.ring = replace(self._recorded(key), trigger=intent.trigger)
            self._migrate()

    @property
    def _takes_over(self) -> bool:
        """A keyring that is rebuilt from our own configs is no new start: it may owe a repair."""
        return self.first_contact and not self._last_serial

    def _may_begin(self, phase: Phase | None) -> bool:
        """For work that nothing makes urgent. `phase` is that whose hold and hooks apply."""
        ring, intent, wait = self.ring, self.intent, self.waits
        phase = Phase.READ_ONLY_DEPLOY if self._takes_over else phase
        hurried = revocation.writes(ring) or (
            intent.passes_window and (self._takes_over or intent.trigger != ring.trigger)
        )
        # Both are told, so that an approval can be given ahead of the window.
        occasion = f"{self.stored.serial}/{intent.wish}"
        held = wait.for_owner(self._doubts) or (
            phase is Phase.READ_ONLY_DEPLOY and wait.for_approval(phase, occasion)
        )
        closed = not hurried and wait.for_window()
        has_room = self.seen.may_start or self.stored.phase is Phase.READ_ONLY_DEPLOY
        waiting = (
            held
            or closed
            or wait.for_slot(has_room=has_room)
            or (phase and wait.for_hooks(phase, None if self.first_contact else ring))
        )
        if waiting and self._takes_over:
            raise waits.Deferred(wait)
        return not waiting

    def _is_scheduled(self) -> bool:
        schedule = self.intent.schedule
        return bool(schedule and self.now >= schedule.next_start(self.ring) and not self.seen.scaled_to_zero)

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
        if self.seen.canary and canary.needs_trial(self.ring):
            self.ring = canary.with_trial(self.ring)
        self._render(self.ring.promoted())  # a rotation that could not go on is refused before it begins

    # The gate is open on this phase's config.

    def _promote(self) -> None:
        key_ids = self.seen.verdict.key_ids
        tries = self.seen.canary and canary.needs_trial(self.ring)
        if tries and self.ring.trial:
            if not self._passes(trials.of_target(self.ring, self.seen.proof, self.seen.plugins)):
                return
        elif not tries and (shared := plugins.shared_key_id(self.ring, key_ids)):
            self.ring = replace(self.ring, same_key=plugins.is_telling(shared))
        ring = self.ring
        if tries and not ring.trial:
            self.ring = canary.with_trial(ring)  # the rotation began without the canary
        elif blocker := revocation.same_kms_key(ring, plugins.target_key_id(ring, key_ids)):
            self.blockers.append(blocker)
        elif ring.trial and ring.trial.against and self.intent.waits_before(Phase.WRITE_PROMOTE):
            self.ring = canary.with_another_trial(ring)  # which is made again once the wait is over
        elif not self._is_held(Phase.WRITE_PROMOTE):
            self.ring = plugins.as_tried(ring, key_ids).promoted().entering(Phase.WRITE_PROMOTE, self.now)

    def _passes(self, trial: trials.Outcome) -> bool:
        self.ring, self.wants_proof = trial.ring, trial.wants_proof
        self.blockers += [trial.blocker] if trial.blocker else []
        return trial.passed

    def _begin_sweep(self) -> None:
        if not self._is_held(Phase.MIGRATING):
            self._migrate()

    def _migrate(self) -> None:
        self.ring = replace(self.ring, sweep_owed=True).entering(Phase.MIGRATING, self.now)

    def _finish_sweep(self) -> None:
        excess, swept = retention.has_excess(self.ring, self.intent), self._is_swept()
        held = excess and (swept or not self.ring.sweep_owed) and self._is_held(Phase.RETIRING)
        if held and not self.ring.sweep_owed:
            return  # its end brings a new sweep, as this one will be old by then
        if self._has_untried_key_id():
            self._try_key_id()
            return
        if not swept:
            self.sweep = True
            return
        self.used_sweep = True
        key_ids, census, witnessed = dict(self.seen.verdict.key_ids), self.seen.census, self.seen.witnessed
        ring = self.ring.completed(key_ids, self.now)
        ring = replace(ring, sweep_owed=False, swept_at=self.now, key_ids=key_ids, mark=self.seen.new_mark)
        ring = replace(ring, etcd=census.record(self.now) if census else None, tried={})
        ring = replace(ring, witnessed=witnessed.counts if witnessed else None)
        if excess and not held:
            ring = retention.without_excess(ring, self.intent).entering(Phase.RETIRING, self.now)
        self.ring = ring
        if not excess:
            self._rest()

    def _has_untried_key_id(self) -> bool:
        ring, seen = self.ring, self.seen
        has_stale = bool(seen.witnessed and seen.witnessed.counts)
        return bool(ring.trial) or (
            seen.canary and plugins.untried(ring, seen.verdict.key_ids, has_stale=has_stale)
        )

    def _try_key_id(self) -> None:
        ring, seen = self.ring, self.seen
        restarts = not (ring.trial or seen.plugins.across or seen.target_version)
        if not seen.canary:
            self.ring = replace(ring, trial=None)
        elif not (restarts and self.waits.for_window()):
            self._passes(trials.of_key_id(ring, seen.proof, seen.plugins))

    def _is_swept(self) -> bool:
        """With a datastore, only if the census was of the keys that would leave now."""
        check, census = self.intent.census(self.ring), self.seen.census
        agrees = check is None or (census is not None and census.check.digest == check.digest)
        return self.seen.swept and agrees

    def _rest(self) -> None:
        self.ring = retention.archived(self.ring).entering(Phase.IDLE, self.now)
        self._start()  # so that Ready is never reported while another key waits its turn

    def _tidy(self) -> None:
        wish, seen = self._redirect, self.seen
        tries = wish and not any(each.approval for each in self.blockers)
        if wish and tries and self._passes(trials.of_settings(self.ring, wish, seen.proof, seen.plugins)):
            self._redirect = None
        self._forget()

    def _forget(self) -> None:
        """A sweep has shown that nothing needs these keys. A restore since would have undone that."""
        ring, seen = self.ring, self.seen
        unchecked = not seen.reads_all or (seen.canary and ring.mark and seen.mark is None)
        if not (ring.sweep_owed or seen.lacks_key or unchecked):
            self.ring = revocation.forgotten(ring)

    def _is_held(self, phase: Phase) -> bool:
        occasion = f"{self._numbered().serial}/{self._revision().name}"
        return self.waits.for_approval(phase, occasion) or self.waits.for_hooks(phase, self.ring)

    def _erase(self) -> bool:
        """Returns whether an erasure should be running."""
        if self.ring.phase is not Phase.IDLE or self._is_doubted():
            return False
        store = self.intent.datastore
        self.ring = datastore.with_erasure_noted(self.ring, store, self.seen.erasure_left, self.now)
        if self.ring.etcd and self.ring.etcd.remains:
            self.blockers.append(Blocker(Reason.ERASURE_FAILED, self.ring.etcd.remains))
        return datastore.owes_erasure(self.ring, store)

    _ON_OPEN_GATE: dict[Phase, Callable[["_Decision"], None]] = {
        Phase.READ_ONLY_DEPLOY: _promote,
        Phase.WRITE_PROMOTE: _begin_sweep,
        Phase.MIGRATING: _finish_sweep,
        Phase.RETIRING: _rest,
        Phase.IDLE: _tidy,
    }
