import asyncio
import re
import secrets
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import pytest

from service.sandbox import Guest, Sandbox

SLOW_FIRST = ("soak", "model", "staticpods", "faults", "rotation_e2e", "cli", "hostedcontrolplane")
LONG_TIMEOUT = 720


def pytest_configure() -> None:
    # A script's background job ignores SIGINT and so would our children, leaving a Ctrl-C test to wait for
    # ever. A handler that does nothing keeps us as deaf, but is not inherited.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """So that no worker is left with a slow file when the others have finished."""
    rank = {folder: number for number, folder in enumerate(SLOW_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, len(rank)))
    for item in items:
        if item.get_closest_marker("long") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(LONG_TIMEOUT))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed"))
    if figures := [text for each in reports for name, text in each.user_properties if name == "figure"]:
        terminalreporter.section("figures")
        terminalreporter.line("\n".join(sorted(figures)))


@pytest.fixture
def report(record_property: Callable[[str, str], None]) -> Callable[[str], None]:
    """Puts a line in the run's summary. What a worker process prints is never shown."""
    return partial(record_property, "figure")


@pytest.fixture(scope="session")
async def sandbox(tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator[Sandbox]:
    """One management cluster for the session, with no CRDs. Its logs stay under `sandbox.directory`."""
    started: asyncio.Future[Sandbox] = asyncio.get_running_loop().create_future()
    finished = asyncio.Event()

    # A fixture's set-up and tear-down run in different tasks, which anyio's cancel scopes forbid.
    async def own() -> None:
        async with Sandbox.start(tmp_path_factory.mktemp("sandbox")) as running:
            started.set_result(running)
            await finished.wait()

    owner = asyncio.create_task(own())
    await asyncio.wait([started, owner], return_when=asyncio.FIRST_COMPLETED)
    try:
        if started.done():
            yield started.result()
    finally:
        finished.set()
        await owner


@pytest.fixture
def namespace(request: pytest.FixtureRequest) -> str:
    """A name that no namespace has yet. The namespace itself is not created."""
    words = re.sub("[^a-z0-9]+", "-", request.node.name.lower().removeprefix("test_"))
    return f"{words[:24].strip('-')}-{secrets.token_hex(3)}"


@pytest.fixture
async def make_guest(sandbox: Sandbox, namespace: str) -> AsyncIterator[Callable[..., Awaitable[Guest]]]:
    """`sandbox.create_guest`, with the guests deleted after the test. The first is in `namespace`."""
    names: list[str] = []

    async def make(name: str | None = None, **options: Any) -> Guest:
        names.append(name or (f"{namespace}-{len(names)}" if namespace in names else namespace))
        return await sandbox.create_guest(names[-1], **options)

    yield make
    for name in names:
        if guest := sandbox.guests.get(name):
            await guest.delete()


pytest_plugins = ["tests.support.controller", "tests.support.rotation"]
