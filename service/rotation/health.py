"""What the pods' answers say of their KMS plugins."""

from collections.abc import Sequence

from service.api.workloads import ContainerStatus, Pod
from service.census.witness import Reading
from service.keys import plugins
from service.keys.canary import TRIAL_SUFFIX
from service.keys.key import Key
from service.keys.keyring import Keyring
from service.keys.plugins import Plugins
from service.rotation.view import View
from service.workloads.attestation import Attestation


def of_plugins(view: View, stuck: Sequence[Pod]) -> Plugins:
    """`stuck` are the pods that have been unready for long."""
    ring, answers = view.snapshot.ring, view.evidence.answers.values()
    template = view.evidence.workload.metadata.generation
    if ring is None or not view.snapshot.answers:
        return Plugins(template=template)
    pods = [pod for pod in view.evidence.active if not pod.terminating]
    judged = [pod for pod in pods if pod.metadata.uid in view.proven] or pods
    keys = (ring.keys[id_].base for id_ in plugins.configured(ring))
    name = ring.keys[ring.trial.against].name if ring.trial and ring.trial.against else ""
    return Plugins(
        key_ids=view.verdict.key_ids,
        dead=frozenset(
            k.name for k in keys if judged and all(_fails(view, ring, p, k, stuck) for p in judged)
        ),
        stuck=stuck[0].name if stuck else "",
        refused=next((why for pod in pods if view.carried and (why := _refusal(view, pod, stuck))), ""),
        across=sum(answer.written_with is not None for answer in answers) == len(pods) > 1,
        same_key_id=all(it.key_ids.get(name) == it.key_ids.get(name + TRIAL_SUFFIX) for it in answers),
        template=template,
    )


def _fails(view: View, ring: Keyring, pod: Pod, key: Key, stuck: Sequence[Pod]) -> bool:
    answer = view.evidence.answers.get(pod.name)
    if answer and any(map(key.is_called, answer.unhealthy)):
        return True
    # The other signs name no plugin, so they count only where no newer one can be to blame.
    on_trial = ring.trial and ring.trial.settings and ring.trial.reading
    if on_trial or not view.carried or pod.metadata.uid not in view.proven:
        return False
    if answer is None:  # a native sidecar that fails keeps the apiserver from starting
        sidecars = {each["name"] for each in key.kms.plugin.sidecars} if key.kms else set()
        return pod in stuck and any(each.name in sidecars and _is_failing(each) for each in pod.containers)
    reading = view.readings.get(pod.name, Reading())
    return "" in answer.unhealthy or bool(reading.unreadable and not reading.lacks_key)


def _is_failing(container: ContainerStatus) -> bool:
    return not container.ready and (container.state.waiting or {}).get("reason") != "PodInitializing"


def _refusal(view: View, pod: Pod, stuck: Sequence[Pod]) -> str:
    """A pod that started with the config has had no choice."""
    answer = view.evidence.answers.get(pod.name, Attestation())
    if pod.metadata.uid not in view.proven:
        return f"{pod.name} would not load the new KMS plugin" if answer.reload_failed else ""
    why = next(iter(answer.unhealthy.values()), "") if pod in stuck else ""
    return why and f"{pod.name} finds a KMS plugin unhealthy ({why})"
