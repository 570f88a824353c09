"""Only what can wake a policy is cached, and no pod slips through as a namespace comes or goes."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest

from service.api.blockers import Blocked
from service.api.meta import Object, ObjectKey, Selector
from service.api.workloads import PodSummary
from service.kube.resources import CONFIG_MAPS, PODS, SECRETS
from service.watchers import partial, pods, reflector
from service.watchers.informer import Informer
from service.watchers.interests import Interests
from service.watchers.partial import PartialInformer
from service.watchers.pods import PodTracker
from service.watchers.reflector import Notifier
from tests.support.proxy import Proxy, hang, reply
from tests.support.waiting import eventually

WATCH, FILL = "/pods.*watch=true", "/pods.*resourceVersionMatch=Exact"


@pytest.fixture
async def proxy(sandbox, namespace, monkeypatch):
    monkeypatch.setattr(reflector, "MIN_BACKOFF", 0.02)
    monkeypatch.setattr(partial, "RETRY_SECONDS", 0.02)
    await sandbox.create_namespace(namespace)
    async with Proxy(sandbox.authority, sandbox.url, admin=True) as proxy:
        yield proxy


class Tenant:
    """A namespace whose ConfigMap stands for a policy."""

    def __init__(self, client, namespace):
        self.client, self.key = client, ObjectKey(namespace, "main")

    async def add_pod(self, name):
        spec = {"nodeName": "elsewhere", "containers": [{"name": "main", "image": "none"}]}
        await self.client.create(PODS, self.key.namespace, {"metadata": {"name": name}, "spec": spec})

    async def force_delete(self, name):
        await self.client.delete(PODS, self.key.namespace, name, grace_seconds=0)

    async def put_in_shard(self, shard):
        await self.client.patch(CONFIG_MAPS, *self.key, {"metadata": {"labels": {"shard": shard}}})


@pytest.fixture
async def tenant(sandbox, proxy, namespace):
    tenant = Tenant(sandbox.client, namespace)
    await sandbox.client.create(CONFIG_MAPS, namespace, {"metadata": {"name": "main"}})
    for name in "ab":
        await tenant.add_pod(name)
    return tenant


def late(release):
    """A fault: the apiserver answers at once, and its answer is held back."""

    async def fault(proxy, request):
        async with proxy.forward(request, b"") as response:
            body = await response.read()
        await release.wait()
        return await reply(200, body)(proxy, request)

    return fault


@asynccontextmanager
async def tracking(proxy, tenant):
    """Pods are watched all over the cluster and through the proxy. Owners are not."""
    key = tenant.key
    async with proxy.connect() as client, anyio.create_task_group() as tasks:
        owners = Informer(tenant.client, CONFIG_MAPS, Object, labels=f"shard={key.namespace}")
        cache = PartialInformer(client, PODS, PodSummary)
        tracker = PodTracker(cache, owners, lambda key: None)

        async def move(*, into_shard):
            await tenant.put_in_shard(key.namespace if into_shard else "other")
            await eventually(lambda: bool(owners.get(key)) == into_shard, interval=0.01)

        async def seen():
            """The pods that are cached, and those that have gone."""
            await tracker.follow(key, Selector())
            watched = tracker.watched(key)
            return sorted(pod.name for pod in watched.cached), [each.pod.name for each in watched.departures]

        async def sees(*wanted):
            async def check():
                assert await seen() == wanted
                return True

            await eventually(check, interval=0.01)

        for informer in (owners, cache):
            tasks.start_soon(informer.run)
        await eventually(lambda: any("watch" in each.query for each in proxy.requests), interval=0.01)
        yield SimpleNamespace(cache=cache, tracker=tracker, move=move, seen=seen, sees=sees)
        tasks.cancel_scope.cancel()


async def test_a_namespace_is_cached_whole_from_entering_the_shard_until_it_has_left(proxy, tenant):
    async with tracking(proxy, tenant) as it:
        assert list(it.cache) == []
        for name, names in (("c", "abc"), ("d", "abcd")):
            await tenant.add_pod(name)
            await it.move(into_shard=True)
            await it.sees(list(names), [])
            await it.move(into_shard=False)
            it.tracker.forget(tenant.key)
            assert list(it.cache) == []
        assert it.cache.lists == 1, "a gap would void every sweep"


async def test_a_policy_that_is_there_at_the_start_costs_no_list_of_its_own(proxy, tenant):
    await tenant.put_in_shard(tenant.key.namespace)
    async with tracking(proxy, tenant) as it:
        assert await it.seen() == (["a", "b"], [])
    assert {each.path for each in proxy.requests} == {PODS.path()}


async def test_a_standby_knows_of_a_pod_that_vanished_though_it_follows_nothing(proxy, tenant):
    async with tracking(proxy, tenant) as it:
        await it.move(into_shard=True)
        await tenant.force_delete("a")
        await eventually(lambda: [pod.name for pod in it.cache] == ["b"], interval=0.01)
        await it.sees(["b"], ["a"])


@pytest.mark.parametrize("expires", [False, True])
async def test_a_pod_that_vanishes_while_the_watch_lags_is_cached_until_it_is_known_how(
    proxy, tenant, expires
):
    proxy.inject(hang, path=WATCH, times=None)
    async with tracking(proxy, tenant) as it:
        await tenant.force_delete("a")
        await it.move(into_shard=True)
        assert await it.seen() == (["a", "b"], [])
        proxy.heal()
        proxy.inject(reply(410), path=WATCH, times=int(expires))
        proxy.cut()
        await it.sees(["b"], ["a"])
        assert it.cache.lists == 1 + expires


async def test_a_slow_list_neither_brings_back_a_pod_nor_hides_one(proxy, tenant):
    release = anyio.Event()

    async with tracking(proxy, tenant) as it:
        rule = proxy.inject(late(release), path=FILL)
        await it.move(into_shard=True)
        await eventually(lambda: rule.hits, interval=0.01)
        await tenant.force_delete("a")
        await tenant.add_pod("c")
        await eventually(lambda: list(it.cache), interval=0.01)
        release.set()
        assert await it.seen() == (["b", "c"], ["a"])


async def test_nothing_is_judged_until_the_namespace_could_be_listed(proxy, tenant, monkeypatch):
    async with tracking(proxy, tenant) as it:
        proxy.inject(reply(500), path=FILL, times=None)
        await it.move(into_shard=True)
        with monkeypatch.context() as patched:
            patched.setattr(pods, "FILL_SECONDS", 0.1)
            with pytest.raises(Blocked, match=tenant.key.namespace):
                await it.seen()
        proxy.heal()
        proxy.inject(reply(410), path=FILL, times=None)  # etcd has been compacted meanwhile
        assert await it.seen() == (["a", "b"], [])


async def test_a_namespace_that_joins_in_the_middle_of_a_relist_is_listed_after_it(proxy, tenant):
    release = anyio.Event()

    async with tracking(proxy, tenant) as it:
        proxy.inject(reply(410), path=WATCH)
        relist = proxy.inject(late(release), path=r"/v1/pods\?limit")
        proxy.cut()
        await eventually(lambda: relist.hits, interval=0.01)
        await it.move(into_shard=True)
        await tenant.add_pod("c")
        assert not await it.cache.is_complete(tenant.key.namespace, within=0.1)
        release.set()
        await it.sees(["a", "b", "c"], [])


async def test_a_pod_that_comes_and_goes_is_seen_while_its_owner_is_briefly_out_of_the_shard(proxy, tenant):
    async with tracking(proxy, tenant) as it:
        await it.move(into_shard=True)
        await it.seen()
        await it.move(into_shard=False)
        await tenant.add_pod("c")
        await tenant.force_delete("c")
        await it.move(into_shard=True)
        await it.sees(["a", "b"], ["c"])
        assert len(it.tracker.watched(tenant.key).arrivals) == 1


async def test_a_secret_wakes_its_dependents_and_so_does_a_gap_in_the_watch(sandbox, proxy, namespace):
    async def create(name):
        await sandbox.client.create(SECRETS, namespace, {"metadata": {"name": name}})

    woken = []
    interests = Interests(lambda key, initial=False: woken.append((key.name, initial)))
    async with proxy.connect() as client, anyio.create_task_group() as tasks:
        notifier = Notifier(client, SECRETS)
        interests.follow(notifier)
        tasks.start_soon(notifier.run)
        await notifier.synced.wait()
        interests.add(ObjectKey(namespace, "reads-it"), SECRETS, "key")
        interests.add(ObjectKey(namespace, "reads-no-secret"), CONFIG_MAPS, "key")
        await create("unrelated")
        await create("key")
        await eventually(lambda: woken, interval=0.01)

        proxy.stall()
        proxy.cut()
        await sandbox.client.delete(SECRETS, namespace, "key")
        proxy.heal()
        proxy.inject(reply(410), path="watch=true")
        await eventually(lambda: len(woken) == 2, interval=0.01)
        assert woken == [("reads-it", False), ("reads-it", True)]
        tasks.cancel_scope.cancel()
    assert [each.query for each in proxy.requests if "watch" not in each.query] == 2 * [{"limit": "1"}]
