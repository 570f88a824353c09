"""What happens to a KMS behind its name."""

from tests.oracle import configs
from tests.walks.steps import people
from tests.walks.steps.registry import has_a_kms, step

_KEYS = ("a", "a", "b", "c")


def _may_break(world, plane):
    """Settings that reach another key, beside a broken plugin, pass for its repair. That is a stated risk."""
    return not people.redirects(world, plane, plane.spec)


@step(3, key=_KEYS, fails=(None, None, "Encrypt", "Decrypt"), suits=has_a_kms)
def rotate_kms_key(world, plane, key, fails):
    kms, version = world.kms, world.kms.rotate(key)
    if fails == "Encrypt" and _may_break(world, plane):
        kms.cannot_encrypt.add(version)
    elif fails == "Decrypt" and _may_break(world, plane):
        kms.cannot_decrypt.add(version)
        kms.untried.add(version)


@step(key=_KEYS, suits=has_a_kms)
def deny_decrypt(world, plane, key):
    kms = world.kms
    if _may_break(world, plane):
        versions = {(key, number + 1) for number in range(kms.versions.get(key, 1))}
        kms.untried |= versions - kms.cannot_decrypt - kms.used
        kms.cannot_decrypt |= versions


@step(1.5, key=_KEYS, sequel="mend_kms", suits=has_a_kms)
def kill_plugin(world, plane, key):
    if _may_break(world, plane):
        world.kms.plugins[f"unix:///{key}.sock"].alive = False


@step(2, sequel="restore", suits=has_a_kms)
def retire_unused_plugins(world, plane):
    """Those of keys that have been rotated away from, and that no config has any more."""
    at_rest = all(each.is_ready and b'"imported":' not in (each.keyring or b"") for each in world.tenants)
    if at_rest and len(world.planes) == len(world.guests):
        used = {socket for sockets in plane.guest.sockets.values() for socket in sockets}
        for socket in used.difference(
            *(people.needed_sockets(world, each, running=True) for each in world.tenants)
        ):
            world.kms.plugins[socket].alive, world.kms.plugins[socket].retired = False, True


@step(0.5, key=_KEYS, suits=has_a_kms)
def point_plugin_at_another_key(world, plane, key):
    wanted = plane.spec["key"].get("kms", {})
    # Other settings that are still on their way would then reach another key than the plugin does.
    moves = any(
        each.name == wanted.get("name") and each.endpoint != wanted.get("endpoint")
        for each in configs.every_provider(plane.delivered)
    )
    if _may_break(world, plane) and not moves:
        plugin = world.kms.plugins[f"unix:///{key}.sock"]
        plugin.former_keys.add(plugin.key)
        plugin.key += "+"


@step(2, suits=has_a_kms)
def mend_kms(world, plane):
    world.kms.mend()
