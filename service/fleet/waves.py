"""Which tenants get a set's template next.

Each policy says which revision it has, and the set's status says how many may have the present one. Nothing
else is remembered. If the status is lost, the waves begin again from the first, which only adds waiting.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from service.api.meta import Condition, ObjectKey, span, timestamp
from service.api.policyset import Counts, EncryptionPolicySet, RawPolicy, Remark, SetStatus, Wave
from service.fleet.standing import at_rest, failed_check, hold, holds, is_paused, moment, state
from service.fleet.templates import Applied, Template, Write
from service.fleet.tenants import NAME_TAKEN, Fleet, Tenant
from service.rotation.work import WAVE, Work, waits_for

RETRY = timedelta(seconds=30)  # after a write that was rejected
_NAMED = 5
_MESSAGE_LENGTH = 300


class Reason(StrEnum):
    UP_TO_DATE = "UpToDate"
    IN_PROGRESS = "WaveInProgress"
    SOAKING = "Soaking"
    HELD = "Held"
    HALTED = "Halted"
    INCOMPLETE = "Incomplete"  # the waves are over, and someone has to see to what they passed over

    @property
    def stalls(self) -> bool:
        return self in (Reason.HALTED, Reason.INCOMPLETE)


class Health(Enum):
    """In the order in which they are worth naming."""

    STALLED = auto()
    HELD = auto()
    WORKING = auto()
    READY = auto()


@dataclass(frozen=True, slots=True)
class Rejection:
    revision: str
    message: str
    time: datetime


@dataclass(frozen=True, slots=True)
class Decision:
    writes: Sequence[Write]  # in order. After one that is rejected, decide again
    revocations: Sequence[Write]  # for tenants that have no other write. They ignore waves and halts
    status: SetStatus  # true before the writes, and to be stored before them if its wave is new
    reason: Reason
    wake_at: datetime | None


def sizes(waves: Sequence[int | str], total: int) -> list[int]:
    """How many tenants have a change after each wave. One that would add none is left out."""
    grown = [0]
    for wave in (*waves, total):
        size = min(total, wave if isinstance(wave, int) else -(-total * int(wave[:-1]) // 100))
        grown += [size] * (size > grown[-1])
    return grown[1:]


def health(policy: RawPolicy) -> tuple[Health, str, str]:
    """With a reason and a message."""
    if state(policy) == "Pending":
        return Health.WORKING, "Pending", "The controller has not seen this spec yet"
    if stalled := holds(policy, "Stalled"):
        return Health.STALLED, stalled.reason, stalled.message
    # While it rotates, Verified is left over from before: the rotation may be the cure.
    if at_rest(policy):
        if check := failed_check(policy):
            return Health.STALLED, "VerificationFailed", check.message
        return Health.READY, "", ""
    asleep = (each for each in policy.status.blockers if each.reason in ("Paused", "ScaledToZero"))
    if blocker := hold(policy) or next(asleep, None):
        return Health.HELD, blocker.reason, blocker.message
    ready = policy.status.condition("Ready")
    return Health.WORKING, ready.reason if ready else "Starting", ready.message if ready else ""


def decide(
    owner: EncryptionPolicySet,
    template: Template,
    fleet: Fleet,
    rejections: Mapping[ObjectKey, Rejection],
    now: datetime,
    namespaces: Sequence[str] = (),
) -> Decision:
    """`namespaces` are the only ones that the fleet was looked for in, if any."""
    return _Waves(owner, template, fleet, now, tuple(namespaces)).decide(rejections)


@dataclass(frozen=True, slots=True)
class _Member:
    """A tenant that the waves have reached."""

    tenant: Tenant
    health: Health
    reason: str
    message: str

    @property
    def ready_since(self) -> datetime | None:
        ready = self.tenant.policy and at_rest(self.tenant.policy)
        return moment(ready.last_transition_time) if ready else None


class _Waves:
    def __init__(
        self,
        owner: EncryptionPolicySet,
        template: Template,
        fleet: Fleet,
        now: datetime,
        namespaces: tuple[str, ...],
    ) -> None:
        self.owner, self.template, self.fleet, self.now = owner, template, fleet, now
        self.namespaces = namespaces
        # What a controller of other namespaces has found says nothing about ours.
        self.last = owner.status if owner.status.namespaces == namespaces else SetStatus()
        self.settled = self.last.settled_revision == template.revision
        self.sizes = sizes(owner.spec.waves, len(fleet.tenants))
        self.soak = span(owner.spec.soak)
        self.members: list[_Member] = []
        self.outdated: list[Tenant] = []
        self.writes: list[Write] = []
        self.wakes: list[datetime] = []

    def decide(self, rejections: Mapping[ObjectKey, Rejection]) -> Decision:
        edited = [tenant for tenant in self.fleet.tenants if self._place(tenant, rejections.get(tenant.key))]
        wave = self.last.wave if self.last.revision == self.template.revision else None
        if not self.sizes:
            return self._conclude(None)
        # Its guest may be down for want of its keys, so it waits for no wave and no halt.
        ahead = [] if waits_for(Work.REPAIR, WAVE) else list(filter(self._needs_repair, self.outdated))
        self.writes += map(self.template.repair, ahead)
        wave = self._soaking(wave or Wave(1, len(self.sizes), self.sizes[0]))
        if not self._is_halted():
            self.writes += map(self._write, edited)
            if self.outdated and len(self.members) >= wave.size:
                wave = self._following(wave)
            # A paused policy would show nothing of the template, so it is nobody's canary.
            queue = sorted(self.outdated, key=lambda tenant: bool(tenant.policy and is_paused(tenant.policy)))
            repaired = {tenant.key for tenant in ahead}  # each policy is written once, at the version read
            due = queue[: max(0, wave.size - len(self.members))]
            self.writes += (self._write(tenant) for tenant in due if tenant.key not in repaired)
        return self._conclude(wave)

    def _place(self, tenant: Tenant, rejection: Rejection | None) -> bool:
        """Among the members or the outdated. Returns whether someone's edit is to be undone."""
        policy, applied, revision = tenant.policy, Applied.of(tenant.policy), self.template.revision
        has_it = applied.revision == revision
        edits = self.template.edited(tenant) if has_it else []
        if policy and has_it and not edits:
            self.members.append(_Member(tenant, *health(policy)))
        elif rejection and rejection.revision == revision:
            self.members.append(_Member(tenant, Health.STALLED, "Rejected", rejection.message))
            if rejection.time + RETRY <= self.now:
                retry = self.template.repair if self._needs_repair(tenant) else self._write
                self.writes.append(retry(tenant))
            else:
                self.wakes.append(rejection.time + RETRY)
        elif policy and edits:
            # Until the template has proved itself the edit may be a rescue, and Ready would prove nothing.
            # After a revocation, the template's Secret may hold the very key that leaked.
            escaping = "key" in edits and policy.spec.get("revokedKeys")
            undo = self.settled and not (is_paused(policy) or escaping)
            level = Health.WORKING if undo else Health.HELD if self.settled else Health.STALLED
            message = f"Its {', '.join(edits)} is no longer the template's; undo that, or change the template"
            self.members.append(_Member(tenant, level, "Edited", message))
            return undo
        elif policy and not _is_ready(tenant) and (self.settled or applied.fallback == revision):
            self.members.append(_Member(tenant, Health.WORKING, "PuttingBack", "It gets its old template"))
            self.writes.append(self._write(tenant))
        else:
            self.outdated.append(tenant)
        return False

    def _needs_repair(self, tenant: Tenant) -> bool:
        """Also if the template that it was last tried with has failed it, and there is another now."""
        if tenant.policy is None:
            return tenant.has_keyring
        tried = Applied.of(tenant.policy).repair
        return tried not in ("", self.template.revision) and health(tenant.policy)[0] is Health.STALLED

    def _write(self, tenant: Tenant) -> Write:
        return self.template.write(tenant, ready=_is_ready(tenant), put_back=self.settled)

    def _those(self, *levels: Health) -> list[_Member]:
        return [member for member in self.members if member.health in levels]

    def _is_halted(self) -> bool:
        return len(self._those(Health.STALLED)) > self.owner.spec.max_stalled

    def _is_through(self) -> bool:
        """Every member is Ready, but for stalls that are put up with."""
        return not (self._is_halted() or self._those(Health.WORKING, Health.HELD))

    def _soaking(self, wave: Wave) -> Wave:
        ready = self._those(Health.READY)
        if (
            not (self.soak and self.outdated and ready and self._is_through())
            or len(self.members) < wave.size
        ):
            return replace(wave, ready_since=None)
        # Stored times are whole seconds. And a member may have been unready while we were not looking.
        began = moment(wave.ready_since) or self.now + timedelta(seconds=1)
        began = max([began, *filter(None, (member.ready_since for member in ready))])
        return replace(wave, ready_since=timestamp(began))

    def _following(self, wave: Wave) -> Wave:
        """The next wave if it may open, else this one."""
        reached, ready = len(self.members), self._those(Health.READY)
        place = next(place for place, size in enumerate(self.sizes) if size > reached)
        following = Wave(place + 1, len(self.sizes), self.sizes[place])
        if following.number == following.count and (self.settled or wave.number == wave.count):
            # A latecomer to the last wave does not wait for the others in it, only for the waves before.
            proven = [
                m for m in ready if not self.soak or (m.ready_since or self.now) + self.soak <= self.now
            ]
            if len(proven) >= [0, *self.sizes][place]:
                return following
        if not self._is_through():
            return wave
        if not ready:  # stalls are put up with, but they are no ground for a larger wave
            return replace(wave, size=reached + 1)
        if (began := moment(wave.ready_since)) and began + self.soak > self.now:
            self.wakes.append(began + self.soak)
            return wave
        return following

    def _conclude(self, wave: Wave | None) -> Decision:
        ready, generation = len(self._those(Health.READY)), self.owner.metadata.generation
        holdups = [
            Remark(*member.tenant.key, member.reason, member.message[:_MESSAGE_LENGTH])
            for level in (Health.STALLED, Health.HELD, Health.WORKING)
            for member in self._those(level)[:_NAMED]
        ]
        skipped = sorted(self.fleet.skipped, key=lambda remark: remark.reason != NAME_TAKEN)
        counts = Counts(
            len(self.fleet.tenants),
            len(self.members),
            ready,
            len(self._those(Health.HELD)),
            len(self._those(Health.STALLED)),
            len(skipped),
        )
        reason, message = self._summary(
            wave, counts, [*holdups, *(s for s in skipped if s.reason == NAME_TAKEN)]
        )
        done, stalls = reason is Reason.UP_TO_DATE, reason.stalls
        conditions = (
            Condition(
                kind, str(true), reason.value, message if true or kind == "Ready" else "", "", generation
            )
            for kind, true in (("Ready", done), ("Reconciling", not (done or stalls)), ("Stalled", stalls))
        )
        finished = ready and not self.outdated and self._is_through()
        status = SetStatus(
            generation,
            self.template.revision,
            self.template.revision if finished else self.last.settled_revision,
            self.namespaces,
            self.template.triggers,
            wave,
            counts,
            tuple(holdups[:_NAMED]),
            tuple(skipped[:_NAMED]),
            tuple(each.following(self.owner.status.conditions, self.now) for each in conditions),
        )
        written = {write.tenant.key for write in self.writes}
        ahead = () if waits_for(Work.REVOCATION, WAVE) else self.fleet.tenants
        revocations = (self.template.revocation(tenant) for tenant in ahead if tenant.key not in written)
        return Decision(
            self.writes, list(filter(None, revocations)), status, reason, min(self.wakes, default=None)
        )

    def _summary(self, wave: Wave | None, counts: Counts, faults: Sequence[Remark]) -> tuple[Reason, str]:
        first = "".join(f"; {f.namespace}/{f.name}: {f.message or f.reason}" for f in faults[:1])
        if wave is None or (not self.outdated and self._is_through()):
            if not (counts.total or counts.skipped):
                return Reason.UP_TO_DATE, "No workload matches the selectors"
            said = f"{counts.ready} of {counts.total} policies have the template and are Ready"
            said += f", and {counts.skipped} more workloads are left alone" if counts.skipped else ""
            return Reason.INCOMPLETE if faults else Reason.UP_TO_DATE, said + first
        where = f"Wave {wave.number} of {wave.count}"
        if self._is_halted():
            limit = f"{counts.stalled} stalled, and maxStalled is {self.owner.spec.max_stalled}"
            return Reason.HALTED, f"{where} is halted: {limit}{first}"
        if began := moment(wave.ready_since):
            return Reason.SOAKING, f"{where} is Ready, and soaks until {timestamp(began + self.soak)}"
        size = max(counts.updated, min(wave.size, counts.total))
        said = f"{where}: {counts.ready} of {size} Ready"
        if counts.held and not (self.writes or self._those(Health.WORKING)):
            return Reason.HELD, said + first
        return Reason.IN_PROGRESS, said


def _is_ready(tenant: Tenant) -> bool:
    return bool(tenant.policy and health(tenant.policy)[0] is Health.READY)
