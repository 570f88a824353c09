"""What the management cluster adds to the guest's word on whose it is. See `rotation.ownership`."""

from contextlib import suppress
from dataclasses import replace

from service.api.meta import Secret
from service.guest import identity
from service.guest.access import Guest
from service.keys.keyring import Home
from service.kube.client import connect
from service.kube.errors import KubeError
from service.kube.resources import SECRETS
from service.reconcilers.encryption.reader import Reader
from service.rotation.ownership import Whereabouts
from service.workloads import podspec
from service.workloads.replicas import Replicas


async def completed(
    found: Whereabouts, reader: Reader, guest: Guest | None, replicas: Replicas
) -> Whereabouts:
    with suppress(KubeError):
        uid = await identity.namespace_uid(reader.client, reader.namespace)
        found = replace(found, home=Home(reader.namespace, uid or ""))
        # Without attestation, the kubeconfig's server has answered. Each cluster has its own signing key.
        if (
            guest
            and found.guest is not None
            and found.tied is None
            and (pem := await _signing_key(reader, replicas))
        ):
            async with connect(guest.credentials, guest.options) as client:
                found = replace(found, tied=await identity.signs_with(client, pem))
    return found


async def _signing_key(reader: Reader, replicas: Replicas) -> bytes | None:
    path = podspec.flag_value(replicas.container, "--service-account-key-file")
    for file in (
        podspec.files_at(replicas.workload.spec.template.spec, replicas.container, path) if path else ()
    ):
        secret = (
            None
            if file.secret.startswith(podspec.CONFIG_MAP)
            else await reader.find(SECRETS, file.secret, Secret)
        )
        if secret and file.key in secret.data:
            return secret.data[file.key]
    return None
