"""What `planekeeper release` says, on a real apiserver where the test plays the controller."""

import anyio
import pytest

from service.api.meta import Object
from service.api.policy import RELEASE_ANNOTATION
from service.kube.resources import DEPLOYMENTS, ENCRYPTION_POLICIES
from service.release.request import KEYRING_KEPT, RELEASED
from service.runtime.events import EventRecorder
from tests.cli.conftest import cli, policy
from tests.cli.running import finished, report
from tests.fleet.sets import workload
from tests.support import eventually

__all__ = ["cli", "policy"]
pytestmark = pytest.mark.long


async def read(policy):
    return await policy.client.get(ENCRYPTION_POLICIES, policy.namespace, policy.name, Object)


async def test_a_policy_that_is_gone_counts_as_released_only_on_the_controllers_word(cli, policy):
    async def asked():
        found = await read(policy)
        return RELEASE_ANNOTATION in found.metadata.annotations and found

    async def deleted_with_the_event(reason, message):
        async with cli.start("release", "main", "--yes", "--wait") as command:
            found, events = await eventually(asked), EventRecorder(policy.client)
            await policy.delete()
            await anyio.sleep(1)  # the command sees the policy gone before there is an Event
            events.normal(ENCRYPTION_POLICIES, found, reason, message)
            await events.flush()
            return await finished(command)

    done = await deleted_with_the_event(RELEASED, f"It is no longer managed{KEYRING_KEPT}")
    assert (done.code, done.out.endswith("main: released\n")) == (0, True), done
    assert "released already" in (await cli("release", "main")).out

    # The first policy's Event says nothing of a second one, which someone prunes.
    await policy.create()
    done = await deleted_with_the_event("RotationCompleted", "It has a new key")
    assert (done.code, "may still need Planekeeper's Secrets" in done.err) == (1, True), done
    assert (await cli("release", "main")).code == 2


async def test_a_workload_that_is_scaled_to_zero_is_refused_once_it_has_a_key(cli, policy):
    await policy.client.create(DEPLOYMENTS, policy.namespace, workload("kube-apiserver"))
    done = await cli("release", "main", stdin="n\n")
    assert ("into your manifests" in done.err, "nothing was changed" in done.err) == (True, True), done
    await report(policy, "Ready", activeKey={"provider": "aescbc", "name": "a"})
    done = await cli("release", "main", "--yes", "--wait")
    assert (done.code, "is scaled to zero" in done.err) == (1, True), done
    assert RELEASE_ANNOTATION not in (await read(policy)).metadata.annotations
