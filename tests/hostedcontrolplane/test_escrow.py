"""A HostedControlPlane's sealed copy, and the way back from it."""

import pytest

from service.hypershift.rendering import CONFIG_SECRET
from service.hypershift.sources import aescbc_key
from service.kube.resources import HOSTED_CONTROL_PLANES, SECRETS
from tests.cli.running import Cli
from tests.hostedcontrolplane.planes import IMAGES, aescbc, azure, key
from tests.rotation_e2e import steps
from tests.rotation_e2e.recovering import config_secrets, delete_secrets, run
from tests.support.escrow import RECIPIENT, identity_file

pytestmark = pytest.mark.long


@pytest.mark.parametrize("provider", ["aescbc", "azure"])
async def test_a_lost_plane_comes_back_from_its_guest_with_only_the_sidecars_of_its_spec(
    sandbox, make_hosted, start_controller, tmp_path, provider
):
    hosted = await make_hosted(cloud=provider == "azure", secrets=5)
    plane, workload = hosted.plane, await hosted.guest.workload()
    spec, expected = azure("1"), key(azure("1"))
    if provider == "aescbc":
        spec, expected = aescbc("one"), aescbc_key("one", bytes(range(32)))
        await plane.put_secret("one", key=expected.secret)

    def start():
        values = {"hostedControlPlane": {"azureKmsImage": IMAGES.azure}}
        return start_controller(
            ["hostedcontrolplane"], values=values, args=[f"--escrow-recipient={RECIPIENT}"]
        )

    await hosted.create(spec)
    controller = await start()
    status = await hosted.done()
    containers = await hosted.containers()
    await controller.stop()
    await plane.client.delete(HOSTED_CONTROL_PLANES, plane.namespace, "main")
    await steps.delete_workload(plane)
    await delete_secrets(plane, await config_secrets(plane))
    for name in (CONFIG_SECRET, plane.keyring_name):
        await plane.client.delete(SECRETS, plane.namespace, name)

    await hosted.create(spec)
    await steps.create_workload(plane, workload)
    await steps.until_a_pod_answers(plane)
    cli = Cli(sandbox.kubeconfig, plane.namespace)
    await run(cli, "keyring", "import", "hcp/main", "--from-guest", "-i", identity_file(tmp_path))
    await start()
    assert await hosted.done() == {"activeKey": status["activeKey"]}
    await hosted.guest.settled()
    assert await hosted.containers() == containers
    await hosted.assert_all_under(expected)
