"""The steps that the procedures of docs/recovery.md have in common."""

from service.kube.resources import SECRETS
from tests.rotation_e2e import steps

HELD = {"holdBefore": ["WritePromote"]}


async def run(cli, *arguments, code=0):
    done = await cli(*arguments)
    assert done.code == code, done.out + done.err
    return done


async def rotate(cli, plane):
    await run(cli, "rotate", "main", "--timeout=5m")
    return (await plane.policy.ready())["activeKey"]


async def rotate_with_an_export(cli, plane, file):
    """Backing up: the policy holds before WritePromote."""
    await run(cli, "rotate", "main", "--timeout=5m", code=4)
    await run(cli, "keyring", "export", "main", "-f", file, "--force")
    await run(cli, "approve", "main", "--timeout=5m")
    return (await plane.policy.ready())["activeKey"]


async def config_secrets(plane):
    listed = await plane.client.list(SECRETS, plane.namespace)
    return [each for each in listed if each["metadata"]["name"].startswith("planekeeper-config-")]


async def delete_secrets(plane, secrets):
    for secret in secrets:
        await plane.client.delete(SECRETS, plane.namespace, secret["metadata"]["name"])


async def lose_the_control_plane(plane):
    """All that is left is etcd, and the certificates that its owner would issue again."""
    await plane.policy.delete()
    await steps.delete_workload(plane)
    await delete_secrets(plane, await config_secrets(plane))
    await plane.client.delete(SECRETS, plane.namespace, plane.keyring_name)
    # As after an hour. A Lease that has not expired only adds 30 s at the gate.
    await plane.guest.etcd.replace(f"{plane.guest.etcd_prefix}/leases/kube-system/", {})


async def recovered(cli, plane, controller):
    """The status, once it is Ready with every Secret readable and under the key that new pods write with."""
    await steps.after_another_look(plane, controller)
    status = await plane.policy.ready(timeout=300)
    await plane.guest.settled()
    assert (await steps.configured(plane))[0] == status["activeKey"]["name"]
    await plane.assert_all_under(status["activeKey"])
    await run(cli, "audit", "main", "--endpoints", plane.guest.etcd_url)
    return status
