"""The example's objects, and variations on them."""

import copy
from pathlib import Path

import yaml

_EXAMPLE = Path(__file__).parents[2] / "examples" / "hostedcontrolplane-azure.yaml"

VAULT_CLIENT = "aaaaaaaa-0000-0000-0000-000000000000"
CLIENT = "bbbbbbbb-0000-0000-0000-000000000000"
ARO = {"MANAGED_SERVICE": "ARO-HCP", "ARO_HCP_KEY_VAULT_USER_CLIENT_ID": VAULT_CLIENT}
CLASSES = {
    "managed-azure-network": "network",
    "managed-azure-ingress": "ingress",
    "managed-azure-cloud-provider": "cloudProvider",
    "managed-azure-cpo": "controlPlaneOperator",
    "managed-azure-disk-csi": "disk",
    "managed-azure-file-csi": "file",
    "managed-azure-image-registry": "imageRegistry",
    "managed-azure-nodepool-management": "nodePoolManagement",
}


def example(kind):
    (found,) = (each for each in yaml.safe_load_all(_EXAMPLE.read_text()) if each["kind"] == kind)
    del found["metadata"]["namespace"]
    return found


def current():
    return example("HostedControlPlane")


def of_2024():
    plane = current()
    azure = plane["spec"]["platform"]["azure"]
    found = copy.copy(identities(plane))
    for field in CLASSES.values():
        found[field] = {"clientID": CLIENT, "certificateName": f"{field}-pem"}
    del azure["azureAuthenticationConfig"], azure["tenantID"]
    azure |= {"managedIdentities": {"controlPlane": found}, "credentials": {"name": "azure"}}
    return plane


def identities(plane):
    azure = plane["spec"]["platform"]["azure"]
    return azure.get("azureAuthenticationConfig", azure)["managedIdentities"]["controlPlane"]


def vault_objects(text):
    outer = yaml.safe_load(text)
    assert list(outer) == ["array"]
    return [yaml.safe_load(each) for each in outer["array"]]
