"""What each step does to real apiservers. Most are the walks' own."""

import anyio

from tests.chaos import person
from tests.chaos.world import tenant
from tests.chaos.world.loop import call
from tests.walks import steps
from tests.walks.steps import backups, blame, escrow, people
from tests.walks.steps.registry import Kind

_AS_IN_THE_WALKS = (
    *("rotate", "revoke", "pause", "change_own_key", "use_kubeconfig_of", "fail_jobs"),
    *("delete_policy", "create_policy", "recreate_policy"),
    *("scale", "restart_workload", "uninstall", "reinstall", "switch_batch_group"),
    *("revert", "undo_revert", "back_up", "restore", "restore_a_missing_secret"),
    *("delete_pod", "restart_container", "fence_ghosts", "restart_controller", "stop_controller"),
    *("rotate_kms_key", "deny_decrypt", "retire_unused_plugins", "mend_kms"),
    "change_recipients",
)
KINDS = {name: steps.KINDS[name] for name in _AS_IN_THE_WALKS}


def _instead(function):
    """Of the walks' step of that name."""
    KINDS[function.__name__] = steps.KINDS[function.__name__]._replace(take=function)
    return function


def _new(weight, sequel="", **choices):
    def draw(random):
        return {name: random.choice(options) for name, options in choices.items()}

    def register(function):
        KINDS[function.__name__] = Kind(function, weight, draw, sequel, suits=lambda setup: True)
        return function

    return register


# People.


@_instead
def edit(world, plane, path, value):
    people.edit(world, plane, path, world.words.real(value, path))


@_instead
def move_to_a_kms(world, plane, name):
    edit(world, plane, "key.kms", {"name": f"kms-{name}", "endpoint": f"unix:///{name}.sock"})


@_instead
def switch_delivery(world, plane):
    manifest = plane.manifest
    people.switch_delivery(world, plane)
    if plane.manifest is not manifest:
        plane.manifest = world.manifest(reloads=True)


@_instead
def do_what_status_asks(world, plane):
    person.Person(world).attend(patience=0)


# Backups.


@_instead
def restore_etcd(world, plane, ago):
    guest = plane.guest

    async def restore():
        async with guest.real.stopped(), guest.clients.turn:
            await guest.real.etcd.replace(f"{guest.real.etcd_prefix}/", plane.backup(ago).etcd)
            guest.clients.rolled_back()

    call(restore)
    while not guest.etcd.read():
        call(anyio.sleep, 1)
    world.kms.revive(world.kms.plugins)
    world.judge.has_harmed()
    guest.oracle.rolled_back(guest.etcd.values.values())
    guest.oracle.escrow.tampered(world.time)
    guest.oracle.excuse(world.time, values=plane.backup(ago).etcd.values())


@_new(1.5, ago=(1, 2, 4, 9, 1000))
def restore_policy(world, plane, ago):
    old = plane.backup(ago).spec
    for field in sorted({*old, *plane.spec} - {"delivery"}):
        people.edit(world, plane, field, old.get(field))


@_instead
def import_export(world, plane, ago, tenant):
    """There is one tenant."""
    if export := plane.backup(ago).keyring:
        backups.run_import(world, plane, export)


@_instead
def recover_from_a_snapshot(world, plane, ago):
    """The namespace itself stays, as the sandbox's guest needs its certificates."""
    if keys := escrow.keys_from(plane, plane.backup(ago), world.clock.now()):
        restore_etcd(world, plane, ago)
        world.refresh()
        people.delete_policy(world, plane)
        backups.restore(world, plane, ago, ring="lost", configs="lost", workload="lost", applied=False)
        escrow.begin_again(world, plane, keys)


# The sealed copy.


def _tamper(world, plane, *deed):
    tenant.attempt(plane.guest, *deed)
    plane.guest.oracle.escrow.tampered(world.time)


@_instead
def delete_the_copy(world, plane, definition):
    _tamper(world, plane, tenant.delete, definition)


@_instead
def alter_the_copy(world, plane, how, number):
    _tamper(world, plane, tenant.alter, how, number)


@_instead
def stop_serving_the_copy(world, plane):
    _tamper(world, plane, tenant.stop_serving)


@_instead
def refuse_the_copy(world, plane, by):
    """Always by admission."""
    tenant.attempt(plane.guest, tenant.refuse if by else tenant.allow)


# Pods and the controller.


def _serving_pod(plane, number):
    pods = [pod for pod in plane.listed if pod.process and pod.process.server.serving]
    return pods[number % len(pods)] if pods else None


def _ghosts_have_leases(world, plane):
    return plane.kind == "Deployment" and world.sandbox.isolated


@_new(3, number=range(3), seconds=(15, 40, 90), sequel="rotate")
def terminate_slowly(world, plane, number, seconds):
    if pod := _serving_pod(plane, number):
        pod.delete(lasting=seconds)


@_instead
def force_delete_pod(world, plane, number, node_deleted, crowd):
    """Its process runs on. One with no Lease that goes while nothing watches is a stated risk."""
    watched = plane.status.get("phase") and world.controller.alive
    if (pod := _serving_pod(plane, number)) and (watched or _ghosts_have_leases(world, plane)):
        pod.delete(force=True)


@_instead
def fail_over(world, plane):
    if not _ghosts_have_leases(world, plane):
        blame.fence(plane)
    world.start_controller()


@_instead
def break_watch(world, plane):
    call(world.sandbox.compact_etcd)
    call(world.sandbox.restart_apiserver)


# The KMS.


def _may_break(world, plane):
    """Settings that reach another key, beside a broken plugin, pass for its repair. That is a stated risk."""
    return not people.redirects(world, plane, plane.spec)


@_instead
def kill_plugin(world, plane, key):
    if _may_break(world, plane):
        world.kms.plugin_of(key).alive = False


@_instead
def point_plugin_at_another_key(world, plane, key):
    if _may_break(world, plane):
        plugin = world.kms.plugin_of(key)
        plugin.former_keys.add(plugin.key)
        plugin.key += "+"
