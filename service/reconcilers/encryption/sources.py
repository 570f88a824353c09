"""Reads the objects that a workload's pod spec refers to."""

from service.api.meta import Json, Secret
from service.api.policy import ApiServer
from service.api.workloads import Workload
from service.guest.access import Guest
from service.kube.resources import SECRETS
from service.reconcilers.encryption.reader import Reader
from service.rotation import template
from service.rotation.blockers import Blocked, Reason
from service.rotation.delivery.rollout import CONFIG_LABEL, config_files
from service.rotation.keyring import workload_slug
from service.rotation.snapshot import Replicas

OWN_CLUSTER_NAMESPACE = "kube-system"


async def apiserver_container(reader: Reader, workload: Workload, name: str) -> Json:
    return template.find_container(workload.spec.template.spec, name, str(workload))


async def config_secrets(reader: Reader, replicas: Replicas) -> dict[str, Secret]:
    """What a Rollout needs: our own configs, and any other that the template or a pod names."""
    workload = replicas.workload
    named = {
        file.secret for file in config_files(workload, replicas.container, replicas.pods).values() if file
    }
    for name in named:
        reader.depend_on(SECRETS, name)
    ours = await reader.list(SECRETS, Secret, f"{CONFIG_LABEL}={workload_slug(workload.kind, workload.name)}")
    secrets = {secret.name: secret for secret in ours}
    for name in sorted(named - secrets.keys()):
        if secret := await reader.find(SECRETS, name, Secret):
            secrets[name] = secret
    return secrets


async def guest_of(reader: Reader, spec: ApiServer, container: Json) -> Guest:
    ref, transport = spec.kubeconfig, reader.client.transport
    if ref is None:
        # Or whoever may write a policy and a pod anywhere could have our credentials used on this cluster.
        if reader.namespace != OWN_CLUSTER_NAMESPACE:
            message = f"A policy with no kubeconfig acts on this cluster; move it to {OWN_CLUSTER_NAMESPACE}"
            raise Blocked(Reason.INVALID_SPEC, message)
        return Guest.itself(transport.credentials, spec, container, transport.options.fence)
    kubeconfig = await reader.secret_value(ref.secret_name, ref.data_key, "the guest's kubeconfig")
    return Guest.of(kubeconfig, reader.namespace, spec, container, transport.options.fence)
