import pytest

from service.guest.window import Window


def answer(window, count, seconds=0.01):
    for _ in range(count):
        window.answered(seconds)
    return window


def settle(window, *, base, each, others=0):
    """Against a guest that needs `each` seconds for a request, and serves `others` at the same time."""
    sizes = []
    for _ in range(5000):
        window.answered(max(base, each * (window.size + others)))
        sizes.append(window.size)
    return min(sizes[-1000:]), max(sizes[-1000:])


def test_it_starts_small_and_grows_to_its_maximum_and_no_further():
    assert (Window(16).size, Window(2).size) == (4, 2)
    assert answer(Window(16), 1000).size == 16
    assert settle(Window(2), base=0.002, each=0.1) == (2, 2)


def test_refusals_of_requests_that_were_under_way_together_halve_it_once():
    window = answer(Window(16), 200)
    for _ in range(16):
        window.back_off()
    assert window.size == 8
    window.back_off()
    assert window.size == 4


def test_it_never_shuts_and_recovers_slowly():
    window = answer(Window(16), 200)
    for _ in range(1000):
        window.back_off()
    assert window.size == 1
    assert answer(window, 12).size < 8
    assert answer(window, 200).size == 16


def test_sharply_rising_latency_shrinks_it_at_once():
    assert answer(answer(Window(16), 200), 40, seconds=2).size <= 4


def test_latency_that_is_high_but_steady_does_not():
    assert answer(Window(16), 200, seconds=2).size == 16


def test_a_lasting_change_of_pace_becomes_the_new_normal():
    assert answer(answer(Window(16), 200), 1500, seconds=2).size == 16


@pytest.mark.parametrize("each", [0.0002, 0.001, 0.002])
def test_it_stops_growing_once_its_requests_only_queue_however_fast_the_guest(each):
    low, high = settle(Window(1000), base=3 * each, each=each)
    assert 28 <= low <= high <= 36


def test_a_slow_disk_or_a_long_way_gets_as_many_as_keep_the_guest_at_work():
    low, high = settle(Window(1000), base=0.04, each=0.0005)
    assert 80 <= low <= high <= 115


def test_it_gives_way_while_the_guest_is_busy_and_comes_back_afterwards():
    window = Window(64)
    quiet = settle(window, base=0.003, each=0.001)
    assert settle(window, base=0.003, each=0.001, others=65)[1] <= 10
    assert settle(window, base=0.003, each=0.001) == pytest.approx(quiet, abs=3)
