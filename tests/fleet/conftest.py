import pytest

from service.kube.resources import ENCRYPTION_POLICY_SETS
from tests.cli.running import Cli
from tests.fleet.sets import Fleet


@pytest.fixture
def cli(sandbox):
    return Cli(sandbox.kubeconfig)


@pytest.fixture
async def fleet(sandbox, namespace, set_crd):
    yield Fleet(sandbox, namespace)
    await sandbox.client.delete(ENCRYPTION_POLICY_SETS, None, namespace)
