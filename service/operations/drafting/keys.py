"""A `spec.key.kms` for a key's address, whose plugin can run beside those of the keys before it. No I/O."""

import copy
import hashlib
import re
from collections.abc import Set
from dataclasses import dataclass

from service.api.arguments import flags_in, without_words, words_of
from service.api.meta import Json
from service.api.names import OBJECT_NAME
from service.operations import kms_plugins
from service.operations.drafting.confinement import RESOURCES, Confinement
from service.operations.errors import BadInput
from service.operations.kms_plugins import PLUGINS, Flags, KnownPlugin

SOCKETS = "/var/run/kms"
_FIRST_PORT, _PORTS = 20_000, 9_000  # below the node ports
_AZURE_FOLDER = "/etc/azure-kms"
_CA_FOLDER = "/etc/kms-ca"


@dataclass(frozen=True, slots=True)
class Wish:
    plugin: KnownPlugin
    flags: Flags  # those that the key's address stands for
    image: str | None = None
    secret: str | None = None
    ca: str | None = None  # SECRET/KEY, or the path of a file on the node

    @classmethod
    def of(
        cls,
        kind: str | None,
        address: str | None,
        image: str | None,
        secret: str | None,
        ca: str | None = None,
    ) -> "Wish":
        if image is not None and not re.fullmatch(r"[!-~]+", image):
            raise BadInput("--image must be the name of an image, with no spaces")
        plugins = [PLUGINS[kind]] if kind else list(PLUGINS.values())
        for plugin in plugins:
            if flags := plugin.parse((address or "").strip()):
                return cls(plugin, flags, image, secret, None if ca is None else _ca(plugin, flags, ca))
        raise BadInput(f"--key must be {' or '.join(each.example for each in plugins)}")

    @property
    def name(self) -> str:
        """Another key always gets another name, and the same key the same."""
        return f"{self.plugin.name}-{hashlib.sha256(repr(self.flags).encode()).hexdigest()[:8]}"

    def is_served_by(self, sidecar: Json) -> bool:
        theirs = kms_plugins.flags_of(sidecar)
        return all(theirs.get(flag) == (value or "true") for flag, value in self.flags.items())


def _ca(plugin: KnownPlugin, flags: Flags, given: str) -> str:
    if not plugin.ca_flag or any(value.startswith("http://") for value in flags.values()):
        raise BadInput("--kms-ca is for a Vault key with an https address")
    if re.fullmatch(r"(/[-\w.]+)+", given, re.ASCII) and ".." not in given.split("/"):
        return given
    name, slash, key = given.partition("/")
    if not re.fullmatch(OBJECT_NAME, name) or (slash and not re.fullmatch(r"\.?[-\w][-\w.]*", key, re.ASCII)):
        raise BadInput("--kms-ca must be SECRET[/KEY] or, for kubeadm, the path of a file on the nodes")
    return f"{name}/{key or 'ca.crt'}"


def kms_key(wish: Wish, confinement: Confinement, taken_ports: Set[int], old: Json) -> Json:
    """If the key before it, `old`, has the same plugin, then its image and other settings carry over."""
    plugin, name, folder = wish.plugin, f"kms-{wish.name}", f"{SOCKETS}/{wish.name}"
    socket, mount = f"{folder}/kms.sock", {"name": name, "mountPath": folder}
    like = next((each for each in old.get("sidecars", []) if kms_plugins.recognise(each) == plugin), None)
    sidecar, helpers, volumes = _inherited(like, old) if like else (_fresh(plugin, confinement), [], [])
    if not (image := wish.image or sidecar.get("image")):
        raise BadInput(f"--kms {plugin.name} needs --image, with an image of {plugin.program}")
    if secret := wish.secret or ("" if like else plugin.secret):
        sidecar, volumes = _with_credentials(plugin, sidecar, volumes, secret, name)
    if wish.ca:
        sidecar, volumes = _with_ca(plugin, sidecar, volumes, wish.ca, f"{name}-ca")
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
    sidecar.setdefault("resources", copy.deepcopy(RESOURCES))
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


def _fresh(plugin: KnownPlugin, confinement: Confinement) -> Json:
    command = {} if plugin.runs_by_itself else {"command": [f"/{plugin.program}"]}
    return {"image": plugin.image, **command, "securityContext": confinement.security_context}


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


def _with_ca(
    plugin: KnownPlugin, sidecar: Json, volumes: list[Json], ca: str, name: str
) -> tuple[Json, list[Json]]:
    file, (secret, _, key) = f"{_CA_FOLDER}/ca.crt", ca.partition("/")
    # The Secret may be cert-manager's, with a private key that the plugin has no use for.
    source: Json = {"secret": {"secretName": secret, "items": [{"key": key, "path": "ca.crt"}]}}
    if not secret:
        source = {"hostPath": {"path": ca, "type": "File"}}
    sidecar = _without(sidecar, {plugin.ca_flag})
    mounts = [each for each in sidecar.get("volumeMounts", []) if each["mountPath"] not in (_CA_FOLDER, file)]
    mounts.append({"name": name, "mountPath": _CA_FOLDER if secret else file, "readOnly": True})
    args = [*sidecar.get("args", []), f"--{plugin.ca_flag}={file}"]
    return sidecar | {"args": args, "volumeMounts": mounts}, [*volumes, {"name": name} | source]


def _without(container: Json, flags: Set[str]) -> Json:
    unwanted = (flag for flag in flags_in(words_of(container)) if flag.name in flags)
    return without_words(container, {at for flag in unwanted for at in flag.words})
