"""A sweep must never fill the guest's etcd."""

import asyncio
import json
import math
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from service.api.meta import bytes_in
from service.etcd.client import connect
from service.guest import pace, sweep
from service.guest.room import COMPACTION_SECONDS, DEFAULT_QUOTA, Refusal, Room
from service.keys.canary import Marking
from service.kube.errors import ApiError, TransportError
from service.kube.resources import CONFIG_MAPS
from service.operations.preflight.sweep import about_room
from service.sandbox import MountedConfig
from tests.cli.running import Cli, manifest
from tests.support import eventually, meanwhile
from tests.support.rotation import config_text, local_provider, policy_body
from tests.sweep.helpers import Sweeping, guest_of

MIB, GIB = 1 << 20, 1 << 30
QUOTA = 16 * MIB


def room(size, *, reported=0, stated=0, refusal=()):
    return Room.of(int(size), reported=reported, stated=stated, refusal=Refusal(*refusal))


@pytest.mark.parametrize(
    ("known", "quota"),
    [
        ({}, DEFAULT_QUOTA),
        ({"stated": 8 * GIB}, 8 * GIB),
        ({"stated": 8 * GIB, "reported": GIB}, GIB),
        ({"refusal": (QUOTA, 0)}, QUOTA),
        ({"refusal": (QUOTA, GIB), "stated": GIB}, QUOTA),
        ({"refusal": (QUOTA, 0), "stated": GIB}, GIB),
        ({"refusal": (QUOTA, 0), "reported": GIB}, GIB),
        ({"refusal": (-(10**400), 0)}, DEFAULT_QUOTA),
    ],
)
def test_the_quota_is_the_best_known_one(known, quota):
    assert room(MIB, **known).quota == quota


@pytest.mark.parametrize("quota", [QUOTA, 200 * MIB, 2 * GIB, 8 * GIB])
@pytest.mark.parametrize("writes", [1, 2])
def test_no_batch_can_reach_the_quota(quota, writes):
    for percent in range(1, 120):
        found = replace(room(quota * percent / 100, stated=quota), writes=writes)
        if not found.is_full:
            batch = found.batch
            growth = 2 * found.size if batch == math.inf else batch * 1.5 * MIB
            assert (batch >= 1, found.size + writes * growth <= quota) == (True, True), percent


def test_an_ordinary_guest_is_swept_in_one_batch():
    assert room(500 * MIB).batch == math.inf


def test_a_wait_for_compaction_stalls_only_once_that_is_overdue():
    crowded, full = room(0.8 * DEFAULT_QUOTA), room(3 * GIB)
    assert crowded.blocker(600).reason == "AwaitingCompaction"
    assert crowded.blocker(COMPACTION_SECONDS + 1).reason == full.blocker(0).reason == "SweepBlocked"
    assert (
        "3.0 GiB, and its quota is 2.0 GiB (etcd's default; if it is another, set" in full.blocker(0).message
    )


def test_plan_says_whether_the_sweep_fits():
    results = [about_room(room(size * GIB), may_differ=False)[0] for size in (0, 0.5, 1, 1.9)]
    assert results == ["warning", "ok", "warning", "failed"]
    assert about_room(room(1.9 * GIB), may_differ=True)[0] == "warning"


def test_sizes_are_read_as_kubernetes_reads_them():
    assert list(map(bytes_in, ["8Gi", "200M", "16777216", "", "0", "8GB"])) == [
        *(8 * GIB, 200_000_000, QUOTA),
        *[None] * 3,
    ]


async def small_etcd(make_plane, **options):
    return await make_plane(secrets=0, etcd_flags=[f"--quota-backend-bytes={QUOTA}"], **options)


async def store_in_plaintext(plane):
    """90 Secrets that take 100 kB each in etcd, however they are encoded there."""

    def stored(name):
        metadata = {"name": name, "namespace": "default", "uid": name, "annotations": {"a": "a" * 100_000}}
        body = {"apiVersion": "v1", "kind": "Secret", "type": "Opaque", "metadata": metadata}
        return f"{plane.guest.etcd_prefix}/secrets/default/{name}", json.dumps(body).encode()

    await plane.guest.etcd.put_all(stored(f"large-{number:02}") for number in range(90))


