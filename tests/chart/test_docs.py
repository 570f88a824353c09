import json
import re

import yaml

from service.cli import run
from tests.support.controller import CHART, ROOT
from tests.support.manual import MANUAL, page, spans, tables

OPERATING = page("operating.md")
METRIC = (
    r"(?:planekeeper|hypershift_encryption|workqueue|controller_runtime|leader_election|rest_client)_[a-z_]+"
)


def first_column(text):
    return {name for cell in re.findall(r"^\|([^|]*)\|", text, re.M) for name in re.findall("`(.*?)`", cell)}


def documented_metrics():
    return set(re.findall(rf"`({METRIC})[`{{]", MANUAL))


def test_the_table_of_flags_has_each_flag_with_its_default():
    assert {name for name in first_column(OPERATING) if name.startswith("--")} == {
        flag.opts[0] for flag in run.command.params
    }
    for flag in run.command.params:
        if isinstance(flag.default, str | int) and flag.default:
            assert f"| `{flag.opts[0]}` | `{flag.default}` |" in OPERATING


def test_the_manual_has_every_metric_in_the_source_and_no_other():
    source = "".join(path.read_text() for path in (ROOT / "service").rglob("*.py"))
    defined = set(re.findall(rf'\(\s*"({METRIC})",\s*\(?\s*f?"[A-Z0-9]', source))
    assert "workqueue_depth" in defined
    assert defined <= documented_metrics() <= set(re.findall(METRIC, source))


def test_the_alerts_and_the_dashboard_use_only_documented_metrics():
    panels = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
    queries = (CHART / "files" / "alerts.yaml").read_text() + str([panel.get("targets") for panel in panels])
    assert {name.removesuffix("_bucket") for name in re.findall(METRIC, queries)} <= documented_metrics()


def test_the_table_of_values_has_every_top_level_value_and_no_other():
    (rows,) = (rows for header, *rows in tables(page("install.md")) if header[0] == "Value")
    documented = {name.partition(".")[0] for row in rows for name in spans(row[0])}
    assert documented == yaml.safe_load((CHART / "values.yaml").read_text()).keys()
