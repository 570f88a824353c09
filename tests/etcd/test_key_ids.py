"""A KMS key that rotates in place keeps its name, so only a value's key_id tells that it was left behind."""

import pytest

from tests.rotation_e2e import steps
from tests.support import canary, eventually


@pytest.mark.long
async def test_a_sweep_does_not_end_while_etcd_holds_a_value_under_an_earlier_key_id(
    sandbox, make_plane, start_controller, namespace
):
    plane = await make_plane()
    guest, policy = plane.guest, plane.policy
    await start_controller(args=canary.OFTEN)
    await plane.apply(key=plane.kms(namespace), datastore={"endpoints": [guest.etcd.url]})
    await policy.ready(completed=1)
    path, value = next(iter((await guest.stored("secrets")).items()))
    hidden = f"{guest.etcd_prefix}/route.example.com/routes/default/a"
    await guest.etcd.put(hidden, value)

    async def swept_to(key_id):
        return await canary.key_ids(guest, namespace) == {key_id}

    second = sandbox.rotate_kms_key(namespace)
    guest.pods()[0].kill()  # or it takes a minute to notice
    status = await policy.until(
        lambda status: "KeyStillInUse" in steps.reasons(status) or steps.states(status).count("Completed") > 1
    )
    assert steps.states(status).count("Completed") == 1
    await policy.blocked("KeyStillInUse", hidden)

    await guest.etcd.put(path, value)
    await eventually(lambda: swept_to(second), timeout=120, interval=0.5)

    # The sweep that waits must not go on holding etcd against a key_id that no longer writes.
    third = sandbox.rotate_kms_key(namespace)
    await eventually(lambda: swept_to(third), timeout=240, interval=0.5)
    await guest.etcd.delete_all([hidden])
    status = await policy.ready(timeout=150)
    assert status["datastore"].get("notes") is None
    await plane.assert_all_under(f"kms:{namespace}")
