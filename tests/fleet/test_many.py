"""-l and -A, with the test playing the controller."""

import signal
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from service import documents
from service.api.meta import timestamp
from service.api.policy import APPROVE_ANNOTATION, NOW_ANNOTATION, EncryptionPolicy
from service.cli import main
from service.cli.status import view as status_view
from service.kube.resources import ENCRYPTION_POLICIES
from tests.cli.running import finished, report
from tests.support.rotation import Policy, policy_body

WINDOW = {"reason": "OutsideWindow", "message": "It opens on Saturday"}


@pytest.fixture
async def policies(sandbox, namespace, policy_crd):
    """Two that have the label `fleet`, in two namespaces, and one without it."""
    made = []
    for suffix, name in (("a", "main"), ("b", "main"), ("b", "other")):
        made.append(Policy(sandbox.client, f"{namespace}-{suffix}", name))
        await sandbox.create_namespace(made[-1].namespace)
        body = policy_body(name)
        body["metadata"]["labels"] = {"fleet": namespace} if name == "main" else {}
        await sandbox.client.create(ENCRYPTION_POLICIES, made[-1].namespace, body)
    return made


async def stored(policy):
    return await policy.client.get(ENCRYPTION_POLICIES, policy.namespace, policy.name)


async def triggered(policies):
    return ["rotation" in (await stored(policy))["spec"] for policy in policies]


@pytest.mark.parametrize(
    "args",
    [
        ["rotate"],
        ["approve"],
        ["rotate", "-l", ""],
        ["rotate", "main", "-A"],
        ["status", "main", "-l", "a=b"],
    ],
)
def test_it_must_be_clear_which_policies_are_meant(args, tmp_path):
    result = CliRunner().invoke(main, [*args, f"--kubeconfig={tmp_path / 'absent'}"])
    assert (result.exit_code, "Usage:" in result.output) == (2, True)


def test_the_wide_list_and_the_detail_show_age_due_date_and_checks():
    now, key = datetime(2026, 6, 1, tzinfo=UTC), {"provider": "kms", "name": "vault"}
    status = {
        "activeKey": key,
        "keyCreationTime": timestamp(now - timedelta(days=40)),
        "nextRotationTime": timestamp(now + timedelta(days=50)),
        "lastVerifiedTime": timestamp(now - timedelta(hours=2)),
        "conditions": [
            {"type": "Verified", "status": "False", "reason": "KMSUnhealthy", "message": "sealed"}
        ],
        "resources": [{"resource": "secrets", "key": key, "swept": False}],
        "revokedKeys": [{"provider": "aescbc", "name": "leaked"}],
        "datastore": {"checkedTime": timestamp(now), "revision": 7, "notes": ["The WAL remains"]},
    }
    policy = documents.convert(policy_body() | {"status": status}, EncryptionPolicy)
    _, row = status_view.fleet([policy], now, namespaces=False, wide=True)
    assert row.plain.split()[-6:] == ["40d", "in", "50d", "False", "-", "-"]
    shown = {" ".join(line.plain.split()) for line in status_view.detail(policy, [], now)}
    assert shown >= {
        "Key age 40d (since 2026-04-22T00:00:00Z)",
        "Next rotation in 50d (2026-07-21T00:00:00Z)",
        "Verified False: sealed; last passed 2h ago (2026-05-31T22:00:00Z)",
        "Revoked aescbc:leaked",
        "secrets kms:vault not swept",
        "Checked 0s ago (2026-06-01T00:00:00Z), at revision 7",
        "Note The WAL remains",
    }


async def test_rotating_many_lists_them_and_needs_a_yes(cli, policies, namespace):
    command = ("rotate", "-A", "-l", f"fleet={namespace}")
    unanswered = await cli(*command)
    assert (unanswered.code, await triggered(policies)) == (1, [False] * 3)
    assert all(text in unanswered.err for text in (policies[1].namespace, "Rotate 2 control planes", "--yes"))
    assert ((await cli(*command, stdin="y\n")).code, await triggered(policies)) == (0, [True, True, False])


@pytest.mark.long
async def test_ctrl_c_at_the_question_changes_nothing_and_a_paused_policy_is_left_out(cli, policies):
    command = ("-n", policies[1].namespace, "rotate", "-l", "!absent")
    async with cli.start(*command) as process:
        await process.stderr.readuntil(b"[y/N] ")
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 130  # with no answer, and its input still open
        await finished(process)
    await policies[1].set(paused=True)
    assert ((await cli(*command, "--yes")).code, await triggered(policies)) == (4, [False, False, True])
    assert (await cli("rotate", "-A", "-l", "no=such", "--yes")).code == 1


@pytest.mark.long
async def test_waiting_for_many_outlasts_a_stall_and_a_window_is_a_hold(cli, policies, namespace):
    a, b, other = policies
    async with cli.start("rotate", "-Al", f"fleet={namespace}", "--yes", "--wait") as process:
        await process.stdout.readuntil(b"2 Working")
        await report(a, "Stalled", "no key")
        await process.stdout.readuntil(b"main: Stalled: no key")
        await report(b, "Ready")
        done = await finished(process)
    assert (done.code, done.err.splitlines()[-1]) == (1, "Error: 1 Stalled, 1 Ready")
    listed = await cli("status", "-A", "-l", f"fleet={namespace}", "-owide")
    assert [row[2] for row in listed.rows] == ["STATE", "Stalled", "Ready"]

    async with cli.start("-n", other.namespace, "rotate", "other", "--wait") as process:
        await process.stdout.readline()
        await report(other, "Reconciling", blockers=[WINDOW])
        done = await finished(process)
    assert (done.code, done.out.splitlines()[-1]) == (4, "Held: It opens on Saturday")
    before = await stored(other)
    await cli("-n", other.namespace, "rotate", "other", "--now")
    after = await stored(other)
    assert "annotations" not in before["metadata"]
    assert after["metadata"]["annotations"] == {NOW_ANNOTATION: after["spec"]["rotation"]["trigger"]}


async def test_approving_many_lifts_only_the_holds_that_were_listed(cli, policies, namespace):
    a, b, other = policies

    def waiting(reason, token):
        return [{"reason": reason, "message": f"{reason} waits", "approval": token}]

    await report(a, "Reconciling", blockers=waiting("AwaitingApproval", "listed"))
    await report(b, "Reconciling", blockers=waiting("PodVanished", "uid"))
    await report(other, "Reconciling", blockers=waiting("AwaitingApproval", "other"))
    async with cli.start("approve", "-A", "-l", f"fleet={namespace}") as process:
        asked = await process.stderr.readuntil(b"Approve 1 rotation? [y/N] ")
        await a.approve("meanwhile")
        await report(a, "Reconciling", blockers=waiting("AwaitingApproval", "later"))
        done = await finished(process, "yes\n")
    assert (done.code, b"by name: PodVanished waits" in asked) == (4, True)
    given = [(await stored(each))["metadata"].get("annotations") for each in policies]
    assert given == [{APPROVE_ANNOTATION: "meanwhile,listed"}, None, None]
