"""What can go wrong. Each function gives the states that one fault of its kind can lead to."""

import itertools

from service.keys.canary import Mark
from tests.model import api, kubernetes
from tests.model.state import GHOST, KEYRING, PENDING, READY, RELOADED, UNREADY, Departure, Pod
from tests.model.world import BLANK

KINDS = {}


def fault(name):
    def register(function):
        KINDS[name] = function
        return function

    return register


def moves(world, state):
    if state.faults:
        yield from _strikes(world, state)
        for stalled in _stall(world, state) if world.bounds.midway else ():
            where = f"before the reconcile's {stalled.stalled.node.request[0]}"
            yield from ((f"{what}, {where}", after) for what, after in _strikes(world, stalled))
    if state.policy.paused or any(pod.state == GHOST for pod in state.pods):  # these may last
        yield from (("time passes", after) for after in _time(world, state))


def _strikes(world, state):
    for kind in world.bounds.kinds:
        for after in KINDS[kind](world, state._replace(faults=state.faults - 1)):
            after = after if after.faults else after._replace(previous=None)
            yield kind, after
            if after.damaged and not state.damaged:  # else the import comes once nothing moves
                yield from ((f"{kind}, and {what}", each) for what, each in world.imports(after))


# The controller.


def _midway(world, state):
    """Each place at which a reconcile that begins now can be stopped."""
    run = world.begin(state)
    while run.node.request and not state.stalled:
        yield state, run
        state, run = world.step(state, run)


def _failed_over(state):
    return state._replace(memory=BLANK, sweep=None)


@fault("crash")
def _crash(world, state):
    """The standby has watched all along."""
    yield from (_failed_over(midway) for midway, _ in _midway(world, state))


@fault("restart")
def _restart(world, state):
    """A pod that vanishes while no controller is watching is a stated risk, and is left out."""
    if not state.stalled and all(each.reconciled for each in state.departures):
        yield world.later(_failed_over(state))._replace(departures=())


@fault("stall")
def _stall(world, state):
    yield from (
        midway._replace(stalled=run) for midway, run in itertools.islice(_midway(world, state), 1, None)
    )


@fault("depose the leader")
def _depose(world, state):
    """It goes on later, beside the new one."""
    for midway in _stall(world, state):
        yield _failed_over(midway)._replace(stalled=midway.stalled._replace(deposed=True))


@fault("fail a request")
def _fail(world, state):
    for midway, run in _midway(world, state):
        yield from (world.finish(*failed)[0] for failed in world.failures(midway, run))


@fault("let time pass")
def _time(world, state):
    if not state.stalled:
        yield world.later(state)


# People.


def _wishing(world, state, wishes):
    for wish in wishes:
        if wish != state.policy.wish:
            yield world.asking(state._replace(policy=state.policy._replace(wish=wish)))


@fault("change the spec")
def _change(world, state):
    yield from _wishing(world, state, ("kms", "plaintext", "generated again"))


@fault("ask for a key that is refused")
def _refused(world, state):
    yield from _wishing(world, state, api.REFUSED[: 1 if world.bounds.reload else 2])


@fault("pause")
def _pause(world, state):
    yield state._replace(policy=state.policy._replace(paused=True))


@fault("renew the kubeconfig")
def _renew(world, state):
    yield state._replace(access=abs(state.access) + 1)


@fault("name another cluster")
def _misdirect(world, state):
    yield state._replace(access=-abs(state.access) - 1)


@fault("change the key_id")
def _key_id(world, state):
    yield state._replace(key_id=state.key_id + 1)


@fault("change the key_id while Encrypt fails")
def _broken_key_id(world, state):
    if state.encrypts:
        yield state._replace(key_id=state.key_id + 1, encrypts=False)


# Pods.


def _running(state):
    return [pod for pod in state.pods if pod.state in (READY, UNREADY)]


@fault("restart a pod")
def _restart_pod(world, state):
    yield from (kubernetes.restarted(state, pod) for pod in _running(state))


@fault("delete a pod")
def _delete_pod(world, state):
    yield from (kubernetes.terminated(state, pod) for pod in _running(state))


@fault("orphan a pod")
def _orphan(world, state):
    yield from (state.with_pod(pod, pod._replace(owned=False)) for pod in _running(state))


def _vanishing(state, **how):
    for pod in state.listed:
        if pod.state != PENDING:
            after = state.with_pod(pod, pod._replace(state=GHOST))
            yield after._replace(departures=(*state.departures, Departure(pod, **how)))


@fault("force-delete a pod")
def _force_delete(world, state):
    yield from _vanishing(state, collected=False, watched=False)


@fault("delete a pod's Node")
def _delete_node(world, state):
    yield from _vanishing(state, collected=True)


# What was delivered.


def _put_back(world, state, old):
    return world.tampered(
        state.with_secret(RELOADED, old) if world.bounds.reload else state.with_template(old)
    )


@fault("revert")
def _revert(world, state):
    """To the user's own manifest, or one step back. Putting our bytes back as well is `revert and undo`."""
    if state.workload:
        for old in dict.fromkeys(filter(None, (world.original, state.previous))):
            if (after := _put_back(world, state, old)).target is not state.target:
                yield after


