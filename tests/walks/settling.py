"""When faults stop, and a person does what status asks, a policy gets Ready and nothing more is written."""

from tests.oracle import claims
from tests.oracle.hypershift import is_hosted
from tests.oracle.violation import Violation
from tests.walks import person
from tests.walks.steps import blame, hosted, nodes, people
from tests.walks.world.world import CLAIM_SECONDS, TICK_SECONDS

_PATIENCE_SECONDS = 3600  # a window may be half an hour away
_NEXT_WINDOW_SECONDS = 1800  # for work that is asked for once the first has closed
_HASTE = 20


async def settle(world, random):
    _stop_the_faults(world)
    deadline, quiet_since = world.time + _PATIENCE_SECONDS, world.time
    windows, waiting = 0, False
    while world.time - quiet_since <= CLAIM_SECONDS + TICK_SECONDS:
        if world.time > deadline + _NEXT_WINDOW_SECONDS * (windows > 1):
            raise Violation(*_why_not(world))
        _clear_writes(world)
        await world.tick(random, haste=_HASTE)
        for plane in (each for each in world.tenants if not each.policy):  # a release has ended
            people.create_policy(world, plane)
        waited, waiting = waiting, any(map(_awaits_a_window, world.tenants))
        windows += waiting and not waited
        attended = [person.attend(world, plane) for plane in world.tenants]
        if _writes(world) or any(attended) or not all(map(is_done, world.tenants)):
            quiet_since = world.time
    for plane in world.tenants:
        plane.damaged, plane.before_a_revert, plane.guest.safeguarded = False, None, True
        plane.needs_attestation = False
        plane.apply_policy(plane.spec)
        plane.guest.oracle.excuse_nothing()
    world.judge()


def is_done(plane):
    if plane.guest.oracle.escrow.is_in_force and not claims.is_true(plane.policy, "Escrowed"):
        return False
    unasked = plane.spec["apiServer"].get("attestation") == "Disabled"
    unasked = unasked or is_hosted(plane.policy)  # it has no Verified
    runs = all(pod.ready for pod in plane.pods)
    return plane.is_ready and runs and (unasked or claims.is_true(plane.policy, "Verified"))


def _awaits_a_window(plane):
    return any(each["reason"] == "OutsideWindow" for each in plane.status.get("blockers", ()))


def _stop_the_faults(world):
    world.ambush = None
    world.kms.mend()
    if not world.controller.alive:
        world.start_controller()
    for plane in world.tenants:
        plane.guest.reachable, plane.guest.refuses_the_copy = True, ""
        plane.guest.oracle.disturbed(world.time)
        blame.fence(plane)
        nodes.start_agents(plane)
        people.delete_clone(world, plane)
        hosted.manage_hosted(world, plane)
        people.create_policy(world, plane)
        if plane.guest.out_of_sight:  # no status will ask for it
            people.switch_batch_group(world, plane, on=True)
            blame.bring_into_sight(world, plane)
        if plane.workload and not plane.workload["spec"]["replicas"]:
            people.scale(world, plane, 1)
        if plane.spec.get("paused"):
            people.pause(world, plane, False)
        if "every" in plane.spec.get("rotation", {}):
            people.edit(world, plane, "rotation.every", None)


def _writes(world):
    return [*world.management.writes, *(each for guest in world.guests.values() for each in guest.writes)]


def _clear_writes(world):
    for each in (world.management, *world.guests.values()):
        each.writes.clear()


def _why_not(world):
    for plane in (plane for plane in world.tenants if not is_done(plane)):
        blockers = [f"{each['reason']}: {each['message']}" for each in person.complaints(plane)]
        return "converges", f"{plane.namespace} is still in {plane.status.get('phase')}, with {blockers}"
    return "comes to rest", f"it is Ready, and has not been still for long; it last wrote {_writes(world)}"
