"""Each alert, as the chart renders it, under real promtool."""

import os
import shutil
import sys

import anyio
import pytest
import yaml

from tests.support.controller import ROOT, render

PROMTOOL = shutil.which("promtool", path=f"{sys.prefix}/bin:{os.environ['PATH']}")

OBJECT = {"namespace": "tenant", "name": "main", "kind": "EncryptionPolicy"}
KUBEVIRT = {"namespace": "kubevirt", "name": "kubevirt"}
SET = {"name": "tenants", "kind": "EncryptionPolicySet"}
SHARD = {"namespace": "system", "service": "a"}
UNVERIFIABLE = "planekeeper_unverifiable"


def series(metric, values, identity=OBJECT, **labels):
    """A sample a minute. Each case is judged at two hours."""
    pairs = ",".join(f'{k}="{v}"' for k, v in {"job": "planekeeper", **identity, **labels}.items())
    return {"series": f"{metric}{{{pairs}}}", "values": values}


def replica(pod, up, leading, **labels):
    return [
        series("up", up, SHARD, pod=pod, **labels),
        series("leader_election_master_status", leading, SHARD, pod=pod, name="lease", **labels),
    ]


def in_phase(phase, seconds="0+60x120"):
    return [
        series("planekeeper_rotation_phase", "1x120", phase=phase),
        series("planekeeper_rotation_phase_seconds", seconds),
    ]


def blocked(reason, values="1x120"):
    return series("planekeeper_gate_blockers", values, reason=reason)


# For each alert: the series that fire it, with the labels that it then has; and series that must not.
CASES = {
    "PlanekeeperRotationStuck": (
        [([*in_phase("WritePromote"), series("planekeeper_paused", "0x120")], OBJECT)],
        [
            in_phase("Idle"),
            in_phase("Migrating", "600x120"),
            [*in_phase("WritePromote"), series("planekeeper_paused", "1x120")],
            [*in_phase("ReadOnlyDeploy"), blocked("AwaitingApproval")],
        ],
    ),
    "PlanekeeperPodTerminatingTooLong": (
        [([series("planekeeper_terminating_pod_seconds", "0+60x120")], OBJECT)],
        [[series("planekeeper_terminating_pod_seconds", "120x120")]],
    ),
    "PlanekeeperSweepBlocked": (
        [([blocked(reason)], OBJECT) for reason in ("SweepBlocked", "SweepFailed")],
        [[blocked("PodTerminating")], [blocked("SweepBlocked", "0x115 1x5")]],
    ),
    "PlanekeeperKeyOverdue": (
        [([series("planekeeper_rotation_due_timestamp_seconds", "-90000x120")], OBJECT)],
        [[series("planekeeper_rotation_due_timestamp_seconds", due)] for due in ("0x120", "90000x120")],
    ),
    "PlanekeeperNoLeader": (
        [
            ([*replica("x", "1x120", "0x120"), *replica("y", "1x120", "1x120", service="b")], SHARD),
            (replica("x", "1x60 0x60", "1x60 stale"), SHARD),
            (replica("x", "1x60 stale", "1x60 stale"), {"job": "planekeeper"}),
        ],
        [
            [*replica("x", "1x120", "0x120"), *replica("y", "1x120", "1x120")],
            replica("x", "1x120", "1x117 0x3"),
        ],
    ),
    "PlanekeeperStalled": (
        [([series("planekeeper_stalled", "1x120")], OBJECT)],
        [[series("planekeeper_stalled", "0x115 1x5")]],
    ),
    "PlanekeeperVerificationFailed": (
        [([series("planekeeper_verified", "1x100 0x20")], OBJECT)],
        [[series("planekeeper_verified", values)] for values in ("1x120", "1x117 0x3", "0x60 stale")],
    ),
    "PlanekeeperGuestUnverifiable": (
        [
            ([series(UNVERIFIABLE, "0x108 1x11")], OBJECT),
            (
                [series(UNVERIFIABLE, "1x115 stale", pod="x"), series(UNVERIFIABLE, "_x116 1x4", pod="y")],
                OBJECT,
            ),
        ],
        [[series(UNVERIFIABLE, values)] for values in ("0x120", "0x115 1x4", "1x100 0x19")],
    ),
    "PlanekeeperPrematureConfigChange": (
        [([series("planekeeper_premature_config_changes_total", "0x110 1x10")], OBJECT)],
        [[series("planekeeper_premature_config_changes_total", "0x10 1x110")]],
    ),
    "PlanekeeperKubeVirtReplicasMismatch": (
        [([series("planekeeper_kubevirt_replicas_mismatch", "1x120", KUBEVIRT)], KUBEVIRT)],
        [[series("planekeeper_kubevirt_replicas_mismatch", "1x60 0x60", KUBEVIRT)]],
    ),
    "PlanekeeperSetHalted": (
        [([series("planekeeper_set_halted", "0x90 1x30", SET)], SET)],
        [[series("planekeeper_set_halted", values, SET)] for values in ("0x115 1x5", "1x100 0x20")],
    ),
}


async def rules(**settings):
    objects = await render({"prometheusRule": {"enabled": True, **settings}})
    (spec,) = (each["spec"] for each in objects if each["kind"] == "PrometheusRule")
    return spec


@pytest.mark.parametrize("alert", CASES)
async def test_the_alert_fires_for_its_fault_and_is_otherwise_quiet(alert, tmp_path):
    assert PROMTOOL, "no promtool: put one on PATH, or run `make promtool`"
    firing, quiet = CASES[alert]
    query = (
        f'sum without (alertname, alertstate, severity) (ALERTS{{alertname="{alert}",alertstate="firing"}})'
    )
    tests = []
    for inputs, labels in [*firing, *((inputs, None) for inputs in quiet)]:
        pairs = ",".join(f'{k}="{v}"' for k, v in (labels or {}).items())
        expected = [{"labels": f"{{{pairs}}}", "value": 1}] if labels else []
        check = {"expr": query, "eval_time": "2h", "exp_samples": expected}
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(await rules()))
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    done = await anyio.run_process([PROMTOOL, "test", "rules", tmp_path / "test.yaml"], check=False)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


async def test_every_alert_is_tested_and_links_to_its_runbook():
    (group,) = (await rules(runbookUrl="https://example.com/runbooks"))["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(CASES)
    runbooks = (ROOT / "docs" / "runbooks.md").read_text()
    for rule in group["rules"]:
        assert f"\n## {rule['alert']}\n" in runbooks
        assert rule["annotations"]["runbook_url"] == f"https://example.com/runbooks#{rule['alert'].lower()}"
