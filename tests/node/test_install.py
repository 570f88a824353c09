"""The image, the chart and one rotation: the part that CI runs."""

import pytest

from service.kube.resources import PODS
from service.sandbox import SandboxError
from tests.node.scenario import scenario
from tests.rigs.realnodes.cluster import RELEASE, RELEASE_NAMESPACE

pytestmark = pytest.mark.node


async def in_the_controller(cluster, *command):
    return await cluster.kubectl(
        "exec", f"--namespace={RELEASE_NAMESPACE}", f"deploy/{RELEASE}", "--", *command
    )


async def test_first_encryption(cluster, namespace, report):
    async with scenario(cluster, namespace, report, grace=3) as plane:
        assert set(await plane.stored_under()) == {"identity"}
        await plane.apply()
        await plane.ready()
        await plane.escrowed()


async def test_the_controller_runs_as_neither_root_nor_its_group(cluster):
    pods = await cluster.client.list(PODS, RELEASE_NAMESPACE)
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    assert await in_the_controller(cluster, "id") == "uid=65532 gid=65532 groups=65532\n"


@pytest.mark.parametrize(("command", "advice"), [("demo", "make demo"), ("sandbox", "`sandbox` extra")])
async def test_the_image_says_that_it_has_no_sandbox(cluster, command, advice):
    with pytest.raises(SandboxError, match=advice) as failure:
        await in_the_controller(cluster, "planekeeper", command)
    assert "Traceback" not in str(failure.value)
