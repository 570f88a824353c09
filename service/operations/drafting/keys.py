"""A `spec.key.kms` for a key's address, whose plugin can run beside those of the keys before it. No I/O."""

import hashlib
from collections.abc import Set
from dataclasses import dataclass

from service.api.arguments import flags_in, without_words, words_of
from service.api.meta import Json
from service.operations import kms_plugins
from service.operations.errors import BadInput
from service.operations.kms_plugins import PLUGINS, Flags, KnownPlugin

SOCKETS = "/var/run/kms"
_FIRST_PORT, _PORTS = 20_000, 9_000  # below the node ports
_AZURE_FOLDER = "/etc/azure-kms"
_CONFINED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}


@dataclass(frozen=True, slots=True)
class Wish:
    plugin: KnownPlugin
    flags: Flags  # those that the key's address stands for
    image: str | None = None
    secret: str | None = None

    @classmethod
    def of(cls, kind: str | None, address: str | None, image: str | None, secret: str | None) -> "Wish":
        plugins = [PLUGINS[kind]] if kind else list(PLUGINS.values())
        for plugin in plugins:
            if flags := plugin.parse((address or "").strip()):
                return cls(plugin, flags, image, secret)
        raise BadInput(f"--key must be {' or '.join(each.example for each in plugins)}")

    @property
    def name(self) -> str:
        """Another key always gets another name, and the same key the same."""
        return f"{self.plugin.name}-{hashlib.sha256(repr(self.flags).encode()).hexdigest()[:8]}"

    def is_served_by(self, sidecar: Json) -> bool:
        theirs = kms_plugins.flags_of(sidecar)
        return all(theirs.get(flag) == (value or "true") for flag, value in self.flags.items())


def kms_key(wish: Wish, apiserver: Json, taken_ports: Set[int], old: Json) -> Json:
    """If the key before it, `old`, has the same plugin, then its image and other settings carry over."""
    plugin, name, folder = wish.plugin, f"kms-{wish.name}", f"{SOCKETS}/{wish.name}"
    socket, mount = f"{folder}/kms.sock", {"name": name, "mountPath": folder}
    like = next((each for each in old.get("sidecars", []) if kms_plugins.recognise(each) == plugin), None)
    sidecar, helpers, volumes = _inherited(like, old) if like else (_fresh(plugin, apiserver), [], [])
    if not (image := wish.image or sidecar.get("image")):
        raise BadInput(f"--kms {plugin.name} needs --image, with an image of {plugin.program}")
    if secret := wish.secret or ("" if like else plugin.secret):
        sidecar, volumes = _with_credentials(plugin, sidecar, volumes, secret, name)
    # A volume that nothing mounts would still keep the pod from starting once its Secret is gone.
    used = {mount["name"] for each in (sidecar, *helpers) for mount in each.get("volumeMounts", [])}
    volumes = [each for each in volumes if each["name"] in used]

    start = int(wish.name[-8:], 16)
    free = (p for n in range(_PORTS) if (p := _FIRST_PORT + (start + n) % _PORTS) not in taken_ports)
    ports = dict(zip(plugin.ports, free, strict=False))
    flags = wish.flags | {plugin.socket_flag: plugin.socket_form.format(socket)} | plugin.fixed
    flags |= {flag: plugin.port_form.format(port) for flag, port in ports.items()}
    sidecar = _without(sidecar, {*flags, "managed-hsm"}) | {"name": name, "image": image}
    sidecar["args"] = [*sidecar.get("args", []), *(f"--{k}={v}" if v else f"--{k}" for k, v in flags.items())]
    sidecar["ports"] = [{"containerPort": port} for port in ports.values()]
    sidecar["volumeMounts"] = [mount, *sidecar.get("volumeMounts", [])]
    return {
        "name": wish.name,
        "endpoint": f"unix://{socket}",
        **({"timeout": old["timeout"]} if like and "timeout" in old else {}),
        "sidecars": [{"name": name, "image": image} | sidecar, *helpers],
        "volumes": [{"name": name, "emptyDir": {}}, *volumes],
        "volumeMounts": [dict(mount)],
    }


def _fresh(plugin: KnownPlugin, apiserver: Json) -> Json:
    # Only the user who made a socket may write to it.
    theirs = apiserver.get("securityContext") or {}
    same = {
        k: theirs[k] for k in ("runAsUser", "runAsGroup", "runAsNonRoot", "seccompProfile") if k in theirs
    }
    return {"image": plugin.image, "command": [f"/{plugin.program}"], "securityContext": _CONFINED | same}


def _inherited(like: Json, old: Json) -> tuple[Json, list[Json], list[Json]]:
    """Less what two plugins cannot share: the socket's mount, and the probes of the old one's ports."""
    helpers = [each for each in old["sidecars"] if each is not like]
    sockets = {each["name"] for each in old.get("volumeMounts", [])}
    sidecar = {field: value for field, value in like.items() if not field.endswith("Probe")}
    sidecar["volumeMounts"] = [each for each in like.get("volumeMounts", []) if each["name"] not in sockets]
    return sidecar, helpers, old.get("volumes", [])


def _with_credentials(
    plugin: KnownPlugin, sidecar: Json, volumes: list[Json], secret: str, name: str
) -> tuple[Json, list[Json]]:
    if plugin.name != "azure":
        settings = [each for each in sidecar.get("envFrom", []) if "secretRef" not in each]
        return sidecar | {"envFrom": [*settings, {"secretRef": {"name": secret}}]}, volumes
    sidecar = _without(sidecar, {"config-file-path"})
    mounts = [each for each in sidecar.get("volumeMounts", []) if each["mountPath"] != _AZURE_FOLDER]
    mounts.append({"name": f"{name}-login", "mountPath": _AZURE_FOLDER, "readOnly": True})
    args = [*sidecar.get("args", []), f"--config-file-path={_AZURE_FOLDER}/azure.json"]
    volume = {"name": f"{name}-login", "secret": {"secretName": secret}}
    return sidecar | {"args": args, "volumeMounts": mounts}, [*volumes, volume]


def _without(container: Json, flags: Set[str]) -> Json:
    unwanted = (flag for flag in flags_in(words_of(container)) if flag.name in flags)
    return without_words(container, {at for flag in unwanted for at in flag.words})
