from itertools import combinations_with_replacement

import pytest

from service.kube.errors import ReplyTooLarge
from service.kube.lines import LineSplitter


def test_lines_are_the_same_wherever_the_chunks_end():
    stream = '{"a":"é"}\n\n{"b":2}\n \n{"c":3}\n{"unfinished'.encode()
    for first, second in combinations_with_replacement(range(len(stream) + 1), 2):
        splitter, chunks = LineSplitter(), (stream[:first], stream[first:second], stream[second:])
        lines = [line for chunk in chunks for line in splitter.feed(chunk)]
        assert lines == ['{"a":"é"}'.encode(), b'{"b":2}', b'{"c":3}']


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_a_line_over_the_limit_is_refused_wherever_it_is_split(end):
    for at in range(9):
        splitter = LineSplitter(limit=8)
        assert splitter.feed(b"12345678\n" + b"x" * at) == [b"12345678"]
        with pytest.raises(ReplyTooLarge):
            splitter.feed(b"x" * (9 - at) + end)
