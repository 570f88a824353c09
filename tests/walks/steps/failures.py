"""What goes wrong with pods, the network and the controller."""

from random import Random

from tests.walks.steps import blame
from tests.walks.steps.registry import KINDS, Step, draw, step

_PODS = range(3)
_REQUESTS = range(60)
_CROWD = 130  # more pods than the controller keeps a record of


def _pod(plane, number):
    return plane.listed[number % len(plane.listed)] if plane.listed else None


@step(2, number=_PODS)
def delete_pod(world, plane, number):
    if pod := _pod(plane, number):
        pod.delete()


@step(2, number=_PODS)
def restart_container(world, plane, number):
    if pod := _pod(plane, number):
        pod.stop()


@step(2, number=_PODS, node_deleted=(False, True), crowd=(False, False, True), sequel="rotate")
def force_delete_pod(world, plane, number, node_deleted, crowd):
    """Its process runs on. With `crowd`, many other pods of the namespace go after it."""
    if not ((pod := _pod(plane, number)) and plane.policy):
        return
    world.controller.watch.catch_up()
    pod.force_delete(node_deleted=node_deleted)
    for name in (f"other-{each}" for each in range(_CROWD * crowd)):
        plane.put("pods", {"metadata": {"name": name}, "spec": {"nodeName": "node"}})
        plane.delete("pods", name)


@step()
def fence_ghosts(world, plane):
    blame.fence(plane)


@step(reachable=(False, True))
def connect_guest(world, plane, reachable):
    plane.guest.reachable = reachable


@step(0.5, failing=(True, False))
def fail_jobs(world, plane, failing):
    plane.failing_jobs = failing


@step(2)
def fail_over(world, plane):
    world.start_controller()


@step()
def restart_controller(world, plane):
    blame.fence(plane)  # a ghost that goes while nothing watches is a stated risk
    world.start_controller(has_watched=False)


@step(0.7, sequel="fail_over")
def stop_controller(world, plane):
    world.controller.kill()


@step(0.5)
def break_watch(world, plane):
    world.controller.watch.lists += 1


@step(3, after=_REQUESTS, what=("request", "reply"))
def lose(world, plane, after, what):
    world.ambush = (after, lambda: what)


def _an_interruption(random):
    names = [name for name, kind in KINDS.items() if kind.weight and name not in ("interrupt", "lose")]
    return {
        "after": random.choice(_REQUESTS),
        "by": list(draw(random, names)),
        "haste": random.choice((0, 0, 2, 6)),
    }


@step(4, _an_interruption)
def interrupt(world, plane, after, by, haste):
    """Another step, between two requests of a reconcile or a sweep. The pods may move on meanwhile."""

    def happen():
        Step(*by).take(world)
        world.stir(Random(after), haste)

    world.ambush = (after, happen)
