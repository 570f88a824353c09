"""The agent's rule, on real files."""

import errno
import os
import stat

import pytest

from service.agent.agent import Agent
from service.agent.hostfile import HostFile
from service.workloads.hosts import MAX_FILE_BYTES, Order
from tests.walks.scenario import by_hand

THEIRS = by_hand("theirs")


def ours(serial):
    return f"# Written by Planekeeper, serial {serial}.\n".encode() + by_hand("ours")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "encryption").mkdir()
    return tmp_path / "encryption" / "config.yaml"


@pytest.fixture
def agent(path):
    return Agent("cp-1", HostFile(path), "127.0.0.1", 8081)


def order_for(agent, content):
    return Order(content, {"cp-1": agent.carry_out(Order(), None).stamp})


def touched(path, change):
    """A ctime is only as fine as the kernel's tick."""
    before = path.parent.stat().st_ctime_ns, path.exists() and path.stat().st_ctime_ns
    while before == (path.parent.stat().st_ctime_ns, path.exists() and path.stat().st_ctime_ns):
        change()


@pytest.mark.parametrize("old", [None, THEIRS, ours(4)], ids=["none", "theirs", "ours"])
def test_the_file_that_an_order_names_is_replaced_whole_and_private(agent, path, old):
    if old:
        path.write_bytes(old)
        os.link(path, held := path.parent.parent / "held")
    assert agent.carry_out(Order(), None).content == old
    report = agent.carry_out(order_for(agent, ours(5)), None)
    assert (report.content, report.placed, report.problem) == (ours(5), True, "")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (ours(5), 0o600)
    assert list(path.parent.iterdir()) == [path]
    assert not old or held.read_bytes() == old, "whoever has the old one open reads all of it"
    assert agent.carry_out(Order(), None) == report


@pytest.mark.parametrize("replaces", [{}, {"cp-1": "another"}, {"cp-1": ""}])
def test_a_file_that_it_does_not_name_is_only_reported(agent, path, replaces):
    path.write_bytes(THEIRS)
    replaces |= {"cp-2": agent.carry_out(Order(), None).stamp}
    report = agent.carry_out(Order(ours(5), replaces), None)
    assert (report.content, report.placed, path.read_bytes()) == (THEIRS, False, THEIRS)


@pytest.mark.parametrize("new", [ours(4), ours(5) + b"\n", THEIRS], ids=["older", "the same", "no serial"])
def test_a_file_is_never_replaced_with_one_that_is_not_newer(agent, path, new):
    path.write_bytes(ours(5))
    agent.carry_out(order_for(agent, new), None)
    assert path.read_bytes() == ours(5)


@pytest.mark.parametrize("old", [None, THEIRS], ids=["none", "theirs"])
def test_an_order_is_carried_out_once_though_the_old_state_comes_back(agent, path, old):
    def put_back():
        path.touch()
        path.write_bytes(old) if old else path.unlink()

    put_back()
    order = order_for(agent, ours(5))
    last = agent.carry_out(order, None)
    touched(path.parent / "unused", lambda: (path.unlink(missing_ok=True), put_back()))
    report = agent.carry_out(order, last)
    assert (report.content, report.placed) == (old, False)


def test_a_successor_knows_the_file_as_its_own_unless_it_was_touched(agent, path):
    last = agent.carry_out(order_for(agent, ours(5)), None)
    successor = Agent("cp-1", HostFile(path), "127.0.0.1", 8081)
    assert successor.carry_out(Order(), last) == last
    touched(path, lambda: path.write_bytes(ours(5)))
    assert not successor.carry_out(Order(), last).placed


@pytest.mark.parametrize("old", [None, by_hand("old")], ids=["none", "theirs"])
def test_an_edit_while_the_draft_is_synced_wins(agent, path, old, monkeypatch):
    if old:
        path.write_bytes(old)
    order = order_for(agent, ours(5))
    monkeypatch.setattr(os, "fsync", lambda descriptor: path.write_bytes(THEIRS))
    assert agent.carry_out(order, None).content == THEIRS
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file_and_the_order_stands(agent, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_bytes(THEIRS)
    order = order_for(agent, ours(5))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        report = agent.carry_out(order, None)
    assert (report.content, report.problem) == (THEIRS, "it cannot be replaced: no space left on device")
    assert list(path.parent.iterdir()) == [path]
    assert agent.carry_out(order, report).content == ours(5)


@pytest.mark.parametrize(
    "content", [b"kind: [", b"#" * MAX_FILE_BYTES + b"\n" + THEIRS], ids=["bad", "large"]
)
def test_an_order_that_is_no_usable_config_is_not_carried_out(agent, path, content):
    assert agent.carry_out(order_for(agent, content), None).problem
    assert not path.exists()


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda path: path.symlink_to("../outside"), "symbolic link"),
        (lambda path: path.mkdir(), "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_bytes(b"#" * (MAX_FILE_BYTES + 1)), "limit of 64 KiB"),
        (lambda path: path.parent.rmdir(), "no such file"),
    ],
)
def test_what_is_no_plain_file_is_neither_read_nor_replaced(agent, path, make, said):
    (outside := path.parent.parent / "outside").write_bytes(THEIRS)
    make(path)
    report = agent.carry_out(order_for(agent, ours(5)), None)
    assert said in report.problem
    assert (report.content, report.stamp, report.placed, outside.read_bytes()) == (None, "", False, THEIRS)


def test_a_draft_that_was_left_is_removed_and_never_written_through(agent, path):
    (outside := path.parent.parent / "outside").write_bytes(THEIRS)
    draft = path.with_name(".config.yaml.planekeeper")
    draft.write_bytes(ours(4))
    HostFile(path).tidy()
    assert not draft.exists()
    draft.symlink_to(outside)
    assert agent.carry_out(order_for(agent, ours(5)), None).placed
    assert outside.read_bytes() == THEIRS


def test_no_key_shows_in_a_report_or_an_order_that_is_printed(agent, path):
    path.write_bytes(THEIRS)
    assert "aescbc" not in repr((agent.carry_out(Order(), None), order_for(agent, ours(5))))
