"""A person who does what a policy's status asks, as the manual has it, and nothing more."""

import base64
import json

from tests.oracle import claims, configs, values
from tests.oracle.hypershift import is_hosted
from tests.walks.steps import backups, blame, people
from tests.walks.world import manifests
from tests.walks.world.etcd import seed_of
from tests.walks.world.kms import Plugin
from tests.walks.world.management import HOSTED, JOBS, POLICIES
from tests.walks.world.manifests import POLICY

_APPROVE = "planekeeper.io/approve"


def attend(world, plane):
    """Returns whether there was anything to do."""
    before = world.management.version
    for blocker in complaints(plane):
        if "so keep fewer" in blocker["message"]:
            _set(plane, previousKeysLimit=0, keepKeys=None)
        elif remedy := REMEDIES.get(blocker["reason"]):
            remedy(world, plane, blocker)
        if world.management.version != before:
            plane.guest.oracle.disturbed(world.time)
            return True
    if plane.is_ready and plane.damaged and _tenants_complain(plane):
        _bring_keys_back(world, plane, {})
        if world.management.version == before:  # as an import asks when a KMS name is in its way
            _set(plane, key={"generated": {}}, previousKeysLimit=0, keepKeys=None)
    return world.management.version != before


def _tenants_complain(plane):
    """Of what status cannot know, with a safeguard off."""
    unseen = (value for value in plane.guest.data() if claims.is_overlooked(plane.policy, value.resource))
    return any(not server.reads(value) for value in unseen for server in plane.next_servers())


def complaints(plane):
    """The blockers, or else why the guest is not Verified or Escrowed, for which a release waits too."""
    conditions = (
        each for each in plane.status.get("conditions", ()) if each["type"] in ("Verified", "Escrowed")
    )
    blockers = [each for each in plane.status.get("blockers", ()) if each["reason"] != "Releasing"]
    return blockers or [each for each in conditions if each["status"] != "True"]


def _set(plane, **fields):
    """Returns whether that changed the spec."""
    spec = {name: value for name, value in (plane.spec | fields).items() if value is not None}
    changed = spec != plane.spec
    plane.apply_policy(spec)
    return changed


def _approve(world, plane, blocker):
    if token := blocker.get("approval"):
        given = plane.policy["metadata"].get("annotations", {}).get(_APPROVE, "").split(",")
        tokens = ",".join(dict.fromkeys([*filter(None, given), token]))
        resource = HOSTED if is_hosted(plane.policy) else POLICIES
        world.management.patch(
            resource, plane.namespace, POLICY, {"metadata": {"annotations": {_APPROVE: tokens}}}
        )


def _fence_and_approve(world, plane, blocker):
    blame.fence(plane)
    people.delete_clone(world, plane)
    for each in (blocker, *({"approval": pod["uid"]} for pod in plane.status.get("vanishedPods", ()))):
        _approve(world, plane, each)


def _correct_access(world, plane, blocker):
    before, old = world.management.version, plane.spec["apiServer"]
    plane.put("secrets", manifests.kubeconfig(plane.guest.name))
    _set(
        plane,
        apiServer=manifests.api_server(plane.kind)
        | {f: old[f] for f in ("attestation", "canary") if f in old},
    )
    if world.management.version == before:
        _approve(world, plane, blocker)


def _choose_another_key(world, plane, blocker):
    return _set(plane, key={"generated": {}})


def _revoked(plane):
    return {each["ref"].get("name") for each in json.loads(plane.keyring or "{}").get("revoked", ())}


def _leave_a_revoked_key(world, plane, blocker):
    """Nobody gives up a KMS key that is not the revoked one, whatever status says."""
    kms, revoked = plane.spec["key"].get("kms"), {*_revoked(plane), *plane.spec.get("revokedKeys", ())}
    rings = (json.loads(each.keyring) for each in plane.backups if each.keyring)
    keys = (key for ring in rings for key in ring["keys"].values() if "kms" in key)
    sockets = {key["kms"]["endpoint"] for key in keys if key["name"] in revoked}  # it may never have written
    sockets.update(*(plane.guest.sockets.get(name, ()) for name in revoked))
    plugins = [plugin for socket, plugin in world.kms.plugins.items() if socket in sockets]
    wanted = kms and world.kms.plugins.get(kms["endpoint"])
    same = wanted and any(
        {each.key, *each.former_keys} & {wanted.key, *wanted.former_keys} for each in plugins
    )
    if not wanted or same or kms["name"] in revoked:
        _choose_another_key(world, plane, blocker)


