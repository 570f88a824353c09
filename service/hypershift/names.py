"""What HyperShift calls a key: its name in the config, and its fingerprint in status."""

import hashlib
import json
import re

import msgspec

from service.api.hypershift import KeyStatus
from service.api.meta import Json

MANAGED_HSM = "ManagedHSM"
IBM_NAME = "ibmv2"

_FNV_OFFSET, _FNV_PRIME = 0x811C9DC5, 0x01000193


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def aescbc_name(secret: bytes) -> str:
    return f"key-{_fnv1(secret)}"


def kms_name(key: KeyStatus, *, managed_hsm: bool = False) -> str:
    if key.aws:
        return f"awskmskey-{_fnv1(key.aws.arn.encode())}"
    if key.azure:
        fields = msgspec.to_builtins(key.azure) | ({"keyVaultType": MANAGED_HSM} if managed_hsm else {})
        return f"azure-{_fnv1a(go_json(fields).encode()):08x}"
    return IBM_NAME


def fingerprint(key: KeyStatus, *, managed_hsm: bool = False) -> str:
    if key.aescbc:
        parts = [key.aescbc.secret.name, key.aescbc.data_hash]
    elif key.aws:
        parts = [key.aws.arn]
    elif key.azure:
        parts = [key.azure.key_vault_name, key.azure.key_name, key.azure.key_version]
        parts += [MANAGED_HSM] if managed_hsm else []
    else:
        parts = [key.ibm_cloud.identity] if key.ibm_cloud else []
    return sha256("/".join(parts).encode())


def go_json(document: Json) -> str:
    """As Go's encoding/json writes it."""
    text = json.dumps(document, separators=(",", ":"), ensure_ascii=False)
    return re.sub("[<>&\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _fnv1(data: bytes) -> int:
    value = _FNV_OFFSET
    for byte in data:
        value = (value * _FNV_PRIME & 0xFFFFFFFF) ^ byte
    return value


def _fnv1a(data: bytes) -> int:
    value = _FNV_OFFSET
    for byte in data:
        value = (value ^ byte) * _FNV_PRIME & 0xFFFFFFFF
    return value
