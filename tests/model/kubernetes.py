"""What Kubernetes and the apiservers do by themselves, one step at a time."""

from tests.model.state import GHOST, NAME, PENDING, READY, TERMINATING, UNREADY, Pod


def steps(bounds, state):
    if state.workload:
        yield from _workload_controller(bounds, state)
    for pod in state.pods:
        for what, after in _kubelet_and_process(bounds, state, pod):
            yield f"{pod} {what}", after
    if not state.encrypts:
        yield "the KMS encrypts again", state._replace(encrypts=True)
    if any(not each.watched for each in state.departures):
        departures = tuple(each._replace(watched=True) for each in state.departures)
        yield "the watch catches up", state._replace(departures=departures)


def terminated(state, pod):
    return state.with_pod(pod, None if pod.state == PENDING else pod._replace(state=TERMINATING))


def restarted(state, pod):
    again = pod._replace(state=UNREADY, loaded=pod.mounted, restarts=pod.restarts + 1, **_key_ids(state))
    return state.with_pod(pod, again if pod.state in (READY, UNREADY) else None)


def _workload_controller(bounds, state):
    workload, stateful = state.workload, bounds.kind == "StatefulSet"
    if workload.observed != workload.generation:
        observed = workload._replace(observed=workload.generation, rolling_to=workload.template)
        yield "the workload's controller sees its template", state._replace(workload=observed)
    counted = [pod for pod in state.pods if pod.owned and pod.state in (PENDING, UNREADY, READY)]
    outdated = [pod for pod in counted if pod.template is not workload.rolling_to]
    ready = sum(pod.state == READY for pod in counted)
    if workload.rolling_to.body["spec"].get("replicas") == 0:  # as it is held at a birth
        name, leaving = None, counted
    elif stateful:
        free = sorted({f"{NAME}-{n}" for n in range(bounds.replicas)} - {pod.name for pod in state.listed})
        name = free[0] if free else None
        # It waits for an unready pod for ever.
        leaving = outdated[-1:] if ready == bounds.replicas and not bounds.on_delete else []
    else:
        room = len(counted) - len(outdated) < bounds.replicas and len(counted) <= bounds.replicas
        name = f"pod-{state.born + 1}" if room else None
        leaving = [pod for pod in outdated if pod.state != READY] or outdated[:1] * (ready > bounds.replicas)
        if not outdated and len(counted) > bounds.replicas:
            leaving = [min(counted, key=lambda pod: pod.state == READY)]
    if name:
        pod = Pod(state.born + 1, name, PENDING, workload.rolling_to)
        yield f"{name} is created", state._replace(born=pod.uid).with_pod(None, _started(state, pod))
    for pod in leaving:
        yield f"{pod} is replaced", terminated(state, pod)


def _key_ids(state):
    return {"reported": state.key_id, "key_id": state.key_id - (not state.encrypts)}


def _started(state, pod):
    config = state.config_for(pod.template)
    return pod._replace(state=UNREADY, loaded=config, mounted=config, **_key_ids(state)) if config else pod


def _kubelet_and_process(bounds, state, pod):
    if pod.state == PENDING:
        if (started := _started(state, pod)) != pod:
            yield "starts", state.with_pod(pod, started)
        return
    if pod.state == TERMINATING:
        yield "exits", state.with_pod(pod, None)
    elif pod.state == GHOST:
        yield "dies", state.with_pod(pod, None)._replace(dead_leases=state.dead_leases | {pod.name})
    elif pod.state == UNREADY:  # at worst even one that cannot read what is stored
        yield "gets ready", state.with_pod(pod, pod._replace(state=READY, leased=True))
    if not pod.owned and pod.state == READY:
        yield "is deleted by hand", terminated(state, pod)
    if (learnt := pod._replace(**_key_ids(state))) != pod:
        yield "learns the new key_id", state.with_pod(pod, learnt)
    if bounds.reload and pod.loaded is not pod.mounted:
        yield "reloads", state.with_pod(pod, pod._replace(loaded=pod.mounted))
    if bounds.reload and pod.state != GHOST and state.config_for(pod.template) not in (None, pod.mounted):
        yield "gets the Secret", state.with_pod(pod, pod._replace(mounted=state.config_for(pod.template)))
