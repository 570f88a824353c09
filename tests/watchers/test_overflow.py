"""The records of pods are bounded. One that has overflowed must say so."""

import signal
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest

from service.api.meta import ObjectKey, Selector
from service.api.workloads import PodSummary, Workload
from service.kube.resources import PODS
from service.rotation.ghosts import Departures
from service.rotation.sweep import Basis, Sweep
from service.watchers.informer import Change
from service.watchers.pods import PodTracker
from service.workloads.replicas import Replicas
from tests.rotation_e2e.test_ghosts import held_before_promotion, only_approval_lets_it_go_on

MANY = 140
MAIN, OTHER = ObjectKey("a", "main"), ObjectKey("a", "other")


@pytest.mark.long
async def test_a_ghost_is_not_forgotten_among_many_pods_that_vanish_with_it(make_plane, start_controller):
    plane, controller = await held_before_promotion(make_plane, start_controller, kind="StatefulSet")
    spec = {"nodeName": "elsewhere", "containers": [{"name": "job", "image": "job"}]}
    names = [f"job-{number}" for number in range(MANY)]
    for name in names:
        await plane.client.create(PODS, plane.namespace, {"metadata": {"name": name}, "spec": spec})
    (ghost,) = plane.guest.servers()
    ghost.pod.hold()
    controller.signal(signal.SIGSTOP)
    try:
        for name in (ghost.pod_name, *names):
            await plane.client.delete(PODS, plane.namespace, name, grace_seconds=0)
    finally:
        controller.signal(signal.SIGCONT)
    await plane.guest.settled(terminating=True)
    await plane.policy.set(rotation={})
    await only_approval_lets_it_go_on(plane, controller, ghost)


class Namespace:
    def __init__(self):
        handlers = []
        pods = Mock(subscribe=handlers.append, in_namespace=lambda _: [], is_complete=AsyncMock(), lists=1)
        self.tracker = PodTracker(pods, Mock(), lambda key: None)
        (self.handle,) = handlers

    async def follow(self, key=MAIN):
        await self.tracker.follow(key, Selector({"app": key.name}))

    def come_and_vanish(self, app, numbers, **spec):
        for name in (f"{app}-{number}" for number in numbers):
            metadata = {"name": name, "uid": name, "namespace": "a", "labels": {"app": app}}
            pod = msgspec.convert({"metadata": metadata, "spec": {"nodeName": "node"} | spec}, PodSummary)
            self.handle(Change(None, pod))
            self.handle(Change(pod, None))

    def to_approve(self, key=MAIN, kind="StatefulSet"):
        body = {"kind": kind, "metadata": {"name": "kas"}, "spec": {"selector": {}}}
        departures = Departures.of(msgspec.convert(body, Workload), [], self.tracker.watched(key), 0)
        return frozenset(pod.uid for pod in departures.untraceable)


async def test_other_pods_neither_displace_the_apiservers_nor_need_approval():
    it = Namespace()
    await it.follow()
    it.come_and_vanish("main", [0])
    it.come_and_vanish("job", range(MANY))
    assert it.to_approve() == {"main-0"}


async def test_a_standby_that_dropped_a_pod_asks_each_policy_for_approval_once():
    it = Namespace()
    it.come_and_vanish("main", [0])
    it.come_and_vanish("job", range(MANY))
    for key in (MAIN, OTHER):
        await it.follow(key)
    assert len(it.to_approve()) == 1
    assert not it.to_approve(kind="Deployment"), "its Lease would show a ghost"

    it.tracker.dismiss("a", it.to_approve())
    it.come_and_vanish("job", range(MANY, 2 * MANY))
    await it.follow()
    assert (len(it.to_approve()), len(it.to_approve(OTHER))) == (0, 1)


async def test_approving_every_pod_on_record_does_not_approve_those_that_were_dropped():
    it = Namespace()
    await it.follow()
    it.come_and_vanish("main", [0], hostNetwork=True)
    it.come_and_vanish("main", range(1, 10 * MANY))
    assert len(it.to_approve()) < MANY
    it.tracker.dismiss("a", frozenset(f"main-{number}" for number in range(10 * MANY)))
    assert len(it.to_approve(kind="Deployment")) == 1


async def test_a_sweep_is_void_once_an_arrival_that_it_had_not_checked_is_dropped():
    it = Namespace()
    await it.follow()

    def replicas():
        return Replicas(Mock(), {}, [], it.tracker.watched(MAIN))

    def why_void(sweep):
        checked = {f"main-{number}" for number in range(1, 2 * MANY)}
        return sweep.proving(replicas(), checked).why_void(basis, replicas(), (), None, 0)

    basis = Basis(("", ""), 1, ())
    sweep = Sweep.begin(basis, replicas(), 0, "")
    it.come_and_vanish("main", range(MANY))
    assert why_void(sweep)

    sweep = Sweep.begin(basis, replicas(), 0, "")
    it.come_and_vanish("main", [MANY])
    assert not why_void(sweep)
