"""Losses, restores and imports."""

import functools
from contextlib import suppress

import msgspec

from service.api.blockers import Blocked
from service.keys import keyring, keyring_format, recovery
from tests.oracle import sealed
from tests.oracle.configs import every_provider
from tests.walks.steps import blame, people
from tests.walks.steps.registry import has_a_neighbour, has_a_workload, step
from tests.walks.world.management import as_manifest, data_of, secret
from tests.walks.world.manifests import MIRROR, NAME, ORDER, POLICY, RELOADED, WORKLOADS
from tests.walks.world.plane import CONFIG_PREFIX, LAST_APPLIED

AGO = (0, 1, 2, 3, 4, 6, 9, 1000)
_FATES = ("kept", "kept", "kept", "old", "old", "lost")


@step()
def back_up(world, plane):
    world.back_up(plane, anyway=True)


@step(3, ago=AGO)
def restore_etcd(world, plane, ago):
    """The apiservers are stopped for it."""
    guest = plane.guest
    if _would_pass_for_the_copy(plane):
        return
    if all(plane.spec["apiServer"].get(each) == "Disabled" for each in ("attestation", "canary")):
        people.edit(world, plane, "apiServer.attestation", None)  # it is a stated limit that nothing shows it
    for pod in [pod for each in world.planes.values() if each.guest is guest for pod in each.pods]:
        pod.stop()
    guest.etcd.restore(plane.backup(ago).etcd)
    world.kms.revive(world.kms.plugins)
    guest.oracle.rolled_back(guest.etcd.values.values())
    guest.oracle.escrow.tampered(world.time)
    guest.oracle.excuse(world.time, values=[value.data for value in guest.etcd.values.values()])


def _would_pass_for_the_copy(plane):
    """It is a stated limit that before 1.34, under `*.*`, the counts take plaintext for the sealed copy."""
    guest, patterns = plane.guest, [each["resource"] for each in plane.status.get("resources", ())]
    only_counts = plane.spec["apiServer"].get("canary") == "Disabled" and guest.version < (1, 34)
    return only_counts and "*.*" in patterns and sealed.stored_copy(guest.etcd.values.values())


@step(3, ago=AGO, ring=_FATES, configs=(*_FATES, "added"), workload=_FATES, applied=(False, True))
def restore(world, plane, ago, ring, configs, workload, applied):
    """Any of the keyring, the configs and the workload. `applied` leaves kubectl's copy in an annotation."""
    backup = plane.backup(ago)
    with blame.meddling(world, plane):
        if ring != "kept" or not plane.keyring:
            _damage(world, plane)
        for name in sorted({*plane.secrets, *backup.secrets}):
            is_config = name in (RELOADED, ORDER, MIRROR) or name.startswith(CONFIG_PREFIX)
            fate = ring if name == plane.keyring_name else configs if is_config else "kept"
            old = backup.secrets.get(name)
            if fate == "lost" or (fate == "old" and not old):
                plane.delete("secrets", name)
            elif old and (fate == "old" or (fate == "added" and not plane.secret(name))):
                plane.put("secrets", _applied(old) if applied else as_manifest(old))
        if configs != "kept" and (order := data_of(plane.secret(ORDER)).get("config.yaml")):
            world.kms.revive(key.endpoint for key in every_provider(order))  # it is about to be in place
        if workload == "lost" and plane.workload:
            plane.delete(WORKLOADS[plane.kind], NAME)
        elif workload == "old" and backup.workload:
            plane.apply_workload(as_manifest(backup.workload))


@step(2, ago=AGO, number=range(4), suits=has_a_workload)
def restore_a_missing_secret(world, plane, ago, number):
    """As a tool does that overwrites nothing."""
    old = plane.backup(ago).secrets
    if missing := sorted(old.keys() - {*plane.secrets, plane.keyring_name}):
        with blame.meddling(world, plane):
            plane.put("secrets", as_manifest(old[missing[number % len(missing)]]))


def _applied(old):
    body = as_manifest(old)
    copy = {LAST_APPLIED: msgspec.json.encode({"data": old["data"]}).decode()}
    body["metadata"] |= {"annotations": body["metadata"].get("annotations", {}) | copy}
    return body


def _damage(world, plane):
    blame.fence(plane)  # the keyring may be the only record of a ghost
    if people.redirects(world, plane, plane.spec):  # and of what a KMS name reached
        people.edit(world, plane, "key.generated", {})
    plane.damaged = True


@step(0.5, ago=AGO, restored=(False, True))
def lose_namespace(world, plane, ago, restored):
    """It is made again, and a backup tool or a person fills it."""
    if plane.kind == "StaticPod":
        return
    with blame.meddling(world, plane):
        _damage(world, plane)
        plane.wipe()
        plane.create_namespace()
        world.furnish(plane)
    if restored:
        restore(world, plane, ago, "old", "old", "old", False)
        people.create_policy(world, plane)


@step(ago=AGO, tenant=(0,))
def import_export(world, plane, ago, tenant):
    source = list(world.planes.values())[tenant]
    if export := source.backups and source.backup(ago).keyring:
        run_import(world, plane, export)


@step(ago=AGO, suits=has_a_neighbour)
def import_a_neighbours_export(world, plane, ago):
    import_export(world, plane, ago, tenant=1)


@functools.singledispatch
def run_import(world, plane, export, *, with_revoked=False, force=False):
    """`keyring import`. A world that has the real command registers that."""
    ring, backup = plane.keyring and keyring_format.decode(plane.keyring), keyring_format.decode(export)
    live = plane.guest.etcd.bodies["namespaces", "kube-system"]["metadata"]["uid"]
    guest = ring.guest if ring and ring.guest else live
    owner = keyring.Owner("HostedControlPlane" if plane.is_hosted else "EncryptionPolicy", POLICY)
    foreign = bool(recovery.why_foreign(backup, guest, plane.namespace, owner))
    if foreign and not force:
        return
    with suppress(Blocked), blame.meddling(world, plane):
        world.kms.revive(world.kms.plugins)
        now = world.clock.now().replace(microsecond=0)
        home = keyring.Home(plane.namespace)
        after = recovery.restore(ring, backup, now, home=home, with_revoked=with_revoked, foreign=foreign)
        new = secret(plane.keyring_name, {"keyring.json": keyring_format.encode(after)})
        plane.put("secrets", (plane.secret(plane.keyring_name) or new) | {"data": new["data"]})
