"""`await eventually(check)` calls a sync or async check until it returns something true."""

from tests.support import eventually

__all__ = ["eventually"]