def _correct_spec(world, plane, blocker):
    """One part at a time, until the blocker goes."""
    before = world.management.version
    rotation = {name: value for name, value in plane.spec.get("rotation", {}).items() if name != "window"}
    for correct in (
        lambda: _correct_access(world, plane, {}),
        lambda: _set(plane, datastore=None, rotation=rotation or None),
        lambda: _choose_another_key(world, plane, blocker),
        lambda: _set(plane, resources=None),
    ):
        if world.management.version == before:
            correct()


def _put_resources_back(world, plane, blocker):
    """And leaves the KMS key, which is what keeps a wildcard from being narrowed."""
    entries = plane.status.get("resources", ())
    former = [each["resource"] for each in entries if each["key"]["provider"] != "identity"]
    former = former or [each["resource"] for each in entries]
    if "approval" in blocker:  # which is to accept that the pods of the moment read less
        running = [pod.process.config for pod in plane.pods if pod.process]
        plane.guest.oracle.excuse(world.time, configs=[*running, *plane.upcoming()], disturbs=False)
        _approve(world, plane, blocker)
    elif "take that config out" in blocker["message"]:
        _begin_with_the_first_config(world, plane)
    elif "wildcard" in blocker["message"] and former:
        _set(plane, resources=former, key={"generated": {}}, previousKeysLimit=0, keepKeys=None)
    else:
        _correct_spec(world, plane, blocker)


def _part_the_namesakes(world, plane, blocker):
    if not _choose_another_key(world, plane, blocker) and "take that config out" in blocker["message"]:
        _begin_with_the_first_config(world, plane)


def _begin_with_the_first_config(world, plane):
    """The config that goes may be all that says which key its pods have stored with."""
    with blame.meddling(world, plane):
        plane.damaged = True
        plane.delete("secrets", manifests.RELOADED)
    people.reinstall(world, plane)


def _turn_safeguards_on(world, plane, blocker):
    _set(plane, apiServer=manifests.api_server(plane.kind))


def _mend_the_kms(world, plane, blocker):
    if not world.kms.is_well:
        world.kms.mend()
    elif _names_no_plugin(world, plane) or _reaches_another_key(world, plane):
        _choose_another_key(world, plane, blocker)
    elif dead := _sockets_with_no_plugin(world, plane, blocker):
        world.kms.plugins |= {socket: Plugin("stand-in") for socket in dead}  # until its key is dropped
    else:
        if plane.damaged:  # a restored keyring may need a plugin that has been retired since
            world.kms.revive(world.kms.plugins)
        _approve(world, plane, blocker)


def _read_the_log(world, plane, blocker):
    if plane.damaged and "its log says why" in blocker["message"]:
        world.kms.revive(world.kms.plugins)  # a restored keyring may need one that has been retired since
        world.kms.plugins |= {each: Plugin("stand-in") for each in _sockets_with_no_plugin(world, plane, {})}


def _reach_the_guest(world, plane, blocker):
    """A guest with no Ready pod may not be able to answer."""
    before = world.management.version
    _correct_access(world, plane, blocker)
    if world.management.version == before and not any(pod.ready for pod in plane.pods):
        _look_at_the_pod(world, plane, {})


def _look_at_the_pod(world, plane, blocker):
    """Status cannot say why a pod is unready unless it can ask the pod, so that is seen to unasked."""
    if "approval" in blocker:
        _mend_the_kms(world, plane, blocker)
    elif stuck := _stuck_on_an_old_template(plane):
        stuck.delete()
    elif plane.has_access:
        _turn_safeguards_on(world, plane, blocker)
    else:
        _correct_access(world, plane, {})


def _stuck_on_an_old_template(plane):
    """A StatefulSet never replaces an unready pod. In Reload the template is the user's, and so is that."""
    if plane.kind != "StatefulSet" or not (plane.reloads and plane.workload):
        return None
    template = plane.workload["spec"]["template"]
    old = (pod for pod in plane.listed if getattr(pod, "template", template) != template)
    return next((pod for pod in old if not (pod.ready or pod.terminating)), None)


