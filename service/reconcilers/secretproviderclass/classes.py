"""What a SecretProviderClass must hold, and how an existing one differs. No I/O."""

import textwrap

import yaml

from service import documents
from service.api.azure import ManagedIdentity, SecretProviderClass
from service.api.meta import Json, Object
from service.kube.resources import HOSTED_CONTROL_PLANES
from service.reconcilers.secretproviderclass.identities import (
    VAULT_CLIENT_VARIABLE,
    Blocked,
    Environment,
    Identities,
    filled,
)


def wanted_spec(identities: Identities, name: str, environment: Environment) -> Json | None:
    """None if the class has no identity, and so should not exist."""
    slot = identities.slots[name]
    if slot.identity is None:
        return None
    if not environment.vault_client_id:
        raise Blocked(
            "MissingKeyVaultIdentity",
            f"Set {VAULT_CLIENT_VARIABLE} in Planekeeper's environment to the Key Vault reader's client id.",
        )
    vault = f"{identities.path}.managedIdentitiesKeyVault"
    parameters = {
        "usePodIdentity": "false",
        "useVMManagedIdentity": "true",
        "userAssignedIdentityID": environment.vault_client_id,
        "keyvaultName": filled(identities.vault.name, f"{vault}.name", "MissingKeyVault"),
        "tenantId": filled(identities.vault.tenant_id, f"{vault}.tenantID", "MissingTenantID"),
        "objects": render_objects(_vault_object(slot.identity, slot.path, identities.certificates)),
    }
    return {"provider": "azure", "parameters": parameters}


def _vault_object(identity: ManagedIdentity, path: str, certificates: bool) -> dict[str, str]:
    if certificates:
        return {
            "objectName": filled(identity.certificate_name, f"{path}.certificateName"),
            "objectType": "secret",
        }
    return {
        "objectName": filled(identity.credentials_secret_name, f"{path}.credentialsSecretName"),
        "objectEncoding": filled(identity.object_encoding, f"{path}.objectEncoding"),
        "objectType": "secret",
    }


def render_objects(vault_object: dict[str, str]) -> str:
    """YAML inside a YAML string. The emitter quotes the inner one, and indenting keeps it in its block."""
    return "array:\n  - |\n" + textwrap.indent(yaml.safe_dump(vault_object, sort_keys=False), "    ")


def _parse_objects(text: object) -> list[Json] | None:
    if not isinstance(text, str):
        return None
    try:
        outer = documents.load(text.encode(), dict[str, list[str]])
        return [documents.load(item.encode(), Json) for item in outer.get("array", ())]
    except documents.DocumentError:
        return None


def spec_patch(existing: Json, wanted: Json) -> Json:
    """A merge patch of our fields alone; empty if they agree."""
    found = existing.get("parameters")
    found = found if isinstance(found, dict) else {}
    parameters = {name: value for name, value in wanted["parameters"].items() if found.get(name) != value}
    # Another writer may lay out the same objects differently.
    if "objects" in parameters:
        objects = _parse_objects(found.get("objects"))
        if objects is not None and objects == _parse_objects(parameters["objects"]):
            del parameters["objects"]
    patch: Json = {"parameters": parameters} if parameters else {}
    if existing.get("provider") != wanted["provider"]:
        patch["provider"] = wanted["provider"]
    return patch


def owner_reference(owner: Object) -> Json:
    # No blockOwnerDeletion: it would take the right to update the owner's finalizers.
    return {
        "apiVersion": HOSTED_CONTROL_PLANES.api_version,
        "kind": HOSTED_CONTROL_PLANES.kind,
        "name": owner.name,
        "uid": owner.metadata.uid,
        "controller": True,
    }


def is_owned(existing: SecretProviderClass, owner: Object) -> bool:
    return any(reference["uid"] == owner.metadata.uid for reference in existing.metadata.owner_references)


def adoption_patch(existing: SecretProviderClass, owner: Object) -> Json:
    """Empty if `owner` has it already. A reference to an earlier owner of the same name is replaced."""
    if is_owned(existing, owner):
        return {}
    ours = owner_reference(owner)
    others = [
        r for r in existing.metadata.owner_references if (r["kind"], r["name"]) != (ours["kind"], owner.name)
    ]
    for other in others:
        if other.get("controller"):
            raise Blocked(
                "OwnedByAnother",
                f"SecretProviderClass {existing.key} belongs to {other['kind']} {other['name']}.",
            )
    return {"metadata": {"ownerReferences": [*others, ours]}}


def mounts(volumes: list[Json], name: str) -> bool:
    return any(
        v.get("csi", {}).get("volumeAttributes", {}).get("secretProviderClass") == name for v in volumes
    )
