"""What `plan` found, and the steps that it foresees. No I/O."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from service.api.meta import Json, timestamp
from service.api.policy import Datastore
from service.census.stored import StoredKey
from service.keys.key import Key
from service.keys.keyring import Entry, Keyring, Phase
from service.operations.preflight.forecast import Action, Forecast, Stage

Result = Literal["ok", "warning", "failed"]
Check = tuple[Result, str]


@dataclass(slots=True)
class Plan:
    policy: str
    checks: list[Check] = field(default_factory=list)
    known_keys: frozenset[str] = frozenset()  # ids, from the keyring and the configs in use
    forecast: Forecast | None = None
    datastore: Datastore | None = None
    replicas: int = 0
    restarts_pods: bool = True
    objects: dict[str, int] | None = None  # None if the guest could not be asked
    change: str = ""  # YAML for the user to apply

    def note(self, result: Result, message: str) -> None:
        if not any(said.endswith(message) for _, said in self.checks):  # a blocker may have said it
            self.checks.append((result, message))

    @property
    def failed(self) -> bool:
        return any(result == "failed" for result, _ in self.checks)

    @property
    def restarts(self) -> int:
        return (
            self.forecast.count(Action.DELIVER) * self.replicas * self.restarts_pods if self.forecast else 0
        )

    def document(self) -> Json:
        return {
            "policy": self.policy,
            "ok": not self.failed,
            "checks": [{"result": result, "message": message} for result, message in self.checks],
            "steps": self.steps(),
            "restarts": self.restarts,
            "objects": self.objects,
            **({"change": self.change} if self.change else {}),
        }

    def steps(self) -> list[Json]:
        return [
            {
                "phase": phase.value,
                "action": str(action),
                "description": description,
                "restarts": self.replicas * (self.restarts_pods and action is Action.DELIVER),
            }
            for phase, action, description in (self._events(self.forecast) if self.forecast else ())
        ]

    def _events(self, ahead: Forecast) -> Iterator[tuple[Phase, str, str]]:
        """The forecast's stages, and what happens within them."""
        for stage in ahead.stages:
            yield stage.ring.phase, stage.action, self._describe(stage)
            if stage.action is Action.SWEEP and self.datastore:
                yield stage.ring.phase, "Check", "check in etcd that nothing is left under an old key"
        held = {
            key.ref
            for stage in ahead.stages
            for key in stage.ring.keys.values()
            if stage.ring.is_revoked(key)
        }
        for ref in sorted(map(str, held - {key.ref for key in ahead.last.keys.values()})):
            yield (
                ahead.stages[-1].ring.phase,
                "Forget",
                f"remove the revoked {ref} for good; backups that need it no longer restore",
            )

    def _describe(self, stage: Stage) -> str:
        ring, waiting = stage.ring, stage.waiting
        if waiting and waiting.run:
            return f"run a Job from CronJob {waiting.run.hook.cron_job} before {waiting.run.hook.before}"
        if waiting and stage.action is Action.HOLD:
            return f"wait for `planekeeper approve` before {waiting.before or 'the keyring is used here'}"
        if stage.until:
            return f"wait for the window, which opens at {timestamp(stage.until)}"
        if stage.action is Action.ERASE:
            return "compact and defragment etcd, to erase old values"
        if stage.action is Action.SWEEP:
            return f"rewrite stored objects ({', '.join(ring.swept_patterns()) or 'none'})"
        if stage.action is Action.AWAIT:
            return "wait for the config that has been delivered already"
        entries = ring.resources.values()
        if ring.trial and ring.trial.samples:
            return "empty the lone apiserver's cache, so that it has to decrypt the canary"
        if ring.phase is Phase.READ_ONLY_DEPLOY:
            return f"let every apiserver read {self._names(ring.keys[e.target] for e in entries if e.target)}"
        if ring.phase is Phase.WRITE_PROMOTE:
            return f"write {self._by_key(ring, lambda entry: [entry.write])}"
        if ring.phase is Phase.RETIRING:
            return f"stop reading {self._by_key(ring, lambda entry: entry.leaving)}"
        return "deliver the keyring's config; the write key stays"

    def _by_key(self, ring: Keyring, chosen: Callable[[Entry], Iterable[str]]) -> str:
        groups: dict[str, list[str]] = {}
        for pattern, entry in ring.resources.items():
            if keys := self._names(ring.keys[id_] for id_ in chosen(entry)):
                groups.setdefault(keys, []).append(pattern)
        return "; ".join(f"{', '.join(patterns)} as {keys}" for keys, patterns in groups.items())

    def _names(self, keys: Iterable[Key]) -> str:
        def name(key: Key) -> str:
            # The controller will make up a name of its own, so ours would mislead.
            unborn = key.secret and key.id not in self.known_keys
            return f"{key.provider}:(new key)" if unborn else StoredKey(key.provider, key.name).label

        return " and ".join(dict.fromkeys(name(key.base) for key in keys))
