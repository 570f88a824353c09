"""A guest that cannot be checked shows in a metric, in `report` and in the log."""

from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from service import documents
from service.api.blockers import Blocker, Reason
from service.api.policy import EncryptionPolicy
from service.keys.keyring import Owner, Phase, new_keyring
from service.kube.resources import ENCRYPTION_POLICIES
from service.reconcilers.encryption.report import Reporter
from service.reconcilers.encryptionpolicy.status import last_check
from service.rotation.facts import OwnerRequest
from service.rotation.status import Notice, Status, Verification
from tests.cli.conftest import dead_port  # noqa: F401
from tests.support import canary, eventually
from tests.support.rotation import policy_body

METRIC = "planekeeper_unverifiable"
NOW = datetime(2026, 1, 1, tzinfo=UTC)
IDLE = new_keyring(Owner("EncryptionPolicy", "main"), "", NOW)
ROTATING = IDLE.entering(Phase.READ_ONLY_DEPLOY, NOW)


def unknown(reason, ring=IDLE, blockers=()):
    return Status(ring, blockers=blockers, verification=Verification(None, reason, "so", NOW))


def subject(*conditions, paused=False):
    policy = documents.convert(policy_body() | {"status": {"conditions": conditions}}, EncryptionPolicy)
    return SimpleNamespace(
        object=policy, request=OwnerRequest(paused=paused, verification=last_check(policy.status))
    )


def metric_after(statuses, subject):
    manager = Mock()
    reporter = Reporter(manager, ENCRYPTION_POLICIES, Mock())
    for status in statuses:
        reporter.report(subject, status)
    (sample,) = (each for each in manager.object_metrics.set.call_args[0][2] if each.family.name == METRIC)
    return sample.value


@pytest.mark.parametrize(
    ("statuses", "value"),
    [
        ([Status(IDLE)], 0),  # the first check may be a whole interval away
        ([unknown("NotChecked")], 0),
        ([unknown("AttestationDisabled")], 0),
        ([unknown("ScaledToZero")], 0),
        ([unknown("AttestationFailed")], 1),
        ([unknown("AttestationFailed"), unknown("NotChecked")], 1),  # a pod that restarts is no recovery
        ([unknown("AttestationFailed"), unknown("NotChecked", ROTATING)], 0),
        ([unknown("NotChecked", ROTATING, [Blocker(Reason.GUEST_UNREACHABLE, "so")])], 1),
        (
            [unknown("GuestUnreachable"), Status(IDLE, verification=Verification(True, "Verified", "", NOW))],
            0,
        ),
    ],
)
def test_a_guest_is_unverifiable_unless_its_check_is_yet_to_come_or_is_not_wanted(statuses, value):
    assert metric_after(statuses, subject()) == value


def test_a_new_leader_goes_by_the_status_until_its_first_check():
    verified = {"type": "Verified", "status": "Unknown", "reason": "GuestUnreachable", "message": "so"}
    assert metric_after([Status(IDLE)], subject(verified)) == 1


def test_a_paused_policy_gets_warnings_and_no_other_event():
    manager, notices = Mock(), [Notice("Paused", "so"), Notice("GuestUnreachable", "so", warning=True)]
    Reporter(manager, ENCRYPTION_POLICIES, Mock()).announce(subject(paused=True), notices)
    assert (manager.events.normal.call_count, manager.events.warning.call_count) == (0, 1)


@pytest.mark.long
async def test_a_guest_that_was_unreachable_before_the_controller_started_is_reported(
    cli,
    make_plane,
    start_controller,
    dead_port,  # noqa: F811
):
    plane = await make_plane()
    controller = await start_controller(args=canary.OFTEN)
    await plane.apply()
    await canary.verified(plane.policy, "True")
    await controller.stop()

    async def findings():
        (entry,) = (await cli("report", "-n", plane.namespace, "-ojson")).json["apiservers"]
        return [each["reason"] for each in entry["findings"]]

    async def metric_is(value):
        return (await controller.metrics()).value(METRIC) == value

    async def set_port(port):
        patch = {"spec": {"apiServer": {"port": port}}}
        await plane.client.patch(ENCRYPTION_POLICIES, plane.namespace, "main", patch)

    await set_port(dead_port)  # as a NetworkPolicy would, this cuts us off from pods that stay Ready
    controller = await start_controller(args=canary.OFTEN)
    await canary.verified(plane.policy, "Unknown", "AttestationFailed")
    assert "Unverifiable" in await findings()
    await eventually(lambda: metric_is(1))

    event = await canary.event(plane, "AttestationFailed")
    polls = "controller_runtime_reconcile_total"
    seen = (await controller.metrics()).value(polls)

    async def was_polled_again():
        return (await controller.metrics()).value(polls) >= seen + 4

    await eventually(was_polled_again)
    lines = [line for line in controller.log().splitlines() if "AttestationFailed" in line]
    assert (event["type"], len(lines)) == ("Warning", 1), lines

    await set_port(None)
    await canary.verified(plane.policy, "True")
    await eventually(lambda: metric_is(0))
    assert await findings() == ["NotEscrowed"]  # this controller has no recipient
