"""Whatever a guest answers, it opens no gate, completes no sweep, and costs a bounded amount of memory."""

import re
import secrets
import tracemalloc
from pathlib import Path

import anyio
import pytest

from service.guest import questions
from service.keys.keyring import Phase
from service.kube.client import connect
from service.kube.resources import SECRETS
from service.workloads.attestation import CONFIG_INFO, KEY_ID_STATUS
from tests.faults.misbehaviour import OUTLASTING, REFUSED_AT_ONCE, endless_pages, streaming
from tests.faults.rig import Moment, Rig
from tests.support import eventually
from tests.support.proxy import Proxy, hang, reply
from tests.support.rotation import GENERATED
from tests.sweep.helpers import Sweeping, guest_of

MIB = 1 << 20


@pytest.fixture
async def proxy(sandbox, namespace):
    """Its upstream is the management apiserver, which an empty patch does not change."""
    await sandbox.create_namespace(namespace)
    await sandbox.client.create(SECRETS, namespace, {"metadata": {"name": "one"}})
    async with Proxy(sandbox.authority, sandbox.url, admin=True) as proxy:
        yield proxy
    await sandbox.client.delete(SECRETS, namespace, "one")
    assert "/redirected" not in {seen.path for seen in proxy.requests}


@pytest.fixture
async def guest(proxy):
    return await guest_of(proxy.authority.kubeconfig(proxy.url, token="unused"))


@pytest.fixture
def bounded_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * MIB


@pytest.mark.parametrize("name", REFUSED_AT_ONCE | OUTLASTING)
async def test_it_gives_the_gate_a_reason_and_no_evidence(proxy, guest, name, monkeypatch, bounded_memory):
    monkeypatch.setattr(questions, "TIMEOUT", 0.5 if name in OUTLASTING else 120)
    proxy.inject((REFUSED_AT_ONCE | OUTLASTING)[name], times=None)
    async with connect(guest.credentials, guest.options) as client:
        answers = [await questions.attest(client), await questions.identity_leases(client)]
    assert [type(answer) for answer in answers] == [str, str]
    assert all(len(answer) < 200 and ("within" in answer) == (name in OUTLASTING) for answer in answers)


@pytest.mark.parametrize(
    "fault",
    [
        streaming(f'{KEY_ID_STATUS}{{a="b"}} 1\n'.encode() * 100),
        streaming(f'{CONFIG_INFO}{{a="{"b" * 60_000}"}} 1\n'.encode()),
    ],
    ids=["many", "long"],
)
async def test_endless_series_are_refused_before_they_are_parsed(proxy, guest, fault, bounded_memory):
    proxy.inject(fault)
    async with connect(guest.credentials, guest.options) as client:
        assert "larger than the limit" in await questions.attest(client)


async def test_endless_pages_of_leases_are_refused(proxy, guest, bounded_memory):
    proxy.inject(endless_pages(500), times=None)
    async with connect(guest.credentials, guest.options) as client:
        assert "more of them than the limit" in await questions.identity_leases(client)


@pytest.mark.parametrize("name", [*REFUSED_AT_ONCE, "huge names"])
async def test_a_bad_list_fails_the_sweep(proxy, guest, name, bounded_memory):
    rule = proxy.inject(REFUSED_AT_ONCE.get(name) or endless_pages(2, MIB), path="/v1/secrets", times=None)
    async with Sweeping(guest, ["secrets"]) as sweeping:
        blockers = await eventually(lambda: sweeping.sweep.blockers)
        assert not sweeping.task.done()
    assert rule.hits
    assert (proxy.writes(), sweeping.rewritten) == ([], 0)
    assert all(len(blocker.message) < 200 for blocker in blockers)


@pytest.mark.parametrize("name", REFUSED_AT_ONCE | OUTLASTING)
async def test_a_bad_reply_to_a_write_is_no_proof_of_it(proxy, guest, namespace, name, bounded_memory):
    proxy.inject((REFUSED_AT_ONCE | OUTLASTING)[name], method="PATCH", path=f"/{namespace}/", times=None)
    async with Sweeping(guest, ["secrets"], timeout=0.5 if name in OUTLASTING else 30) as sweeping:
        await sweeping.blocked(f"Cannot rewrite secrets {namespace}/one")


async def test_a_list_without_end_is_read_no_faster_than_it_is_rewritten(proxy, guest, bounded_memory):
    pages = proxy.inject(endless_pages(500), method="GET", path="/v1/secrets", times=None)
    proxy.inject(reply(200, {"kind": "PartialObjectMetadata"}), method="PATCH", times=None)
    async with Sweeping(guest, ["secrets"]) as sweeping:
        await eventually(lambda: sweeping.rewritten > 600)
        assert pages.hits <= sweeping.rewritten // 500 + 3


async def test_a_guest_that_hangs_leaves_shared_slots_for_the_others(proxy, guest, sandbox):
    proxy.inject(endless_pages(500), method="GET", path="/v1/secrets", times=None)
    hanging, shared = proxy.inject(hang, method="PATCH", times=None), anyio.Semaphore(5)
    healthy = await guest_of(sandbox.kubeconfig.read_bytes())
    async with Sweeping(guest, ["secrets"], shared, timeout=600):
        await eventually(lambda: hanging.hits == 4)
        async with Sweeping(healthy, ["secrets"], shared) as sweeping:
            await sweeping.whole()
    assert (hanging.hits, sweeping.rewritten > 0) == (4, True)


def peak_rss(controller):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{controller.pid}/status").read_text())[1]) << 10


@pytest.mark.long
async def test_another_guest_rotates_meanwhile_and_the_controller_stays_small(
    sandbox, make_plane, namespace, report
):
    """Each misbehaviour lasts until the controller has met it, and the last until the other is done."""
    good = await make_plane()
    async with Rig.start(sandbox, f"bad-{secrets.token_hex(3)}", GENERATED, also_watch=[namespace]) as rig:
        before = peak_rss(rig.controller)
        rig.stop_at([(Phase.MIGRATING, Moment.SWEEPING)])
        await rig.policy.set(rotation={"trigger": "again"})
        await rig.stopped()
        rig.pods.inject(hang, times=None)
        rig.resume()
        await good.apply()
        for name, fault in (REFUSED_AT_ONCE | OUTLASTING | {"endless pages": endless_pages(500)}).items():
            rig.pods.heal()
            rule = rig.pods.inject(fault, times=None)
            rig.pods.cut()
            # A change of the kubeconfig interrupts the sweep, and has the gate ask the guest again at once.
            changed = rig.guest.kubeconfig.read_bytes() + b"\n" * len(rig.pods.requests)
            await rig.plane.put_secret("admin-kubeconfig", kubeconfig=changed)
            await eventually(lambda rule=rule: rule.hits >= 2, timeout=200)
            assert rig.phase is Phase.MIGRATING, name
        await good.assert_all_under((await good.policy.ready(completed=1, timeout=400))["activeKey"])
        assert (rig.phase, rig.completions) == (Phase.MIGRATING, 1)

        rig.reset()
        await rig.plane.assert_all_under((await rig.policy.ready(completed=2, timeout=400))["activeKey"])
        after = peak_rss(rig.controller)
        report(f"misbehaving guest: our peak RSS went from {before / MIB:.0f} to {after / MIB:.0f} MiB")
        assert after - before < 128 * MIB
        assert rig.early == []
        assert '"exception"' not in rig.controller.log()
