"""Reads a pod spec for the apiserver's config, and writes a revision into one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import msgspec

from service.api.meta import Json, Model
from service.api.workloads import PodSpec, Workload
from service.rotation.blockers import Blocked, Reason
from service.rotation.keys import Plugin
from service.rotation.revision import Revision

CONFIG_FLAG = "--encryption-provider-config"
RELOAD_FLAG = "--encryption-provider-config-automatic-reload"
CONFIG_KEY = "config.yaml"
REVISION_ANNOTATION = "planekeeper.io/revision"
# On the workload itself, where `kubectl rollout undo` rolls it back together with the template.
INJECTED_ANNOTATION = "planekeeper.io/injected"


class Injected(Model, frozen=True):
    """The items in a template that are ours to replace and remove."""

    containers: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Layout:
    volume: str = "planekeeper-encryption"
    mount_path: str = "/etc/planekeeper/encryption"
    claimed: Injected = Injected()  # noqa: RUF009  # ours even if someone else put them there
    hash_annotation: str = ""  # a further annotation, to carry the config's hash
    # These two shape a template as it is written. They are no part of a revision, so that pods get a change
    # to them with their next one, and an upgrade restarts nothing.
    native_sidecars: bool = True
    finish: Callable[[Plugin], Plugin] = lambda plugin: plugin

    def annotations(self, revision: Revision) -> dict[str, str]:
        hashed = {self.hash_annotation: revision.config_hash} if self.hash_annotation else {}
        return {REVISION_ANNOTATION: revision.name, **hashed}


@dataclass(frozen=True, slots=True)
class SecretFile:
    secret: str
    key: str


def find_container(spec: PodSpec, name: str, where: str) -> Json:
    for container in spec.containers:
        if container["name"] == name:
            return container
    raise Blocked(Reason.CONTAINER_NOT_FOUND, f"{where} has no container named {name}")


def runs_apiserver(container: Json) -> bool:
    """Whether a flag added to the container's arguments reaches kube-apiserver."""
    programs = [PurePosixPath(word).name for word in _words(container)[:2]]
    if programs[:1] == ["kube-apiserver"] or programs == ["hyperkube", "kube-apiserver"]:
        return True
    only_flags = not container.get("command") and all(word.startswith("-") for word in programs[:1])
    return only_flags and "kube-apiserver" in container.get("image", "").rpartition("/")[2]


def flag_value(container: Json, flag: str) -> str | None:
    words, value = _words(container), None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, given = word.partition("=")
        if name.replace("_", "-") == flag:
            value = given if equals else following
    return value


def reloads(container: Json) -> bool:
    return flag_value(container, RELOAD_FLAG) not in (None, "false")


def secure_port(container: Json) -> int:
    flag = flag_value(container, "--secure-port") or ""
    if flag.isdecimal() and 0 < int(flag[:6]) < 65536:
        return int(flag)
    return int(container["ports"][0]["containerPort"]) if container.get("ports") else 6443


def config_file(spec: PodSpec, container: Json, where: str) -> SecretFile | None:
    """Where the container's config comes from. None if it runs without one."""
    path = flag_value(container, CONFIG_FLAG)
    if not path:
        return None
    mounts = [
        m for m in container.get("volumeMounts", []) if PurePosixPath(path).is_relative_to(m["mountPath"])
    ]
    if mount := max(mounts, key=lambda each: len(each["mountPath"]), default=None):
        inside = str(mount.get("subPath", "") / PurePosixPath(path).relative_to(mount["mountPath"]))
        for secret, items in _secrets_in(spec, mount["name"]):
            keys = [item["key"] for item in items if item["path"] == inside] if items else [inside]
            if keys:
                return SecretFile(secret, keys[0])
    raise Blocked(
        Reason.CONFIG_UNREADABLE, f"{where} reads {path}, which comes from no Secret; move it into one"
    )


def mounts_of(spec: PodSpec, container: Json, file: SecretFile) -> list[Json]:
    return [
        mount
        for mount in container.get("volumeMounts", [])
        for secret, items in _secrets_in(spec, mount["name"])
        if secret == file.secret and (not items or any(item["key"] == file.key for item in items))
    ]


def carries(workload: Workload, container: Json, layout: Layout, revision: Revision) -> bool:
    """All but the config itself.

    Items are compared by name alone, since the apiserver fills in defaults and rewrites quantities.
    """
    template, plugin = workload.spec.template, revision.plugin()
    present = (
        (plugin.sidecars, template.spec.containers + template.spec.init_containers, "name"),
        (plugin.volumes, template.spec.volumes, "name"),
        (plugin.volume_mounts, container.get("volumeMounts", []), "mountPath"),
    )
    return layout.annotations(revision).items() <= template.metadata.annotations.items() and all(
        {item[by] for item in wanted} <= {item[by] for item in there} for wanted, there, by in present
    )


