"""What people and their tools do to a policy and its workload."""

import copy
import json

from tests.oracle import configs, values
from tests.oracle.hypershift import is_hosted
from tests.walks import schema
from tests.walks.steps import blame
from tests.walks.steps.registry import encrypts_cron_jobs, has_a_policy_and_a_workload, has_a_workload, step
from tests.walks.world import manifests
from tests.walks.world.management import POLICIES, as_manifest, data_of, secret
from tests.walks.world.manifests import BATCH_OFF, MIRROR, NAME, POLICY, RELOAD_FLAG, RELOADED, WORKLOADS
from tests.walks.world.rest import merged


def _an_edit(random):
    return dict(zip(("path", "value"), schema.draw_edit(random), strict=True))


@step(12, _an_edit)
def edit(world, plane, path, value):
    spec = schema.edited(plane.spec, path, schema.resolved(value, plane.status))
    if spec and plane.policy and not _is_a_blind_repair(world, plane, spec):
        if spec.get("previousKeysLimit", 1) > plane.spec.get("previousKeysLimit", 1):
            world.kms.revive(world.kms.plugins)  # the manual warns that this brings retired keys back
        plane.apply_policy(spec)
        world.kms.revive(needed_sockets(world, plane))


def redirects(world, plane, spec):
    """Whether it gives a KMS name that has been used the socket of another key."""
    kms = spec["key"].get("kms")
    sockets = (kms["endpoint"], *plane.guest.sockets.get(kms["name"], ())) if kms else ()
    plugins = map(world.kms.plugins.get, sockets)
    return len({plugin and plugin.key for plugin in plugins}) > 1


def needed_sockets(world, plane, *, running=False):
    """Of the KMS keys that the spec or etcd gives a reason to keep in a config, or that a pod has loaded."""
    spec, sockets = plane.spec, plane.guest.sockets
    stored = {values.key_name(value.data) for value in plane.guest.data()}
    names = {*stored, *spec.get("keepKeys", ()), spec["key"].get("kms", {}).get("name")}
    if running:  # or that the keyring has not let go of, as a new workload would get those too
        ring = json.loads(plane.keyring or "{}")
        ids = (id_ for each in ring.get("resources", {}).values() for id_ in _in_use(each))
        names |= {ring["keys"][id_].get("name") for id_ in ids}
    loaded = [
        *(pod.process.config for pod in plane.pods if pod.process),
        *plane.upcoming(),
        plane.delivered,
    ] * running
    return {
        *(socket for name in names for socket in sockets.get(name, ())),
        *(provider.endpoint for config in loaded for provider in configs.every_provider(config)),
        spec["key"].get("kms", {}).get("endpoint"),
    }


def _in_use(entry):
    return filter(None, (entry.get("write"), *entry.get("read", ()), *entry.get("leaving", ())))


def _is_a_blind_repair(world, plane, spec):
    """It is a stated risk that nothing can check the new settings of a dead or forgotten plugin."""
    return (plane.damaged or not world.kms.is_well) and redirects(world, plane, spec)


@step(5, trigger=range(100))
def rotate(world, plane, trigger):
    for each in world.tenants:
        edit(world, each, "rotation.trigger", str(trigger))


@step(3, name=("a", "b", "c"), sequel="retire_unused_plugins")
def move_to_a_kms(world, plane, name):
    edit(world, plane, "key.kms", {"name": f"kms-{name}", "endpoint": f"unix:///{name}.sock"})


@step(2, paused=(True, False), sequel="pause")
def pause(world, plane, paused):
    edit(world, plane, "paused", paused)


@step(2, key=("$active", "$active", "$previous"), sequel="move_to_a_kms")
def revoke(world, plane, key):
    edit(world, plane, "revokedKeys", [*plane.spec.get("revokedKeys", ()), key])


@step(number=range(3))
def change_own_key(world, plane, number):
    plane.put("secrets", manifests.own_key("key-1", number))


@step(sequel="create_policy")
def delete_policy(world, plane):
    blame.fence(plane)  # a ghost that goes while nothing watches is a stated risk
    plane.delete(POLICIES, POLICY)


@step(0.5)
def create_policy(world, plane):
    if not (plane.policy or plane.keyring):  # as after a release, which leaves no record of the guest
        blame.note_what_is_switched_off(plane)
        _name_what_is_encrypted(plane)
    plane.apply_policy(plane.spec)


def _name_what_is_encrypted(plane):
    """It is a stated risk that with no keyring, config or mark, a policy checks only what it names."""
    exports = [json.loads(each.keyring) for each in plane.backups if each.keyring]
    is_marked = any(name == "kube-system/planekeeper-mark" for _, name in plane.guest.etcd.values)
    if exports and not (is_marked or plane.is_hosted or "resources" in plane.spec):
        named = [pattern for pattern, entry in exports[-1]["resources"].items() if "write" in entry]
        plane.spec = schema.edited(plane.spec, "resources", named or None) or plane.spec


@step()
def recreate_policy(world, plane):
    delete_policy(world, plane)
    create_policy(world, plane)


