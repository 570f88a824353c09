"""Splits a byte stream into lines, whatever the chunk boundaries."""

from service.kube.errors import ReplyTooLarge

MAX_LINE_BYTES = 16 << 20  # etcd's largest object, with room for JSON escapes


class LineSplitter:
    def __init__(self, limit: int = MAX_LINE_BYTES) -> None:
        self._limit = limit
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes. Blank ones are dropped."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial = bytearray()
        self._partial += rest
        if len(self._partial) > self._limit or any(len(line) > self._limit for line in lines):
            raise ReplyTooLarge(f"a line of the reply is longer than the limit of {self._limit} bytes")
        return [line for line in lines if line and not line.isspace()]
