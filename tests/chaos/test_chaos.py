import inspect
import itertools
import os
import re
import subprocess
import sys

import pytest

from tests.chaos import script
from tests.chaos.steps import KINDS
from tests.support.controller import ROOT


def test_a_seed_fixes_its_steps_and_each_fits_the_function_that_takes_it():
    """The walks draw the arguments, so a change of theirs shows here and not in the middle of a run."""
    steps, again = (list(itertools.islice(script.draw_steps(1), 5000)) for _ in range(2))
    assert steps == again
    drawn = {step.name: step.arguments for step in steps}
    for name, kind in KINDS.items():
        assert list(inspect.signature(kind.take).parameters) == ["world", "plane", *drawn[name]], name


@pytest.mark.long
@pytest.mark.timeout(2400)  # longer than a run waits for a plane to settle, so that it can say why not
def test_a_short_run_is_judged_and_comes_to_rest(tmp_path):
    command = [sys.executable, "-m", "tests.chaos", "--seed=2", "--steps=8", "--delivery=Rollout"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^ *\d+:\d\d  (\d+)\. ", done.stdout, re.M) == list("12345678")
    seen = re.search(r"no violation in .* (\S+) reads, (\S+) writes, .* saw (\S+) apiservers", done.stdout)
    assert "0" not in seen.groups()