def _sockets_with_no_plugin(world, plane, blocker):
    """In the config, or of a plugin that has been taken out of it."""
    if "approval" in blocker:
        keys = json.loads(plane.keyring or "{}").get("keys", {}).values()
        sockets = {
            key["kms"]["endpoint"] for key in keys if "kms" in key and key["name"] in blocker["message"]
        }
    else:
        sockets = {key.endpoint for key in configs.every_provider(plane.delivered) if key.endpoint}
    return sockets - world.kms.plugins.keys()


def _reaches_another_key(world, plane):
    """Than it did when it wrote, or than the delivered config does under that name."""
    kms, plugins = plane.spec["key"].get("kms"), world.kms.plugins
    held = (
        key
        for key in configs.every_provider(plane.delivered)
        if kms and key.name.partition("~")[0] == kms["name"]
    )
    live = (plugins[key.endpoint] for key in held if key.endpoint in plugins)
    redirects = people.redirects(world, plane, plane.spec)
    return redirects or any(plugin.key != plugins[kms["endpoint"]].key for plugin in live)


def _names_no_plugin(world, plane):
    kms = plane.spec["key"].get("kms")
    return bool(kms) and kms["endpoint"] not in world.kms.plugins


def _mend_the_hooks(world, plane, blocker):
    plane.failing_jobs = False
    for name in world.management.all(JOBS, plane.namespace):
        plane.delete(JOBS, name)
    if "does not exist" in blocker["message"]:
        plane.put("cronjobs.batch", manifests.cron_job("missing"))


def _install(world, plane, blocker):
    if stuck := _stuck_on_an_old_template(plane):
        stuck.delete()
    else:
        people.reinstall(world, plane)


def _import_exports(world, plane, blocker):
    """The newest first, and each that has a key which the keyring lacks, or lacks for some resource."""
    for export in dict.fromkeys(filter(None, (each.keyring for each in reversed(plane.backups)))):
        held = json.loads(plane.keyring or b'{"keys": {}}')["keys"].keys()
        unheld = (value for value in plane.guest.data() if not _holds(plane, plane.keyring, value))
        if json.loads(export)["keys"].keys() - held or any(_holds(plane, export, value) for value in unheld):
            backups.run_import(world, plane, export)


def _find_the_keys(world, plane, blocker):
    """A key that was lost before any keyring had it is only in the person's own config."""
    before = plane.keyring
    _import_exports(world, plane, blocker)
    own = [each for each in plane.guest.data() if values.key_name(each.data) == manifests.OWN_KEY.name]
    if before and plane.keyring == before and not all(_holds(plane, before, each) for each in own):
        _begin_with_the_first_config(world, plane)


def _recover_a_config(world, plane, blocker):
    """If no export explains a pod's config, only the pod's end does."""
    before = plane.keyring
    _import_exports(world, plane, blocker)
    if plane.keyring == before:
        if not plane.keyring and plane.workload:
            people.reinstall(world, plane)
        for pod in (pod for pod in plane.listed if pod.name in blocker["message"]):
            end = pod.stop if plane.kind == "StaticPod" else pod.delete
            end()


def _bring_keys_back(world, plane, blocker):
    """A local key that the keyring has is the controller's to put back."""
    if not world.kms.is_well:
        world.kms.mend()
        return
    servers, imported = plane.next_servers()[:1], set()
    for value in plane.guest.data():
        if all(server.reads(value) for server in servers):
            continue
        name, is_kms = values.key_name(value.data), values.key_id(value.data) is not None
        no_keep_keys = is_kms and (is_hosted(plane.policy) or name.partition("~")[0] in _revoked(plane))
        socket = is_kms and _other_socket(plane, servers, value)
        if socket and no_keep_keys:  # no spec can lead that name back, so its plugin has to reach both keys
            for key in configs.providers(servers[0].config, value.resource):
                if key.name == name and key.endpoint in world.kms.plugins:
                    world.kms.plugins[key.endpoint].also_decrypts.add(seed_of(value.data).version[0])
        elif no_keep_keys or not _holds(plane, plane.keyring, value):
            exports = [each.keyring for each in plane.backups if _holds(plane, each.keyring, value)]
            of_its_time = [each for each in exports if _holds(plane, each, value, configured=True)]
            for export in {*(of_its_time or exports)[-1:]} - imported:
                imported.add(export)
                backups.run_import(world, plane, export, with_revoked=True)
        elif socket:
            _set(plane, key={"kms": {"name": name, "endpoint": socket}})
        elif is_kms:
            revoked = [each for each in plane.spec.get("revokedKeys", ()) if each != name]
            _set(plane, keepKeys=sorted({*plane.spec.get("keepKeys", ()), name}), revokedKeys=revoked or None)


