"""What an apiserver's counters say of the objects in etcd.

Its watch cache decrypts every object at start, and every later write by anyone. So a read under a key that
does not write shows an object that needs a sweep, and a failed read is cause to list them all.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from service.api.blockers import Blocker, Reason
from service.api.workloads import Pod
from service.census import coverage
from service.keys import canary, config, patterns
from service.keys.canary import Mark
from service.keys.key import PLAINTEXT
from service.keys.keyring import Keyring, Providers
from service.keys.revision import with_escrow
from service.workloads.attestation import Attestation, Read

_NO_KEY_HELPS = (
    "Retired keys are put back, unless it is paused. If this lasts, run `keyring import` with --from-guest "
    "or an export from the time of the backup, or name a retired KMS key in keepKeys. A revoked key needs "
    "--allow-revoked"
)


@dataclass(frozen=True, slots=True)
class Reading:
    """How a list of every encrypted object through one pod ended. With no field set, it read them all."""

    unreadable: str = ""  # what it could not decrypt
    lacks_key: bool = False  # because no key in its config fits
    unknown: str = ""  # why the list did not end


@dataclass(frozen=True, slots=True)
class Readings:
    by_pod: Mapping[str, Reading] = field(default_factory=dict)  # of those on the delivered config

    @property
    def unreadable(self) -> Blocker | None:
        for pod, reading in self.by_pod.items():
            if reading.unreadable:
                remedy = _NO_KEY_HELPS if reading.lacks_key else "Mend the KMS plugin, or its rights"
                message = f"{pod} cannot read what is stored ({reading.unreadable}). {remedy}"
                return Blocker(Reason.UNREADABLE_DATA, message)
        return None

    @property
    def lost_keyring(self) -> Blocker | None:
        """The same, where there is no earlier key to put back."""
        for pod, reading in self.by_pod.items():
            if reading.unreadable:
                message = f"{pod} has no key for what is stored ({reading.unreadable})"
                return Blocker(Reason.KEYRING_LOST, f"{message}; import an export or a snapshot")
        return None

    @property
    def lacks_key(self) -> bool:
        return any(reading.lacks_key for reading in self.by_pod.values())

    @property
    def unread(self) -> list[Blocker]:
        return [
            Blocker(Reason.GUEST_UNREACHABLE, f"{pod} may be unable to read what is stored: {it.unknown}")
            for pod, it in self.by_pod.items()
            if it.unknown
        ]

    @property
    def reads_all(self) -> bool:
        return bool(self.by_pod) and all(each == Reading() for each in self.by_pod.values())


@dataclass(frozen=True, slots=True)
class Witnessed:
    """By process, then by the name of a KMS key or "" for any key: reads under keys that do not write."""

    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    keys: frozenset[str] = frozenset()  # the names of all that have read something

    @classmethod
    def of(cls, ring: Keyring, answers: Mapping[str, Attestation]) -> "Witnessed":
        """`answers` are by process."""
        keys = frozenset(read.key for answer in answers.values() for read in answer.reads or ()) - {""}
        return cls({name: counts for name, it in answers.items() if (counts := _stale(ring, it))}, keys)

    def since(self, ring: Keyring) -> set[str]:
        """What has been read since the last sweep. A process that began after it has no count there."""
        before = self.counts if ring.witnessed is None else ring.witnessed
        return {
            key
            for process, counts in self.counts.items()
            for key, count in counts.items()
            if count != before.get(process, {}).get(key)
        }


def sees_all(ring: Keyring, mark: Mark | None) -> bool:
    """A new pod counts no custom resource before its first request, and none that its config leaves out."""
    names = ("secrets", *ring.resources, *coverage.unknown(ring, mark))
    return all(not patterns.group(name) and name in ring.swept_patterns() for name in names)


def process(pod: Pod) -> str:
    return f"{pod.metadata.uid}/{pod.restarts}"


def _stale(ring: Keyring, answer: Attestation) -> dict[str, int]:
    counts, held = Counter[str](), {key.name for key in ring.keys.values() if key.kms}
    providers = with_escrow(ring, ring.providers())
    untold = ring.providers() if ring.sealed is None else providers  # even an empty copy is read as plaintext
    for read, count in (answer.reads or {}).items():
        if _is_stale(providers if read.resource else untold, read, answer.key_ids):
            counts.update(dict.fromkeys({"", read.key if read.key in held else ""}, count))
    return dict(sorted(counts.items()))


def _is_stale(providers: Providers, read: Read, key_ids: Mapping[str, str]) -> bool:
    if canary.is_ours(read.key):
        return False
    if read.key_id:
        return read.key_id != key_ids.get(read.key, read.key_id)
    # Before Kubernetes 1.34 the resource may not be told. It is then any that the config names.
    told = patterns.lookup(providers, read.resource, None) if read.resource else None
    writers = [keys[0] for keys in ([told] if told else config.listed(providers).values())]
    return not any(key.is_called(read.key) for key in writers or [PLAINTEXT])