def rollout_patch(
    workload: Workload, container: Json, layout: Layout, revision: Revision, secret: str
) -> Json:
    """One merge patch for the whole revision, so that no pod starts with a mixture."""
    spec, ours = workload.spec.template.spec, _injected(workload, layout)
    plugin = layout.finish(revision.plugin())
    volume = {"name": layout.volume, "secret": {"secretName": secret}}
    mount = {"name": layout.volume, "mountPath": layout.mount_path, "readOnly": True}
    theirs = {each["name"] for each in spec.containers} - set(ours.containers)
    sidecars = [
        _placed(each, layout.native_sidecars and each["name"] not in theirs) for each in plugin.sidecars
    ]
    native = [sidecar for sidecar in sidecars if sidecar.get("restartPolicy") == "Always"]
    plain = [sidecar for sidecar in sidecars if sidecar not in native]

    def merge(there: list[Json], wanted: Any, owned: Any, by: str = "name") -> tuple[list[Json], list[str]]:
        return _merge(there, wanted, owned, by, str(workload))

    volumes, our_volumes = merge(spec.volumes, [volume, *plugin.volumes], {layout.volume, *ours.volumes})
    mounts, our_mounts = merge(
        container.get("volumeMounts", []),
        [mount, *plugin.volume_mounts],
        {layout.mount_path, *ours.mounts},
        "mountPath",
    )
    apiserver = _with_flag(container, f"{layout.mount_path}/{CONFIG_KEY}") | {"volumeMounts": mounts}
    others = [apiserver if each["name"] == container["name"] else each for each in spec.containers]
    containers, our_containers = merge(others, plain, set(ours.containers) - {container["name"]})
    init_containers, our_init_containers = merge(spec.init_containers, native, ours.containers)
    injected = Injected((*our_containers, *our_init_containers), tuple(our_volumes), tuple(our_mounts))
    return {
        "metadata": {"annotations": {INJECTED_ANNOTATION: msgspec.json.encode(injected).decode()}},
        "spec": {
            "template": {
                "metadata": {"annotations": layout.annotations(revision)},
                "spec": {
                    "containers": containers,
                    "initContainers": init_containers or None,
                    "volumes": volumes,
                },
            }
        },
    }


def _placed(sidecar: Json, native: bool) -> Json:
    """An ordinary container gets SIGTERM with the apiserver, which then serves on with no KMS plugin."""
    placed = {"restartPolicy": "Always" if native else ""} | sidecar
    return {field: value for field, value in placed.items() if (field, value) != ("restartPolicy", "")}


def _words(container: Json) -> list[str]:
    return [*container.get("command", []), *container.get("args", [])]


def _secrets_in(spec: PodSpec, volume_name: str) -> list[tuple[str, list[Json]]]:
    volume = next((volume for volume in spec.volumes if volume["name"] == volume_name), {})
    if secret := volume.get("secret"):
        return [(secret["secretName"], secret.get("items", []))]
    projected = [
        source["secret"] for source in volume.get("projected", {}).get("sources") or [] if "secret" in source
    ]
    return sorted(((s["name"], s.get("items", [])) for s in projected), key=lambda source: not source[1])


def _injected(workload: Workload, layout: Layout) -> Injected:
    try:
        noted = msgspec.json.decode(
            workload.metadata.annotations.get(INJECTED_ANNOTATION, "{}"), type=Injected
        )
    except msgspec.DecodeError:
        noted = Injected()  # then nothing is taken to be ours, and nothing is removed
    claimed = layout.claimed
    return Injected(
        noted.containers + claimed.containers, noted.volumes + claimed.volumes, noted.mounts + claimed.mounts
    )


def _with_flag(container: Json, path: str) -> Json:
    if flag_value(container, CONFIG_FLAG) == path:
        return container
    changed, is_value = dict(container), False
    for part in ("command", "args"):
        kept = []
        for word in container.get(part, []):
            is_flag = word.partition("=")[0].replace("_", "-") == CONFIG_FLAG
            kept += [] if is_flag or is_value else [word]
            is_value = is_flag and "=" not in word
        changed |= {part: kept} if part in container else {}
    part = "command" if "command" in container and "args" not in container else "args"
    return changed | {part: [*changed.get(part, []), f"{CONFIG_FLAG}={path}"]}


def _merge(there: list[Json], wanted: Any, owned: Any, by: str, where: str) -> tuple[list[Json], list[str]]:
    """The user's items untouched, then ours. Also returns the names of ours."""
    theirs = {item[by]: item for item in there if item[by] not in owned}
    for item in wanted:
        if item[by] in theirs and not _contains(theirs[item[by]], item):
            message = (
                f"{where} has a different item of its own with {by} {item[by]}; give the key's another {by}"
            )
            raise Blocked(Reason.SIDECAR_CONFLICT, message)
    ours = [item for item in wanted if item[by] not in theirs]
    return [*theirs.values(), *ours], [item[by] for item in ours]


def _contains(whole: Any, part: Any) -> bool:
    """Equality, but for the defaults that the apiserver has filled in."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(
            _contains(whole[k], v) if k in whole else v in (None, False, "", []) for k, v in part.items()
        )
    if isinstance(whole, list) and isinstance(part, list):
        return len(whole) == len(part) and all(map(_contains, whole, part))
    return bool(whole == part)
