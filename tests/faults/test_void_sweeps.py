"""In mid-sweep, an object that was passed goes back under the old key. Only a new sweep finds it."""

import secrets

import pytest

from service.keys.keyring import Phase
from service.kube.resources import PODS
from tests.faults.rig import Moment, Rig
from tests.support import eventually
from tests.support.proxy import reply
from tests.support.rotation import GENERATED


@pytest.fixture(scope="module")
async def rig(sandbox, policy_crd):
    async with Rig.start(sandbox, f"void-{secrets.token_hex(3)}", GENERATED) as rig:
        yield rig


async def a_pod_comes_and_goes(rig):
    metadata = {"name": "visitor", "labels": {"app": "kube-apiserver"}}
    spec = {"containers": [{"name": "other", "image": "none"}]}
    await rig.sandbox.client.create(PODS, rig.guest.namespace, {"metadata": metadata, "spec": spec})
    await rig.sandbox.client.delete(PODS, rig.guest.namespace, "visitor", grace_seconds=0)


async def the_apiserver_restarts(rig):
    rig.guest.servers()[0].pod.kill()


async def the_kubeconfig_is_renewed(rig):
    async def refuse_the_old_one(proxy, request):
        if "Authorization" in request.headers:
            return await proxy._relay(request, await request.read())
        return await reply(401)(proxy, request)

    rig.pods.inject(refuse_the_old_one, times=None)
    renewed = rig.guest.authority.kubeconfig(rig.guest.url, token="renewed")
    await rig.plane.put_secret("admin-kubeconfig", kubeconfig=renewed)


@pytest.mark.parametrize(
    "change",
    [
        a_pod_comes_and_goes,
        pytest.param(the_apiserver_restarts, marks=pytest.mark.long),
        pytest.param(the_kubeconfig_is_renewed, marks=pytest.mark.long),
    ],
)
async def test_the_sweep_starts_again_if(rig, change):
    key, stale = min((await rig.guest.stored("secrets")).items())
    rig.reset()
    rig.stop_at([(Phase.MIGRATING, Moment.SWEEPING)])
    await rig.policy.set(rotation={"trigger": change.__name__})
    await rig.stopped()

    async def it_was_swept():
        return (await rig.guest.stored("secrets"))[key] != stale

    await eventually(it_was_swept)
    await rig.guest.etcd.put(key, stale)
    await change(rig)
    rig.resume()
    status = await rig.policy.ready(timeout=400)
    assert rig.early == []
    await rig.plane.assert_all_under(status["activeKey"])
