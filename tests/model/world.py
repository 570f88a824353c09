"""Steps the controller through the model's world, and performs its actions there."""

import functools

from msgspec.structs import replace

from service.api.blockers import Blocker, Reason
from service.keys import config, keyring_format, recovery
from service.keys.canary import Mark, Proof
from service.rotation import actions
from service.rotation.actions import Cause, Failure
from service.rotation.facts import Memory
from service.workloads import writes
from tests.model import api, invariants, kubernetes
from tests.model.controller import FAILED, NOW, Node, aged
from tests.model.state import (
    GHOST,
    KEYRING,
    LONG_AGO,
    NAME,
    READY,
    RELOADED,
    Config,
    Content,
    Interned,
    Policy,
    Run,
    State,
    Sweep,
    Workload,
)

BLANK = Interned.of(Memory())
_CONFLICT, _ERROR = Failure(Cause.CONFLICT, "conflict"), Failure(Cause.ERROR, "no reply")
_PLAIN = config.write({})


def _swept_on(state):
    sweep, mark = state.sweep, state.mark
    if sweep.marking and not (sweep.useless or mark.passed):
        return "the sweep gets half-way", state._replace(
            mark=replace(mark, count=1, passed=1), behind=sweep.written
        )
    stored = state.stored if sweep.useless else sweep.written
    if sweep.marking:
        mark = replace(mark, count=2, keys=sweep.marking.keys_after)
    sweep = sweep._replace(written=None, ended_at=0, mark=mark.id if sweep.marking else "")
    return "the sweep ends", state._replace(
        stored=stored, sweep=sweep, mark=mark, behind=state.behind and stored
    )


