"""What people do to a HostedControlPlane, and could not do to a policy."""

from datetime import timedelta

from tests.walks.steps import blame, people
from tests.walks.steps.registry import is_hosted, step
from tests.walks.world.hosted import KEYS


def _set(plane, **extras):
    if plane.is_hosted:
        plane.extras |= extras
        plane.apply_policy(plane.spec)


@step(2, active=tuple(KEYS), backup=(None, None, "key-0", *KEYS), suits=is_hosted)
def change_hosted_keys(world, plane, active, backup):
    if plane.is_hosted and plane.policy:
        plane.extras["backupKey"] = backup
        world.kms.revive([f"unix:///{backup}.sock"])
        people.edit(world, plane, "key", KEYS[active])


@step(0.3, minutes=(1, 5), suits=is_hosted)
def pause_until(world, plane, minutes):
    until = world.clock.now() + timedelta(minutes=minutes)
    _set(plane, pausedUntil=until.strftime("%Y-%m-%dT%H:%M:%SZ"))


@step(0.3, sequel="manage_hosted", suits=is_hosted)
def stop_managing_hosted(world, plane):
    if plane.is_hosted:
        blame.fence(plane)  # a ghost that goes while nothing watches is a stated risk
        _set(plane, mode="")


@step(0.1, suits=is_hosted)
def manage_hosted(world, plane):
    _set(plane, mode="manage")
