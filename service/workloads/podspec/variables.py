"""A container's environment, and the `$(NAME)` in its command, arguments and `subPathExpr`."""

import re
from collections.abc import Callable, Mapping

from service.api.arguments import words_of
from service.api.blockers import Blocked, Reason
from service.api.meta import Json, Secret
from service.api.workloads import Pod, PodSpec, Workload

# The Secrets and ConfigMaps that a pod spec names and that exist. A ConfigMap's name starts with CONFIG_MAP.
Holders = Mapping[str, Secret]
CONFIG_MAP = "configmap/"
UNKNOWN = "\0"  # stands for text that only the running container knows. No real argument can hold it

MAX_ARGUMENT = 128 << 10  # Linux starts no program with a longer one
_REFERENCE = re.compile(r"\$\$|\$\(([^)]{0,253})\)")
_ANY_REFERENCE = re.compile(r"\$\(([^)$]{1,253})\)|\$\{?(\w+)")  # the kubelet's or a shell's
# Nothing is fetched for a flag that we never read.
_OTHER_FLAG = re.compile(r"--(?!encryption|etcd|secure)[\w-]+=")


def describe(holder: str) -> str:
    name = holder.removeprefix(CONFIG_MAP)
    return f"Secret {name}" if name == holder else f"ConfigMap {name}"


def find_container(spec: PodSpec, name: str, where: str) -> Json:
    for container in spec.containers:
        if container["name"] == name:
            return container
    raise Blocked(Reason.CONTAINER_NOT_FOUND, f"{where} has no container named {name}")


def holders_of(container: Json) -> set[str]:
    """What `resolved` needs to have been read."""
    if not (container.get("env") or container.get("envFrom")):
        return set()
    texts = [word for word in words_of(container) if not _OTHER_FLAG.match(word)]
    texts += [mount.get("subPathExpr", "") for mount in container.get("volumeMounts", [])]
    wanted, holders = {name for text in texts for name in _names_in(text)}, set()
    for variable in reversed(container.get("env", [])):
        if variable["name"] in wanted:
            holder, reference = _holder(variable.get("valueFrom") or {}, "secretKeyRef", "configMapKeyRef")
            if not reference.get("optional"):  # else an earlier value may stand
                wanted.remove(variable["name"])
            wanted |= _names_in(variable.get("value", ""))
            holders.add(holder)
    for source in container.get("envFrom", []):
        if any(name.startswith(source.get("prefix", "")) for name in wanted):
            holders.add(_holder(source, "secretRef", "configMapRef")[0])
    return holders - {""}


def resolved(container: Json, owner: Workload | Pod, holders: Holders) -> Json:
    """With every variable's value in `env`, and put in wherever the kubelet puts it."""
    mounts = container.get("volumeMounts", [])
    if not any("$" in text for text in (*words_of(container), *(m.get("subPathExpr", "") for m in mounts))):
        return container
    env = _environment(container, _fields(owner), holders)
    changed: Json = {"env": [{"name": name, "value": value} for name, value in env.items()], "envFrom": []}
    for part in container.keys() & {"command", "args"}:
        changed[part] = [_expand(word, env.get) for word in container[part]]
    changed["volumeMounts"] = [
        mount | {"subPathExpr": _expand(text, lambda name: env.get(name) or UNKNOWN)}
        if (text := mount.get("subPathExpr"))
        else mount
        for mount in mounts
    ]
    return container | changed


def _environment(container: Json, fields: Mapping[str, str], holders: Holders) -> dict[str, str]:
    env: dict[str, str] = {}
    for source in container.get("envFrom", []):
        (holder, reference), prefix = _holder(source, "secretRef", "configMapRef"), source.get("prefix", "")
        if holder in holders:
            env |= {prefix + key: _text(value) for key, value in holders[holder].data.items()}
        elif not reference.get("optional"):
            env |= {name: UNKNOWN for name in env if name.startswith(prefix)}
    for variable in container.get("env", []):
        name, source = variable["name"], variable.get("valueFrom") or {}
        holder, reference = _holder(source, "secretKeyRef", "configMapKeyRef")
        if not source:
            env[name] = _expand(variable.get("value", ""), env.get)
        elif holder in holders and reference["key"] in holders[holder].data:
            env[name] = _text(holders[holder].data[reference["key"]])
        elif not reference.get("optional"):
            env[name] = fields.get(source.get("fieldRef", {}).get("fieldPath"), UNKNOWN)
    return env


def _fields(owner: Workload | Pod) -> dict[str, str]:
    """The downward API, as far as it is known. A template has no name yet."""
    fields = {"metadata.namespace": owner.metadata.namespace}
    if isinstance(owner, Workload):
        labels, annotations = owner.spec.template.metadata.labels, owner.spec.template.metadata.annotations
    else:
        labels, annotations = owner.metadata.labels, owner.metadata.annotations
        fields |= {"metadata.name": owner.name, "metadata.uid": owner.metadata.uid}
        fields |= {"spec.nodeName": owner.spec.node_name, "status.podIP": owner.status.pod_ip or UNKNOWN}
    for kind, values in (("labels", labels), ("annotations", annotations)):
        fields |= {f"metadata.{kind}['{name}']": value for name, value in values.items()}
    return fields


def _expand(text: str, lookup: Callable[[str], str | None]) -> str:
    """`$$` is a dollar, a name with no value stays as it is, and a value is not expanded again."""
    room = MAX_ARGUMENT  # variables that each repeat the one before would fill our memory

    def replacement(match: re.Match[str]) -> str:
        nonlocal room
        if match[1] is None:
            return "$"
        if (value := lookup(match[1])) is None:
            return match[0]
        room -= len(value)
        return value if room >= 0 else ""

    expanded = _REFERENCE.sub(replacement, text)
    return expanded if room >= 0 else UNKNOWN


def _names_in(text: str) -> set[str]:
    return {match[1] or match[2] for match in _ANY_REFERENCE.finditer(text)}


def _holder(source: Json, secret: str, config_map: str) -> tuple[str, Json]:
    for field, prefix in ((secret, ""), (config_map, CONFIG_MAP)):
        if (reference := source.get(field)) and reference.get("name"):
            return prefix + reference["name"], reference
    return "", {}


def _text(value: bytes) -> str:
    return value.decode(errors="replace")
