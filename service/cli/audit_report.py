"""Counts stored values against what is expected of them, with no I/O and in bounded memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rich.text import Text

from service.api.meta import Json
from service.cli.text import Part, counted, line, section, table
from service.rotation import patterns
from service.rotation.keyring import Keyring
from service.rotation.keys import Key, Kms
from service.rotation.stored import StoredKey, key_of, resource_of

PLAIN = StoredKey("identity")
_MAX_ROWS = 10_000  # only a wrong prefix comes near it
_OVERFLOW = ("(others)", StoredKey("various"))


@dataclass(frozen=True, slots=True)
class Expected:
    keys: Mapping[str, StoredKey] = field(default_factory=dict)  # by resource or wildcard
    # A keyring says everything: the exact alias of a KMS key, and that whatever it leaves out is plaintext.
    complete: bool = False

    @classmethod
    def from_keyring(cls, ring: Keyring) -> "Expected":
        writers = {pattern: ring.keys[entry.write] for pattern, entry in ring.resources.items()}
        return cls({p: StoredKey(key.provider, key.name) for p, key in writers.items()}, complete=True)

    def key_for(self, resource: str) -> StoredKey | None:
        return patterns.lookup(self.keys, resource, PLAIN if self.complete else None)

    def allows(self, wanted: StoredKey, found: StoredKey) -> bool:
        if self.complete or wanted.provider != found.provider:
            return wanted == found
        base = Key(*found, kms=Kms("") if found.provider == "kms" else None).base
        return wanted.name in ("", found.name, base.name)


@dataclass(slots=True)
class Audit:
    prefix: str
    expected: Expected
    max_offenders: int
    counts: Counter[tuple[str, StoredKey]] = field(default_factory=Counter)
    offenders: list[tuple[str, StoredKey, StoredKey]] = field(default_factory=list)
    offending: int = 0
    checked: int = 0
    not_resources: int = 0

    def add(self, path: str, value: bytes) -> None:
        resource = resource_of(path.removeprefix(self.prefix), self.expected.keys)
        if resource is None:
            self.not_resources += 1
            return
        found, wanted = key_of(value), self.expected.key_for(resource)
        row = (resource, found)
        self.counts[row if row in self.counts or len(self.counts) < _MAX_ROWS else _OVERFLOW] += 1
        self.checked += self._is_named(resource)
        if wanted and not self.expected.allows(wanted, found):
            self.offending += 1
            if len(self.offenders) < self.max_offenders:
                self.offenders.append((path, found, wanted))

    @property
    def problem(self) -> str | None:
        """An audit that saw nothing proves nothing, so it fails too."""
        if not self.counts:
            return f"etcd holds no object under {self.prefix}; check --prefix and --endpoints"
        if self.offending:
            return f"{counted(self.offending, 'object')} not under the expected key"
        if self.expected.keys and not self.checked:
            return f"etcd holds no {' or '.join(self.expected.keys)} under {self.prefix}; check --prefix"
        return None

    def document(self) -> Json:
        return {
            "passed": None if not (self.problem or self._judges) else not self.problem,
            "problem": self.problem,
            "prefix": self.prefix,
            "checked": self.checked,
            "offending": self.offending,
            "notResources": self.not_resources,
            "counts": [
                {"resource": resource, "key": key.label, "count": count, "ok": self._verdict(resource, key)}
                for (resource, key), count in sorted(self.counts.items())
            ],
            "offenders": [
                {"path": path, "key": found.label, "expected": wanted.label}
                for path, found, wanted in self.offenders
            ],
        }

    def lines(self, *, everything: bool) -> list[Text]:
        """Without `everything`, resources that are in plaintext and may be so are summed up in one line."""
        rows: list[Sequence[Part]] = []
        folded: Counter[str] = Counter()
        for (resource, key), count in sorted(self.counts.items()):
            verdict, wanted = self._verdict(resource, key), self.expected.key_for(resource)
            dull = key == PLAIN and not self._is_named(resource) and resource != "secrets"
            if dull and not everything:
                folded[resource] += count
            elif wanted and not verdict:
                rows.append([resource, key.label, f"{count:,}", (f"expected {wanted.label}", "bold red")])
            else:
                rows.append([resource, key.label, f"{count:,}", ("ok", "green") if verdict else "-"])
        if folded:
            rows.append(
                [f"({counted(len(folded), 'other resource')})", PLAIN.label, f"{folded.total():,}", "-"]
            )
        offenders = table(([path, found.label] for path, found, _ in self.offenders), indent=2)
        if offenders and self.offending > len(offenders):
            offenders.append(line(f"  and {self.offending - len(offenders):,} more"))
        return [
            *(table(rows, header=("RESOURCE", "KEY", "OBJECTS", "VERDICT")) if rows else ()),
            *section("Not under the expected key", offenders),
            *([line()] if rows else ()),
            self._conclusion(),
        ]

    @property
    def _judges(self) -> bool:
        return bool(self.expected.keys) or self.expected.complete

    def _conclusion(self) -> Text:
        if self.problem:
            return line(("Failed", "bold red"), f": {self.problem}.")
        if not self._judges:
            return line("Counted only. To check the keys too, name a policy or pass --expect.")
        return line(("Passed", "bold green"), f": {counted(self.checked, 'object')} under the expected key.")

    def _is_named(self, resource: str) -> bool:
        return any(coverer in self.expected.keys for coverer in patterns.coverers(resource))

    def _verdict(self, resource: str, found: StoredKey) -> bool | None:
        wanted = self.expected.key_for(resource)
        return None if wanted is None else self.expected.allows(wanted, found)
