"""What the walks have found, shrunk, so that it stays mended and stays within their reach."""

import json
from pathlib import Path

import pytest
import yaml

from tests.walks import undone, walk

FILES = [yaml.safe_load(file.read_text()) for file in sorted(Path(__file__).parent.glob("found*.yaml"))]
FOUND = {
    part: {name: it for each in FILES for name, it in each[part].items()} for part in ("mended", "undone")
}


def rule_broken_by(found):
    violation, _ = walk.take(walk.Walk.decode(json.dumps(found)))
    return violation and violation.rule


@pytest.mark.parametrize("name", FOUND["mended"])
def test_a_fault_that_a_walk_found_stays_mended(name):
    assert rule_broken_by(FOUND["mended"][name]) is None


@pytest.mark.parametrize("mend", FOUND["undone"])
def test_a_walk_tells_whether_a_past_mend_is_in_place(mend, monkeypatch):
    found = FOUND["undone"][mend]
    assert rule_broken_by(found) is None
    undone.MENDS[mend](monkeypatch)
    monkeypatch.setattr(walk, "_at_rest", {})  # so that its start is reached without the mend too
    assert rule_broken_by(found) == found["breaks"]
