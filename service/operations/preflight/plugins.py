"""Whether the apiserver could reach a KMS key's plugin, judged from the pod that it would run in. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from service.api.arguments import words_of
from service.api.meta import Json
from service.api.policy import KmsKey
from service.api.workloads import PodSpec
from service.keys.key import Key
from service.keys.keyring import Keyring
from service.operations import kms_plugins
from service.operations.preflight.plan import Check
from service.workloads import podspec

_WORKING_DIRECTORY = "/proc/self/cwd"
_READ_ONLY = {"secret", "configMap", "projected", "downwardAPI", "image"}


def check_socket(kms: KmsKey, pod: PodSpec, apiserver: Json) -> Iterator[Check]:
    """`pod` and `apiserver` are as they will be while the key is in the config."""
    path = kms.endpoint.removeprefix("unix://").removeprefix(_WORKING_DIRECTORY)
    if path.startswith("/@"):  # an abstract socket is in the pod's network, not in a folder
        return
    others = [each for each in _running(pod) if each["name"] != apiserver["name"]]
    ours = [each for each in others if each["name"] in {sidecar["name"] for sidecar in kms.sidecars}]
    listening = [(each, socket) for each in ours or others for socket in kms_plugins.sockets_of(each)]
    place, endpoint = _place(apiserver, path), f"The endpoint of key {kms.name}, {path},"
    if place is None:
        if found := next(filter(None, (_place(each, path) for each in ours or others)), None):
            field = "spec.key.kms.volumeMounts" if ours else "its volumeMounts"
            yield (
                "failed",
                f"{endpoint} is on volume {found[0]}, which the apiserver does not mount; add it to {field}",
            )
        elif ours or podspec.shows_its_flags(apiserver):
            yield (
                "failed",
                f"{endpoint} is on no volume; mount one there in both the apiserver and the plugin",
            )
        else:
            yield (
                "warning",
                f"{endpoint} is on no volume, so its plugin must run in the apiserver's container",
            )
        return
    volume = next((each for each in pod.volumes if each["name"] == place[0]), {})
    local = "emptyDir" in volume or volume.keys() == {"name"}
    sharing = [c for c in ours or others if any(m["name"] == place[0] for m in c.get("volumeMounts", []))]
    if volume.keys() & _READ_ONLY:
        yield "failed", f"{endpoint} is on volume {place[0]}, where no socket can be made; use an emptyDir"
    elif served := [each for each, socket in listening if _place(each, socket) == place]:
        mounts = (m for m in served[0]["volumeMounts"] if m["name"] == place[0])
        if all(mount.get("readOnly") for mount in mounts):
            yield (
                "failed",
                f"{served[0]['name']} mounts volume {place[0]} read-only, so it cannot make its socket",
            )
        else:
            yield "ok", f"{served[0]['name']} listens on the endpoint of key {kms.name}"
    elif local and not sharing:
        yield "failed", f"{endpoint} is on volume {place[0]}, which no plugin mounts"
    elif (ours or local) and sharing and all(map(kms_plugins.sockets_of, sharing)):
        name, (socket, *_) = sharing[0]["name"], kms_plugins.sockets_of(sharing[0])
        if "$" not in socket:
            yield "failed", f"{endpoint} is not where {name} listens, which is {socket}"


def check_ports(pod: PodSpec, apiserver: Json, plugins: Sequence[str]) -> Iterator[Check]:
    """`plugins` names containers that are known to be plugins, whatever they look like."""

    def ports(container: Json) -> set[int]:
        serving = {podspec.secure_port(apiserver)} if container["name"] == apiserver["name"] else set()
        return kms_plugins.ports_of(container) | serving

    for pair in combinations(_running(pod), 2):
        if any(each["name"] in plugins or kms_plugins.recognise(each) for each in pair):
            for port in sorted(ports(pair[0]) & ports(pair[1]))[:1]:
                names = " and ".join(each["name"] for each in pair)
                yield (
                    "failed",
                    f"{names} would both listen on port {port} of one pod; give the new plugin another",
                )


def check_settings(kms: KmsKey, ring: Keyring) -> Iterator[Check]:
    """Under an unchanged name nothing is rotated: the plugin is replaced, and must decrypt what is stored."""
    used = (ring.keys[id_].base for entry in ring.resources.values() for id_ in (entry.write, *entry.earlier))
    known: Key | None = next((key for key in used if key.kms and key.name == kms.name), None)
    before, after = known.kms.plugin.sidecars if known and known.kms else (), kms.sidecars
    if not (before and after):
        return
    old, new = (
        {k: v for each in sidecars for k, v in kms_plugins.key_of(each).items()}
        for sidecars in (before, after)
    )
    if changed := sorted(
        flag for flag in old.keys() | new.keys() if old and new and old.get(flag) != new.get(flag)
    ):
        yield (
            "failed",
            f"The plugin of key {kms.name} gets another --{changed[0]} under an unchanged name, so what is "
            "stored could not be decrypted; give the new key a new name, as `planekeeper init --key` does",
        )
    elif _settings(before) != _settings(after):
        yield (
            "warning",
            f"The plugin of key {kms.name} gets other arguments under an unchanged name. That is no "
            "rotation: it must still decrypt what is stored",
        )


def secrets_needed(kms: KmsKey) -> set[str]:
    """Those without which a pod with this plugin does not start."""
    references = [each.get("secret") for each in kms.volumes]
    for sidecar in kms.sidecars:
        references += [each.get("secretRef") for each in sidecar.get("envFrom", [])]
        references += [each.get("valueFrom", {}).get("secretKeyRef") for each in sidecar.get("env", [])]
    needed = (each for each in references if isinstance(each, dict) and not each.get("optional"))
    return {str(name) for each in needed if (name := each.get("secretName") or each.get("name"))}


def _running(pod: PodSpec) -> list[Json]:
    return [*pod.containers, *(each for each in pod.init_containers if each.get("restartPolicy") == "Always")]


def _place(container: Json, path: str) -> tuple[str, str] | None:
    found = podspec.mount_of(container, path.removeprefix(_WORKING_DIRECTORY))
    return (found[0]["name"], found[1]) if found else None


def _settings(sidecars: Sequence[Json]) -> list[object]:
    return [(words_of(each), each.get("env"), each.get("envFrom")) for each in sidecars]
