"""The variables that cluster-network-operator hands on to the cloud network config controller. No I/O."""

from collections.abc import Mapping

from service.api.meta import Json, ObjectKey, Secret
from service.reconcilers.secretproviderclass.identities import NETWORK_CLASS, Blocked, Identities, filled

NETWORK_OPERATOR = "cluster-network-operator"  # the Deployment and its container
CREDENTIALS_SECRET = "azure-credential-information"
_TENANT_KEY = "AZURE_TENANT_ID"

_CLASS = "ARO_HCP_SECRET_PROVIDER_CLASS"
_CLIENT = "ARO_HCP_MI_CLIENT_ID"
_TENANT = "ARO_HCP_TENANT_ID"
_CERTIFICATE = "ARO_HCP_CLIENT_CERTIFICATE_PATH"
_CREDENTIALS = "MANAGED_AZURE_HCP_CREDENTIALS_FILE_PATH"


def wanted_variables(
    identities: Identities, namespace: str, secret: Secret | None
) -> Mapping[str, str | None]:
    """All of them or an error, since half a set would restart the operator for nothing. None removes one."""
    slot = identities.slots[NETWORK_CLASS]
    if slot.identity is None:
        return dict.fromkeys(
            (_CLASS, _CLIENT, _TENANT, _CERTIFICATE) if identities.certificates else (_CLASS, _CREDENTIALS)
        )
    if not identities.certificates:
        name = filled(slot.identity.credentials_secret_name, f"{slot.path}.credentialsSecretName")
        return {_CLASS: NETWORK_CLASS, _CREDENTIALS: name}
    return {
        _CLASS: NETWORK_CLASS,
        _CLIENT: filled(slot.identity.client_id, f"{slot.path}.clientID"),
        _TENANT: _tenant_id(ObjectKey(namespace, CREDENTIALS_SECRET), secret),
        _CERTIFICATE: "/mnt/certs/" + filled(slot.identity.certificate_name, f"{slot.path}.certificateName"),
    }


def _tenant_id(key: ObjectKey, secret: Secret | None) -> str:
    if secret is None:
        raise Blocked("MissingSecret", f"Secret {key} does not exist. Create it with the key {_TENANT_KEY}.")
    value = secret.data.get(_TENANT_KEY, b"").strip()
    if not value:
        raise Blocked("MissingTenantID", f"Secret {key} has no value for {_TENANT_KEY}.")
    if not (value.isascii() and value.decode().isprintable()):
        raise Blocked("MissingTenantID", f"{_TENANT_KEY} of Secret {key} is not one line of ASCII text.")
    return value.decode()


def with_variables(env: list[Json], wanted: Mapping[str, str | None]) -> list[Json]:
    """`env` in its order, which matters: a variable can refer only to those before it."""
    # The kubelet expands $(NAME), and reads $$ as $.
    ours = {
        name: {"name": name, "value": value.replace("$", "$$")}
        for name, value in wanted.items()
        if value is not None
    }
    kept = [
        ours.get(entry["name"], entry)
        for entry in env
        if entry["name"] in ours or entry["name"] not in wanted
    ]
    present = {entry["name"] for entry in env}
    return kept + [entry for name, entry in ours.items() if name not in present]


def differing(env: list[Json], wanted: Mapping[str, str | None]) -> list[str]:
    """Names only: one of the values comes from a Secret."""
    return [name for name, value in wanted.items() if with_variables(env, {name: value}) != env]
