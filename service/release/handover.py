"""Takes a Rollout workload off our Secrets, with every key that its config has.

With no key, it is put back as we found it, unless that would bring a key into use again. Otherwise it gets
the same config in a Secret of its own, and keeps the KMS sidecars.
"""

from contextlib import suppress

from service.api.blockers import Blocked, Reason
from service.api.meta import Json
from service.api.workloads import PodSpec, Workload
from service.keys import config
from service.keys.key import PLAINTEXT
from service.keys.keyring import Keyring, Providers
from service.keys.revision import FoundConfig, for_rollout, short, with_serial
from service.workloads import podspec, template
from service.workloads.podspec import Holders, SecretFile
from service.workloads.rollout import Rollout
from service.workloads.template import CONFIG_KEY, INJECTED_ANNOTATION, REVISION_ANNOTATION
from service.workloads.writes import PatchWorkload, Write, WriteSecret

_LAYOUT = Rollout.layout


def inputs(workload: Workload, container: Json, ring: Keyring) -> set[str]:
    """The Secrets and ConfigMaps that `writes` needs among the delivery's, if they exist."""
    names = {_own_secret(workload, container, ring)[0]}
    with suppress(Blocked):
        spec, found = _as_found(workload, container)
        names.update(file.secret for file in podspec.config_candidates(spec, found, str(workload)))
    return names


def writes(rollout: Rollout, ring: Keyring) -> list[Write]:
    """Raises `Blocked`."""
    workload, container = rollout.workload, rollout.container
    if _has_no_key(ring.providers()) and _found_with_no_key(workload, container, rollout.secrets):
        spec = template.without_ours(workload, container["name"], _LAYOUT)
        fields = {
            "containers": spec.containers,
            "initContainers": spec.init_containers,
            "volumes": spec.volumes,
        }
        return [_patch(workload, {name: items or None for name, items in fields.items()})]

    name, content = _own_secret(workload, container, ring)
    volumes = [
        {"name": each["name"], "secret": {"secretName": name}} if each["name"] == _LAYOUT.volume else each
        for each in workload.spec.template.spec.volumes
    ]
    patch = _patch(workload, {"volumes": volumes})
    if name not in rollout.secrets:
        return [WriteSecret(name, {CONFIG_KEY: content}), patch]
    if rollout.secrets[name].data.get(CONFIG_KEY) != content:
        raise Blocked(Reason.DELIVERY_REJECTED, f"Secret {name} is not what its name says; delete it")
    return [patch]


def is_done(rollout: Rollout, ring: Keyring) -> bool:
    """Whether the template is as `writes` leaves it."""
    workload, container = rollout.workload, rollout.container
    if rollout.annotations or INJECTED_ANNOTATION in workload.metadata.annotations:
        return False
    name, content = _own_secret(workload, container, ring)
    if rollout.file == SecretFile(name, CONFIG_KEY):
        return rollout.config_hash == config.digest(content)
    return _has_no_key(ring.providers()) and _reads_no_key(rollout.file, rollout.secrets)


def _own_secret(workload: Workload, container: Json, ring: Keyring) -> tuple[str, bytes]:
    """The serial in it lets a later policy count on from there, and find this copy when it revokes a key."""
    content = with_serial(ring, for_rollout(ring, reloads=podspec.reloads(container)).config)
    return f"{workload.name[:200].rstrip('.-')}-encryption-{short(config.digest(content))[:8]}", content


def _patch(workload: Workload, pod: Json) -> PatchWorkload:
    patch = {
        "metadata": {"annotations": {INJECTED_ANNOTATION: None}},
        "spec": {"template": {"metadata": {"annotations": {REVISION_ANNOTATION: None}}, "spec": pod}},
    }
    return PatchWorkload(patch, workload.metadata.resource_version)


def _as_found(workload: Workload, container: Json) -> tuple[PodSpec, Json]:
    spec = template.without_ours(workload, container["name"], _LAYOUT)
    return spec, template.with_found_flag(workload, container, _LAYOUT)


def _found_with_no_key(workload: Workload, container: Json, holders: Holders) -> bool:
    with suppress(Blocked):
        file = podspec.config_file(*_as_found(workload, container), str(workload), holders)
        # An apiserver does not start with the reload flag alone.
        return _reads_no_key(file, holders) and not (file is None and podspec.reloads(container))
    return False


def _reads_no_key(file: SecretFile | None, holders: Holders) -> bool:
    if file is None:
        return True
    content = holders[file.secret].data.get(file.key) if file.secret in holders else None
    return bool(content and _has_no_key(FoundConfig.parse(content, str(file), {}).providers))


def _has_no_key(providers: Providers) -> bool:
    return all(key.id == PLAINTEXT.id for keys in providers.values() for key in keys)
