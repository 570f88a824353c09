from service.guest.window import Window


def answer(window, count, seconds=0.01):
    for _ in range(count):
        window.answered(seconds)
    return window


def test_it_starts_small_and_grows_to_its_maximum_and_no_further():
    assert (Window(16).size, Window(2).size) == (4, 2)
    assert answer(Window(16), 1000).size == 16


def test_refusals_of_requests_that_were_under_way_together_halve_it_once():
    window = answer(Window(16), 20)
    for _ in range(16):
        window.back_off()
    assert window.size == 8
    window.back_off()
    assert window.size == 4


def test_it_never_shuts_and_recovers_more_slowly_than_it_first_grew():
    window = answer(Window(16), 12)
    for _ in range(1000):
        window.back_off()
    assert window.size == 1
    assert answer(window, 12).size < 8
    assert answer(window, 200).size == 16


def test_rising_latency_shrinks_it():
    assert answer(answer(Window(16), 100), 40, seconds=2).size <= 4


def test_latency_that_is_low_or_steady_does_not():
    assert answer(answer(Window(16), 100, seconds=0.001), 100, seconds=0.2).size == 16
    assert answer(Window(16), 100, seconds=2).size == 16


def test_a_lasting_change_of_pace_becomes_the_new_normal():
    assert answer(answer(Window(16), 100), 1000, seconds=2).size == 16
