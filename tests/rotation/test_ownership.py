"""One guest, one owner, with no I/O."""

from dataclasses import replace
from datetime import UTC, datetime

import msgspec
import pytest

from service.api.workloads import Workload
from service.keys import keyring
from service.keys.keyring import Home, Owner
from service.rotation import ownership
from service.rotation.gate import Verdict
from service.rotation.ownership import Claim, Standing, Whereabouts

HOME, OWNER = Home("a", "1"), "a/statefulset-api/1"
NOW = datetime(2026, 1, 1, tzinfo=UTC)
UNPLACED = keyring.replace(keyring.new_keyring(Owner("EncryptionPolicy", "main"), "", NOW), swept_at=NOW)
RING = keyring.replace(UNPLACED, guest="guest", home=HOME)
AS_EVER = Whereabouts(HOME, "guest", Claim(OWNER, 1, "7"), tied=True)
SPEC = {"selector": {}, "template": {"spec": {"containers": []}}}
WORKLOAD = msgspec.convert({"kind": "StatefulSet", "metadata": {"name": "api"}, "spec": SPEC}, Workload)


def judge(ring=RING, approvals=(), gate_open=True, **found):
    return ownership.judge(
        ring, replace(AS_EVER, **found), WORKLOAD, Verdict(gate_open), frozenset(approvals), uses_canary=True
    )


@pytest.mark.parametrize(
    ("found", "reasons"),
    [
        ({"guest": "another"}, ["WrongCluster"]),
        ({"claim": Claim("b/statefulset-api/2", 2)}, ["GuestClaimed"]),
        ({"home": Home("b", "2"), "claim": Claim()}, ["KeyringMoved"]),
        ({"home": Home("a", "2")}, ["KeyringMoved"]),
        (
            {"home": Home("a", "2"), "claim": Claim("b/statefulset-api/2", 2)},
            ["KeyringMoved", "GuestClaimed"],
        ),
    ],
)
def test_one_approval_lifts_each_doubt_and_does_not_work_again(found, reasons):
    doubted = judge(**found)
    assert [each.reason for each in doubted.doubts] == reasons
    assert (doubted.guest, doubted.home, doubted.claim) == ("guest", HOME, None)

    (token,) = {each.approval for each in doubted.doubts}
    approved, now = judge(approvals=[token], **found), replace(AS_EVER, **found)
    assert (approved.doubts, approved.guest, approved.home) == ([], now.guest, now.home)
    taken_back = found | {"claim": Claim("b/statefulset-api/2", 4)}
    assert judge(approvals=[token], **taken_back).doubts


@pytest.mark.parametrize("found", [{}, {"home": Home("a")}, {"guest": ""}, {"tied": None}])
def test_a_right_that_is_missing_is_no_doubt(found):
    assert judge(**found) == Standing("guest", HOME)


def test_an_earlier_releases_keyring_learns_and_claims_its_guest_with_no_approval():
    standing = judge(UNPLACED, claim=Claim(version="7"), tied=None)
    assert standing == Standing("guest", HOME, claim=Claim(OWNER, 1, "7"))


def test_a_guest_that_nothing_ties_to_the_pods_is_neither_learnt_nor_claimed():
    unclaimed = {"ring": None, "claim": Claim()}
    assert judge(**unclaimed, tied=None, gate_open=False) == Standing("", HOME)
    for tied, can_be_approved in ((None, True), (False, False)):
        standing = judge(**unclaimed, tied=tied)
        (doubt,) = standing.doubts
        assert (doubt.reason, bool(doubt.approval)) == ("WrongCluster", can_be_approved)
        assert (standing.guest, standing.claim) == ("", None)


@pytest.mark.parametrize("unread", ["home", "guest", "claim"])
def test_a_failed_read_holds_the_gate_and_lifts_no_doubt(unread):
    assert judge(**{unread: None}).unread
    assert judge(keyring.replace(RING, doubts={"token": ""}), gate_open=False, **{unread: None}).unread
