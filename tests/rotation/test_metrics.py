"""What is read of an apiserver's metrics, however they arrive."""

import itertools
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from service.guest import questions
from service.workloads.attestation import CONFIG_INFO, TRANSFORMED, Sieve, UnreadableMetrics

HASH = f"sha256:{'0' * 64}"
FIRST, LAST = f'{CONFIG_INFO}{{hash="{HASH}"}} 1'.encode(), f'{TRANSFORMED}{{a="b"}} 2'.encode()


def sifted(*chunks):
    sieve = Sieve()
    return [line for chunk in (*filter(None, chunks), b"") for line in sieve.feed(chunk)]


def test_the_same_lines_are_found_at_every_chunk_boundary():
    stream = b"\n".join([FIRST, b"# HELP " + FIRST, b"", LAST])
    for first, second in itertools.combinations_with_replacement(range(len(stream) + 1), 2):
        if second - first < 3:
            assert sifted(stream[:first], stream[first:second], stream[second:]) == [FIRST, LAST]


def test_a_line_that_is_skipped_may_have_any_length_and_one_that_is_read_may_not():
    assert sifted(*[b"x" * 50_000] * 10, b"\n" + LAST) == [LAST]
    with pytest.raises(UnreadableMetrics):
        sifted(LAST, *[b"0" * 50_000] * 10)


async def test_forty_mebibytes_are_read_to_their_end():
    filler = b'apiserver_admission_step_duration_seconds_bucket{le="0.005"} 1\n' * 16_000
    chunks = iter([*[filler] * 40, FIRST + b"\n# HELP workqueue_depth\n", filler, filler])

    async def each():
        for chunk in chunks:
            yield chunk

    @asynccontextmanager
    async def open_(*_):
        yield SimpleNamespace(content=SimpleNamespace(iter_any=each))

    answer = await questions.attest(SimpleNamespace(server="", transport=SimpleNamespace(open=open_)))
    assert (answer.config_hash, list(chunks)) == (HASH, [])


def test_a_reply_that_is_no_apiservers_metrics_is_refused():
    with pytest.raises(UnreadableMetrics, match="not an apiserver's"):
        sifted(b"<html>Please sign in</html>")
