import socket

import pytest

from tests.cli.running import Cli
from tests.support.rotation import Policy
from tests.walks.scenario import start

__all__ = ["start"]


@pytest.fixture
def cli(sandbox, namespace):
    return Cli(sandbox.kubeconfig, namespace)


@pytest.fixture
async def policy(sandbox, namespace, policy_crd):
    """With no controller and no workload: a test writes its status."""
    await sandbox.create_namespace(namespace)
    return await Policy(sandbox.client, namespace).create()


@pytest.fixture
def dead_port():
    """Ours on every address, and refusing every connection."""
    with socket.socket() as held:
        held.bind(("", 0))
        yield held.getsockname()[1]
