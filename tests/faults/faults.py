"""The faults. Each finds the controller stopped in a phase, and returns a check that it struck there.

The sleeps are how long a fault lasts. No outcome depends on them.
"""

import asyncio
import os
from contextlib import suppress

import pytest

from service.etcd.values import EtcdError
from service.keys.keyring import Phase
from service.kube.errors import ApiError
from service.kube.resources import SECRETS
from tests.support import eventually
from tests.support.proxy import cut, lose_reply, reply

QUOTA = 16 << 20
_KEYRING = "/secrets/planekeeper-keyring"
_OUTAGE_SECONDS = 2


async def kill_controller(rig):
    victim = rig.controller
    assert victim.running
    await victim.kill()
    rig.management.cut()
    rig.pods.cut()
    await rig.start_controller()
    return lambda: not victim.running


async def kill_apiserver(rig):
    """One of them; where there are two replicas, the other goes on serving."""
    server = (await eventually(rig.guest.servers))[0]
    server.pod.kill(stay_down=True)
    await _outage(rig, [server.process], [server.pod])
    return lambda: not server.process.running


async def kill_kms_plugins(rig):
    pods = [server.pod for server in await eventually(rig.guest.servers)]
    plugins = [c.process for pod in pods for c in pod.containers if c is not pod.apiserver and c.process]
    for pod in pods:
        pod.kill_kms(stay_down=True)
    await _outage(rig, plugins, pods)
    return lambda: plugins and not any(plugin.running for plugin in plugins)


async def _outage(rig, processes, pods):
    for process in processes:
        await process.wait()
    rig.resume()
    await asyncio.sleep(_OUTAGE_SECONDS)
    for pod in pods:
        pod.revive()


async def scale_to_zero_and_up(rig):
    """A phase that was stored and not yet delivered is taken back, so the blocker may be the last one's."""
    replicas = (await rig.guest.workload())["spec"]["replicas"]
    await rig.guest.scale(0)
    await eventually(lambda: not rig.guest.pods())
    rig.resume()
    blocker = await rig.policy.blocked("ScaledToZero")
    await rig.guest.scale(replicas)
    return lambda: blocker


async def fill_etcd(rig):
    etcd, phase = rig.guest.etcd, rig.phase
    with suppress(EtcdError):
        for number in range(2 * QUOTA >> 19):
            await etcd.put(f"/filler/{number}", os.urandom(1 << 19))
    server = (await eventually(rig.guest.servers))[0]
    with pytest.raises(ApiError, match="database space exceeded") as refusal:
        await server.client.create(SECRETS, "default", {"metadata": {"name": "one-too-many"}})
    rig.resume()
    if phase is Phase.MIGRATING:
        await rig.policy.blocked("SweepBlocked", "database space exceeded", phase=phase)
    else:
        await asyncio.sleep(2 * _OUTAGE_SECONDS)
    await etcd.replace("/filler/", {})
    await etcd.compact(write=False)
    await etcd.ctl("defrag", "--command-timeout=120s", "--dial-timeout=60s")
    await etcd.ctl("alarm", "disarm", "--command-timeout=120s", "--dial-timeout=60s")
    return lambda: refusal.value


async def compact_between_pages(rig):
    """Outside the sweep, the list that has pages is that of the identity Leases."""
    link, before = rig.pods, rig.pods.expired

    async def compact(proxy, request):
        link.page_sizes.pop("leases")
        await rig.guest.etcd.compact()
        return await proxy._relay(request, b"")

    link.page_sizes["leases"] = 1
    rule = link.inject(compact, path="continue=")
    await rig.sandbox.compact_etcd()
    return lambda: rule.hits and link.expired > before


async def cut_management(rig):
    link = rig.management
    rules = [link.inject(cut, method="PATCH", path=_KEYRING), link.inject(cut, times=6)]
    link.cut()
    return _all_hit(rules)


async def cut_guest(rig):
    rules = [rig.pods.inject(cut, method="GET", times=4)]
    if rig.phase is Phase.MIGRATING:
        rules.append(rig.pods.inject(cut, method="PATCH", times=20))
    rig.pods.cut()
    return _all_hit(rules)


async def stall_management(rig):
    return await _stall(rig, rig.management)


async def stall_guest(rig):
    return await _stall(rig, rig.pods)


async def _stall(rig, link):
    """Until the controller gives up on a request."""
    before, phase = link.abandoned, rig.phase
    link.stall()
    rig.resume()
    await eventually(lambda: link.abandoned > before, timeout=300)
    in_phase = rig.phase is phase
    link.heal()
    return lambda: in_phase


def _answers(fault, times):
    """On both links: to the writes that matter most, to the reads that open the gate, and to the sweep."""

    async def inject(rig):
        rules = [rig.management.inject(fault, method="PATCH", path=_KEYRING, times=times)]
        if rig.phase is Phase.MIGRATING:
            # One pass uses up those of the objects. Each of the others costs a pass, and a longer back-off.
            rules.append(rig.pods.inject(fault, method="PATCH", path="/secrets/", times=10))
            rules.append(rig.pods.inject(fault, method="PATCH", path="/leases/"))
            rules.append(rig.pods.inject(fault, method="GET", path=r"/secrets\?", times=times))
        elif not rig.delivered:
            rules.append(rig.management.inject(fault, method="PATCH", path="/deployments/", times=times))
        rules.append(rig.management.inject(fault, method="GET", path=r"/pods\?(?!.*watch)", times=times))
        rules.append(rig.pods.inject(fault, path="/metrics"))
        rules.append(rig.pods.inject(fault, path="/leases", times=times))
        return _all_hit(rules)

    return inject


def _all_hit(rules):
    return lambda: all(rule.hits for rule in rules)


async def _any_5xx(proxy, request):
    return await reply((500, 502, 503, 504)[len(proxy.requests) % 4])(proxy, request)


answer_409 = _answers(reply(409), times=1)
answer_410 = _answers(reply(410), times=1)
answer_429 = _answers(reply(429, Retry_After="0"), times=7)  # more than the client retries by itself
answer_5xx = _answers(_any_5xx, times=2)
lose_replies = _answers(lose_reply, times=2)  # a broken GET is sent once more by the HTTP library