@asynccontextmanager
async def taking_writes(plane):
    outcomes = []

    async def write():
        for server in plane.guest.servers():
            with suppress(TransportError):  # it is being replaced
                try:
                    await server.client.create(CONFIG_MAPS, "default", {"metadata": {"generateName": "w-"}})
                    outcomes.append(None)
                except ApiError as error:
                    outcomes.append(error.out_of_space and error)

    async with meanwhile(write, 0.3):
        yield
    assert (None in outcomes, list(filter(None, outcomes))) == (True, [])
    assert await plane.guest.etcd.ctl("alarm", "list") == ""


@pytest.mark.long
async def test_a_guest_over_half_its_quota_is_swept_between_compactions_and_always_takes_writes(
    sandbox, make_plane, start_controller, report
):
    plane = await small_etcd(make_plane, extra_args=["--etcd-compaction-interval=5s"])
    await store_in_plaintext(plane)
    datastore = {"endpoints": [plane.guest.etcd.url]}
    text = manifest(policy_body(datastore=datastore), plane.namespace)
    said = " ".join((await Cli(sandbox.kubeconfig)("plan", "-f", "-", stdin=text)).out.split())
    assert "The sweep needs up to" in said
    assert "its quota is 16 MiB (as etcd reports). Past 12 MiB it goes in batches" in said

    await start_controller()
    async with taking_writes(plane):
        await plane.apply(datastore=datastore)
        status = await plane.policy.ready(completed=1, timeout=500)
    await plane.assert_all_under(status["activeKey"])
    size, _ = await pace.measure(plane.guest.servers()[0].client, None)
    report(f"90 Secrets of 100 kB under a quota of 16 MiB: etcd's file ended at {size / MIB:.1f} MiB")


@pytest.mark.long
async def test_a_quota_that_nobody_stated_is_run_into_only_once(make_plane, monkeypatch):
    monkeypatch.setattr(sweep, "MAX_BACKOFF", 1)
    config = MountedConfig(config_text(local_provider("aescbc", "new", b"n" * 32), {"identity": {}}))
    plane = await small_etcd(make_plane, config=config, extra_args=["--etcd-compaction-interval=24h"])
    etcd, guest = plane.guest.etcd, await guest_of(plane.guest.kubeconfig.read_bytes())

    def sweeping(token, **changes):
        return Sweeping(replace(guest, **changes), ["secrets"], marking=Marking(token, frozenset(), (), ()))

    async def defragment():
        await etcd.compact(write=False)
        await etcd.ctl("defrag", "--command-timeout=120s", "--dial-timeout=60s")

    async def finish(running):
        """Compacts as an apiserver does, but only for a sweep that waits. Returns how often."""
        compactions = 0
        while not running.task.done():
            assert not any("could fill it" in each.message for each in running.sweep.blockers)
            if any(each.reason == "AwaitingCompaction" for each in running.sweep.blockers):
                async with connect(etcd.access) as client:
                    revision = (await client.call("Range", key=b"/")).header.revision
                    await etcd.put("compact_rev_key", str(revision).encode())
                    await client.call("Compact", revision=revision, physical=True)
                await eventually(lambda: not running.sweep.blockers, timeout=120)
                compactions += 1
            await asyncio.sleep(0.1)
        await running.whole()
        assert await plane.stored_under() == {"aescbc:new": 90}
        return compactions

    await store_in_plaintext(plane)
    async with sweeping("stated", etcd_quota=10 * MIB) as running:
        await running.blocked("10 MiB (by spec.apiServer.etcdQuota), so a sweep could fill it")
        assert running.rewritten == 0

    async with sweeping("first") as running:
        await running.blocked("database space exceeded")
        await defragment()
        await etcd.ctl("alarm", "disarm", "--command-timeout=120s", "--dial-timeout=60s")
        async with taking_writes(plane):
            await finish(running)

    await etcd.replace(f"{plane.guest.etcd_prefix}/secrets/", {})
    await defragment()
    await store_in_plaintext(plane)
    async with taking_writes(plane), sweeping("next") as running:  # it knows of the refusal from the mark
        assert await finish(running) >= 2
