"""From what a namespace holds to a policy, its notes and its snippets. No I/O."""

import copy
import textwrap
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec
from msgspec.structs import astuple

from service import documents
from service.api.blockers import Blocked
from service.api.meta import Json, Secret
from service.api.policy import KmsKey
from service.keys import config
from service.keys.key import Plugin
from service.keys.keyring import Keyring
from service.kube.resources import ENCRYPTION_POLICIES
from service.operations import kms_plugins
from service.operations.drafting import keys, snippets
from service.operations.drafting.planes import Plane, Vendor
from service.operations.drafting.snippets import Snippet
from service.operations.errors import BadInput, Impossible
from service.operations.wording import printable
from service.workloads import kubeadm, podspec, template
from service.workloads.podspec import CONFIG_FLAG, CONFIG_MAP, SecretFile
from service.workloads.versions import Version


@dataclass(frozen=True, slots=True)
class Discovered:
    plane: Plane
    container: Json  # resolved
    secrets: Mapping[str, Secret]
    config: SecretFile | None  # the one in use
    content: bytes | None = field(repr=False)
    ring: Keyring | None
    version: Version | None = None  # only for kubeadm


@dataclass(slots=True)
class PolicyDraft:
    policy: Json
    notes: list[str] = field(default_factory=list)
    snippets: Sequence[Snippet] = ()

    def text(self) -> str:
        """Only the policy is not a comment, so that all of it can be piped to kubectl."""
        before = [
            line
            for note in self.notes
            for line in textwrap.wrap(printable(note), 108, break_long_words=False, break_on_hyphens=False)
        ]
        after = [
            line
            for each in self.snippets
            for line in ("", printable(each.how), *(f"  {line}" for line in each.text.splitlines()))
        ]
        return _commented(before) + snippets.dump(self.policy) + _commented(after)

    def snippet_text(self) -> str:
        return "---\n".join(_commented([printable(each.how)]) + each.text for each in self.snippets)


def first(found: Discovered, name: str, kubeconfig: Json | None, wish: keys.Wish | None) -> PolicyDraft:
    plane, workload = found.plane, found.plane.workload
    api_server: Json = {"kind": workload.kind, "name": workload.name, "container": plane.container}
    api_server |= {"port": plane.port} if plane.port else {}
    api_server |= {"kubeconfig": kubeconfig} if kubeconfig else {}
    reload = _reload(found, with_plugin=bool(wish))
    delivery = {"mode": "Reload", "reload": reload} if reload else {"mode": "Rollout"}
    draft = PolicyDraft(
        {
            "apiVersion": ENCRYPTION_POLICIES.api_version,
            "kind": ENCRYPTION_POLICIES.kind,
            "metadata": {"name": name, "namespace": workload.metadata.namespace},
            "spec": {"apiServer": api_server, "delivery": delivery, "key": {"generated": {}}},
        },
        [f"For {workload} ({plane.vendor}). Check it with `planekeeper plan -f`, then apply it."],
    )
    if plane.vendor is Vendor.KUBEADM:
        folder = "" if reload["hostPath"] == kubeadm.HOST_PATH else " and this staticPods.hostPath"
        draft.notes.append(f"The chart needs staticPods.enabled=true{folder}.")
    if not wish:
        _keep_kms(draft, found)
    return _finished(draft, found, wish)


def following(policy: Json, found: Discovered | None, wish: keys.Wish | None, trigger: str) -> PolicyDraft:
    """The same policy with its next key. Without `found`, the cluster could not be asked."""
    draft, key = PolicyDraft(copy.deepcopy(policy)), policy["spec"]["key"]
    sidecars = key.get("kms", {}).get("sidecars", [])
    try:
        kms_plugins.check_shape(sidecars)
    except documents.DocumentError as error:
        raise BadInput(f"spec.key.kms.sidecars: {error}") from None
    if wish and (key.get("kms", {}).get("name") == wish.name or any(map(wish.is_served_by, sidecars))):
        raise BadInput(f"that is the key which the policy has already, as {key['kms']['name']}")
    if wish and "kms" in key:
        who = " Planekeeper sees to that." if sidecars else ""
        draft.notes.append(
            f"Key {wish.name} follows {key['kms']['name']}, whose plugin has to run beside it for as long as "
            f"status.previousKeys names it.{who}"
        )
    elif wish:
        draft.notes.append(f"Key {wish.name} follows the present key, which stays readable beside it.")
    elif "generated" in key or "plaintext" in key:
        spec = draft.policy["spec"]
        spec["key"] = {"generated": key.get("generated", {})}
        spec["rotation"] = spec.get("rotation", {}) | {"trigger": trigger}
        draft.notes.append("Applying this makes a new key. The present one stays readable beside it.")
    else:
        name = policy["metadata"]["name"]
        raise BadInput(f"policy {name} exists; give its next key with --kms and --key")
    return _finished(draft, found, wish)