def _visited(world, state):
    """A server on an earlier config came, wrote and went between two looks."""
    everywhere = [state.target, *(config for pod in state.servers for config in (pod.loaded, pod.mounted))]
    for earlier in filter(None, (world.original, state.previous)):
        old = earlier.config if world.bounds.reload else state.config_for(earlier)
        if (
            old
            and not _is_past_its_last_read(state)
            and all(each and old.write in each.keys for each in everywhere)
        ):
            yield state.writing(old.written(state.key_id))._replace(unseen=state.unseen or not state.sweep)


@fault("revert and undo")
def _flap(world, state):
    for after in _visited(world, state):
        if world.bounds.reload:
            yield after.with_secret(RELOADED, after.secret(RELOADED).content)
        else:
            yield after.with_template(after.workload.template)._replace(born=after.born + 1)


@fault("run a stray pod on a reverted template")
def _stray(world, state):
    yield from (_with_a_stray_lease(after)._replace(born=after.born + 1) for after in _visited(world, state))


@fault("run a reverted pod in a gap of the watch")
def _unwatched_stray(world, state):
    yield from (_with_a_stray_lease(after)._replace(gaps=after.gaps + 1) for after in _visited(world, state))


def _with_a_stray_lease(state):
    return state._replace(dead_leases=state.dead_leases | {"stray"})


@fault("start a pod on a reverted copy of the Secret")
def _stale_cache(world, state):
    """It is asked before it reloads. One that is not is a stated risk."""
    old = world.bounds.reload and state.previous and state.previous.config
    if old and state.sweep and not state.stalled and old.write in state.target.keys:
        pod = Pod(
            state.born + 1, f"pod-{state.born + 1}", READY, state.workload.template, old, old, leased=True
        )
        after = state.with_pod(None, pod)._replace(born=pod.uid, foreign=state.foreign | {old})
        yield world.finish(after, world.begin(after))[0]


def _uninstalled(state):
    for pod in state.listed:
        state = kubernetes.terminated(state, pod)
    return state._replace(workload=None)


@fault("reinstall")
def _reinstall(world, state):
    after = world.installed(_uninstalled(state), world.manifest)
    yield _put_back(world, after, world.original) if world.bounds.reload else after


def _is_past_its_last_read(state):
    return state.stalled and (state.stalled.deposed or state.stalled.node.request[0] == "perform")


@fault("restore etcd")
def _restore(world, state):
    """To any backup that the configs in use can read. That restarts every apiserver."""
    if not state.target or _is_past_its_last_read(state):
        return
    configs = [
        state.target,
        state.config_for(state.workload.rolling_to),
        *(pod.mounted for pod in state.servers),
    ]
    readable = state.ever_wrote.intersection(*(config.keys for config in configs if config))
    yield _restored(world, state, readable)


@fault("restore etcd to a retired key")
def _restore_further(world, state):
    ring = state.keyring
    entry = ring and ring.entry("secrets")
    for key in set(entry.earlier) - set(entry.configured) if ring and not state.stalled else ():
        after = state._replace(stored=frozenset(), established=key, stray=state.stray | {key})
        yield _restored(world, after, {key})


def _restored(world, state, keys):
    state = state.writing(*keys - state.needed)
    for pod in state.servers:
        state = kubernetes.restarted(state, pod)
    if not world.bounds.canary:
        return state._replace(unseen=state.unseen or not state.sweep)
    return state._replace(mark=Mark("older", keys=tuple(sorted(keys))), behind=frozenset())


@fault("lose the namespace")
def _lose_everything(world, state):
    yield from _damaged(world, state, [("lost",) * 3])


@fault("lose or roll back")
def _damage(world, state):
    """Any mix of the keyring, the configs and the workload, each kept, lost, or rolled back to one backup."""
    yield from _damaged(world, state, list(itertools.product(("kept", "lost", "old"), repeat=3)))


@fault("lose or roll back one")
def _damage_one(world, state):
    """Each by itself, or all rolled back together. In Rollout, every mix gives too many states."""
    mixes = [mix for mix in itertools.product(("kept", "lost", "old"), repeat=3) if mix.count("kept") == 2]
    yield from _damaged(world, state, [*mixes, ("old",) * 3])


def _damaged(world, state, mixes):
    results = {}
    for (secrets, template), mix in itertools.product(state.past, mixes):
        after = state._replace(tick=100 * (state.tick // 100 + 1))  # so that like outcomes are one state
        for is_keyring, fate in zip((True, False), mix, strict=False):
            old = {each.name: each.content for each in secrets if fate == "old"}
            for name in sorted({each.name for each in (*state.secrets, *secrets)}):
                now = after.secret(name)
                if (
                    fate != "kept"
                    and name.startswith(KEYRING) == is_keyring
                    and (now and now.content) is not old.get(name)
                ):
                    after = after.with_secret(name, old.get(name))
        if mix[2] == "lost":
            after = _uninstalled(after)
        elif mix[2] == "old" and after.workload and template is not after.workload.template:
            after = after.with_template(template)
        if mix == ("lost",) * 3:  # the namespace
            after = after._replace(pods=(), policy=after.policy._replace(status=None))
        if after._replace(tick=state.tick) != state:
            foreign = {each.content.config for each in after.secrets if each not in state.secrets}
            foreign = (foreign | {after.target} - {state.target}) - {None}
            results[
                after._replace(
                    damaged=True, tick=after.tick // 100 * 100 + 50, foreign=state.foreign | foreign
                )
            ] = None
    yield from results
