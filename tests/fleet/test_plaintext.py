"""What `report` and the metric make of what the controller really writes."""

from datetime import timedelta

import msgspec
import pytest

from service.api.meta import timestamp
from service.api.policy import EncryptionPolicy
from service.cli.report import view as report_view
from service.cli.status import view as status_view
from service.fleet import inventory
from service.fleet.inventory import Found, Report
from service.reconcilers.encryption.report import is_encrypted
from tests.rotation.test_waits import WINDOW
from tests.walks.scenario import GENERATED, PLAINTEXT, PROMOTE, by_hand, kms, start
from tests.walks.steps import nodes
from tests.walks.world.world import Setup

__all__ = ["start"]


def entry(it, configured=True):
    policy = msgspec.convert(it.plane.policy, EncryptionPolicy)
    server = policy.spec.api_server
    found = Found(policy.key.namespace, server.kind, server.name, configured)
    return inventory.entries([found], [policy], [], it.now)[0]


def findings(it, configured=True):
    return [each.reason for each in entry(it, configured).findings if each.reason != "NotEscrowed"]


def metric(it):
    return is_encrypted(it.told)


@pytest.mark.parametrize(
    ("config", "configured", "reasons"),
    [
        (None, False, ["NotReady", "Plaintext"]),
        (None, None, ["NotReady"]),
        (by_hand("plaintext", "a"), True, ["NotReady"]),
    ],
    ids=["no flag", "hidden flags", "a config that writes plaintext"],
)
def test_a_first_encryption_that_waits_for_its_window_is_out_of_policy(start, config, configured, reasons):
    it = start(config=config).edit(GENERATED, window=WINDOW).settle()
    assert (it.reasons, findings(it, configured), metric(it)) == (["OutsideWindow"], reasons, False)


def test_a_later_rotation_that_waits_for_its_window_is_within_policy(start):
    it = start(GENERATED).edit(window=WINDOW, trigger="again").settle()
    assert (it.reasons, findings(it), metric(it)) == (["OutsideWindow"], [], True)


def test_the_metric_is_1_from_the_first_sweep_of_secrets_until_plaintext_writes_again(start):
    it = start(GENERATED, resources=["configmaps"])
    assert (findings(it), metric(it)) == (["Plaintext"], False)
    assert not metric(it.edit(resources=["configmaps", "secrets"]).until(PROMOTE))
    assert metric(it.finish())
    assert metric(it.rotate().until(PROMOTE))
    assert not metric(it.finish().edit(PLAINTEXT).until(PROMOTE))


def test_the_metric_is_0_while_a_config_that_writes_plaintext_is_not_repaired(start):
    it = start(GENERATED).edit(paused=True).tick()
    assert metric(it)
    assert not metric(it.revert().tick(2))
    assert metric(it.edit(paused=False).finish())


def test_the_metric_is_0_while_a_node_with_no_agent_writes_plaintext(start):
    it = start(GENERATED, setup=Setup(kind="StaticPod", minor=33))
    assert metric(it)
    nodes.run_agent(it.world, it.plane, 0, running=False)
    nodes.revert_host_file(it.world, it.plane, 0, ago=3)
    it.tick(4).await_a_check()
    assert (it.stored(), it.reasons, metric(it)) == ({"plaintext", "generated"}, [], False)


def test_status_and_every_form_of_report_show_a_rotation_inside_the_kms(start):
    it = start(kms("a"))
    it.skip(timedelta(days=40))
    before = entry(it.finish())
    it.kms.rotate("a")
    it.until("Migrating")
    after = entry(it.finish())
    until = after.earlier_versions_needed_until
    assert before.key_age_seconds >= 40 * 86400 > 86400 > after.key_age_seconds
    assert before.earlier_versions_needed_until < until

    policy = msgspec.convert(it.plane.policy, EncryptionPolicy)
    shown = {" ".join(each.plain.split()) for each in status_view.detail(policy, [], it.now)}
    assert f"Earlier versions needed only by backups from before {until}" in shown
    assert any(each.endswith("kms:a → kms:a new version") for each in shown)
    alone = msgspec.structs.replace(after, key_creation_time=None, last_verified_time=None)
    report = Report(timestamp(it.now + timedelta(days=1)), "it", None, None, (alone,))
    table = "\n".join(each.plain for each in report_view.as_table(report))
    assert all(until in text for text in (table, report_view.as_csv(report), report_view.as_page(report)))
