"""The KMS keys that a spec asks for, and what their sidecars need to start."""

from collections.abc import Sequence
from dataclasses import dataclass

from service.api import hypershift
from service.api.blockers import Blocked, Reason
from service.api.hypershift import AWS, AZURE, IBM, HostedControlPlane, KeyStatus, Kms
from service.hypershift import names, sidecars
from service.hypershift.sources import PluginAccess, Source
from service.keys.key import Key

AESCBC_RESOURCES = ("secrets",)
KMS_RESOURCES = (
    "secrets",
    "configmaps",
    "routes.route.openshift.io",
    "oauthaccesstokens.oauth.openshift.io",
    "oauthauthorizetokens.oauth.openshift.io",
)


@dataclass(frozen=True, slots=True)
class Images:
    azure: str = ""
    aws: str = ""
    ibmcloud: str = ""
    token_minter: str = ""


@dataclass(frozen=True, slots=True)
class KmsWish:
    active: Source
    backup: Source | None
    credentials: tuple[str, str] | None  # a Secret and its data key


def kms_wish(plane: HostedControlPlane, kms: Kms, images: Images) -> KmsWish:
    providers = {AWS: _aws, AZURE: _azure, IBM: _ibm}
    if kms.provider not in providers:
        raise Blocked(
            Reason.INVALID_SPEC, "spec.secretEncryption.kms.provider must be AWS, Azure or IBMCloud"
        )
    return providers[kms.provider](plane, kms, images)


def api_version(name: str, in_use: Sequence[Key]) -> str:
    """The version is part of a stored value's prefix, so the one in use is kept."""
    keys = sorted(in_use, key=lambda key: key.name != name)
    return next((key.kms.api_version for key in keys if key.kms), "v2")


def refuse_collisions(wanted: Sequence[Key], held: Sequence[Key]) -> None:
    """Names are 32-bit hashes. A KMS key under another's name would silently take over its sidecar."""
    for key in wanted:
        for other in (*held, *wanted):
            differs = other.fingerprint != key.fingerprint if key.kms else other.secret != key.secret
            if differs and other.name == key.name != names.IBM_NAME:
                raise Blocked(
                    Reason.KEY_NAME_COLLISION,
                    f"Two different keys would both be named {key.name}; use a different key",
                )


def filled(value: str, field: str) -> str:
    if not value.strip():
        raise Blocked(Reason.INVALID_SPEC, f"spec.{field} is empty")
    return value


def _aws(plane: HostedControlPlane, kms: Kms, images: Images) -> KmsWish:
    spec, path = kms.aws, "secretEncryption.kms.aws"
    override = plane.metadata.annotations.get(hypershift.AWS_IMAGE_ANNOTATION, "")
    access = PluginAccess(
        _image(override or images.aws, "--aws-kms-image"),
        _image(images.token_minter, "--token-minter-image"),
        filled(spec.region, f"{path}.region"),
    )

    def source(key: hypershift.AwsKey, field: str) -> Source:
        filled(key.arn, f"{path}.{field}.arn")
        return Source(KeyStatus(AWS, aws=key), access)

    backup = source(spec.backup_key, "backupKey") if spec.backup_key else None
    credentials = (sidecars.AWS_SECRET, sidecars.AWS_SECRET_KEY)
    return KmsWish(source(spec.active_key, "activeKey"), backup, credentials)


def _azure(plane: HostedControlPlane, kms: Kms, images: Images) -> KmsWish:
    spec, path = kms.azure, "secretEncryption.kms.azure"
    access = PluginAccess(_image(images.azure, "--azure-kms-image"))
    if spec.workload_identity:
        access = PluginAccess(
            access.image,
            _image(images.token_minter, "--token-minter-image"),
            client_id=filled(spec.workload_identity.client_id, f"{path}.workloadIdentity.clientID"),
            tenant_id=filled(plane.spec.platform.azure.tenant_id, "platform.azure.tenantID"),
        )

    def source(key: hypershift.AzureKey, field: str) -> Source:
        filled(key.key_vault_name, f"{path}.{field}.keyVaultName")
        filled(key.key_name, f"{path}.{field}.keyName")
        filled(key.key_version, f"{path}.{field}.keyVersion")
        return Source(KeyStatus(AZURE, azure=key), access, spec.key_vault_type == names.MANAGED_HSM)

    backup = source(spec.backup_key, "backupKey") if spec.backup_key else None
    credentials = (sidecars.AZURE_SECRET, sidecars.AZURE_SECRET_KEY)
    return KmsWish(source(spec.active_key, "activeKey"), backup, credentials)


def _ibm(plane: HostedControlPlane, kms: Kms, images: Images) -> KmsWish:
    spec, path = kms.ibmcloud, "secretEncryption.kms.ibmcloud"
    if not spec.key_list:
        raise Blocked(Reason.INVALID_SPEC, f"spec.{path}.keyList is empty")
    for number, entry in enumerate(spec.key_list):
        filled(entry.crk_id, f"{path}.keyList[{number}].crkID")
        filled(entry.instance_id, f"{path}.keyList[{number}].instanceID")
    if spec.auth.type not in ("Managed", "Unmanaged"):
        raise Blocked(Reason.INVALID_SPEC, f"spec.{path}.auth.type must be Managed or Unmanaged")
    secret = ""
    if spec.auth.type == "Unmanaged":
        secret = filled(spec.auth.unmanaged.credentials.name, f"{path}.auth.unmanaged.credentials.name")
    override = plane.metadata.annotations.get(hypershift.IBM_IMAGE_ANNOTATION, "")
    access = PluginAccess(
        _image(override or images.ibmcloud, "--ibmcloud-kms-image"),
        region=filled(spec.region, f"{path}.region"),
        credentials=secret,
    )
    source = Source(KeyStatus(IBM, ibm_cloud=spec.key_list[0]), access, key_list=spec.key_list)
    return KmsWish(source, None, (secret, sidecars.IBM_SECRET_KEY) if secret else None)


def _image(image: str, flag: str) -> str:
    if not image:
        raise Blocked(Reason.INVALID_SPEC, f"This key's sidecar has no image; run Planekeeper with {flag}")
    return image
