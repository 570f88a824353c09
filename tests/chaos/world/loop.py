"""From the thread that takes the steps, into the sandbox's event loop."""

import inspect

from anyio import from_thread


def call(function, *arguments, **options):
    """Awaits what it returns, so it is not for `start_soon`, whose handle waits for the task."""

    async def in_the_loop():
        result = function(*arguments, **options)
        return await result if inspect.isawaitable(result) else result

    return from_thread.run(in_the_loop)
