"""From a path inside a container to the Secret or ConfigMap that the kubelet fills it from."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field

from service.api.blockers import Blocked, Reason
from service.api.meta import Json
from service.api.workloads import PodSpec
from service.workloads.podspec.command import CONFIG_FLAG, flag_value, known_flag
from service.workloads.podspec.variables import CONFIG_MAP, UNKNOWN, Holders, describe, find_container


@dataclass(frozen=True, slots=True)
class SecretFile:
    secret: str  # as `Holders` names it, so it may be a ConfigMap
    key: str
    optional: bool = field(default=False, compare=False)
    from_variable: bool = field(default=False, compare=False)  # so `key` may be part of a Secret's value

    def __str__(self) -> str:
        return f"{'a key' if self.from_variable else f'key {self.key}'} of {describe(self.secret)}"


def mount_of(container: Json, path: str) -> tuple[Json, str] | None:
    """The innermost mount that holds the path, and the path within its volume."""
    path = _absolute(posixpath.join(container.get("workingDir") or "/", path))
    mounts = {_absolute(mount["mountPath"]): mount for mount in container.get("volumeMounts", [])}
    above = [folder for folder in mounts if f"{path}/".startswith(f"{folder.rstrip('/')}/")]
    if not above:
        return None
    mount = mounts[folder := max(above, key=len)]
    start = mount.get("subPath") or mount.get("subPathExpr") or "."
    # The kubelet's files are links into `..data`.
    return mount, posixpath.normpath(f"{start}/{path[len(folder) :]}").removeprefix("..data/")


def config_candidates(spec: PodSpec, container: Json, where: str) -> list[SecretFile]:
    """Where the config may come from, in the order of who would win. Empty if the container has none."""
    path = known_flag(container, CONFIG_FLAG, where, Reason.CONFIG_UNREADABLE)
    if not path:
        return []
    written = flag_value(find_container(spec, container["name"], where), CONFIG_FLAG) or "its config"
    origin, copy = "its image", "Copy the file into a Secret and mount that in its place"
    if found := mount_of(container, path):
        mount, inside = found
        if UNKNOWN in inside:
            message = f"{where} mounts its config with a subPathExpr whose value cannot be known here"
            raise Blocked(Reason.CONFIG_UNREADABLE, f"{message}; use a fixed subPath, or none")
        hidden = written != path or bool(mount.get("subPathExpr"))
        files = [
            SecretFile(holder, key, bool(source.get("optional")), hidden and not source.get("items"))
            for holder, source in _sources(spec, mount["name"])
            for key in _keys_at(source, inside)
        ]
        if files:
            return files[::-1]
        kind = next((name for name in _volume(spec, mount["name"]) if name != "name"), "emptyDir")
        origin = f"{kind} volume {mount['name']}"
        if kind == "hostPath":
            copy += "; for a static pod, use apiServer.kind StaticPod"
    raise Blocked(
        Reason.CONFIG_UNREADABLE,
        f"{where} reads {written.replace(UNKNOWN, '…')}, which comes from no Secret or ConfigMap but from "
        f"{origin}. {copy}",
    )


def config_file(
    spec: PodSpec, container: Json, where: str, holders: Holders | None = None
) -> SecretFile | None:
    """Where the container's config comes from. None if it runs without one.

    Of a projected volume's sources, the last that has the file wins. One that is missing may have had it.
    """
    candidates, holders = config_candidates(spec, container, where), holders or {}
    for file in candidates:
        if file.key in holders[file.secret].data if file.secret in holders else not file.optional:
            return file
    return next(iter(candidates), None)


def files_at(spec: PodSpec, container: Json, path: str) -> list[SecretFile]:
    """Where a file in the container may come from, in the order of who would win."""
    mount, inside = mount_of(container, path) or ({"name": ""}, "")
    sources = _sources(spec, mount["name"])
    return [SecretFile(holder, key) for holder, source in sources for key in _keys_at(source, inside)][::-1]


def mounts_of(spec: PodSpec, container: Json, file: SecretFile) -> list[tuple[Json, str]]:
    """Each mount of a volume that has the file, with the file's path within that volume."""
    return [
        (mount, posixpath.normpath(item["path"]))
        for mount in container.get("volumeMounts", [])
        for holder, source in _sources(spec, mount["name"])
        for item in source.get("items") or [{"key": file.key, "path": file.key}]
        if (holder, item["key"]) == (file.secret, file.key)
    ]


def _absolute(path: str) -> str:
    return posixpath.normpath(f"/{path.lstrip('/')}")


def _volume(spec: PodSpec, name: str) -> Json:
    return next((volume for volume in spec.volumes if volume["name"] == name), {})


def _sources(spec: PodSpec, volume_name: str) -> Iterator[tuple[str, Json]]:
    volume = _volume(spec, volume_name)
    for each in volume.get("projected", {}).get("sources") or [volume]:
        for kind, prefix in (("secret", ""), ("configMap", CONFIG_MAP)):
            source = each.get(kind) or {}
            if name := source.get("secretName") or source.get("name"):
                yield prefix + name, source


def _keys_at(source: Json, path: str) -> list[str]:
    if items := source.get("items"):
        return [item["key"] for item in items if posixpath.normpath(item["path"]) == path]
    return [] if "/" in path or path == "." else [path]
