"""What the pods' answers say of their KMS plugins."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from service.api.workloads import ContainerStatus, Pod
from service.keys import plugins
from service.keys.key import Key
from service.keys.keyring import Keyring
from service.keys.plugins import Plugins
from service.workloads.attestation import Attestation, Attestations


@dataclass(frozen=True, slots=True)
class Signs:
    ring: Keyring
    pods: Sequence[Pod]
    answers: Attestations
    proven: Collection[str]  # the uids of those that have only ever run the delivered config
    stuck: Sequence[Pod]  # unready for long
    failing: Collection[str]  # the names of those that have the key for an object, and cannot decrypt it
    is_delivered: bool  # the delivered config is the keyring's

    def completing(self, known: Plugins) -> Plugins:
        ring, answers = self.ring, self.answers.values()
        pods = [pod for pod in self.pods if not pod.terminating]
        judged = [pod for pod in pods if pod.metadata.uid in self.proven] or pods
        keys = (ring.keys[id_].base for id_ in plugins.configured(ring))
        return replace(
            known,
            dead=frozenset(
                key.name for key in keys if judged and all(self._fails(pod, key) for pod in judged)
            ),
            stuck=self.stuck[0].name if self.stuck else "",
            refused=next(filter(None, map(self._refusal, pods if self.is_delivered else ())), ""),
            across=sum(answer.written_with is not None for answer in answers) == len(pods) > 1,
            same_key_id=all(plugins.trial_has_the_key_id(ring, it.key_ids) for it in answers),
        )

    def _fails(self, pod: Pod, key: Key) -> bool:
        answer, trial = self.answers.get(pod.name), self.ring.trial
        if answer and any(map(key.is_called, answer.unhealthy)):
            return True
        # The other signs name no plugin, so they count only where no newer one can be to blame.
        if (
            (trial and trial.settings and trial.reading)
            or not self.is_delivered
            or pod.metadata.uid not in self.proven
        ):
            return False
        if answer is None:  # a native sidecar that fails keeps the apiserver from starting
            sidecars = {each["name"] for each in key.kms.plugin.sidecars} if key.kms else set()
            return pod in self.stuck and any(c.name in sidecars and _is_failing(c) for c in pod.containers)
        return "" in answer.unhealthy or pod.name in self.failing

    def _refusal(self, pod: Pod) -> str:
        """A pod that started with the config has had no choice. A plugin that it has read with must stay."""
        answer, keys = self.answers.get(pod.name, Attestation()), self.ring.keys
        new = sorted(keys[id_].name for id_ in self.ring.adding if id_ in keys)
        if pod.metadata.uid not in self.proven:
            refusal = f"{pod.name} would not load the new KMS plugin {', '.join(new)}".rstrip()
            return refusal if answer.reload_failed else ""
        needed = any(read.key in new for read in answer.reads or ())
        why = next(iter(answer.unhealthy.values()), "") if pod in self.stuck and not needed else ""
        return why and f"{pod.name} finds a KMS plugin unhealthy ({why})"


def _is_failing(container: ContainerStatus) -> bool:
    return not container.ready and (container.state.waiting or {}).get("reason") != "PodInitializing"
