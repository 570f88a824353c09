import msgspec
import pytest

from service.api.workloads import Workload
from service.hypershift import rendering, sidecars
from service.sandbox import manifests
from service.workloads import template
from tests.hostedcontrolplane.planes import aws, azure, ibm, key, ring_of


@pytest.mark.parametrize("spec", [azure("1"), aws("1"), ibm(1)])
def test_every_sidecar_gets_a_read_only_root_and_one_tmp(spec):
    plugin = rendering.render(ring_of(key(spec))).plugin()
    confined = sidecars.with_read_only_root(plugin)
    volumes = {volume["name"] for volume in confined.volumes}
    assert [each["name"] for each in confined.sidecars] == [each["name"] for each in plugin.sidecars]
    for sidecar in confined.sidecars:
        assert sidecar["securityContext"] == {"readOnlyRootFilesystem": True}
        (tmp,) = (mount for mount in sidecar["volumeMounts"] if mount["mountPath"] == "/tmp")
        assert tmp["name"] in volumes
    assert confined.volume_mounts == plugin.volume_mounts


def test_the_template_gets_them_and_keeps_hypershifts_tmp():
    options = {"kind": "Deployment", "replicas": 1, "grace": 0, "port": 6443, "host_network": False}
    body = manifests.workload("a", flags=[], config=None, **options)
    body["spec"]["template"]["spec"]["volumes"].append({"name": "tmp-dir", "emptyDir": {}})
    workload = msgspec.convert(body, Workload)
    (apiserver,) = workload.spec.template.spec.containers
    layout = rendering.layout_of(workload.spec.template.spec, apiserver)

    patch = template.rollout_patch(workload, apiserver, layout, rendering.render(ring_of(key(aws("1")))), "x")
    pod = patch["spec"]["template"]["spec"]
    assert [(each["name"], each.get("securityContext")) for each in pod["containers"]] == [
        ("kube-apiserver", None)
    ]
    assert {each["restartPolicy"] for each in pod["initContainers"]} == {"Always"}
    assert {each["name"]: each.get("securityContext") for each in pod["initContainers"]} == {
        "aws-kms-active": {"readOnlyRootFilesystem": True},
        "aws-kms-token-minter": {"readOnlyRootFilesystem": True},
    }
    assert [each["name"] for each in pod["volumes"]].count("tmp-dir") == 1
    assert "tmp-dir" not in patch["metadata"]["annotations"][template.INJECTED_ANNOTATION]


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (azure("1"), "39c5cb1f67884a-2dcbf2"),
        (aws("1"), "4dfea473bc43ae-e755e4"),
        (ibm(1), "59d40321b4f870-1a76f6"),
    ],
)
def test_a_revision_keeps_the_name_that_release_0_1_0_gave_it(spec, name):
    """Another name would restart every hosted apiserver on an upgrade."""
    assert rendering.render(ring_of(key(spec))).name == name
