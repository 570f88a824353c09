"""Reads the objects that a workload's pod spec refers to."""

from collections.abc import Iterable, Sequence

from service.api.blockers import Blocked, Reason
from service.api.meta import Json, ManagedMetadata, Model, Secret
from service.api.policy import ApiServer
from service.api.workloads import Pod, Workload
from service.guest.access import Guest
from service.hypershift.rendering import CONFIG_SECRET
from service.keys.keyring import Keyring, workload_slug
from service.kube.resources import CONFIG_MAPS, PODS, SECRETS
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import keyring_name
from service.workloads import copies, podspec
from service.workloads.podspec import CONFIG_MAP, Holders, SecretFile
from service.workloads.replicas import Replicas
from service.workloads.rollout import CONFIG_LABEL, readers

OWN_CLUSTER_NAMESPACE = "kube-system"


class _ConfigMap(Model, frozen=True):
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


async def apiserver_container(reader: Reader, workload: Workload, name: str) -> Json:
    """As the kubelet would run it. It may hold values from Secrets: never write it back, never quote it."""
    container = podspec.find_container(workload.spec.template.spec, name, str(workload))
    return podspec.resolved(container, workload, await _read(reader, podspec.holders_of(container), {}))


async def config_in_template(
    reader: Reader, workload: Workload, container: Json
) -> tuple[SecretFile, bytes | None] | None:
    """Where new pods read their config, and its content if it exists. None if they run without one."""
    where = (workload.spec.template.spec, container, str(workload))
    holders = await _read(reader, {file.secret for file in podspec.config_candidates(*where)}, {})
    if (file := podspec.config_file(*where, holders)) is None:
        return None
    return file, holders[file.secret].data.get(file.key) if file.secret in holders else None


async def config_secrets(reader: Reader, replicas: Replicas, also: Iterable[str] = ()) -> dict[str, Secret]:
    """What a Rollout needs: our own configs, and whatever the template or a pod may read one from."""
    workload, container, pods = replicas.workload, replicas.container, replicas.pods
    written = (each for pod in pods for each in pod.spec.containers if each["name"] == container["name"])
    variables = await _read(reader, {name for each in written for name in podspec.holders_of(each)}, {})
    named = {
        file.secret
        for each in readers(workload, container, pods, variables).values()
        for file in podspec.config_candidates(*each)
    }
    for name in named:
        reader.depend_on(SECRETS, name)
    ours = await labelled_configs(reader, workload)
    return await _read(reader, {*named, *also}, variables | {secret.name: secret for secret in ours})


async def labelled_configs(reader: Reader, workload: Workload) -> Sequence[Secret]:
    return await reader.list(SECRETS, Secret, f"{CONFIG_LABEL}={workload_slug(workload.kind, workload.name)}")


async def clearing_of_copies(reader: Reader, replicas: Replicas, ring: Keyring | None) -> copies.Clearing:
    """Only where a key has been revoked, as this fetches every Secret of the namespace."""
    if not (ring and (copies.leaving(ring) or copies.may_have_returned(ring))):
        return copies.NOTHING
    # The write that forgets the key clears the keyring's own Secret, and would conflict with another.
    keyring = keyring_name(replicas.workload.kind, replicas.workload.name)
    secrets = [each for each in await reader.list(SECRETS, Secret) if each.name != keyring]
    return copies.Clearing.of(ring, replicas, secrets, await reader.list(PODS, Pod), CONFIG_SECRET)


async def _read(reader: Reader, names: set[str], known: Holders) -> dict[str, Secret]:
    holders = dict(known)
    for name in sorted(names - holders.keys()):
        if not name.startswith(CONFIG_MAP):
            if secret := await reader.find(SECRETS, name, Secret):
                holders[name] = secret
        elif found := await reader.find(CONFIG_MAPS, name.removeprefix(CONFIG_MAP), _ConfigMap):
            data = {key: text.encode() for key, text in found.data.items()} | found.binary_data
            holders[name] = Secret(ManagedMetadata(name), data)
    return holders


async def guest_of(reader: Reader, spec: ApiServer, container: Json) -> Guest:
    ref, transport = spec.kubeconfig, reader.client.transport
    if ref is None:
        # Or whoever may write a policy and a pod anywhere could have our credentials used on this cluster.
        if reader.namespace != OWN_CLUSTER_NAMESPACE:
            message = f"A policy with no kubeconfig acts on this cluster; move it to {OWN_CLUSTER_NAMESPACE}"
            raise Blocked(Reason.INVALID_SPEC, message)
        return Guest.itself(transport.credentials, spec, container, transport.options.fence)
    kubeconfig = await reader.secret_value(ref.secret_name, ref.data_key, "the guest's kubeconfig")
    files = await reader.find(SECRETS, ref.tls_secret_name, Secret) if ref.tls_secret_name else None
    if ref.tls_secret_name and files is None:
        message = f"Secret {ref.tls_secret_name}, for the files of the guest's kubeconfig, does not exist"
        raise Blocked(Reason.SECRET_NOT_FOUND, message)
    tls_secret = files.data if files else None
    return Guest.of(kubeconfig, reader.namespace, spec, container, transport.options.fence, tls_secret)
