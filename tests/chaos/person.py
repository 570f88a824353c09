"""The walks' person, who does what status asks. Here they use the CLI, and give a blocker time to pass."""

import json

from tests.chaos.world.loop import call
from tests.oracle import configs, values
from tests.oracle.violation import Violation
from tests.walks import person
from tests.walks.steps import blame, people
from tests.walks.world.manifests import NAME

PATIENCE_SECONDS = 20
_NO_KEYRING = b'{"keys": {}}'
_REFUSED = (1, 2)  # the CLI's exit codes


class Person:
    def __init__(self, world):
        self._world, self._since = world, {}

    def attend(self, *, patience=PATIENCE_SECONDS):
        """Acts on the first complaint that has stood for so long. Returns whether it did anything."""
        world, plane = self._world, self._world.plane
        current = (
            plane.policy and plane.status.get("observedGeneration") == plane.policy["metadata"]["generation"]
        )
        complaints = person.complaints(plane) if current else []
        self._since = {each["reason"]: self._since.get(each["reason"], world.time) for each in complaints}
        for blocker in complaints:
            remedy = _REMEDIES.get(blocker["reason"]) or person.REMEDIES.get(blocker["reason"])
            due = "approval" in blocker or world.time - self._since[blocker["reason"]] >= patience
            if remedy and due and self._has_effect(remedy, blocker):
                world.trace.say(f"A person sees to {blocker['reason']}: {blocker['message']}")
                plane.guest.oracle.disturbed(world.time)
                self._since = {}
                return True
        return False

    def _has_effect(self, remedy, blocker):
        world = self._world
        before = world.management.version, world.kms.is_well, len(world.kms.plugins)
        world.act(remedy, blocker)
        return before != (world.management.version, world.kms.is_well, len(world.kms.plugins))


def run_import(world, plane, export, *, with_revoked=False):
    """`keyring import`, with no --force."""
    before, flags = plane.keyring, ["--allow-revoked"] * with_revoked
    with blame.meddling(world, plane):
        world.kms.revive(world.kms.plugins)
        target = f"{plane.kind.lower()}/{NAME}"
        done = call(world.cli, "keyring", "import", target, "-f", "-", *flags, stdin=export.decode())
        world.management.refresh()
    if done.code not in (0, *_REFUSED):
        raise Violation("imports", f"`keyring import` exits with {done.code}: {done.err}")
    if done.code:
        world.trace.say(f"The import is refused: {done.err.strip()}")
    if plane.keyring != before:
        world.management.changed()


def _keys(keyring):
    return json.loads(keyring or _NO_KEYRING)["keys"]


def _import_exports(world, plane, blocker):
    """The newest first, and each that has a key which the keyring lacks."""
    for export in dict.fromkeys(filter(None, (each.keyring for each in reversed(plane.backups)))):
        if not _keys(export).keys() <= _keys(plane.keyring).keys():
            run_import(world, plane, export)


def _recover_a_config(world, plane, blocker):
    """If no export explains a pod's config, only the pod's end does."""
    before = world.management.version
    _import_exports(world, plane, blocker)
    if world.management.version == before:
        if not plane.keyring and plane.workload:
            people.reinstall(world, plane)
        for pod in (pod for pod in plane.listed if pod.name in blocker["message"]):
            pod.delete()


def _bring_keys_back(world, plane, blocker):
    """A local key that the keyring has is the controller's to put back."""
    if not world.kms.is_well:
        world.kms.mend()
        return
    servers = plane.next_servers()[:1]
    lost = (value for value in plane.guest.data() if not all(server.reads(value) for server in servers))
    for value in {(each.resource, values.label(each.data)): each for each in lost}.values():
        name = values.key_name(value.data)
        if not _holds(plane.keyring, value):
            for export in [each.keyring for each in plane.backups if _holds(each.keyring, value)][-1:]:
                run_import(world, plane, export, with_revoked=True)
        elif values.key_id(value.data):
            revoked = [each for each in plane.spec.get("revokedKeys", ()) if each != name]
            people.edit(world, plane, "revokedKeys", revoked or None)
            people.edit(world, plane, "keepKeys", sorted({*plane.spec.get("keepKeys", ()), name}))


def _holds(keyring, value):
    """Whether it has the value's key, for the value's resource."""
    entries = json.loads(keyring or _NO_KEYRING).get("resources", {})
    covering = [pattern for pattern in entries if configs.covers(pattern, value.resource)]
    entry = entries.get(min(covering, key=lambda pattern: pattern.count("*"), default=""), {})
    ids = (entry.get("write", "identity"), entry.get("target"), *entry.get("earlier", ()))
    keys = filter(None, map(_keys(keyring).get, ids))
    return any(values.is_under(value.data, key["provider"], key.get("name", "")) for key in keys)


def _unblock_the_sweep(world, plane, blocker):
    if "no longer served" in blocker["message"]:
        people.switch_batch_group(world, plane, on=True)
    else:
        _bring_keys_back(world, plane, blocker)


# Those that need an import, and one for what only a real apiserver refuses.
_REMEDIES = {
    "KeyringLost": _import_exports,
    "ConfigUnreadable": _recover_a_config,
    "UnknownConfig": _recover_a_config,
    "UnreadableData": _bring_keys_back,
    "SweepBlocked": _unblock_the_sweep,
    "DeliveryRejected": person.REMEDIES["SidecarConflict"],
}
