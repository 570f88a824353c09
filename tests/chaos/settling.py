"""When faults stop, and a person does what status asks, a policy gets Ready and nothing more is written."""

from tests.chaos.person import Person
from tests.chaos.world import tenant
from tests.chaos.world.clients import BUSY
from tests.chaos.world.controller import CHECK_SECONDS
from tests.chaos.world.loop import call
from tests.oracle import claims, sealed
from tests.oracle.observation import is_a_test
from tests.oracle.violation import Violation
from tests.walks import person, settling
from tests.walks.steps import blame, people
from tests.walks.world.etcd import CRON_JOBS
from tests.walks.world.management import JOBS

PATIENCE_SECONDS = 1800  # in Reload, each config takes a minute, and a repair and a trial take many
_QUIET_SECONDS = 4 * CHECK_SECONDS
_BUSY = {(str(resource), f"default/{name}") for resource, name in BUSY}


def settle(world):
    plane, attendant = world.plane, Person(world)
    world.act(_stop_the_faults)
    deadline, quiet_since, written, moving = world.time + PATIENCE_SECONDS, world.time, {}, []
    while True:
        world.tick()
        if plane.guest.refuses_the_copy:  # that may have to wait for an apiserver
            tenant.attempt(plane.guest, tenant.allow)
        before, written = written, _written(plane)
        changed = sorted({name for name, _ in before.items() ^ written.items()})
        if attendant.attend() or changed or not _is_done(plane):
            quiet_since, moving = world.time, changed or moving
        unreadable = None
        if world.time - quiet_since > _QUIET_SECONDS and not (unreadable := _read_everything(plane)):
            break
        if world.time > deadline:
            raise Violation(*_why_not(plane, moving, unreadable))
    claims.check_the_key(plane.spec["key"], plane.status)
    world.controller.check_its_rights()
    world.look()
    plane.damaged, plane.before_a_revert = False, None
    world.judge.at_rest()
    world.look()


def _stop_the_faults(world, plane):
    world.kms.mend()
    plane.guest.oracle.disturbed(world.time)
    blame.fence(plane)
    people.create_policy(world, plane)
    if plane.guest.out_of_sight:  # no status will ask for it
        people.switch_batch_group(world, plane, on=True)
        blame.bring_into_sight(world, plane)
        world.judge.has_harmed()
    if plane.workload and not plane.replicas:
        people.scale(world, plane, world.setup.replicas)
    if plane.spec.get("paused"):
        people.pause(world, plane, False)
    for field in {"every", "window"} & plane.spec.get("rotation", {}).keys():
        people.edit(world, plane, f"rotation.{field}", None)
    if not world.controller.alive:
        world.start_controller()


def _is_done(plane):
    return bool(plane.pods) and settling.is_done(plane)


def _written(plane):
    """The version of all that the controller may write, but for status, Events and its test objects."""
    found = {f"Secret {name}": each["metadata"]["resourceVersion"] for name, each in plane.secrets.items()}
    found |= {f"Job {name}": 0 for name in plane.management.all(JOBS, plane.namespace)}
    found |= {f"pod {pod.name}": pod.real.uid for pod in plane.pods}
    found["the workload"] = plane.workload and plane.workload["metadata"]["generation"]
    for key, value in plane.guest.etcd.values.items():
        a_test = (
            is_a_test(value.resource) and value.resource != sealed.RESOURCE
        ) or "planekeeper-canary" in value.name
        the_apiservers_own = value.name.startswith("kube-system/apiserver-") or value.resource == "events"
        if not (a_test or the_apiservers_own or key in _BUSY):
            found[f"{value.resource} {value.name} in the guest"] = value.revision
    return found


def _read_everything(plane):
    served = all(pod.process.serves(CRON_JOBS) for pod in plane.pods if pod.process)
    return call(plane.guest.clients.unreadable, () if served else (CRON_JOBS,))


def _why_not(plane, moving, unreadable):
    if unreadable:
        return "readable", f"it is Ready and at rest, and {unreadable}"
    if not _is_done(plane):
        blockers = [f"{each['reason']}: {each['message']}" for each in person.complaints(plane)]
        return "converges", f"it is still in {plane.status.get('phase')}, with {blockers}"
    return "comes to rest", f"it is Ready, and has not been still for long; it last wrote {moving[:5]}"
