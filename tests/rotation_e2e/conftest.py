import pytest

from tests.cli.running import Cli


@pytest.fixture
def cli(sandbox, namespace):
    return Cli(sandbox.kubeconfig, namespace)
