"""The walks' person, who does what status asks. Here they use the CLI, and give a blocker time to pass."""

from tests.chaos.world.loop import call
from tests.chaos.world.world import World
from tests.oracle.violation import Violation
from tests.walks import person
from tests.walks.steps import backups, blame
from tests.walks.world.management import secret
from tests.walks.world.manifests import NAME, RELOADED

PATIENCE_SECONDS = 20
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
            remedy = _REMEDIES.get(blocker["reason"])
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


def _look_at_the_pod(world, plane, blocker):
    """A real pod also needs the user's own config Secret, which stays mounted beside a Rollout's."""
    volumes = plane.workload["spec"]["template"]["spec"]["volumes"] if plane.workload else ()
    mounted = {each.get("secret", {}).get("secretName") for each in volumes}
    if RELOADED in mounted and not (plane.reloads or plane.secret(RELOADED)):
        with blame.meddling(world, plane):
            plane.put("secrets", secret(RELOADED, {"config.yaml": world.first_config}))
    else:
        person.REMEDIES[blocker["reason"]](world, plane, blocker)


_REMEDIES = person.REMEDIES | dict.fromkeys(("PodNotReady", "NoAPIServer"), _look_at_the_pod)


@backups.run_import.register(World)
def _run_import(world, plane, export, *, with_revoked=False, force=False):
    before, flags = plane.keyring, ["--allow-revoked"] * with_revoked + ["--force"] * force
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
