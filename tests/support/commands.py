"""`init` and `plan` in the walks' world."""

from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from service.api.policy import EncryptionPolicy
from service.kube.client import connect
from service.operations.drafting import discovery
from service.operations.errors import OperationError
from service.operations.preflight.checks import examine
from service.operations.preflight.plan import Plan
from service.reconcilers.encryption.reader import Reader
from tests.walks.world.controller import MANAGEMENT
from tests.walks.world.management import POLICIES
from tests.walks.world.manifests import POLICY


def planned(it):
    """What `planekeeper plan` says of the policy as it stands."""
    plan, policy = Plan("main"), msgspec.convert(it.plane.policy, EncryptionPolicy)
    _run(it, lambda client: examine(plan, policy, client, None))
    return plan.document()


def told(plan, result):
    return " ".join(check["message"] for check in plan["checks"] if check["result"] == result)


def drafted(it, wish=None, namespace=None):
    """What `planekeeper init` makes before there is a policy."""
    policy, namespace = it.plane.policy, namespace or it.plane.namespace
    it.plane.delete(POLICIES, POLICY)
    try:
        return _run(
            it,
            lambda client: discovery.for_namespace(Reader(client, namespace), wish, None, None, None, None),
        )
    finally:
        it.plane.put(POLICIES, policy)


def _run(it, command):
    handle = it.world.management.handle

    def with_a_version(request):
        return {"gitVersion": "v1.34.0"} if request.path == "/version" else handle(request)

    async def main():
        try:
            async with connect(SimpleNamespace(server=MANAGEMENT)) as client:
                return await command(client)
        except OperationError as error:
            return error

    with patch.object(it.world.management, "handle", with_a_version):
        result = it.run(main)
    if isinstance(result, OperationError):
        raise result
    return result
