"""Which socket and keys a KMS sidecar asks for, read from its own arguments."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from service.api.arguments import value_of

IMAGE = "planekeeper.local/sandbox-kms"
# Without a mount namespace, only the working directory differs from one apiserver to the next.
PORTABLE_ROOT = "/proc/self/cwd"

Call = Literal["Status", "Encrypt", "Decrypt"]


@dataclass(frozen=True)
class PluginSettings:
    socket: str
    keys: Sequence[str]
    bare_key_id: bool = False  # the key_id is the version alone, so different keys report the same one


def plugin_settings(arguments: Sequence[str], env: Mapping[str, str]) -> PluginSettings | None:
    """None for a container that is no KMS plugin. Raises ValueError for one that names no key."""
    keys: list[str | None]
    bare_key_id = False
    if socket := value_of(arguments, "--listen"):  # AWS, and the generic form
        keys = [value_of(arguments, "--key")]
    elif socket := value_of(arguments, "--listen-addr"):  # Azure
        names = ("--keyvault-name", "--key-name", "--key-version")
        parts = [value_of(arguments, name) or "" for name in names]
        suffix = "/ManagedHSM" if "--managed-hsm" in arguments else ""
        keys = ["/".join(parts) + suffix if all(parts) else None]
    elif (key := value_of(arguments, "--transit-key")) and (socket := value_of(arguments, "--socket")):
        keys, bare_key_id = [key], True  # Vault
    elif socket := env.get("UNIX_SOCKET_PATH"):  # IBM Cloud, where the highest version writes
        try:
            entries = sorted(json.loads(env["KP_DATA_JSON"]).items(), key=lambda entry: -int(entry[0]))
            keys = [f"{key['crkID']}/{key['instanceID']}/{version}" for version, key in entries]
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("KP_DATA_JSON does not hold a key list") from error
    else:
        return None
    if not (named := [key for key in keys if key]):
        raise ValueError("the KMS plugin's arguments name no key")
    return PluginSettings(socket.removeprefix("unix://").removeprefix(PORTABLE_ROOT), named, bare_key_id)


def policy_key(name: str, *, isolated: bool, image: str = IMAGE, native: bool = False) -> dict[str, Any]:
    """A value for an EncryptionPolicy's `spec.key.kms`."""
    endpoint = f"unix://{'' if isolated else PORTABLE_ROOT}/kms/{name}/kms.sock"
    container = f"kms-{name}"
    return {
        "name": name,
        "endpoint": endpoint,
        "sidecars": [
            {
                "name": container,
                "image": image,
                "args": [f"--listen={endpoint}", f"--key={name}"],
                "volumeMounts": [{"name": container, "mountPath": f"/kms/{name}"}],
                **({"restartPolicy": "Always"} if native else {}),
            }
        ],
        "volumes": [{"name": container, "emptyDir": {}}],
        "volumeMounts": [{"name": container, "mountPath": f"/kms/{name}"}],
    }


def rotate_in_place(vault: Path, key: str) -> str:
    """Give `key` a new version, which running plugins pick up at once. Returns `KEY#VERSION`."""
    path = _record(vault, key)
    version = int(path.read_text()) + 1 if path.exists() else 2
    _replace(path, str(version))
    return f"{key}#{version}"


def refuse(vault: Path, key: str, call: Call, message: str | None, version: int | None = None) -> None:
    suffix = f".{call}" if version is None else f".{call}-{version}"
    _replace(_record(vault, key).with_suffix(suffix), message or "")


def _record(vault: Path, key: str) -> Path:
    vault.mkdir(parents=True, exist_ok=True)
    return vault / hashlib.sha256(key.encode()).hexdigest()


def _replace(path: Path, text: str) -> None:
    staged = path.with_suffix(".new")
    staged.write_text(text)
    staged.replace(path)
