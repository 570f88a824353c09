"""An event loop whose clock jumps to the next timer, so that hours pass at once and in a fixed order."""

import asyncio
import selectors

import anyio


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting and no timer is set"
        self.now += timeout
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def run_virtually(main, *args):
    """Runs an async function from time 0. It must not wait for a socket or a thread."""
    return anyio.run(main, *args, backend_options={"loop_factory": VirtualLoop})
