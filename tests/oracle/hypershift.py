"""The names that HyperShift gives to keys, and what a HostedControlPlane's status claims."""

import json

UP_TO_DATE = "EtcdDataEncryptionUpToDate"


def is_hosted(owner):
    return (owner or {}).get("kind") == "HostedControlPlane"


def aescbc_name(secret):
    return f"key-{_fnv(secret)}"


def kms_name(key):
    """`key` is an `activeKey` of AWS or of Azure."""
    if "arn" in key:
        return f"awskmskey-{_fnv(key['arn'].encode())}"
    fields = {name: key[name] for name in ("keyVaultName", "keyName", "keyVersion")}
    return f"azure-{_fnv(json.dumps(fields, separators=(',', ':')).encode(), xor_first=True):08x}"


def as_a_policy_status(status, secrets):
    """What it claims, in a policy's words. `secrets` has aescbc keys by their SHA-256, in hexadecimal."""
    condition = next((each for each in status.get("conditions", ()) if each["type"] == UP_TO_DATE), {})
    stalled = condition.get("reason") == "ReEncryptionFailed"
    said = {
        "observedGeneration": condition.get("observedGeneration"),
        "conditions": [
            {"type": "Ready", "status": condition.get("status", "Unknown")},
            {"type": "Stalled", "status": str(stalled)},
            *(each for each in status.get("conditions", ()) if each["type"] == "Escrowed"),
        ],
    }
    if not (active := status.get("secretEncryption", {}).get("activeKey")):
        return said
    if "aescbc" in active:
        key = {"provider": "aescbc", "name": aescbc_name(secrets[active["aescbc"]["dataHash"]])}
    else:
        key = {"provider": "kms", "name": kms_name(active.get("aws") or active["azure"])}
    covered = ("secrets", "configmaps") if key["provider"] == "kms" else ("secrets",)
    return said | {
        "activeKey": key,
        "resources": [{"resource": each, "key": key, "swept": False} for each in covered],
    }


def _fnv(data, *, xor_first=False):
    value = 0x811C9DC5
    for byte in data:
        value = ((value ^ byte) * 0x01000193 if xor_first else value * 0x01000193 ^ byte) & 0xFFFFFFFF
    return value
