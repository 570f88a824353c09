"""Who gets a worker first, and how often a guest that does not answer is asked."""

from service.api.meta import ObjectKey
from service.rotation.work import Urgency
from service.runtime.queue import Priority, WorkQueue
from tests.walks.scenario import GENERATED, READ_ONLY
from tests.walks.world.controller import MANAGEMENT


def recording(it, monkeypatch):
    """The next run of each reconcile."""
    runs, tell = [], it.world.tell

    def noted(namespace, decision):
        runs.append(decision.requeue)
        tell(namespace, decision)

    monkeypatch.setattr(it.world, "tell", noted)
    return runs


def test_work_under_way_outranks_an_idle_check(start, monkeypatch):
    it = start(GENERATED)
    runs = recording(it, monkeypatch)
    it.await_a_check()
    assert runs[-1].urgency is Urgency.IDLE
    it.rotate().until(READ_ONLY).tick(frozen=True)
    assert (runs[-1].urgency, runs[-1].after) == (Urgency.NORMAL, 3)
    it.finish().revert().tick(2, frozen=True)
    assert runs[-1].urgency is Urgency.URGENT
    it.finish().edit(window={"schedule": "0 2 * * 6", "duration": "4h"}, trigger="later").settle()
    assert (it.reasons, runs[-1].urgency) == (["OutsideWindow"], Urgency.IDLE)


def test_a_silent_guest_goes_last_and_ever_less_often_until_it_answers(start, monkeypatch):
    it = start(GENERATED)
    runs, relay = recording(it, monkeypatch), it.relay
    monkeypatch.setattr(
        it, "relay", lambda server, *rest: relay(server, *rest) if server == MANAGEMENT else None
    )
    it.rotate().tick(120)
    assert runs[-1].urgency is Urgency.SILENT
    assert runs[-1].after > 100
    monkeypatch.setattr(it, "relay", relay)
    it.finish()
    assert runs[-1].urgency is Urgency.IDLE


def test_the_workers_that_are_kept_from_routine_work_serve_work_under_way():
    queue = WorkQueue()
    for number in range(300):
        queue.add(ObjectKey("silent", str(number)), 0, Priority.LAST)
    queue.add(ObjectKey("healthy", "idle"), 1, Priority.ROUTINE)
    queue.add(ObjectKey("healthy", "rotating"), 2, Priority.UNDER_WAY)
    assert queue.take(3, routine=False)[0].name == "rotating"
    assert queue.take(3, routine=False) is None
    assert queue.take(3)[0].name == "idle"
