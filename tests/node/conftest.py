import pytest

from service.sandbox.realnodes.cluster import Cluster
from service.sandbox.realnodes.site import Site

# A scenario is many waits, each with a limit of its own. This one is only for a test that hangs.
TIMEOUT = 1200


def pytest_itemcollected(item):
    if item.get_closest_marker("node"):
        item.add_marker(pytest.mark.timeout(TIMEOUT))


@pytest.fixture(scope="session")
async def cluster():
    """The cluster that `python -m service.sandbox.realnodes` started, with the chart installed."""
    async with Cluster.attach(Site.attach()) as attached:
        yield attached
