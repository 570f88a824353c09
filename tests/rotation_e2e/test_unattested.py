"""With attestation disabled, the kubeconfig has to be shown to lead to these pods."""

import pytest

from service.sandbox.network import free_port
from tests.rotation_e2e import steps


async def test_without_attestation_only_the_pods_own_cluster_opens_the_gate(
    sandbox, make_plane, start_controller
):
    if not sandbox.isolated:
        pytest.skip("without user namespaces, every apiserver has the same hostname")
    plane, stranger = await make_plane(), await make_plane()
    await plane.put_secret("admin-kubeconfig", kubeconfig=stranger.guest.kubeconfig.read_bytes())
    untouched = await stranger.guest.stored("secrets")
    await start_controller()
    # Nothing listens on this port, so the pods' addresses are as good as unreachable.
    await plane.apply({"attestation": "Disabled", "port": free_port(sandbox.address)})
    await steps.stalled(plane.policy, "WrongCluster")
    assert await plane.keyring_bytes() is None
    await plane.assert_all_under("identity")

    await plane.put_secret("admin-kubeconfig", kubeconfig=plane.guest.kubeconfig.read_bytes())
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
    assert await stranger.guest.stored("secrets") == untouched
