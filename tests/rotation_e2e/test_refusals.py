"""What cannot be done safely gives a condition that names the cause, and changes nothing."""

import base64

import pytest
import yaml

from service.kube.resources import SECRETS
from service.sandbox import MountedConfig
from tests.rotation_e2e import steps
from tests.rotation_e2e.steps import RELOAD, THEIR_CONFIG, THEIR_KEY, states
from tests.support import eventually
from tests.support.rotation import GENERATED, config_text, local_provider


async def test_each_bad_input_is_named_and_changes_nothing(make_plane, start_controller, tmp_path):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    await start_controller()
    before = await steps.footprint(plane)

    async def refused(reason, *words, api_server=None, **spec):
        await plane.apply(api_server, **spec)
        await steps.stalled(plane.policy, reason, *words)
        await plane.policy.delete()
        assert await steps.footprint(plane) == before

    await refused("WorkloadNotFound", "Deployment absent", api_server={"name": "absent"})
    await refused("ContainerNotFound", "absent", api_server={"container": "absent"})

    mine = {"secretRef": {"name": "my-key"}}
    await refused("SecretNotFound", "my-key", "encryption key", key=mine)
    await plane.put_secret("my-key", other=b"x")
    await refused("SecretNotFound", "my-key", "no data key", key=mine)
    await plane.put_secret("my-key", key=b"\xfe" * 31)
    await refused("InvalidKey", "my-key", "31 bytes", key=mine)
    await plane.put_secret("my-key", key=base64.b64encode(b"\xfe" * 32))
    await refused("InvalidKey", "base64", key=mine)

    other = {"kubeconfig": {"secretName": "other-kubeconfig"}}
    await refused("SecretNotFound", "other-kubeconfig", api_server=other)
    kubeconfig, ran = yaml.safe_load(plane.guest.kubeconfig.read_text()), tmp_path / "ran"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [str(ran)]}
    kubeconfig["users"][0]["user"] = {"exec": plugin}
    await plane.put_secret("other-kubeconfig", kubeconfig=yaml.safe_dump(kubeconfig).encode())
    await refused("InvalidKubeconfig", "other-kubeconfig", "exec", api_server=other)
    assert not ran.exists()

    elsewhere = {"mode": "Reload", "reload": {"secretName": "not-the-one"}}
    await refused("ConfigUnreadable", "not-the-one", delivery=elsewhere)
    await refused("NotMounted", "automatic-reload=true", delivery=RELOAD)
    await plane.assert_all_under("aescbc:key1")


async def test_a_config_that_is_gone_or_is_not_the_loaded_one_stalls_until_it_is_back(
    make_plane, start_controller
):
    plane = await make_plane(config=MountedConfig(THEIR_CONFIG))
    (pod,) = plane.guest.pods()
    await plane.client.delete(SECRETS, plane.namespace, "encryption-config")
    await start_controller()
    before = await steps.footprint(plane)
    await plane.apply()
    await steps.stalled(plane.policy, "ConfigUnreadable", "encryption-config", pod.name)
    assert await steps.footprint(plane) == before

    other = config_text(local_provider("aescbc", "key2", b"2" * 32))
    await plane.put_secret("encryption-config", **{"config.yaml": other.encode()})
    before = await steps.footprint(plane)
    await steps.stalled(plane.policy, "UnknownConfig", pod.name)
    assert await steps.footprint(plane) == before

    await plane.put_secret("encryption-config", **{"config.yaml": THEIR_CONFIG.encode()})
    await plane.assert_all_under((await plane.policy.ready(completed=1))["activeKey"])
    assert THEIR_KEY in {key.secret for key in (await plane.keyring()).keys.values()}


async def test_rollout_refuses_an_apiserver_behind_a_shell(make_plane, start_controller):
    plane = await make_plane(edit=steps.behind_a_shell)
    await start_controller()
    before = await steps.footprint(plane)
    await plane.apply()
    await steps.stalled(plane.policy, "UnsupportedCommand", "Reload")
    assert await steps.footprint(plane) == before
    await plane.assert_all_under("identity")


def on_the_socket_of(plane, name):
    """Another key, whose plugin cannot run beside that one's."""
    return {"kms": plane.kms("rival")["kms"] | {"endpoint": plane.kms(name)["kms"]["endpoint"]}}


async def test_a_reverted_template_is_repaired_while_the_wanted_key_is_refused(make_plane, start_controller):
    plane = await make_plane()
    original = await plane.guest.workload()
    await start_controller()
    await plane.apply(key=plane.kms("vault"))
    await plane.policy.ready(completed=1)
    await plane.policy.set(key=on_the_socket_of(plane, "vault"))
    await steps.stalled(plane.policy, "SidecarConflict")

    await steps.revert_template(plane, original)
    await eventually(lambda: steps.revision(plane))
    assert await steps.configured(plane) == ["vault", "identity"]
    assert steps.containers(await plane.guest.workload()) == {"kube-apiserver", "kms-vault"}
    await plane.guest.settled()
    assert states(await steps.stalled(plane.policy, "SidecarConflict")) == ["Completed"]
    await plane.assert_all_under("kms:vault")


@pytest.mark.long
async def test_a_rotation_under_way_ends_after_one_sweep_while_the_next_key_is_refused(
    make_plane, start_controller
):
    plane = await make_plane()
    controller = await start_controller()
    await plane.apply(key=plane.kms("vault"), rotation={"holdBefore": ["WritePromote"]})
    await plane.policy.blocked("AwaitingApproval")
    (old,) = plane.guest.pods()
    old.hold()
    await steps.approve(plane, "WritePromote")
    await plane.policy.blocked("PodTerminating", phase="WritePromote")
    await plane.policy.set(key=on_the_socket_of(plane, "vault"), rotation={})
    await plane.policy.until(bool)
    old.release()

    await plane.policy.until(lambda status: states(status) == ["Completed"])
    assert (await steps.stalled(plane.policy, "SidecarConflict"))["activeKey"]["name"] == "vault"
    await steps.after_another_look(plane, controller)
    swept = (await controller.metrics()).value("planekeeper_swept_objects_total")
    assert len(plane.traffic) <= swept < 2 * len(plane.traffic)
    await plane.assert_all_under("kms:vault")

    await plane.policy.set(key=GENERATED)
    await plane.assert_all_under((await plane.policy.ready(completed=2))["activeKey"])