def _other_socket(plane, servers, value):
    """Of the value's plugin, if the config has its name and leads that to another key."""
    name = values.key_name(value.data)
    keys = (key for server in servers for key in configs.providers(server.config, value.resource))
    for key in (key for key in keys if values.is_under(value.data, key.kind, key.name)):
        for socket in sorted(plane.guest.sockets.get(name, ())):
            if plane.guest.opens(key._replace(endpoint=socket), value.data):
                return socket
    return None


def _holds(plane, keyring, value, *, configured=False):
    """Whether it has the value's key, for the value's resource."""
    ring = json.loads(keyring or b'{"keys": {}, "resources": {}}')
    covering = [pattern for pattern in ring["resources"] if configs.covers(pattern, value.resource)]
    entry = ring["resources"].get(min(covering, key=lambda pattern: pattern.count("*"), default=""), {})
    earlier = entry.get("read" if configured else "earlier", ())
    for id_ in (entry.get("write", "identity"), entry.get("target"), *earlier):
        if key := ring["keys"].get(id_):
            held = configs.Provider(
                key["provider"], key.get("name", ""), base64.b64decode(key.get("secret", ""))
            )
            named = values.is_under(value.data, held.kind, held.name)
            if named and (not held.secret or plane.guest.opens(held, value.data)):
                return True
    return False


def _unblock_the_sweep(world, plane, blocker):
    if "no longer served" in blocker["message"]:
        people.switch_batch_group(world, plane, on=True)
    else:
        _bring_keys_back(world, plane, blocker)


def _free_the_key(world, plane, blocker):
    if "still holds a revoked key" in blocker["message"]:
        with blame.meddling(world, plane):
            plane.delete("secrets", blocker["message"].split()[1])
    else:
        if plane.damaged:
            _import_exports(world, plane, blocker)
        people.switch_batch_group(world, plane, on=True)


def _switch_on_or_correct(world, plane, blocker):
    before = world.management.version
    people.switch_batch_group(world, plane, on=True)
    if world.management.version == before:
        _set(plane, resources=None)


REMEDIES = {
    "AwaitingApproval": _approve,
    "PodVanished": _fence_and_approve,
    "KeyringMoved": _fence_and_approve,
    "GuestClaimed": _fence_and_approve,
    "WrongCluster": _correct_access,
    "ContainerNotFound": _correct_access,
    "AttestationFailed": _correct_access,
    "GuestUnreachable": _reach_the_guest,
    "SweepFailed": _correct_access,
    "SecretNotFound": _correct_spec,
    "InvalidSpec": _correct_spec,
    "InvalidKey": _correct_spec,
    "ConfigNotExpressible": _put_resources_back,
    "EscrowUnavailable": lambda world, plane, blocker: _set(plane, escrow=None),
    "KeyRevoked": _leave_a_revoked_key,
    "KeyNameCollision": _part_the_namesakes,
    "SidecarConflict": _choose_another_key,
    "DeliveryRejected": _choose_another_key,
    "CanaryUnavailable": _turn_safeguards_on,
    "AttestationUnsupported": _turn_safeguards_on,
    "KMSUnhealthy": _mend_the_kms,
    "DecryptFailed": _mend_the_kms,
    "ConfigNotLoaded": _read_the_log,
    "PodNotReady": _look_at_the_pod,
    "NoAPIServer": _look_at_the_pod,
    "HookFailed": _mend_the_hooks,
    "WorkloadNotFound": _install,
    "NotMounted": _install,
    "KeyringLost": _find_the_keys,
    "ConfigUnreadable": _recover_a_config,
    "UnknownConfig": _recover_a_config,
    "KeyNotFound": lambda world, plane, blocker: _set(plane, keepKeys=None),
    "UnreadableData": _bring_keys_back,
    "SweepBlocked": _unblock_the_sweep,
    "KeyStillInUse": _free_the_key,
    "ResourceNotServed": _switch_on_or_correct,
    "DatastoreUnreadable": lambda world, plane, blocker: _set(plane, datastore=None),
    "ErasureFailed": lambda world, plane, blocker: _set(plane, datastore=None),
}
