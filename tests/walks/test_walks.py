"""The shipped controller, on seeded walks that the oracle judges. `make test-walks` takes longer ones."""

import pytest

from tests.walks import drawing, walk
from tests.walks.__main__ import report
from tests.walks.steps import KINDS, Step
from tests.walks.trace import Trace
from tests.walks.world.world import Setup

WALKS, STEPS, IN_A_BATCH = 1000, 4, 100
SEEDS = range(WALKS)


def assert_clean(drawn):
    violation, _ = walk.take(drawn)
    assert not violation, report(drawn, violation)


@pytest.mark.parametrize("first", range(0, WALKS, IN_A_BATCH))
def test_short_walks_break_no_rule_and_come_to_rest(first):
    for seed in SEEDS[first : first + IN_A_BATCH]:
        assert_clean(drawing.draw(seed, STEPS))


def test_the_short_walks_take_every_kind_of_step():
    assert {step.name for seed in SEEDS for step in drawing.draw(seed, STEPS).steps} == KINDS.keys()


def test_a_walk_is_replayed_from_its_text_to_the_letter(capsys):
    drawn, traces = drawing.draw(0, 30), []
    for each in (drawn, walk.Walk.decode(drawn.encode())):
        walk.take(each, Trace())
        traces.append(capsys.readouterr().out)
    assert "StoreKeyring" in traces[0]
    assert traces[0] == traces[1]


def test_a_walk_is_shrunk_to_the_steps_that_matter(monkeypatch):
    monkeypatch.setattr("service.keys.retention.put_back", lambda ring, *_, **__: ring)
    restore, settle = Step("restore_etcd", {"ago": 1000}), Step("settle", {"seed": 0})
    noise = [Step("fail_over", {}), Step("delete_pod", {"number": 0}), Step("back_up", {})]
    long = walk.Walk(Setup(previous_keys=0, replicas=2), [*noise, restore, *noise, settle, *noise])
    violation, _ = walk.take(long)
    assert walk.shrink(long, violation.rule) == walk.Walk(Setup(previous_keys=0), [restore, settle])
