from pathlib import Path

import pytest

from tests.rigs.realnodes.cluster import Cluster
from tests.rigs.realnodes.site import Site

# A scenario is many waits, each with a limit of its own. This one is only for a test that hangs.
TIMEOUT = 840
SLOW_FIRST = ("kubeadm", "kms_to_kms", "helm_upgrade", "test_lost_node", "test_reload", "long_grace")


def pytest_itemcollected(item):
    if item.get_closest_marker("node") and not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(TIMEOUT))


def pytest_collection_modifyitems(items):
    """Among this folder's tests only, so that the slowest do not wait for a worker."""

    def rank(item):
        words = (number for number, word in enumerate(SLOW_FIRST) if word in item.name)
        return next(words, len(SLOW_FIRST)), item.path.name == "test_contract.py"

    places = [place for place, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    for place, item in zip(places, sorted((items[place] for place in places), key=rank), strict=True):
        items[place] = item


@pytest.fixture(scope="session")
async def cluster():
    """The cluster that `python -m tests.rigs.realnodes` started, with the chart installed."""
    async with Cluster.attach(Site.attach()) as attached:
        yield attached
