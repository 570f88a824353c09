"""The model's world, as small hashable values.

Clients are not stepped. `stored` holds every key that any server could have written with since the last
whole sweep began, which covers any number of objects and any writes through any replica.
"""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from service.keys import config, keyring_format, patterns
from service.keys.canary import Mark
from service.keys.key import PLAINTEXT
from service.rotation.ownership import Claim

NAME, KEYRING, RELOADED = "kube-apiserver", "planekeeper-keyring-", "encryption-config"
PENDING, UNREADY, READY, TERMINATING, GHOST = "pending", "unready", "ready", "terminating", "ghost"
LONG_AGO = -1e6  # the clock stands at 0, and time passes by moving what is remembered back to here


@dataclass(frozen=True)
class Bounds:
    reload: bool = False
    kind: str = "Deployment"
    replicas: int = 1
    faults: int = 1  # in one run
    kinds: tuple = ()
    start: str | None = "kms"  # what has settled before the run; None for a first contact in plaintext
    wanted: str = "generated"
    attestation: str = "1.34"  # or "1.33", or "Disabled"
    leases: bool = True
    on_delete: bool = False
    canary: bool = True
    midway: bool = False  # faults also strike between two requests of a reconcile, which then stalls
    cannot_decrypt: bool = False  # the KMS refuses Decrypt until someone is told
    name: str = field(default="", compare=False)

    def __str__(self):
        odd = [self.attestation] * (self.attestation != "1.34") + ["no Leases"] * (not self.leases)
        odd += ["no canary"] * (not self.canary) + ["Decrypt denied"] * self.cannot_decrypt
        parts = ["Reload" if self.reload else "Rollout", f"{self.kind} of {self.replicas}", *odd]
        change = f"{self.start or 'unencrypted'} to {self.wanted}"
        faults = f"{self.faults} of {self.name}{', also in mid-reconcile' * self.midway}"
        return ", ".join([*parts, *["OnDelete"] * self.on_delete, change, faults])


class Interned:
    """Equal values are one object, so that a state hashes quickly."""

    def __init__(self, value):
        self.value = value

    @classmethod
    @functools.cache
    def of(cls, value):
        return cls(value)


class Config(Interned):
    """As an apiserver understands it: parsed back from its bytes. None for no config at all."""

    def __init__(self, content):
        super().__init__(content)
        self.hash = config.digest(content) if content else ""
        self.providers = config.parse(content) if content else {}
        keys = patterns.lookup(self.providers, "secrets", (PLAINTEXT,))
        self.write, self.keys, self._keys = keys[0].id, frozenset(key.id for key in keys), keys
        self.names = {key.id: key.name for key in keys}
        self.kms = [key.name for keys in self.providers.values() for key in keys if key.kms]
        self.writes_kms = bool(keys[0].kms)
        self.serial = found[0].decode() if (found := re.search(rb"serial-\d+-\w+", content or b"")) else ""

    def written(self, key_id):
        return f"{self.write}#{key_id}" if self._keys[0].kms else self.write

    def __repr__(self):
        return f"[{', '.join(key.name[:8] or 'plaintext' for key in self._keys)}]"


class Content(Interned):
    """Of a Secret: its data and its metadata, as sorted pairs."""

    def __init__(self, value):
        super().__init__(value)
        self.data, self.metadata = dict(value[0]), json.loads(value[1])
        self.ring = keyring_format.decode(self.data["keyring.json"]) if "keyring.json" in self.data else None
        self.config = Config.of(self.data["config.yaml"]) if "config.yaml" in self.data else None
        self.keys = frozenset(self.ring.keys if self.ring else self.config.keys)

    @classmethod
    def holding(cls, data, metadata=None):
        return cls.of((tuple(sorted(data.items())), json.dumps(metadata or {})))

    def __repr__(self):
        if not self.ring:
            return repr(self.config)
        return f"keyring {self.ring.serial} in {self.ring.phase}{' owing a sweep' * self.ring.sweep_owed}"


class Template(Interned):
    """A workload's annotations and pod template, as JSON."""

    def __init__(self, text):
        super().__init__(text)
        self.body = json.loads(text)
        volumes = self.body["spec"]["template"]["spec"].get("volumes", [])
        self.secret = next((each["secret"]["secretName"] for each in volumes if "secret" in each), None)

    def __repr__(self):
        return f"template on {self.secret and self.secret[-12:]}"


class Secret(NamedTuple):
    name: str
    content: Content
    version: int
    uid: int


class Workload(NamedTuple):
    uid: int
    generation: int
    template: Template
    observed: int  # the generation that its controller has seen,
    rolling_to: Template  # and the template of that


class Pod(NamedTuple):
    uid: int
    name: str
    state: str
    template: Template
    loaded: Config | None = None  # None while it is pending; in every other state it serves
    mounted: Config | None = None  # what it would load next; in Reload the kubelet changes this under it
    restarts: int = 0
    key_id: int = 0  # that it writes with
    reported: int = 0  # the key_id that its plugin has told it of
    leased: bool = False
    owned: bool = True

    @property
    def written(self):
        return self.loaded.written(self.key_id)

    def __repr__(self):
        return f"{self.name} ({self.state}, on {self.loaded})"


class Departure(NamedTuple):
    """Of a pod that did not exit. One that did is dropped with its Lease, as neither holds anything up."""

    pod: Pod
    collected: bool  # by the pod garbage collector, which calls it Failed
    at: float = 0
    watched: bool = True  # the watch has got this far
    reconciled: bool = False


