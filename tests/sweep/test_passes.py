"""A blocked sweep goes through everything again and again. Here in virtual time, against no guest."""

from contextlib import nullcontext
from types import SimpleNamespace

import anyio
import pytest

from service.api.meta import ObjectKey
from service.guest import admission, listing, pace, sweep
from service.guest.access import Guest
from service.guest.rewriter import Rewriter
from service.kube.discovery import Discovered
from service.kube.resources import SECRETS
from tests.support.clock import run_virtually
from tests.sweep.helpers import Sweeping

MIB = 1 << 20
QUOTA, OBJECTS = 2048 * MIB, 500


@pytest.fixture
def etcd(monkeypatch):
    """It is never compacted, a webhook stamps each Secret of 1 MiB, and a CRD that serves nothing blocks."""
    etcd = SimpleNamespace(size=OBJECTS * MIB, tells=True)

    def giving(value):
        async def give(*_):
            return value

        return give

    async def measure(*_):
        return etcd.size * etcd.tells, 0

    async def names(*_):
        for number in range(OBJECTS):
            yield ObjectKey("default", f"s-{number:03}")

    async def rewrite(self, resource, key, **_):
        etcd.size += MIB
        self.changes.add(resource, key)

    monkeypatch.setattr(sweep, "connect", lambda *_: nullcontext(SimpleNamespace(at=lambda _: None)))
    monkeypatch.setattr(sweep, "covered", giving(Discovered([SECRETS], ["gadgets.example.com"], set())))
    monkeypatch.setattr(admission, "mutators", giving([]))
    monkeypatch.setattr(listing, "names", names)
    monkeypatch.setattr(Rewriter, "rewrite", rewrite)
    monkeypatch.setattr(pace, "measure", measure)
    monkeypatch.setattr(pace, "_revision", giving(7))
    return etcd


def swept_for_ten_minutes(**plan):
    async def main():
        guest = Guest(SimpleNamespace(server="https://guest"), None, 6443, "", b"")
        async with Sweeping(guest, ["secrets"], **plan) as running:
            await anyio.sleep(600)
            return running, running.sweep.blockers

    return run_virtually(main)


def test_passes_that_each_store_every_object_again_do_not_fill_etcd(etcd):
    running, blockers = swept_for_ten_minutes()
    assert (running.rewritten > 2 * OBJECTS, etcd.size < 0.9 * QUOTA) == (True, True)
    assert blockers[0].reason == "AwaitingCompaction"


def test_an_object_that_admission_changes_in_every_pass_counts_once(etcd):
    running, _ = swept_for_ten_minutes()
    assert [each.message.split()[:3] for each in running.notices] == [["Admission", "changed", str(OBJECTS)]]


def test_a_guest_that_told_the_gate_its_size_is_not_swept_blind_after_the_delay(etcd):
    etcd.tells = False  # as when etcd is too busy to answer the apiserver's scrape
    running, blockers = swept_for_ten_minutes(delay=60, etcd_size=etcd.size)
    assert (running.rewritten, "no longer give the size" in blockers[0].message) == (0, True)
