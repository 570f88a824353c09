from unittest.mock import AsyncMock, Mock

import anyio
import msgspec
import pytest

from service.api.meta import ObjectKey, Selector
from service.api.workloads import Pod, PodStatus, PodSummary, Workload
from service.rotation import ghosts
from service.rotation.ghosts import Departures, IdentityLease
from service.watchers.informer import Change
from service.watchers.pods import PodTracker
from tests.support.clock import run_virtually


def status(phase, state=None, reason="", **fields):
    containers = [{"name": "kas", "state": {state: {}}}] if state else []
    conditions = [{"type": "Any", "status": "True", "reason": reason}]
    return {"phase": phase, "containerStatuses": containers, "conditions": conditions, **fields}


@pytest.mark.parametrize(
    ("given", "exited"),
    [
        (status("Succeeded", "terminated"), True),
        (status("Failed", "waiting", "PodFailed"), True),
        (status("Failed") | {"reason": "OutOfcpu"}, True),
        (status("Running", "terminated"), False),
        (status("Failed", "running"), False),
        (status("Failed", "terminated", "DeletionByPodGC"), False),
        (status("Failed", "waiting"), False),
        (status("Failed"), False),
    ],
)
def test_only_a_kubelets_own_report_is_an_exit(given, exited):
    assert msgspec.convert(given, PodStatus).exited is exited


def pod(name, into=Pod, **spec):
    return msgspec.convert({"metadata": {"name": name, "uid": name, "namespace": "a"}, "spec": spec}, into)


def test_a_vanished_pod_is_remembered_for_any_time_until_it_is_approved():
    workload = msgspec.convert(
        {"kind": "StatefulSet", "metadata": {"name": "kas"}, "spec": {"selector": {}}}, Workload
    )

    async def main():
        handlers, key = [], ObjectKey("a", "main")
        pods = Mock(subscribe=handlers.append, in_namespace=lambda namespace: [], is_complete=AsyncMock())
        tracker = PodTracker(pods, Mock(), lambda key: None)
        await tracker.follow(key, Selector())
        handlers[0](Change(pod("kas-0", PodSummary, nodeName="node"), None))
        await anyio.sleep(30 * 86400)
        (vanished,) = Departures.of(workload, [], tracker.watched(key), anyio.current_time()).untraceable
        tracker.dismiss("a", frozenset({vanished.uid}))
        assert tracker.watched(key).departures == []

    run_virtually(main)


def lease(hostname, renew_time=""):
    return IdentityLease(f"lease-{hostname}", hostname, renew_time=renew_time)


def test_a_lease_that_is_renewed_after_its_pod_exited_is_a_ghost_until_it_goes_quiet():
    orphans, found = (), []
    for clock, renew_time in ((0, "1"), (10, "2"), (39, "2"), (40, "2")):
        leases, orphans = ghosts.timed([lease("old", renew_time)], [], orphans, clock)
        found.append(bool(ghosts.haunted(leases, [], {}, Departures(exited=frozenset({"old"})))))
    assert found == [False, True, True, False]


@pytest.mark.parametrize(
    ("spec", "hostnames", "ghost", "leaseless"),
    [
        ({}, ["kas"], False, False),
        ({}, ["KAS.svc.cluster.local"], False, False),
        ({}, [], False, True),
        ({}, ["other"], True, True),
        ({"hostnameOverride": "other"}, ["other"], False, False),
        ({"hostNetwork": True, "nodeName": "node"}, ["kernel"], False, False),
        ({"hostNetwork": True, "nodeName": "node"}, ["kernel", "other"], True, False),
        ({"hostNetwork": True, "nodeName": "node"}, ["node", "other"], True, False),
        ({"hostNetwork": True, "nodeName": "node"}, [], False, True),
    ],
)
def test_a_pod_that_reports_no_identity_is_matched_by_hostname_or_by_count(spec, hostnames, ghost, leaseless):
    evidence = ([lease(each) for each in hostnames], [pod("kas", **spec)], {}, Departures())
    assert (bool(ghosts.haunted(*evidence)), bool(ghosts.leaseless(*evidence))) == (ghost, leaseless)
