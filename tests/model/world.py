"""Everything that can happen around the controller, one step at a time, and the invariants over it.

Clients are not stepped. `stored` holds every key that any server could have written with since the last
whole sweep began, which covers any number of objects and any writes through any replica.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tests.model.controller import GHOST, READY, TERMINATING, UNREADY, Controller, Server, TargetRead

FAULTS = (
    "change the spec",
    "restart a pod",
    "delete a pod",
    "force-delete a pod",
    "read stale",
    "fail a read",
    "depose the leader",
    "revert the target",
    "restore etcd",
)
KEYRING_FAULTS = ("lose the keyring", "restore an old keyring")


class Violation(Exception):
    pass


@dataclass(frozen=True)
class Bounds:
    reload: bool = False
    replicas: int = 2
    faults: int = 1  # in one run, besides any number of crashes
    kinds: tuple = FAULTS
    start: str | None = "kms"  # what has settled before the run; None for a first contact in plaintext
    wanted: str = "generated"
    changes: tuple = ("kms", "plaintext", "generated, again")
    conditional_writes: bool = True

    def __str__(self):
        delivery = "Reload" if self.reload else "Rollout"
        faults = f"{self.faults} {'keyring ' * (KEYRING_FAULTS[0] in self.kinds)}faults"
        return (
            f"{delivery}, {self.replicas} replicas, {faults}, {self.start or 'unencrypted'} to {self.wanted}"
        )


class Reading(NamedTuple):
    """A reconcile that has stopped between two reads."""

    wanted: str
    target: TargetRead
    swept: bool
    stored: tuple = ()  # the keyring, once read
    servers: tuple | None = None  # as listed and attested
    target_moved: bool = False
    keyring_moved: bool = False
    pods_moved: bool = False


class Writing(NamedTuple):
    store: object
    deliver: object
    swept: bool
    target_moved: bool = False
    keyring_moved: bool = False


class Sweep(NamedTuple):
    written: frozenset | None  # the write keys in use since it began; None once it has ended
    void: bool = False


class State(NamedTuple):
    wanted: str
    keyring: object
    target: object
    previous: object  # what a revert goes back to
    rolling_to: object  # the template that the Deployment controller has observed
    version: int
    servers: tuple
    stored: frozenset
    ever_wrote: frozenset
    faults: int
    leader: Reading | Writing | None = None
    deposed: Reading | Writing | None = None
    sweep: Sweep | None = None


class World:
    def __init__(self, bounds):
        self.bounds = bounds
        self.controller = Controller(bounds.reload, bounds.replicas)
        first = self.controller.initial
        servers = (Server(READY, first, first),) * bounds.replicas
        state = State(bounds.start, None, first, None, first, 0, servers, first.keys, first.keys, faults=0)
        while bounds.start and not self.finished(state):
            _, state = next(self.progress(state))
        self._backup = state.keyring
        self.initial = state._replace(wanted=bounds.wanted, faults=bounds.faults, previous=None)

    def finished(self, state):
        decision = self._decide(self._begin(state), state)
        return decision.settled and not (decision.store or state.leader or state.deposed)

    def progress(self, state):
        """What happens when nothing goes wrong."""
        yield from self._kubernetes(state)
        for who in ("leader", "deposed"):
            if isinstance(reconcile := getattr(state, who), Writing):
                yield self._write(state, who, reconcile)
            elif reconcile or who == "leader":
                after = self._conclude(state, who, reconcile or self._begin(state))
                if after != state:
                    yield f"{who} decides", after
        if state.sweep and state.sweep.written is not None:
            yield (
                "the sweep ends",
                state._replace(stored=state.sweep.written, sweep=state.sweep._replace(written=None)),
            )

    def faults(self, state):
        # Crashes are free, but for one between storing Retiring and delivering it. That one is taken back
        # under a new serial, so without a bound there would be no end of states.
        cost = isinstance(state.leader, Writing) and state.leader.swept and not state.leader.store
        if (state.leader or state.sweep) and cost <= state.faults:
            yield (
                "the controller crashes",
                state._replace(leader=None, sweep=None, faults=state.faults - cost),
            )
        if state.faults:
            spent = state._replace(faults=state.faults - 1)
            for kind in self.bounds.kinds:
                for after in self._fault(kind, spent):
                    yield kind, after

    def check(self, state):
        for server in state.servers:
            if any(other.loaded.write not in server.loaded.keys for other in state.servers):
                raise Violation(f"2, read before write: {server} cannot read what another writes")
            if not state.stored <= server.loaded.keys:
                raise Violation(f"1, readable: {server} lacks a key that may have encrypted an object")

    # Kubernetes.

    def _kubernetes(self, state):
        replicas, reload = self.bounds.replicas, self.bounds.reload
        counted = [server for server in state.servers if server.state in (READY, UNREADY)]
        current = [server for server in counted if reload or server.loaded is state.rolling_to]
        if not reload and state.rolling_to is not state.target:
            yield "the Deployment observes its template", state._replace(rolling_to=state.target)
        if len(current) < replicas and len(counted) <= replicas:
            config = state.target if reload else state.rolling_to
            yield f"a pod starts on {config}", self._with_server(state, None, Server(UNREADY, config, config))
        spare = sum(server.state == READY for server in counted) > replicas
        for server in dict.fromkeys(state.servers):
            if server.state in (TERMINATING, GHOST):
                yield f"{server} exits", self._with_server(state, server, None)
            elif server not in current and (spare or server.state == UNREADY):
                yield (
                    f"{server} terminates",
                    self._with_server(state, server, server._replace(state=TERMINATING)),
                )
            elif server.state == UNREADY:
                yield f"{server} gets ready", self._with_server(state, server, server._replace(state=READY))
            if reload and server.loaded is not server.mounted:
                changed = server._replace(loaded=server.mounted)
                yield f"{server} reloads", self._with_server(state, server, changed, visible=False)
            if reload and server.mounted is not state.target and server.state != GHOST:
                changed = server._replace(mounted=state.target)
                yield f"{server} gets the Secret", self._with_server(state, server, changed, visible=False)

    def _with_server(self, state, old, new, *, visible=True, restarted=False):
        servers = list(state.servers)
        if old:
            servers.remove(old)
        if new:
            servers.append(new)
            wrote = {new.loaded.write}
            state = state._replace(stored=state.stored | wrote, ever_wrote=state.ever_wrote | wrote)
            if state.sweep and state.sweep.written is not None:
                state = state._replace(sweep=state.sweep._replace(written=state.sweep.written | wrote))
        state = state._replace(servers=tuple(sorted(servers)))
        if not visible or (old and old.state == GHOST):
            return state
        same_pods = old and new and new.state != GHOST and not restarted
        return self._moved(state, "pods", voids=not same_pods)

    def _moved(self, state, part, *, voids=True):
        """Stands for a resourceVersion that has changed under those who read it."""
        flag = f"{part}_moved"
        for who in ("leader", "deposed"):
            reconcile = getattr(state, who)
            has_read = reconcile and flag in reconcile._fields
            if has_read and isinstance(reconcile, Reading):
                has_read = {"target": True, "keyring": reconcile.stored, "pods": reconcile.servers}[part]
            if has_read:
                state = state._replace(**{who: reconcile._replace(**{flag: True})})
        if state.sweep and voids and self.controller.voids(part):
            state = state._replace(sweep=state.sweep._replace(void=True))
        return state

    def _with_target(self, state, config, *, revertible=True):
        revertible = "revert the target" in self.bounds.kinds and state.faults and revertible
        state = state._replace(target=config, previous=state.target if revertible else None)
        return self._moved(state._replace(version=state.version + self.bounds.reload), "target")

    # The controller: the order of reads and writes is that of `survey` and `Turn`.

    def _begin(self, state):
        counted = [server for server in state.servers if server.state in (READY, UNREADY)]
        updated = sum(self.bounds.reload or server.loaded is state.target for server in counted)
        counters = (len(counted), updated, sum(server.state == READY for server in counted))
        observed = self.bounds.reload or state.rolling_to is state.target
        target = TargetRead(state.target, state.version, counters if observed else None)
        return Reading(state.wanted, target, swept=state.sweep == Sweep(None))

    def _decide(self, reading, state, blind=None):
        (stored,) = reading.stored or (state.keyring,)
        return self.controller.decide(
            reading.wanted,
            reading.target,
            stored,
            state.servers if reading.servers is None else reading.servers,
            swept=reading.swept,
            pods_changed=reading.pods_moved,
            blind=blind,
        )

    def _conclude(self, state, who, reading, blind=None):
        # A change that came after the read that would have shown it goes unnoticed until the next reconcile.
        if who == "leader" and state.sweep and state.sweep.void and not state.leader:
            state = state._replace(sweep=None)
        if reading.servers is None and state.leader and state.sweep and state.sweep.void:
            unnoticed = reading.target_moved or reading.keyring_moved
            reading = reading._replace(swept=reading.swept and unnoticed)
        decision = self._decide(reading, state, blind)
        if blind and decision.advanced:
            raise Violation(f"5, unknown is no: it went on without the {blind}")
        if decision.store or decision.deliver:
            moved = (reading.target_moved, reading.keyring_moved)
            writing = Writing(decision.store, decision.deliver, reading.swept, *moved)
            return state._replace(**{who: writing}, sweep=None if who == "leader" else state.sweep)
        if decision.sweep and who == "leader" and not state.sweep:
            void = reading.target_moved or reading.keyring_moved
            sweep = Sweep(frozenset(server.loaded.write for server in state.servers), void)
            state = state._replace(sweep=sweep)
        return state._replace(**{who: None})

    def _write(self, state, who, writing):
        state = state._replace(**{who: None})
        if (
            writing.keyring_moved if writing.store else writing.target_moved
        ) and self.bounds.conditional_writes:
            return f"{who}'s write conflicts", state
        if writing.store:
            needed = state.stored.union(*(server.loaded.keys for server in state.servers))
            held = state.keyring.ring.keys.keys() if state.keyring else set()
            if (needed & held) - writing.store.ring.keys.keys():
                raise Violation("4, stored before used: a key that is in use left the keyring")
            state = self._moved(state._replace(keyring=writing.store), "keyring")
            rest = writing._replace(store=None, keyring_moved=False) if writing.deliver else None
            return f"{who} stores a {writing.store}", state._replace(**{who: rest})
        config = writing.deliver
        if "lose the keyring" not in self.bounds.kinds and not config.keys <= state.keyring.ring.keys.keys():
            raise Violation(f"4, stored before used: {config} has a key that the keyring lacks")
        dropped = (state.target.keys - config.keys) & state.ever_wrote
        if dropped & state.stored or (dropped and not writing.swept):
            raise Violation(f"3, whole sweep: {config} drops a key that may have written")
        if any(config.write not in server.loaded.keys for server in state.servers):
            raise Violation(f"2, read before write: {config} writes with a key that a server lacks")
        return f"{who} delivers {config}", self._with_target(state, config)

    def _fault(self, kind, state):
        running = [server for server in dict.fromkeys(state.servers) if server.state in (READY, UNREADY)]
        if kind == "change the spec":
            yield from (
                state._replace(wanted=other) for other in self.bounds.changes if other != state.wanted
            )
        elif kind == "restart a pod":
            for server in running:
                yield self._with_server(
                    state, server, Server(UNREADY, server.mounted, server.mounted), restarted=True
                )
        elif kind == "delete a pod":
            yield from (self._with_server(state, each, each._replace(state=TERMINATING)) for each in running)
        elif kind == "force-delete a pod":
            for server in (server for server in dict.fromkeys(state.servers) if server.state != GHOST):
                yield self._with_server(state, server, server._replace(state=GHOST))
        elif kind == "read stale" and not state.leader:
            reading = self._begin(state)
            yield state._replace(leader=reading)
            yield state._replace(leader=reading._replace(stored=(state.keyring,)))
            yield state._replace(leader=reading._replace(stored=(state.keyring,), servers=state.servers))
        elif kind == "fail a read" and not state.leader:
            for blind in ("attestation", "leases", "second list"):
                yield self._conclude(state, "leader", self._begin(state), blind)
        elif kind == "depose the leader" and state.leader and not state.deposed:
            yield state._replace(leader=None, deposed=state.leader, sweep=None)
        elif kind == "revert the target" and state.previous:
            # In Reload, someone who also put our bytes back before we looked would leave no trace.
            yield self._with_target(state, state.previous, revertible=not self.bounds.reload)
        elif kind == "restore etcd" and not (state.leader or state.deposed):
            # Any backup that the configs in use can read. Restoring restarts every apiserver.
            configs = [
                state.target,
                *[state.rolling_to] * (not self.bounds.reload),
                *(config for server in state.servers for config in server[1:]),
            ]
            state = state._replace(stored=state.ever_wrote.intersection(*(config.keys for config in configs)))
            if state.sweep and state.sweep.written is not None:
                state = state._replace(sweep=state.sweep._replace(written=state.stored))
            yield self._moved(state, "pods")
        elif kind in KEYRING_FAULTS:
            yield self._moved(state._replace(keyring=self._backup if "old" in kind else None), "keyring")
