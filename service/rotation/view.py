"""What a snapshot and the guest's answers say of the apiservers, before anything is decided."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from service.api.blockers import Blocked, Blocker, Reason
from service.api.workloads import Pod
from service.census import witness
from service.census.witness import Reading, Witnessed
from service.keys import canary
from service.keys.key import Key
from service.keys.keyring import Keyring, Phase
from service.keys.revision import Revision, short
from service.rotation import gate, ghosts, ownership
from service.rotation.adoption import Server
from service.rotation.gate import Evidence, Expectation, Verdict
from service.rotation.ghosts import Departures, Orphan
from service.rotation.intent import Intent
from service.rotation.memory import Memory
from service.rotation.ownership import Standing
from service.rotation.snapshot import Answers, Request, Snapshot
from service.rotation.status import Notice
from service.workloads import hosts, versions
from service.workloads.attestation import Attestation
from service.workloads.delivery import Delivery, Mode
from service.workloads.replicas import Replicas

_SHOWN_RIGHTS = 14
_NO_KEY_HELPS = (
    "Retired keys are put back. If this lasts, import an export from the time of the backup, or name "
    "a retired KMS key in keepKeys. A forgotten revoked key needs `keyring import --allow-revoked`"
)


def departures(snapshot: Snapshot, leaseless: str, clock: float) -> Departures:
    noted = (*(snapshot.ring.vanished if snapshot.ring else ()), *snapshot.request.vanished)
    approvals, replicas = snapshot.request.approvals, snapshot.replicas
    if replicas is None:
        return Departures(untraceable=tuple(pod for pod in dict.fromkeys(noted) if pod.uid not in approvals))
    workload, pods, watched = replicas.workload, replicas.pods, replicas.watched
    return Departures.of(
        workload, pods, watched, clock, noted=noted, approvals=approvals, leaseless=bool(leaseless)
    )


@dataclass(frozen=True, slots=True)
class View:
    snapshot: Snapshot
    answers: Answers
    delivery: Delivery
    stored: Revision | None  # the keyring's
    carried: bool  # that is the one that has been delivered
    evidence: Evidence
    verdict: Verdict  # shut if nobody has asked
    servers: Sequence[Server]
    orphans: tuple[Orphan, ...]
    leaseless: str
    standing: Standing

    @classmethod
    def of(
        cls, snapshot: Snapshot, replicas: Replicas, delivery: Delivery, memory: Memory, clock: float
    ) -> "View":
        ring, answers = snapshot.ring, snapshot.answers or Answers()
        stored = delivery.render(ring) if ring else None
        carried = bool(stored and delivery.carries(stored))
        evidence = Evidence(
            replicas.workload,
            replicas.pods,
            _expectation(snapshot.request, ring, delivery),
            departures(snapshot, memory.leaseless, clock),
            _by_serial(answers.attestations, ring, stored),
            answers.leases,
            answers.pods_after,
            replicas.hosts.present,
        )
        orphans, leaseless = memory.orphans, memory.leaseless
        if not isinstance(answers.leases, str):
            leases, orphans = ghosts.timed(answers.leases, evidence.active, orphans, answers.leases_at)
            leaseless = next(
                iter(ghosts.leaseless(leases, evidence.active, evidence.answers, evidence.departures)), ""
            )
            evidence = replace(evidence, leases=leases, departures=departures(snapshot, leaseless, clock))
        verdict = gate.judge(evidence) if snapshot.answers else Verdict()
        servers = list(_servers(snapshot, replicas, delivery, evidence, verdict))
        request = snapshot.request
        standing = ownership.judge(
            ring,
            answers.whereabouts,
            replicas.workload,
            verdict,
            request.approvals,
            uses_canary=request.canary != "Disabled" and not answers.rights_missing,
        )
        if standing.unread and verdict.open:
            verdict = replace(verdict, open=False, blockers=tuple(standing.doubts), key_ids={})
        if any(doubt.reason.stalls for doubt in standing.doubts):
            answers = replace(answers, mark=None, served=())  # they are not of our making
        return cls(
            snapshot,
            answers,
            delivery,
            stored,
            carried,
            evidence,
            verdict,
            servers,
            orphans,
            leaseless,
            standing,
        )

    @property
    def at_rest(self) -> bool:
        ring, stored = self.snapshot.ring, self.stored
        return bool(
            ring and stored and self.carried and ring.phase is Phase.IDLE and ring.settled == stored.name
        )

    # Who is on which config.

    @property
    def proven(self) -> set[str]:
        """The uids of pods that have never served with another config than the delivered one."""
        delivered, loaded = short(self.delivery.config_hash), self.verdict.loaded
        return {
            pod.metadata.uid
            for pod in self.evidence.pods
            if delivered
            == (short(loaded[pod.name]) if pod.name in loaded else self.delivery.config_of(pod)[0])
        }

    @property
    def wrong(self) -> list[str]:
        """The servers that are known to be on another."""
        delivered = short(self.delivery.config_hash)
        unnamed = self.verdict.too_old if self.delivery.mode is Mode.RELOAD and not self.no_canary else ()
        return [s.name for s in self.servers if s.config not in (None, delivered) or s.name in unnamed]

    # What the pods have read.

    @property
    def readings(self) -> Mapping[str, Reading]:
        return self.snapshot.readings or {}

    @property
    def counted(self) -> list[tuple[Pod, Attestation]]:
        """The pods that gave their counts."""
        answers = ((pod, self.evidence.answers.get(pod.name)) for pod in self.evidence.active)
        return [(pod, answer) for pod, answer in answers if answer and answer.reads is not None]

    @property
    def witnessed(self) -> Witnessed:
        answers = {witness.process(pod): answer for pod, answer in self.counted}
        return Witnessed.of(self.snapshot.ring, answers) if self.snapshot.ring else Witnessed()

    @property
    def _telling(self) -> dict[str, Reading]:
        """A pod on another config that cannot read is only in need of a repair."""
        unknown = {pod.name for pod, answer in self.counted if answer.too_old and not answer.serial}
        wrong = set(self.wrong) - (unknown if self.delivery.mode is Mode.RELOAD else set())
        pods = (pod.name for pod, _ in self.counted if self.carried and pod.name not in wrong)
        return {pod: self.readings.get(pod, Reading()) for pod in pods}

    @property
    def unreadable(self) -> Blocker | None:
        for pod, reading in self._telling.items():
            if reading.unreadable:
                remedy = _NO_KEY_HELPS if reading.lacks_key else "Mend the KMS plugin, or its rights"
                message = f"{pod} cannot read what is stored ({reading.unreadable}). {remedy}"
                return Blocker(Reason.UNREADABLE_DATA, message)
        return None

    @property
    def lacks_key(self) -> bool:
        return any(reading.lacks_key for reading in self._telling.values())

    @property
    def unread(self) -> list[Blocker]:
        return [
            Blocker(Reason.GUEST_UNREACHABLE, f"{pod} may be unable to read what is stored: {it.unknown}")
            for pod, it in self._telling.items()
            if it.unknown
        ]

    @property
    def reads_all(self) -> bool:
        return bool(self._telling) and all(each == Reading() for each in self._telling.values())

    # What the guest can do.

    @property
    def no_canary(self) -> str:
        """Why it is not used, or nothing if it is."""
        if self.snapshot.request.canary == "Disabled":
            return "the canary is off"
        missing = ", ".join(self.answers.rights_missing[:_SHOWN_RIGHTS])
        return missing and f"the guest's kubeconfig may not {missing}"

    @property
    def can_try(self) -> bool:
        return self.snapshot.request.attest and not self.no_canary

    @property
    def needs_serial(self) -> bool:
        return self.delivery.mode is Mode.RELOAD and bool(self.verdict.too_old)

    def allowed(self, intent: Intent) -> Intent:
        """The intent, refused if this guest cannot carry it out."""
        request, kms = self.snapshot.request, intent.key.kms if isinstance(intent.key, Key) else None
        reported = (self.answers.version, *(answer.version for answer in self.evidence.answers.values()))
        refusal = self.answers.refusal
        if oldest := min(filter(None, reported), default=None):
            kms_v2 = bool(kms and kms.api_version == "v2")
            refusal = refusal or versions.refusal(oldest, kms_v2=kms_v2, resources=intent.resources)
        if request.canary == "Required" and not self.can_try:
            why = self.no_canary or "attestation is Disabled"
            refusal = Blocker(Reason.CANARY_UNAVAILABLE, f"The canary is Required, but {why}")
        elif self.needs_serial and self.no_canary:
            message = f"{self.verdict.too_old[0]} is older than Kubernetes 1.34, so Reload needs the canary"
            refusal = Blocker(Reason.ATTESTATION_UNSUPPORTED, f"{message}, but {self.no_canary}")
        return intent.refused(refusal) if refusal else intent

    # What a person should know.

    def first_contact(self, request: Request) -> list[Notice]:
        """Raises `Blocked` where a new keyring could only lose a key, or write plaintext beside lost ones."""
        for blocker in () if request.previewing else self.verdict.unanswered:
            raise Blocked(blocker.reason, blocker.message)  # it may run a config whose keys are nowhere else
        if self.evidence.hosts and not (
            request.previewing or self.delivery.refusal(self.evidence.answers, None)
        ):
            for blocker in self._silent_hosts():
                raise Blocked(blocker.reason, blocker.message)  # and so may a node that is down
        configs, active = self.delivery.configs, request.active_key
        keys = {key.base.name for each in configs for keys in each.providers.values() for key in keys} - {""}
        ours, remedy = any(each.serial for each in configs), "import an export that holds it"
        if active and active.name and active.name not in keys and not ours:
            raise Blocked(Reason.KEYRING_LOST, f"The keyring is gone, and no config holds {active}; {remedy}")
        for pod, answer in self.readings.items():
            if answer.unreadable and not keys:
                raise Blocked(
                    Reason.KEYRING_LOST,
                    f"{pod} has no key for what is stored ({answer.unreadable}); {remedy}",
                )
        message = (
            "The keyring was missing, and is rebuilt from the configs. Its retired keys are in none of them: "
            "import your latest export"
        )
        return [Notice(Reason.KEYRING_LOST, message, warning=True)] if active or ours else []

    def _silent_hosts(self) -> Iterator[Blocker]:
        yield from gate.check_pods(self.evidence)
        yield from filter(None, map(hosts.unconfirmed, self.evidence.hosts))

    def warnings(self, ring: Keyring) -> Iterator[Notice]:
        if self.answers.rights_missing and self.snapshot.request.canary == "Auto":
            uses_kms = (
                ring.kms_names() and "that a KMS key decrypts, which key_id is really written with, or "
            )
            message = f"Nothing shows {uses_kms or ''}that etcd has not been restored, as {self.no_canary}"
            yield Notice("Unproven", message, warning=True)
        if ring.same_key and ring.target:
            old, new = (ring.keys[id_].name for id_ in (ring.active, ring.target))
            message = f"KMS plugin {new} holds the key of {old}, so this is no new key"
            yield Notice("KeyIDUnchanged", message, warning=True)


def _expectation(request: Request, ring: Keyring | None, delivery: Delivery) -> Expectation:
    expected = Expectation(
        delivery.config_hash, delivery.annotations, attest=request.attest, mode=delivery.mode
    )
    if ring is None:
        return expected
    names = ring.kms_names()
    secrets = ring.keys[ring.entry("secrets").write]
    others = any(key.kms and key.name not in names for keys in ring.providers().values() for key in keys)
    secrets_kms = secrets.name if secrets.kms and secrets.name in names else ""
    return replace(expected, kms_names=names, secrets_kms=secrets_kms, reads_other_kms=others)


def _by_serial(
    answers: Mapping[str, Attestation | str], ring: Keyring | None, stored: Revision | None
) -> Mapping[str, Attestation | str]:
    """A pod that wrote with the keyring's throwaway key has as good as reported that config's hash."""
    if not (ring and stored and ring.names_serial):
        return answers
    name = canary.serial_name(ring)
    return {
        pod: replace(it, config_hash=stored.config_hash)
        if isinstance(it, Attestation) and it.serial == name
        else it
        for pod, it in answers.items()
    }


def _servers(
    snapshot: Snapshot, replicas: Replicas, delivery: Delivery, evidence: Evidence, verdict: Verdict
) -> Iterator[Server]:
    ring, readings = snapshot.ring, snapshot.readings or {}
    latest = max((ring.serial if ring else 0, *(each.serial for each in delivery.configs)))
    for pod in replicas.pods:
        if pod.status.exited or not pod.has_started(replicas.container["name"]):
            continue
        (config, lost), answer = delivery.config_of(pod), evidence.answers.get(pod.name, Attestation())
        if pod.name in verdict.loaded:
            config = short(verdict.loaded[pod.name])
        elif answer.serial and int(answer.serial.split("-")[1]) > latest:
            config = answer.serial  # from a keyring that is gone, so its keys are not known
        working = (pod.ready or pod.terminating) and not readings.get(pod.name, Reading()).unreadable
        healthy = frozenset(() if answer.unhealthy else answer.key_ids)
        yield Server(pod.name, config, working, lost, None if pod.ready else healthy)
