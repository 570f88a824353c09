"""Asks the controller to release a workload. `service.release` has what it then does."""

from collections.abc import Iterator
from dataclasses import dataclass

from service.api.meta import Json, Object
from service.api.policy import RELEASED_LABEL, STATIC_POD, EncryptionPolicy
from service.api.policyset import SET_LABEL, EncryptionPolicySet
from service.api.workloads import Workload
from service.fleet import standing
from service.kube.errors import ApiError
from service.kube.resources import ENCRYPTION_POLICIES, ENCRYPTION_POLICY_SETS, EVENTS, NAMESPACES, WORKLOADS
from service.operations.errors import Impossible
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import keyring_name
from service.release import request
from service.workloads import owners


@dataclass(frozen=True, slots=True)
class Proposal:
    policy: EncryptionPolicy
    deletes_keyring: bool
    sets: list[str]  # that would write the policy again, unless the workload gets our label

    def consequences(self) -> Iterator[str]:
        spec, reload = self.policy.spec, self.policy.spec.delivery.reload
        workload = f"{spec.api_server.kind} {spec.api_server.name}"
        keyring = f"The keyring, Secret {keyring_name(spec.api_server.kind, spec.api_server.name)},"
        if not standing.holds(self.policy, "Ready"):
            yield "What is under way is finished first."
        if reload:
            place = f"Secret {reload.secret_name}" if reload.secret_name else reload.host_path
            yield f"{workload} keeps its config, in {place}. No apiserver restarts."
        elif spec.key.plaintext is not None:
            yield f"{workload} loses its keys and all that we added. Its apiservers restart, up to twice."
        else:
            yield f"{workload} gets its config in a Secret of its own. Its apiservers restart once."
            yield "Copy its flag, volumes and sidecars into your manifests: nothing puts them back any more."
        if spec.rotation.window:
            yield "Nothing waits for spec.rotation.window."
        for name in self.sets:
            yield f"It gets the label {RELEASED_LABEL}, so that set {name} leaves it alone."
        yield "The policy goes, and all that we wrote into the guest: new backups of etcd carry no keys."
        if self.deletes_keyring:
            yield f"{keyring} is deleted. Backups under a retired key then need an export, or escrow."
        else:
            yield f"{keyring} stays."
        if tool := owners.gitops_of(self.policy.metadata):
            yield f"{tool} will make the policy again, unless you take it out there first."

    async def submit(self, reader: Reader) -> None:
        """The label comes first, or a set could write the policy again before it."""
        spec = self.policy.spec.api_server
        if self.sets:
            label = {"metadata": {"labels": {RELEASED_LABEL: "true"}}}
            await reader.client.patch(WORKLOADS[spec.kind], reader.namespace, spec.name, label)
        patch = request.asking(self.policy, deletes_keyring=self.deletes_keyring)
        await reader.client.patch(ENCRYPTION_POLICIES, *self.policy.key, patch)


async def has_ended(reader: Reader, name: str, uid: str = "", *, deletes_keyring: bool) -> bool:
    """Once a policy is gone, only its Event tells a release from a deletion, or from a misspelt name.

    With no `uid`, it answers for the last policy of that name: our Events' names sort by time.
    """
    last, endings = "", dict[str, str]()
    async for event in reader.client.each(EVENTS, reader.namespace, Json):
        about = event["involvedObject"]
        if (about.get("kind"), about.get("name")) == (ENCRYPTION_POLICIES.kind, name):
            last = about.get("uid", "")
            if event.get("reason") == request.RELEASED:
                endings[last] = event.get("message", "")
    ending = endings.get(uid or last)
    return ending is not None and not (deletes_keyring and ending.endswith(request.KEYRING_KEPT))


async def propose(reader: Reader, policy: EncryptionPolicy, *, deletes_keyring: bool) -> Proposal:
    """Raises `Impossible` if the release would only wait."""
    refused, under_way = f"{policy.key} cannot be released", request.Release.of(policy)
    if policy.spec.paused:
        raise Impossible(f"{refused} while it is paused; set spec.paused to false")
    if (stall := standing.holds(policy, "Stalled")) and not under_way:
        raise Impossible(
            f"{refused} while it is stalled. {stall.reason}: {stall.message}\n"
            "Mend that, or delete the policy, which leaves the workload and its keys as they are."
        )
    spec = policy.spec.api_server
    workload = None if spec.kind == STATIC_POD else await reader.workload(spec.kind, spec.name)
    if workload and not workload.spec.replicas and policy.status.active_key and not under_way:
        raise Impossible(f"{refused} while {workload} is scaled to zero: its guest must be checked first")
    if workload is None or RELEASED_LABEL in workload.metadata.labels:
        return Proposal(policy, deletes_keyring, [])
    sets = await _sets(reader, policy, workload)
    if sets and (owner := owners.controller_of(workload.metadata)):
        raise Impossible(
            f"{refused}, as set {sets[0]} would write it again. Give {workload} the label "
            f"{RELEASED_LABEL}=true through {owner}, which may undo any other edit"
        )
    return Proposal(policy, deletes_keyring, sets)


async def _sets(reader: Reader, policy: EncryptionPolicy, workload: Workload) -> list[str]:
    try:
        sets = await reader.client.list(ENCRYPTION_POLICY_SETS, None, EncryptionPolicySet)
        namespace = await reader.client.get(NAMESPACES, None, reader.namespace, Object)
    except ApiError as error:
        if error.code not in (403, 404):
            raise
        # A namespace's administrator sees no sets, but does see which one made the policy.
        maker = policy.metadata.labels.get(SET_LABEL)
        return [maker] if maker else []
    return request.selecting(sets, namespace.metadata.labels, workload.metadata.labels)
