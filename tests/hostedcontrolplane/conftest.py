import pytest

from service.hypershift.rendering import CONFIG_SECRET
from service.kube.resources import HOSTED_CONTROL_PLANES, SECRETS
from service.sandbox import MountedConfig
from tests.hostedcontrolplane.planes import IMAGES, MOUNT_PATH, Hosted, as_hypershift, deploy
from tests.support import upstream


@pytest.fixture
async def make_hosted(sandbox, namespace, make_plane):
    """A guest that is laid out as HyperShift's are. With `keys`, as HyperShift would have encrypted it."""

    async def make(*keys, cloud=False, crds=upstream.CRD_SETS[-1], **options):
        if (cloud or any(key.kms for key in keys)) and not sandbox.isolated:
            pytest.skip("the clouds' fixed socket paths need user namespaces")
        await crds.install(sandbox, HOSTED_CONTROL_PLANES)
        await sandbox.create_namespace(namespace)
        for name, data_key in (("azure-kms-config", "cloud.conf"), ("kms-creds", "credentials")):
            await sandbox.client.create(
                SECRETS, namespace, {"metadata": {"name": name}, "data": {data_key: b"{}"}}
            )
        text, plugin = as_hypershift(*keys) if keys else (None, None)

        def edit(workload):
            template = workload["spec"]["template"]
            template["spec"]["volumes"].append({"name": "localhost-kubeconfig", "emptyDir": {}})
            if keys:
                deploy(template, text, plugin)

        mounted = MountedConfig(text, CONFIG_SECRET, volume_name=CONFIG_SECRET, mount_path=MOUNT_PATH)
        plane = await make_plane(config=mounted if keys else None, edit=edit, **options)
        # Its TLS name is the Service's, as in HyperShift, but the only address in it is on loopback.
        kubeconfig = plane.guest.authority.kubeconfig(plane.guest.url, tls_server_name="kube-apiserver")
        await plane.put_secret("service-network-admin-kubeconfig", kubeconfig=kubeconfig)
        return Hosted(plane)

    return make


@pytest.fixture
def start(start_controller):
    images = {
        "azureKmsImage": IMAGES.azure,
        "awsKmsImage": IMAGES.aws,
        "ibmcloudKmsImage": IMAGES.ibmcloud,
        "tokenMinterImage": IMAGES.token_minter,
    }
    return lambda: start_controller(["hostedcontrolplane"], values={"hostedControlPlane": images})
