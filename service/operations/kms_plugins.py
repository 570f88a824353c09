"""What is known of each KMS plugin's command line: `init` writes it, and `plan` reads it. No I/O."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from service import documents
from service.api.arguments import flags_in, words_of
from service.api.meta import Json, Model

Flags = dict[str, str]


@dataclass(frozen=True, slots=True)
class KnownPlugin:
    name: str
    program: str  # as in its image
    example: str  # of a key's address
    parse: Callable[[str], Flags | None]  # from that address
    key_flags: tuple[str, ...]  # together they say which key it serves
    socket_flag: str
    default_socket: str
    ports: Mapping[str, int]  # it always listens on each, by default there
    port_form: str = "{}"
    socket_form: str = "unix://{}"
    fixed: Flags = field(default_factory=dict)
    image: str = ""  # empty if its makers publish none under a name that works everywhere
    runs_by_itself: bool = False  # its images keep the program in different places, so name no command
    ca_flag: str = ""  # for a file with the CA of its KMS
    secret: str = ""  # the default name of the Secret with its credentials; empty if it may need none
    secret_holds: str = ""
    env_prefix: str = ""  # if each flag has a variable too

    def value(self, container: Json, flag: str) -> str | None:
        variable = self.env_prefix + flag.upper().replace("-", "_")
        env = {each["name"]: each.get("value") for each in container.get("env", []) if self.env_prefix}
        return flags_of(container).get(flag, env.get(variable))


def _aws(address: str) -> Flags | None:
    # Not an alias: it can be pointed at another key, and then what is stored no longer decrypts.
    match = re.fullmatch(r"arn:aws[a-z-]*:kms:([a-z0-9-]+):[0-9]{12}:key/[A-Za-z0-9-]+", address)
    return {"key": address, "region": match[1]} if match else None


def _azure(address: str) -> Flags | None:
    match = re.fullmatch(
        r"https://([A-Za-z0-9-]+)\.(vault|managedhsm)\.[a-z.]+(?::443)?/keys/([A-Za-z0-9-]+)/([0-9a-f]{32})/?",
        address,
    )
    if not match:
        return None
    flags = {"keyvault-name": match[1], "key-name": match[3], "key-version": match[4]}
    return flags | ({"managed-hsm": ""} if match[2] == "managedhsm" else {})


def _vault(address: str) -> Flags | None:
    match = re.fullmatch(
        r"(https?://[\w.:\[\]-]+)(?:/v1)?/((?:\w[\w.-]*/)+)keys/(\w[\w.-]*)/?", address, re.ASCII
    )
    if not match:
        return None
    return {"vault-address": match[1], "transit-mount": match[2].rstrip("/"), "transit-key": match[3]}


PLUGINS = {
    each.name: each
    for each in (
        KnownPlugin(  # kubernetes-sigs/aws-encryption-provider
            "aws",
            "aws-encryption-provider",
            "arn:aws:kms:REGION:ACCOUNT:key/ID",
            _aws,
            ("key", "encryption-context"),
            "listen",
            "/var/run/kmsplugin/socket.sock",
            {"health-port": 8080},
            port_form=":{}",
            socket_form="{}",
            fixed={"health-kms-version": "v2"},
            secret_holds="the AWS SDK's variables, such as AWS_ACCESS_KEY_ID",
        ),
        KnownPlugin(  # Azure/kubernetes-kms
            "azure",
            "kubernetes-kms",
            "https://VAULT.vault.azure.net/keys/NAME/VERSION",
            _azure,
            ("keyvault-name", "key-name", "key-version", "managed-hsm"),
            "listen-addr",
            "/opt/azurekms.socket",
            {"healthz-port": 8787, "metrics-addr": 8095},
            image="mcr.microsoft.com/oss/v2/azure/kms/keyvault:v0.11.0",
            runs_by_itself=True,
            secret="azure-kms",
            secret_holds="azure.json",
        ),
        KnownPlugin(  # FalcoSuessgott/vault-kubernetes-kms
            "vault",
            "vault-kubernetes-kms",
            "https://HOST:8200/v1/MOUNT/keys/NAME",
            _vault,
            ("transit-mount", "transit-key", "vault-namespace"),
            "socket",
            "/opt/kms/vaultkms.socket",
            {"health-port": 8080},
            fixed={"force-socket-overwrite": "true"},  # else it cannot start again after a crash
            image="falcosuessgott/vault-kubernetes-kms:v1.4.0",
            ca_flag="vault-ca-cert",
            secret="vault-kms",
            secret_holds="VAULT_KMS_AUTH_METHOD and that method's variables, such as VAULT_KMS_TOKEN",
            env_prefix="VAULT_KMS_",
        ),
    )
}
_SOCKET_FLAGS = [each.socket_flag for each in PLUGINS.values()]
_PORT_FLAGS = [flag for each in PLUGINS.values() for flag in each.ports]


class _Variable(Model, frozen=True):
    name: str
    value: str = ""
    value_from: Json = {}


class _Mount(Model, frozen=True):
    name: str
    mount_path: str
    sub_path: str = ""
    sub_path_expr: str = ""


class _Container(Model, frozen=True):
    command: list[str] = []
    args: list[str] = []
    working_dir: str = ""
    env: list[_Variable] = []
    env_from: list[Json] = []
    ports: list[Json] = []
    volume_mounts: list[_Mount] = []


def check_shape(sidecars: Sequence[Json]) -> None:
    """The CRD takes any sidecar. Raises `DocumentError` for one that the rest of this module cannot read."""
    documents.convert(sidecars, list[_Container])


def flags_of(container: Json) -> Flags:
    return {name: "true" if value is None else value for name, value, _ in flags_in(words_of(container))}


def recognise(container: Json) -> KnownPlugin | None:
    flags, named = flags_of(container), " ".join([container.get("image", ""), *words_of(container)[:1]])
    for name, applies in (
        ("vault", "vault-address" in flags or "vault-kubernetes-kms" in named),
        ("azure", "keyvault-name" in flags),
        ("aws", flags.get("key", "").startswith("arn:") or "aws-encryption-provider" in named),
    ):
        if applies:
            return PLUGINS[name]
    return None


def sockets_of(container: Json) -> list[str]:
    """Empty if it is not known to listen on any."""
    if plugin := recognise(container):
        given = plugin.value(container, plugin.socket_flag)
        named = [given or ("" if plugin.env_prefix and container.get("envFrom") else plugin.default_socket)]
    else:
        named = [value for name, value in flags_of(container).items() if name in _SOCKET_FLAGS]
    paths = (each.removeprefix("unix://") for value in named for each in value.split(","))
    return [path for path in paths if path.startswith("/")]


def ports_of(container: Json) -> set[int]:
    """The TCP ports that it declares, and those that its flags or their defaults name."""
    declared = (each for each in container.get("ports") or [] if each.get("protocol", "TCP") == "TCP")
    named = [str(each.get("containerPort")) for each in declared]
    named += [value for name, value in flags_of(container).items() if name in _PORT_FLAGS]
    if plugin := recognise(container):
        named += [plugin.value(container, flag) or str(default) for flag, default in plugin.ports.items()]
    return {int(match[1]) for each in named if (match := re.fullmatch(r"(?:.*:)?([1-9][0-9]{0,4})", each))}


def key_of(container: Json) -> Flags:
    """The settings that say which key it serves."""
    if plugin := recognise(container):
        values = {flag: plugin.value(container, flag) for flag in plugin.key_flags}
        return {flag: value for flag, value in values.items() if value and value != "false"}
    return {
        name: value
        for name, value in flags_of(container).items()
        if re.fullmatch("key(-?(id|name|uri))?", name)
    }
