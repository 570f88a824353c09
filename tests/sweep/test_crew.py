import random

import anyio
import pytest

from service.guest.crew import work_through
from tests.support.clock import run_virtually


async def numbers(count, pause=lambda: 0):
    for number in range(count):
        if seconds := pause():
            await anyio.sleep(seconds)
        yield number


@pytest.mark.parametrize("seed", range(12))
def test_each_item_is_begun_once_and_finished_whatever_the_paces_and_sizes(seed):
    chance, begun, done, size = random.Random(seed), [], [], 4
    count = chance.choice([0, 1, 499, 500, 501, 1300])

    async def work(number):
        nonlocal size
        begun.append(number)
        assert len(begun) - len(done) <= 40
        await anyio.sleep(chance.random())
        size = chance.randint(1, 40) if chance.random() < 0.05 else size
        done.append(number)

    run_virtually(work_through, numbers(count, lambda: 30 * (chance.random() < 0.002)), work, lambda: size)
    assert sorted(begun) == sorted(done) == list(range(count))
    assert all(abs(number - place) <= 40 for place, number in enumerate(begun))


def test_the_number_at_work_follows_the_number_wanted():
    working, seen = set(), {}

    async def work(number):
        working.add(number)
        await anyio.sleep(0.5)
        seen[int(anyio.current_time())] = len(working)
        await anyio.sleep(0.5)
        working.remove(number)

    run_virtually(
        work_through, numbers(400), work, lambda: (3, 20, 1)[min(2, int(anyio.current_time() / 10))]
    )
    assert (seen[5], seen[15], seen[25]) == (3, 20, 1)


def test_it_reads_only_so_far_ahead_and_an_error_ends_it():
    read = []

    async def endless():
        while True:
            read.append(None)
            yield len(read)

    async def work(number):
        await anyio.sleep(1)
        raise LookupError

    with pytest.RaisesGroup(LookupError):
        run_virtually(work_through, endless(), work, lambda: 1)
    assert len(read) < 600