@step(2, sequel="revoke", suits=has_a_policy_and_a_workload)
def switch_delivery(world, plane):
    """As the manual says: from Rollout only when it is Ready, and with a copy of the config."""
    spec = plane.spec | {"delivery": manifests.delivery(plane.kind, reloads=not plane.reloads)}
    if is_hosted(plane.policy) or not (plane.workload and plane.is_ready and schema.passes_the_rules(spec)):
        return
    if not plane.reloads:
        template = plane.workload["spec"]["template"]
        if not (config := plane.config_for(template)):
            return
        plane.put("secrets", secret(RELOADED, {"config.yaml": config}))
        template, mounted = _with_flag(template, RELOAD_FLAG, True), manifests.config_file(template)[0]
        for volume in template["spec"]["volumes"]:
            if volume.get("secret") == {"secretName": mounted}:
                volume["secret"] = {"secretName": RELOADED}
        _set_template(plane, template)
        plane.manifest = manifests.workload(plane.kind, world.setup.replicas, RELOADED, reloads=True)
    plane.spec = spec
    recreate_policy(world, plane)


@step(2, tenant=("one", "two", "two"), sequel="rotate")
def use_kubeconfig_of(world, plane, tenant):
    plane.put("secrets", manifests.kubeconfig(tenant))


# The workload.


def _set_template(plane, template):
    plane.apply_workload(plane.workload | {"spec": plane.workload["spec"] | {"template": template}})


def _with_flag(template, flag, present):
    template = copy.deepcopy(template)
    container = next(each for each in template["spec"]["containers"] if each["name"] == NAME)
    container["args"] = [each for each in container["args"] if each != flag] + [flag] * present
    return template


@step(on=(False, False, True), sequel="rotate", suits=encrypts_cron_jobs)
def switch_batch_group(world, plane, on):
    if plane.workload and on != (BATCH_OFF not in manifests.flags(plane.workload["spec"]["template"])):
        _set_template(plane, _with_flag(plane.workload["spec"]["template"], BATCH_OFF, not on))
        blame.note_what_is_switched_off(plane)


@step(replicas=(0, 1, 2, 3), suits=has_a_workload)
def scale(world, plane, replicas):
    if plane.workload:
        plane.apply_workload(merged(plane.workload, {"spec": {"replicas": replicas}}))


@step(suits=has_a_workload)
def restart_workload(world, plane):
    if plane.workload:
        annotations = {"kubectl.kubernetes.io/restartedAt": world.clock.timestamp()}
        _set_template(
            plane, merged(plane.workload["spec"]["template"], {"metadata": {"annotations": annotations}})
        )


@step(0.5, sequel="reinstall", suits=has_a_workload)
def uninstall(world, plane):
    if plane.workload:
        with blame.meddling(world, plane):
            plane.delete(WORKLOADS[plane.kind], NAME)


@step(suits=has_a_workload)
def reinstall(world, plane):
    if not plane.manifest:
        return
    with blame.meddling(world, plane):
        plane.delete(WORKLOADS[plane.kind], NAME)
        plane.apply_workload(plane.manifest)
        file = manifests.config_file(plane.manifest["spec"]["template"])
        if file and file[0] in (RELOADED, MIRROR) and not plane.secret(file[0]):
            first = manifests.own_config(manifests.HOSTED_KEY) if file[0] == MIRROR else world.first_config
            plane.put("secrets", secret(file[0], {"config.yaml": first}))


@step(3, ago=(1, 2, 3, 5, 8, 1000), sequel="undo_revert", suits=has_a_workload)
def revert(world, plane, ago):
    """What the delivery writes to, as GitOps or `kubectl rollout undo` would."""
    backup = plane.backup(ago)
    old = backup.secrets.get(RELOADED) if plane.reloads else backup.workload
    if old and plane.workload:
        plane.before_a_revert = plane.before_a_revert or (
            plane.secret(RELOADED) if plane.reloads else plane.workload
        )
        _put_back(world, plane, old)


@step(0.5)
def undo_revert(world, plane):
    if plane.before_a_revert and plane.workload:
        _put_back(world, plane, plane.before_a_revert)
    plane.before_a_revert = None


def _put_back(world, plane, old):
    with blame.meddling(world, plane):
        if "spec" in old:
            plane.apply_workload(as_manifest(old))
        else:
            plane.put("secrets", (plane.secret(RELOADED) or as_manifest(old)) | {"data": old["data"]})


@step(1.5, sequel="edit_clone", suits=has_a_workload)
def clone(world, plane):
    """A backup tool restores the namespace under another name, and so onto the same etcd."""
    name = f"{plane.namespace}-copy"
    if name in world.planes or not (plane.workload and plane.keyring and plane.is_ready):
        return
    twin = world.planes[name] = type(plane)(world.management, name, plane.guest, plane.kind)
    for each in plane.secrets.values():
        twin.put("secrets", as_manifest(each))
    twin.apply_workload(as_manifest(plane.workload))
    twin.apply_policy(plane.spec)
    files = (data_of(each).get("config.yaml") for each in plane.secrets.values())
    files = [*files, *plane.upcoming()]
    twin.inherited = {configs.IDENTITY, *(key for file in files for key in configs.every_provider(file))}


@step(0.7)
def edit_clone(world, plane):
    if twin := world.planes.get(f"{plane.namespace}-copy"):
        edit(world, twin, "rotation.trigger", world.clock.timestamp())


@step(0.3)
def delete_clone(world, plane):
    if twin := world.planes.get(f"{plane.namespace}-copy"):
        twin.wipe()
        del world.planes[twin.namespace]
