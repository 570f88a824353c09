import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cli.running import Cli, finished

pytestmark = pytest.mark.long


@pytest.fixture
def env(tmp_path):
    """The user's own, where the sandbox's programs are cached."""
    return dict(os.environ) | {"TMPDIR": str(tmp_path)}


def processes_in(folder):
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if bytes(folder) in command.read_bytes() or (command.parent / "cwd").readlink().is_relative_to(
                folder
            ):
                found.append(command.parent.name)
    return found


async def test_the_demo_ends_with_every_secret_under_the_kms_key(env, tmp_path):
    done = await Cli()("demo", env=env)
    assert done.code == 0, done.out + done.err
    for row in (["kms:vault-1", "300"], ["Failed", "reads", "0"], ["Unreadable", "Secrets", "0"]):
        assert row in done.rows
    assert re.search(r"secretbox:\S+ +opened with the demo's identity", done.out)
    assert "is terminating" in done.out
    assert "\x1b" not in done.out
    assert list(tmp_path.iterdir()) == []


async def test_ctrl_c_leaves_no_process_and_no_file(env, tmp_path):
    async with Cli().start("demo", env=env) as process:
        async for line in process.stdout:
            if b"ReadOnlyDeploy" in line:
                break
        assert processes_in(tmp_path)
        process.send_signal(signal.SIGINT)
        assert (await finished(process)).code == 130
    assert processes_in(tmp_path) == []
    assert list(tmp_path.iterdir()) == []


async def test_a_demo_that_takes_too_long_fails_and_keeps_its_logs(env, tmp_path):
    done = await Cli()("demo", "--timeout=5s", env=env)
    (logs,) = tmp_path.iterdir()
    assert done.code == 1
    assert f"Logs are kept in {logs}" in done.err
    assert (logs / "etcd.log").exists()