class World:
    def __init__(self, bounds):
        self.bounds, self.manifest = bounds, api.manifest(bounds)
        self.keyring_name = f"{KEYRING}{bounds.kind.lower()}-{NAME}"
        self.original = Content.holding({"config.yaml": _PLAIN}) if bounds.reload else self.manifest
        self._roots, self._effects = {}, {}
        workload = Workload(1, 1, self.manifest, 1, self.manifest)
        state = State(
            Policy(bounds.start), workload, (), (), frozenset({Config.of(None).write}), memory=BLANK
        )
        state = state.with_secret(RELOADED, self.original) if bounds.reload else state
        moves = self.progress if bounds.start else functools.partial(kubernetes.steps, bounds)
        while move := next(iter(moves(state)), None):
            _, state = move
        state = state._replace(
            policy=state.policy._replace(wish=bounds.wanted),
            faults=bounds.faults,
            decrypts=not bounds.cannot_decrypt,
        )
        self.initial = self.asking(self._backed_up(state._replace(past=())))

    def asking(self, state):
        """What the spec asks for is no downgrade."""
        ring, wish = state.keyring, api.WISHES[state.policy.wish].get("key", {})
        kind = "identity" if "plaintext" in wish else "kms" if "kms" in wish else None
        asked = {id_ for id_, key in ring.keys.items() if key.provider == kind} if ring else set()
        return state._replace(superseded=state.superseded - asked)

    # What happens when nothing goes wrong.

    def progress(self, state):
        moves = list(kubernetes.steps(self.bounds, state))
        if state.sweep and state.sweep.written is not None and self._can_end(state):
            moves.append(_swept_on(state))
        if state.stalled:
            moves.append(
                ("the stalled reconcile goes on", self.finish(state._replace(stalled=None), state.stalled)[0])
            )
            if not state.stalled.deposed:
                return moves
        after, status = self.finish(state, self.begin(state))
        if after != state:
            return [
                *moves,
                (f"a reconcile gives {[each.content for each in after.secrets]} and {after.target}", after),
            ]
        moves += self._people(state, status)
        if not moves and (later := self.later(state)) != state:
            # Polling may go round for ever, in which case time has changed nothing.
            again, _ = self.finish(later, self.begin(later))
            moves += [("time passes", again)] * (again != state)
        return moves or list(self.imports(state))

    def is_finished(self, state):
        return invariants.at_rest(self.bounds, state, self.finish(state, self.begin(state))[1])

    def later(self, state):
        return state._replace(
            memory=Interned.of(aged(state.memory.value)),
            departures=tuple(each._replace(at=LONG_AGO) for each in state.departures),
            pods=tuple(pod._replace(leased=pod.loaded is not None) for pod in state.pods),
            sweep=state.sweep
            and state.sweep._replace(ended_at=None if state.sweep.written is not None else LONG_AGO),
        )

    def imports(self, state):
        """Once, of any export that holds the keys of the data and of the pods."""
        held = {key for secret in state.secrets for key in secret.content.keys}
        wanted = state.needed.union(*(pod.loaded.keys | pod.mounted.keys for pod in state.servers)) - held
        exports = (s.content for secrets, _ in state.past for s in secrets if s.content.ring)
        for export in dict.fromkeys(exports) if state.damaged else ():
            if wanted - {"identity"} <= export.keys:
                ring = recovery.restore(state.keyring, export.ring, NOW.wall)
                after = state.with_secret(
                    self.keyring_name, Content.holding({"keyring.json": keyring_format.encode(ring)})
                )
                yield f"{export} is imported", after._replace(damaged=False, past=())

    def _can_end(self, state):
        sweep = state.sweep
        served = sweep.through <= {(pod.uid, pod.restarts) for pod in state.servers}
        return served and sweep.access == state.access and not api.is_blocked(state)

    def _people(self, state, status):
        """They do what status asks of them."""
        policy, ghosts = state.policy, {str(pod.uid) for pod in state.pods if pod.state == GHOST}
        if policy.paused:
            yield "the policy is unpaused", state._replace(policy=policy._replace(paused=False))
        if state.workload is None:
            yield "the workload is installed again", self.installed(state, self.manifest)
        if tokens := {each.approval for each in status.blockers if each.approval} - ghosts:
            departures = tuple(each for each in state.departures if str(each.pod.uid) not in tokens)
            policy = policy._replace(approvals=policy.approvals | tokens)
            yield "someone approves", state._replace(policy=policy, departures=departures)
        if status.waits_for(Reason.DECRYPT_FAILED) and not state.decrypts:
            yield "the KMS is allowed to decrypt", state._replace(decrypts=True)
        if status.waits_for(Reason.WRONG_CLUSTER) and state.access < 0:
            yield "the kubeconfig is corrected", state._replace(access=-state.access)
        if status.waits_for(Reason.NOT_MOUNTED) and self.bounds.reload and not state.secret(RELOADED):
            yield "the Secret is made", state.with_secret(RELOADED, self.original)
        # Before that a deleted pod comes back as it was, and they could go on for ever.
        observed = state.workload and state.workload.observed == state.workload.generation
        if status.waits_for(Reason.UPDATE_STRATEGY) and observed:
            for pod in state.pods:
                if pod.state == READY and pod.template is not state.workload.template:
                    yield f"{pod} is deleted by hand", kubernetes.terminated(state, pod)

    def installed(self, state, template):
        state = state._replace(
            workload=Workload(state.tick + 2, 1, template, 1, template), tick=state.tick + 1
        )
        return self.tampered(state) if not self.bounds.reload else state

    def tampered(self, state):
        return state._replace(foreign=state.foreign | {state.target} - {None})

    # The controller.

    def begin(self, state):
        key = (state.policy, state.memory)
        if key not in self._roots:
            self._roots[key] = Node(None, (api.policy(self.bounds, state.policy), state.memory.value))
        return Run(
            self._roots[key], bool(state.sweep) and state.sweep.ended_at == 0, invariants.superseded(state)
        )

    def finish(self, state, run):
        while run.node.request:
            state, run = self.step(state, run)
        decision = run.node.decision
        if not run.deposed:
            policy = state.policy if decision.stale else state.policy._replace(status=run.node.status)
            read = not (run.blind or decision.stale or state.workload is None)
            departures = tuple(
                d._replace(reconciled=d.reconciled or (read and d.watched)) for d in state.departures
            )
            state = state._replace(memory=run.node.memory, policy=policy, departures=departures)
        return state, decision.status

    def step(self, state, run):
        node = run.node
        if node.request[0] == "try":
            state, proof = api.tried(state, node.request[1])
            return state, run._replace(node=node.after(proof, lambda: proof))
        if node.request[0] == "ask":
            run = run._replace(late=frozenset())
        if node.request[0] != "perform":
            return state, run._replace(node=node.after(*api.reply(self.bounds, state, node.request)))
        after = self._perform(state, node, run)
        if after is None:
            return state, run._replace(node=node.after(_CONFLICT, lambda: _CONFLICT))
        invariants.on_write(state, after, run)
        return after, run._replace(node=node.after(None, lambda: None))

    def failures(self, state, run):
        """The ways in which the next request can fail."""
        node = run.node
        kind, *arguments = node.request
        if kind == "perform" and isinstance(arguments[0], actions.StoreKeyring | writes.Write):
            failed = run._replace(node=node.after(_ERROR, lambda: _ERROR))
            yield state, failed
            yield self.step(state, run)[0], failed  # only the reply is lost
        elif kind == "try":
            proof = Proof(Blocker(Reason.CANARY_FAILED, "no answer"))
            yield state, run._replace(node=node.after(proof, lambda: proof))
        elif kind == "ask":
            for without in ["attestation"] * bool(arguments[0].pods) + ["leases", "mark"] * arguments[0].gate:
                reply = api.reply(self.bounds, state, node.request, without=without)
                yield state, run._replace(node=node.after(*reply), blind=True)
        elif kind == "read":
            yield (
                state,
                run._replace(node=node.after(*api.reply(self.bounds, state, node.request, without="list"))),
            )
        elif kind in ("find", "list"):
            yield state, run._replace(node=node.after(FAILED, lambda: FAILED), blind=True)

    def _perform(self, state, node, run):
        """None if its precondition fails."""

        def version(name):
            return (secret := state.secret(name)) and str(secret.version)

        def once(build, *key):
            if (node, *key) not in self._effects:
                self._effects[node, *key] = build()
            return self._effects[node, *key]

        match node.request[1]:
            case writes.Confirm(kind, name, expected):
                return (
                    state
                    if expected == (version(name) if kind == "Secret" else api.workload_version(state))
                    else None
                )
            case actions.StoreKeyring(ring, expected) if expected == version(self.keyring_name):
                content = once(lambda: Content.holding({"keyring.json": keyring_format.encode(ring)}))
                return self._backed_up(state.with_secret(self.keyring_name, content))
            case writes.WriteSecret(name, data, expected, metadata) if expected == version(name):
                content = once(lambda: Content.holding(data, metadata if name != RELOADED else None))
                after = state.with_secret(name, content)
                if name != RELOADED:
                    return after
                if state.keyring is None and not state.damaged:
                    return self.tampered(after)
                return self._delivered(state, after, run, state.secret(name) and state.secret(name).content)
            case writes.PatchWorkload(patch, expected) if state.workload and expected in (
                None,
                api.workload_version(state),
            ):
                template = state.workload.template
                after = state.with_template(once(lambda: api.patched(template, patch), template))
                return self._delivered(state, after, run, template) if expected else state
            case writes.DeleteSecret(name, uid) if (
                not state.secret(name) or str(state.secret(name).uid) == uid
            ):
                return state.with_secret(name, None)
            case writes.DeletePod(name, expected):
                pod = next((pod for pod in state.listed if pod.name == name), None)
                return kubernetes.terminated(state, pod) if pod and api.pod_version(pod) == expected else None
            case actions.StartSweep(through, patterns, _, marking) if not run.deposed:
                return self._sweeping(state, {int(pod.metadata.uid) for pod in through}, patterns, marking)
            case actions.ClaimGuest(_, claim):
                return state._replace(claim=claim)
            case actions.CancelSweep() if not run.deposed:
                return state._replace(sweep=None)
            case actions.RemoveTrials(keep=None):
                return state._replace(sample=None)
            case actions.TakeSlot() | actions.RemoveTrials() | actions.StartSweep() | actions.CancelSweep():
                return state
        return None

    def _delivered(self, before, after, run, previous):
        if after.keyring is None:  # the Secret that there has to be for a first contact in Reload
            return self.tampered(after)
        if after.target:
            invariants.on_delivery(before, after.target, run)
        if after.damaged:  # it rests on what is left
            after = self.tampered(after)
        revertible = after.faults and "revert" in " ".join(self.bounds.kinds)
        return self._backed_up(after._replace(previous=previous if revertible else None), again=True)

    def _sweeping(self, state, through, patterns, marking):
        written = frozenset(pod.written for pod in state.servers)
        if marking and state.access >= 0:
            resumes = marking.may_resume(state.mark, NOW.wall) and state.mark.passed
            written |= state.behind if resumes else set()
            mark = Mark(marking.token, int(resumes), NOW.wall, marking.keys_before, passed=int(resumes))
            state = state._replace(mark=mark, behind=state.behind if resumes else frozenset())
        pods = (pod for pod in state.servers if pod.uid in through or (not through and pod.state == READY))
        through = frozenset((pod.uid, pod.restarts) for pod in pods)
        useless = state.access < 0 or not patterns
        state = state._replace(sweep=Sweep(written, through, state.access, useless, marking))
        if len(writers := {pod.loaded.write for pod in state.servers}) == 1:
            state = self.asking(
                state._replace(established=min(writers), superseded=state.ever_wrote - writers)
            )
        return state

    def _backed_up(self, state, *, again=False):
        if "lose" not in " ".join(self.bounds.kinds) or not state.faults or not state.workload:
            return state
        return state._replace(
            past=(*state.past[: len(state.past) - again], (state.secrets, state.workload.template))
        )
