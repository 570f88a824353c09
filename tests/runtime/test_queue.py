import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.api.meta import ObjectKey
from service.runtime.queue import Priority, WorkQueue
from service.runtime.ratelimit import MAX_DELAY, RateLimiter

A, B, C = (ObjectKey("ns", name) for name in "abc")


def drain(queue, now=0):
    return [key for key, _ in iter(lambda: queue.take(now), None)]


def test_any_number_of_adds_during_a_run_give_one_rerun():
    queue = WorkQueue()
    queue.add(A, 0)
    assert drain(queue) == [A]
    for _ in range(5):
        queue.add(A, 0)
    assert drain(queue) == []
    queue.done(A, 0)
    assert drain(queue) == [A]
    queue.done(A, 0)
    assert drain(queue) == []


def test_a_fresh_change_overtakes_the_initial_list():
    queue = WorkQueue()
    for key in (A, B, C):
        queue.add(key, 0, Priority.ROUTINE)
    queue.add(C, 5)
    queue.add(C, 6, Priority.ROUTINE)
    assert queue.take(7) == (C, 7)
    assert drain(queue) == [A, B]


def test_a_key_has_one_timer_and_the_earliest_wins():
    queue = WorkQueue()
    for due in (30, 10, 20):
        queue.add_at(A, due)
    assert queue.fire_timers(9) == 10
    assert drain(queue) == []
    queue.fire_timers(10)
    assert drain(queue) == [A]
    queue.done(A, 10)
    assert queue.fire_timers(100) is None
    assert drain(queue) == []


def test_timers_survive_the_clearing_out_of_replaced_ones():
    queue = WorkQueue()
    queue.add_at(B, 5000)
    for due in range(1000, 0, -1):
        queue.add_at(A, due)
    queue.fire_timers(5000)
    assert drain(queue) == [A, B]


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add", "later", "take", "done", "tick"]),
            st.sampled_from([A, B, C]),
            st.sampled_from(Priority),
            st.integers(0, 5),
        ),
        max_size=40,
    )
)
def test_no_add_is_lost_and_no_key_runs_twice_at_once(steps):
    queue, now = WorkQueue(), 0
    owed, running, timers = set(), set(), {}
    for action, key, priority, seconds in steps:
        if action == "add":
            queue.add(key, now, priority)
            owed.add(key)
        elif action == "later":
            queue.add_at(key, now + seconds, priority)
            timers[key] = min(now + seconds, timers.get(key, now + seconds))
        elif action == "tick":
            now += seconds
            queue.fire_timers(now)
            owed |= {key for key, due in timers.items() if due <= now}
            timers = {key: due for key, due in timers.items() if due > now}
        elif action == "take" and (taken := queue.take(now)):
            assert taken[0] in owed - running
            owed.remove(taken[0])
            running.add(taken[0])
        elif action == "done" and key in running:
            queue.done(key, now)
            running.remove(key)
        assert len(queue) == len(owed - running)
    assert sorted(drain(queue)) == sorted(owed - running)


def test_a_failing_key_waits_twice_as_long_each_time_up_to_a_cap():
    limiter = RateLimiter()
    delays = [limiter.delay(A, now) for now in range(2000)]
    assert delays[:4] == [0.005, 0.01, 0.02, 0.04]
    assert delays[-1] == MAX_DELAY
    limiter.forget(A)
    assert limiter.delay(A, 2000) == 0.005


def test_past_a_burst_of_100_all_keys_share_ten_retries_a_second():
    limiter = RateLimiter()
    delays = [limiter.delay(key, 0) for key in range(120)]
    assert set(delays[:100]) == {0.005}
    assert delays[100:] == pytest.approx([n / 10 for n in range(1, 21)])
    assert limiter.delay("later", 60) == 0.005
