"""docs/recovery.md, step by step: the management cluster was restored, in whole or in part."""

import pytest

from service.kube.resources import ENCRYPTION_POLICIES, SECRETS
from tests.rotation_e2e import steps
from tests.rotation_e2e.recovering import (
    HELD,
    config_secrets,
    delete_secrets,
    recovered,
    rotate_with_an_export,
    run,
)

pytestmark = pytest.mark.long

KEPT, LOST, OLDER = "kept", "lost", "older"
MIXES = [
    (OLDER, OLDER, OLDER),
    (LOST, LOST, KEPT),
    (OLDER, KEPT, LOST),
    (KEPT, LOST, OLDER),
    (LOST, OLDER, LOST),
]


@pytest.mark.parametrize(("keyring", "configs", "workload"), MIXES)
async def test_an_import_is_enough_whatever_became_of_the_keyring_the_configs_and_the_workload(
    cli, make_plane, start_controller, tmp_path, keyring, configs, workload
):
    plane, export = await make_plane(), tmp_path / "export"
    manifest = await plane.guest.workload()
    controller = await start_controller()
    await plane.apply(previousKeysLimit=0)
    retired = (await plane.policy.ready(completed=1))["activeKey"]
    older_keyring, older_configs = await plane.keyring_bytes(), await config_secrets(plane)
    older_workload = await plane.guest.workload()
    await plane.policy.set(rotation=HELD)
    await rotate_with_an_export(cli, plane, export)

    # Paused, so that the controller finds all the damage at once, as it would after a restore.
    changes = {"paused": True, "rotation": None if keyring == OLDER else {"holdBefore": None}}
    await plane.client.patch(ENCRYPTION_POLICIES, plane.namespace, "main", {"spec": changes})
    await plane.policy.until(bool)
    if keyring == LOST:
        await plane.client.delete(SECRETS, plane.namespace, plane.keyring_name)
    elif keyring == OLDER:
        await plane.put_secret(plane.keyring_name, **{"keyring.json": older_keyring})
    if configs != KEPT:
        await delete_secrets(plane, await config_secrets(plane))
    for secret in older_configs if configs == OLDER else ():
        await plane.client.create(SECRETS, plane.namespace, steps.manifest_of(secret))
    if workload == LOST:
        await steps.delete_workload(plane)
        await steps.create_workload(plane, manifest)
    elif workload == OLDER:
        await steps.revert_template(plane, older_workload)
    await plane.policy.set(paused=False)
    await steps.after_another_look(plane, controller)

    await run(cli, "keyring", "import", "main", "-f", export)
    assert (await recovered(cli, plane, controller))["activeKey"] != retired
