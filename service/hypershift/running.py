"""Reads back, from a pod's containers, which key each KMS sidecar serves."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from service.api.hypershift import AWS, AZURE, IBM, AwsKey, AzureKey, IbmKey, KeyStatus
from service.api.meta import Json
from service.api.workloads import PodSpec
from service.hypershift import sidecars
from service.hypershift.sources import PluginAccess, Source
from service.workloads import podspec


def containers_of(spec: PodSpec) -> list[Json]:
    """HyperShift's sidecars are ordinary containers, as ours once were. Native ones are init containers."""
    return [*spec.init_containers, *spec.containers]


def sources_in(containers: Sequence[Json]) -> dict[str, Source]:
    """By the path of the socket that it listens on."""
    images = {container["name"]: container.get("image", "") for container in containers}
    found = {}
    for container in containers:
        name, image = container["name"], images[container["name"]]
        if name.startswith(sidecars.AWS_PREFIX) and (arn := _flag(container, "--key")):
            access = PluginAccess(image, images.get(sidecars.AWS_MINTER, ""), _flag(container, "--region"))
            found[_flag(container, "--listen")] = Source(KeyStatus(AWS, aws=AwsKey(arn)), access)
        elif name.startswith(sidecars.AZURE_PREFIX):
            socket = _flag(container, "--listen-addr").removeprefix("unix://")
            found[socket] = _azure(container, PluginAccess(image, images.get(sidecars.AZURE_MINTER, "")))
        elif name == sidecars.IBM_CONTAINER and (source := _ibm(container, PluginAccess(image))):
            found[_variable(container, "UNIX_SOCKET_PATH")] = source
    return found


def served_keys(containers: Sequence[Json]) -> dict[str, set[str]]:
    """What decides whether stored values can be read, and nothing else."""
    return {
        socket: {entry.identity for entry in source.key_list} or {source.fingerprint}
        for socket, source in sources_in(containers).items()
    }


def _azure(container: Json, access: PluginAccess) -> Source:
    key = AzureKey(*(_flag(container, flag) for flag in ("--keyvault-name", "--key-name", "--key-version")))
    client, tenant = _variable(container, "AZURE_CLIENT_ID"), _variable(container, "AZURE_TENANT_ID")
    managed_hsm = bool({"--managed-hsm", "--managed-hsm=true"} & set(container.get("args", [])))
    return Source(
        KeyStatus(AZURE, azure=key), replace(access, client_id=client, tenant_id=tenant), managed_hsm
    )


def _ibm(container: Json, access: PluginAccess) -> Source | None:
    try:
        listed = msgspec.json.decode(_variable(container, "KP_DATA_JSON"), type=dict[int, IbmKey])
    except msgspec.DecodeError:
        return None
    entries = tuple(replace(listed[version], key_version=version) for version in sorted(listed))
    reference = _entry(container, "API_KEY").get("valueFrom", {}).get("secretKeyRef", {})
    access = replace(access, region=_variable(container, "REGION"), credentials=reference.get("name", ""))
    return Source(KeyStatus(IBM, ibm_cloud=entries[0]), access, key_list=entries) if entries else None


def _flag(container: Json, flag: str) -> str:
    return (podspec.flag_value(container, flag) or "").replace("$$", "$")


def _entry(container: Json, name: str) -> Json:
    return next((each for each in reversed(container.get("env", [])) if each["name"] == name), {})


def _variable(container: Json, name: str) -> str:
    return str(_entry(container, name).get("value", "")).replace("$$", "$")