def _reload(found: Discovered, *, with_plugin: bool) -> Json:
    """`delivery.reload`; empty for Rollout."""
    plane, container, file = found.plane, found.container, found.config
    if plane.vendor is Vendor.KUBEADM:
        return {"hostPath": _host_path(plane, container)}
    in_a_secret = file and not file.secret.startswith((CONFIG_MAP, "planekeeper-config-"))
    if plane.vendor is Vendor.PLAIN and (with_plugin or not (in_a_secret and podspec.reloads(container))):
        with suppress(Blocked):
            template.with_config_flag(plane.workload, container, template.Layout())
            return {}
    if file and not in_a_secret:
        message = f"{plane.workload} reads {file}, which Reload delivery cannot edit"
        raise Impossible(f"{message}; copy it into a Secret and mount that in its place")
    file = file or SecretFile(f"{plane.name[:240]}-encryption", template.CONFIG_KEY)
    return {"secretName": file.secret, "dataKey": file.key}


def _host_path(plane: Plane, container: Json) -> str:
    if not (path := podspec.flag_value(container, CONFIG_FLAG)):
        return kubeadm.HOST_PATH
    mount, inside = podspec.mount_of(container, path) or ({}, "")
    for volume in plane.workload.spec.template.spec.volumes:
        if volume["name"] == mount.get("name") and "hostPath" in volume:
            return f"{volume['hostPath']['path'].rstrip('/')}/{inside}".removesuffix("/.")
    raise Impossible(f"{plane.workload} has an encryption config that is on no hostPath volume")


def _keep_kms(draft: PolicyDraft, found: Discovered) -> None:
    """A generated key would put the keys of a guest that uses a KMS into a Secret."""
    providers = found.ring.providers() if found.ring else {}
    with suppress(documents.DocumentError):
        providers = providers or (config.parse(found.content) if found.content else {})
    writer = next((each[0].base for each in providers.values() if each[0].provider != "identity"), None)
    if writer and writer.kms and writer.kms.api_version == "v2":
        kms = KmsKey(writer.name, writer.kms.endpoint, writer.kms.timeout, *astuple(writer.kms.plugin))
        draft.policy["spec"]["key"] = {"kms": msgspec.json.decode(msgspec.json.encode(kms))}
        draft.notes.append(f"It keeps the KMS key in use, {writer.name}.")
    elif writer and writer.kms:
        raise Impossible(f"{found.plane.workload} uses KMS v1; give a v2 key with --kms and --key")
    elif writer:
        draft.notes.append("The keys in use are adopted, and then rotated away from.")
    elif found.plane.vendor is Vendor.KUBEADM and podspec.flag_value(found.container, CONFIG_FLAG):
        draft.notes.append(
            "The keys in the host file are adopted, and then rotated away from. "
            "If it names a KMS, put that in spec.key first."
        )


def _finished(draft: PolicyDraft, found: Discovered | None, wish: keys.Wish | None) -> PolicyDraft:
    spec, plugin = draft.policy["spec"], Plugin()
    reload = spec.get("delivery", {}).get("reload")
    if wish:
        old, static = spec["key"].get("kms", {}), "hostPath" in (reload or {})
        if static and wish.secret:
            raise BadInput("a static pod can use no Secret; leave out --kms-secret")
        if found and reload and not wish.image:
            pod = found.plane.workload.spec.template.spec
            alike = (
                c for c in (*pod.init_containers, *pod.containers) if kms_plugins.recognise(c) == wish.plugin
            )
            wish = replace(wish, image=next((each["image"] for each in alike), None))
        kms = keys.kms_key(wish, found.container if found else {}, _taken_ports(found, old, wish), old)
        if reload:
            plugin = Plugin(*(tuple(kms.pop(name)) for name in ("sidecars", "volumes", "volumeMounts")))
        spec["key"] = {"kms": kms}
        inherits = wish.plugin in map(kms_plugins.recognise, old.get("sidecars", []))
        if not static and (secret := wish.secret or ("" if inherits else wish.plugin.secret)):
            draft.notes.append(f"The plugin needs Secret {secret}, with {wish.plugin.secret_holds}.")
    if not (found and reload):
        return draft
    plane, reloads = found.plane, podspec.reloads(found.container)
    if plane.vendor is Vendor.KUBEADM:
        draft.snippets = snippets.for_kubeadm(reload["hostPath"], found.version, plugin, reloads=reloads)
        return draft
    file = SecretFile(reload["secretName"], reload.get("dataKey", template.CONFIG_KEY))
    mounted = found.config == file
    done = mounted and (reloads or (found.ring is not None and not podspec.shows_its_flags(found.container)))
    if plugin.sidecars or not done:
        draft.snippets = [snippets.for_workload(plane, None if done else file, plugin, mounted=mounted)]
        draft.notes.append(
            "Make the change below first, which restarts the pods."
            if mounted
            else "Apply the policy first: it makes the Secret, and reports NotMounted until the change below."
        )
    return draft


def _taken_ports(found: Discovered | None, old: Json, wish: keys.Wish) -> Set[int]:
    """A retired key's too, as a higher previousKeysLimit or a restore brings its plugin back."""
    containers = list(old.get("sidecars", []))
    if found:
        pod = found.plane.workload.spec.template.spec
        containers += [*pod.containers, *pod.init_containers]
        for key in found.ring.keys.values() if found.ring else ():
            containers += key.kms.plugin.sidecars if key.kms else ()
    others = (each for each in containers if each["name"] != f"kms-{wish.name}")
    ports = {port for each in others for port in kms_plugins.ports_of(each)}
    return ports | ({podspec.secure_port(found.container)} if found else set())


def _commented(lines: Sequence[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)
