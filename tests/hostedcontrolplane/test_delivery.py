"""When HyperShift's own template may stand, and what the mirror adds."""

import msgspec
import pytest

from service.api.meta import Secret
from service.api.workloads import Pod, Workload
from service.hypershift.delivery import HostedRollout
from service.hypershift.rendering import CONFIG_SECRET, HASH_ANNOTATION, render
from service.sandbox import MountedConfig, manifests
from service.workloads.attestation import Attestation
from tests.hostedcontrolplane.planes import (
    IMAGES,
    MOUNT_PATH,
    THEIR_IMAGES,
    as_hypershift,
    azure,
    deploy,
    ibm,
    key,
    model,
    ring_of,
)

ONE, TWO = key(azure("1")), key(azure("2"))


def found(keys, *, sidecars=None, annotations=None, mounted=True, ring=None, pods=()):
    text, plugin = as_hypershift(*keys)
    mount = MountedConfig(text, CONFIG_SECRET, volume_name=CONFIG_SECRET, mount_path=MOUNT_PATH)
    options = {"kind": "Deployment", "replicas": 1, "grace": 0, "port": 6443, "host_network": False}
    body = manifests.workload("a", flags=[], config=mount if mounted else None, **options)
    template = body["spec"]["template"]
    deploy(template, text, as_hypershift(*sidecars)[1] if sidecars else plugin)
    template["metadata"] |= {} if annotations is None else {"annotations": annotations}
    workload = msgspec.convert(body, Workload)
    mirror = msgspec.convert({"metadata": {"name": CONFIG_SECRET}, "data": {"config.yaml": text}}, Secret)
    container = workload.spec.template.spec.containers[0]
    delivery = HostedRollout(workload, container, pods, {CONFIG_SECRET: mirror}, ring)
    delivery.describe(model(None), IMAGES, ())
    return delivery, delivery.configs


def test_hypershifts_template_stands_until_something_changes():
    theirs, revision = key(azure("1"), THEIR_IMAGES), render(ring_of(ONE))
    delivery, _ = found([theirs], ring=ring_of(ONE, settled=revision.name))
    assert delivery.carries(revision)
    assert not delivery.carries(render(ring_of(ONE, TWO)))
    assert not delivery.carries(render(ring_of(theirs))), "a change of image since the takeover is delivered"


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        pytest.param([ONE, TWO], {"sidecars": [TWO, ONE]}, id="sockets swapped"),
        pytest.param([key(ibm(1, 2))], {"sidecars": [key(ibm(1))]}, id="another key list"),
        pytest.param([ONE], {"annotations": {HASH_ANNOTATION: "sha256:0"}}, id="the Secret has changed"),
        pytest.param([ONE, TWO], {"annotations": {}}, id="two keys and no hash"),
    ],
)
def test_a_template_that_may_mean_something_else_is_replaced(keys, options):
    delivery, _ = found(keys, **options)
    assert not delivery.carries(render(ring_of(*keys)))


def test_the_keys_of_a_mirror_that_nothing_mounts_are_found_before_it_is_overwritten():
    _, configs = found([ONE], mounted=False)
    assert [(each.in_use, each.providers.get("secrets", ())[:1]) for each in configs] == [
        (True, ()),
        (False, (ONE,)),
    ]


def test_a_pod_too_old_to_attest_stalls_if_its_annotation_names_a_lost_config():
    pod = msgspec.convert({"metadata": {"name": "old", "annotations": {HASH_ANNOTATION: "sha256:0"}}}, Pod)
    delivery, _ = found([ONE], pods=[pod])
    assert delivery.refusal({}, None) is None
    assert (
        "old was started on a config"
        in delivery.refusal({"old": Attestation(version=(1, 33))}, None).blocker.message
    )