class Sweep(NamedTuple):
    written: frozenset | None  # what has been written since it began; None once it has ended
    through: frozenset
    access: int
    useless: bool  # it goes through another cluster, or through no resource
    marking: object
    ended_at: float | None = None
    mark: str = ""


class Policy(NamedTuple):
    wish: str
    paused: bool = False
    approvals: frozenset = frozenset()
    status: object = None  # the part of it that the controller reads back


class Run(NamedTuple):
    """A reconcile that is under way, and what was true when it began."""

    node: object
    swept: bool
    superseded: frozenset
    blind: bool = False  # a read has failed
    deposed: bool = False
    late: frozenset | None = None  # what pods have begun to write with since they last answered it


class State(NamedTuple):
    policy: Policy
    workload: Workload | None
    secrets: tuple
    pods: tuple
    stored: frozenset
    faults: int = 0
    tick: int = 0  # the last resourceVersion of a Secret
    born: int = 0  # the last uid of a pod
    key_id: int = 0
    encrypts: bool = True  # the KMS
    decrypts: bool = True
    sample: tuple | None = None  # the canary that a lone pod has left, and the process that has it cached
    mark: Mark = Mark()
    claim: Claim = Claim()
    behind: frozenset = frozenset()  # `stored`, for the objects that the mark says are done
    gaps: int = 0  # in the watch on pods
    access: int = 0  # which kubeconfig is valid; a negative one names another cluster
    departures: tuple = ()
    dead_leases: frozenset = frozenset()
    # The controller's process.
    memory: object = None
    sweep: Sweep | None = None
    stalled: Run | None = None
    # What only the faults and the invariants know.
    previous: object = None  # what a revert goes back to
    past: tuple = ()  # backups: the Secrets and the template after each change of the keyring
    ever_wrote: frozenset = frozenset()
    established: str = PLAINTEXT.id  # the last key that every server wrote with
    superseded: frozenset = frozenset()
    foreign: frozenset = frozenset()  # configs that someone else has put in place, while they are in use
    stray: frozenset = (
        frozenset()
    )  # keys that those or a restore have put in etcd, until every config has them
    damaged: bool = False  # an object of ours was lost or rolled back, and nothing has been imported
    unseen: bool = False  # etcd has changed in a way that leaves no trace

    def secret(self, name):
        return next((each for each in self.secrets if each.name == name), None)

    @property
    def keyring(self):
        return next((each.content.ring for each in self.secrets if each.name.startswith(KEYRING)), None)

    def config_for(self, template):
        """None if its Secret is missing."""
        secret = self.secret(template.secret)
        return secret.content.config if secret else None if template.secret else Config.of(None)

    @property
    def target(self):
        return self.workload and self.config_for(self.workload.template)

    @property
    def servers(self):
        return [pod for pod in self.pods if pod.loaded]

    @property
    def listed(self):
        return tuple(pod for pod in self.pods if pod.state != GHOST)

    @property
    def needed(self):
        """The keys that etcd's values need."""
        return {each.partition("#")[0] for each in self.stored}

    def with_secret(self, name, content):
        old, tick = self.secret(name), self.tick + 1
        new = [Secret(name, content, tick, old.uid if old else tick)] if content else []
        return self._replace(
            secrets=tuple(sorted([s for s in self.secrets if s is not old] + new)), tick=tick
        )

    def with_template(self, template):
        workload = self.workload._replace(template=template, generation=self.workload.generation + 1)
        return self._replace(workload=workload)

    def with_pod(self, old, new):
        pods = sorted([pod for pod in self.pods if pod is not old] + [new] * bool(new))
        state = self._replace(pods=tuple(pods))
        if not (new and new.loaded):
            return state
        if new.loaded in self.foreign:
            state = state._replace(stray=self.stray | {new.loaded.write})
        if (run := self.stalled) and run.late is not None and new.written not in self.stored:
            state = state._replace(stalled=run._replace(late=run.late | {new.written}))
        return state.writing(new.written)

    def without_spent_excuses(self):
        """So that the invariants hold in full again as soon as someone else's harm has been repaired."""
        if self.damaged or not (self.foreign or self.stray):
            return self
        templates = [pod.template for pod in self.pods]
        templates += [self.workload.template, self.workload.rolling_to] if self.workload else []
        in_use = {
            *map(self.config_for, templates),
            *(c for pod in self.servers for c in (pod.loaded, pod.mounted)),
        }
        if reloaded := self.secret(RELOADED):  # a workload that is installed again will mount it
            in_use.add(reloaded.content.config)
        foreign = self.foreign & in_use
        written = self.needed | {config.write for config in in_use if config}
        lacking = (
            key for key in self.stray & written if not all(c and key in c.keys for c in in_use or [None])
        )
        return self._replace(
            foreign=foreign, stray=frozenset(lacking) | {each.write for each in foreign if each}
        )

    def writing(self, *keys):
        sweep = self.sweep
        if sweep and sweep.written is not None:
            sweep = sweep._replace(written=sweep.written.union(keys))
        ever_wrote = self.ever_wrote.union(key.partition("#")[0] for key in keys)
        return self._replace(
            stored=self.stored.union(keys),
            ever_wrote=ever_wrote,
            sweep=sweep,
            behind=self.behind and self.behind.union(keys),
        )
