"""Two different keys or sockets under one name end readable, or are refused with nothing written."""

import json

import pytest

from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.support.rotation import condition, config_text, local_provider

pytestmark = pytest.mark.long

IDENTITY = {"identity": {}}


def sections(*groups):
    """A config with one section for each pair of a resource and its providers."""
    parsed = [json.loads(config_text(*providers, IDENTITY, resources=[name])) for name, providers in groups]
    return json.dumps(parsed[0] | {"resources": [each["resources"][0] for each in parsed]})


@pytest.fixture
def corp(sandbox):
    """A KMS provider named `corp`, on the socket of the plugin `east` or `west`. Their keys differ."""

    def provider(plugin, version="v1"):
        return {
            "kms": {"apiVersion": version, "name": "corp", "endpoint": sandbox.kms_key(plugin)["endpoint"]}
        }

    return provider


@pytest.fixture
def make(sandbox, make_plane):
    def with_plugins(workload):
        for plugin in map(sandbox.kms_key, ("east", "west")):
            steps.pod_spec(workload)["containers"] += plugin["sidecars"]
            steps.pod_spec(workload)["volumes"] += plugin["volumes"]
            steps.apiserver(workload)["volumeMounts"] += plugin["volumeMounts"]

    return lambda text: make_plane(
        config=MountedConfig(text), edit=with_plugins, extra_args=["--feature-gates=KMSv1=true"]
    )


async def reads_throughout_a_rotation(plane, *others):
    await plane.apply(rotation={"holdBefore": ["WritePromote"]}, previousKeysLimit=0)
    await plane.policy.blocked("AwaitingApproval")
    assert await plane.traffic.unreadable() == []
    for objects in others:
        await objects.assert_all_under("kms:corp")

    await plane.policy.set(rotation={})
    key = (await plane.policy.ready(completed=1))["activeKey"]
    assert await steps.configured(plane) == [key["name"]]
    for objects in (plane, *others):
        await objects.assert_all_under(key)


@pytest.mark.parametrize("version", ["v1", "v2"])
async def test_a_v1_socket_stays_behind_another_of_its_name_until_it_is_swept(
    make, corp, start_controller, version
):
    plane = await make(config_text(corp("west"), IDENTITY))
    both = config_text(corp("east", version), corp("west"), IDENTITY)
    await plane.put_secret("encryption-config", **{"config.yaml": both.encode()})
    await steps.restart_apiserver(plane)
    await plane.traffic.seed(5)
    await start_controller()
    await reads_throughout_a_rotation(plane)


async def test_each_resource_keeps_its_own_socket_until_it_is_swept(make, corp, start_controller):
    plane = await make(sections(("secrets", [corp("east")]), ("configmaps", [corp("west")])))
    await start_controller()
    await reads_throughout_a_rotation(plane, await steps.Objects(plane).seed())


async def test_a_v1_name_may_stand_for_secrets_and_again_for_a_wildcard(make, corp, start_controller):
    plane = await make(sections(("secrets", [corp("east")]), ("*.*", [corp("east")])))
    await start_controller()
    await reads_throughout_a_rotation(plane, await steps.Objects(plane).seed())


async def test_two_local_keys_of_one_name_both_stay_until_they_are_swept(make_plane, start_controller):
    old, new = (local_provider("secretbox", "key1", secret * 32) for secret in (b"1", b"2"))
    plane = await make_plane(config=MountedConfig(config_text(old)))
    await plane.put_secret("encryption-config", **{"config.yaml": config_text(new, old).encode()})
    await steps.restart_apiserver(plane)
    await plane.traffic.seed(5)
    await start_controller()
    await reads_throughout_a_rotation(plane)


@pytest.mark.parametrize("version", ["v1", "v2"])
async def test_two_configs_that_give_one_name_two_sockets_lose_neither(make, corp, start_controller, version):
    """A rollout is stuck half way, as its new pod cannot read what the old one wrote."""
    plane = await make(config_text(corp("west", version), IDENTITY))
    (old,) = plane.guest.pods()
    await plane.put_secret("other", **{"config.yaml": config_text(corp("east", version), IDENTITY).encode()})

    def from_the_other_secret(workload):
        volumes = {volume["name"]: volume for volume in steps.pod_spec(workload)["volumes"]}
        volumes["encryption-config"]["secret"]["secretName"] = "other"

    await steps.edit_workload(plane, from_the_other_secret)
    await steps.until_a_pod_answers(plane, besides=old)
    await start_controller()
    before = await steps.footprint(plane)
    await plane.apply()
    if version == "v1":
        await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
    else:  # no file may name a v2 provider twice
        await plane.policy.until(lambda status: condition(status, "Stalled")["status"] == "True")
        assert await steps.footprint(plane) == before
        assert await plane.traffic.unreadable() == []
