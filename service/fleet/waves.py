"""Which tenants get a set's template next.

Each policy says which revision it has, and the set's status says how many may have the present one. Nothing
else is remembered. If the status is lost, the waves begin again from the first, which only adds waiting.

A new tenant stands outside the waves until it is first Ready. It gets the present template at once, and
since it may be only half made, its stall says nothing about that template and halts nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from service.api.meta import Condition, ObjectKey, span, timestamp
from service.api.policyset import Counts, EncryptionPolicySet, RawPolicy, Remark, SetStatus, Wave
from service.fleet.standing import at_rest, failed_check, hold, holds, is_paused, is_pending, moment
from service.fleet.templates import Applied, Template, Write, admission
from service.fleet.tenants import NAME_TAKEN, Fleet, Tenant
from service.rotation.work import WAVE, Work, waits_for

RETRY = timedelta(seconds=30)  # after a write that was rejected
_NEW_FOR = timedelta(days=1)  # a selector that is widened must not restart a whole fleet at once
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
    arrivals: Sequence[Write]  # for new tenants. They ignore waves and halts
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
        if size > grown[-1]:
            grown.append(size)
    return grown[1:]


def health(policy: RawPolicy) -> tuple[Health, str, str]:
    """With a reason and a message."""
    if is_pending(policy):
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


def is_new(tenant: Tenant, now: datetime) -> bool:
    if tenant.policy:
        return Applied.of(tenant.policy).new
    made = moment(tenant.made)
    return bool(made and not tenant.has_keyring and now - made < _NEW_FOR)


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
    """A tenant that the waves have reached, or a new one."""

    tenant: Tenant
    health: Health
    reason: str
    message: str

    @property
    def remark(self) -> Remark:
        return Remark(*self.tenant.key, self.reason, self.message[:_MESSAGE_LENGTH])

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
        self.newcomers: list[_Member] = []
        self.arrivals: list[Write] = []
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
        """Among the newcomers, members or outdated. Returns whether someone's edit is to be undone."""
        policy, applied, revision = tenant.policy, Applied.of(tenant.policy), self.template.revision
        has_it = applied.revision == revision
        rejection = rejection if rejection and rejection.revision == revision else None
        edits = self.template.edited(tenant) if has_it else []
        if is_new(tenant, self.now):
            self.newcomers.append(self._welcome(tenant, rejection, has_it=has_it))
        elif policy and has_it and not edits:
            self.members.append(_Member(tenant, *health(policy)))
        elif rejection:
            self.members.append(_Member(tenant, Health.STALLED, "Rejected", rejection.message))
            if self._may_retry(rejection):
                retry = self.template.repair if self._needs_repair(tenant) else self._write
                self.writes.append(retry(tenant))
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

    def _welcome(self, tenant: Tenant, rejection: Rejection | None, *, has_it: bool) -> _Member:
        ready = _is_ready(tenant)
        if tenant.policy and has_it and not ready:
            return _Member(tenant, *health(tenant.policy))
        if not rejection or self._may_retry(rejection):
            self.arrivals.append(admission(tenant) if ready else self.template.welcome(tenant))
        if rejection:
            return _Member(tenant, Health.STALLED, "Rejected", rejection.message)
        return _Member(tenant, Health.WORKING, "New", "Its policy is being written")

    def _may_retry(self, rejection: Rejection) -> bool:
        """If not, it wakes the set when it may."""
        if rejection.time + RETRY > self.now:
            self.wakes.append(rejection.time + RETRY)
        return rejection.time + RETRY <= self.now

    def _needs_repair(self, tenant: Tenant) -> bool:
        """Also if the template that it was last tried with has failed it, and there is another now."""
        if tenant.policy is None:
            return tenant.has_keyring
        tried = Applied.of(tenant.policy).repair
        return tried not in ("", self.template.revision) and health(tenant.policy)[0] is Health.STALLED

    def _write(self, tenant: Tenant) -> Write:
        return self.template.write(tenant, ready=_is_ready(tenant))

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
        levels = (Health.STALLED, Health.HELD, Health.WORKING)
        stalled, held, working = (
            [*self._those(level), *(each for each in self.newcomers if each.health is level)]
            for level in levels
        )
        holdups = [member.remark for members in (stalled, held, working) for member in members[:_NAMED]]
        skipped = sorted(self.fleet.skipped, key=lambda remark: remark.reason != NAME_TAKEN)
        updated = len(self.members) + len(self.newcomers)
        counts = Counts(len(self.fleet.tenants), updated, ready, len(held), len(stalled), len(skipped))
        reason, message = self._summary(wave, counts, holdups, [s for s in skipped if s.reason == NAME_TAKEN])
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
        written = {write.tenant.key for write in (*self.arrivals, *self.writes)}
        ahead = () if waits_for(Work.REVOCATION, WAVE) else self.fleet.tenants
        revocations = (self.template.revocation(tenant) for tenant in ahead if tenant.key not in written)
        wake_at = min(self.wakes, default=None)
        return Decision(self.arrivals, self.writes, list(filter(None, revocations)), status, reason, wake_at)

    def _summary(
        self, wave: Wave | None, counts: Counts, holdups: Sequence[Remark], unnamed: Sequence[Remark]
    ) -> tuple[Reason, str]:
        def naming(remarks: Sequence[Remark]) -> str:
            return "".join(f"; {f.namespace}/{f.name}: {f.message or f.reason}" for f in remarks[:1])

        if wave is None or (not self.outdated and self._is_through()):
            if not (counts.total or counts.skipped):
                return Reason.UP_TO_DATE, "No workload matches the selectors"
            said = f"{counts.ready} of {counts.total} policies have the template and are Ready"
            said += f", and {counts.skipped} more workloads are left alone" if counts.skipped else ""
            if counts.stalled or unnamed:
                return Reason.INCOMPLETE, said + naming(holdups if counts.stalled else unnamed)
            if counts.ready + counts.held < counts.total:
                return Reason.IN_PROGRESS, said
            return Reason.HELD if counts.held else Reason.UP_TO_DATE, said + naming(holdups)
        where = f"Wave {wave.number} of {wave.count}"
        if self._is_halted():
            limit = (
                f"{len(self._those(Health.STALLED))} stalled, and maxStalled is {self.owner.spec.max_stalled}"
            )
            return Reason.HALTED, f"{where} is halted: {limit}{naming(holdups)}"
        if began := moment(wave.ready_since):
            return Reason.SOAKING, f"{where} is Ready, and soaks until {timestamp(began + self.soak)}"
        size = max(len(self.members), min(wave.size, counts.total - len(self.newcomers)))
        said = f"{where}: {counts.ready} of {size} Ready"
        if (held := self._those(Health.HELD)) and not (self.writes or self._those(Health.WORKING)):
            return Reason.HELD, said + naming([held[0].remark])
        return Reason.IN_PROGRESS, said


def _is_ready(tenant: Tenant) -> bool:
    return bool(tenant.policy and health(tenant.policy)[0] is Health.READY)
