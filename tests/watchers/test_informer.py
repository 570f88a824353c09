import json
from contextlib import asynccontextmanager

import anyio
import pytest
import structlog

from service.api.meta import Model, Named, ObjectKey
from service.kube.resources import CONFIG_MAPS, CRDS, SECRETS, Resource
from service.sandbox.pki import encode
from service.watchers import reflector as module
from service.watchers.informer import Informer
from tests.support.proxy import Proxy, cut, hang, reply
from tests.support.waiting import eventually


class Data(Model, frozen=True):
    value: str = ""
    number: int = 0  # a ConfigMap holds only strings, so setting this makes one unreadable


class Item(Named, frozen=True):
    data: Data = Data()


@pytest.fixture
async def proxy(sandbox, namespace, monkeypatch):
    monkeypatch.setattr(module, "MIN_BACKOFF", 0.02)
    await sandbox.create_namespace(namespace)
    async with Proxy(sandbox.authority, sandbox.url, admin=True) as proxy:
        yield proxy


@pytest.fixture
def put(sandbox, namespace):
    async def put(name, **data):
        await sandbox.client.create(CONFIG_MAPS, namespace, {"metadata": {"name": name}, "data": data})

    return put


@asynccontextmanager
async def informing(proxy, namespaces, resource=CONFIG_MAPS, model=Item, **options):
    """A synced informer, and what it has reported as (change, name) pairs."""
    changes = []

    def record(change):
        kind = "listed" if change.initial else "added" if not change.old else "changed"
        changes.append((kind if change.new else "deleted", change.latest.name))

    async with proxy.connect() as client, anyio.create_task_group() as tasks:
        informer = Informer(client, resource, model, namespaces=namespaces, **options)
        informer.subscribe(record)
        tasks.start_soon(informer.run)
        await eventually(informer.synced.is_set, interval=0.01)
        yield informer, changes
        tasks.cancel_scope.cancel()


def lists(proxy):
    return [seen for seen in proxy.requests if "watch" not in seen.query]


async def test_it_lists_in_pages_and_then_follows_changes(sandbox, proxy, namespace, put):
    for start in range(0, 510, 30):
        async with anyio.create_task_group() as tasks:
            for number in range(start, start + 30):
                tasks.start_soon(put, f"item-{number}")
    async with informing(proxy, [namespace]) as (informer, changes):
        assert len(list(informer)) == len(changes) == 510
        assert {kind for kind, _ in changes} == {"listed"}
        changes.clear()
        await put("new")
        await sandbox.client.patch(CONFIG_MAPS, namespace, "new", {"data": {"value": "2"}})
        await sandbox.client.delete(CONFIG_MAPS, namespace, "item-0")
        await eventually(lambda: len(changes) == 3)
        assert changes == [("added", "new"), ("changed", "new"), ("deleted", "item-0")]
        assert informer.get(ObjectKey(namespace, "new")).data.value == "2"
    assert ["continue" in seen.query for seen in lists(proxy)] == [False] + 10 * [True]


async def test_after_a_410_it_lists_again_and_reports_only_what_it_missed(sandbox, proxy, namespace, put):
    for name in ("same", "edited", "gone"):
        await put(name)
    await sandbox.client.create(CONFIG_MAPS, "default", {"metadata": {"name": namespace}})
    proxy.inject(hang, path=f"{namespace}/configmaps.*watch=true", times=None)
    async with informing(proxy, [namespace, "default"]) as (informer, changes):
        changes.clear()
        await sandbox.client.patch(CONFIG_MAPS, namespace, "edited", {"data": {"value": "2"}})
        await sandbox.client.delete(CONFIG_MAPS, namespace, "gone")
        await put("new")
        proxy.heal()
        proxy.inject(reply(410), path=f"{namespace}/configmaps.*watch=true")
        proxy.cut()
        await eventually(lambda: len(changes) >= 3)
        assert sorted(changes) == [("added", "new"), ("changed", "edited"), ("deleted", "gone")]
        assert informer.get(ObjectKey("default", namespace))


async def test_a_broken_watch_resumes_from_its_bookmark_without_a_list(proxy, namespace, put, sandbox):
    marked = {}

    async def late_bookmark(proxy, request):
        unrelated = await sandbox.client.create(SECRETS, namespace, {"metadata": {"name": "unrelated"}})
        marked["resourceVersion"] = unrelated["metadata"]["resourceVersion"]
        line = json.dumps({"type": "BOOKMARK", "object": {"metadata": marked}})
        return await reply(200, f"{line}\n".encode())(proxy, request)

    proxy.inject(late_bookmark, path="watch=true")
    broken = proxy.inject(cut, path="watch=true", times=3)
    async with informing(proxy, [namespace]) as (_, changes):
        await eventually(lambda: broken.hits)
        await put("second")
        await eventually(lambda: ("added", "second") in changes)
    assert len(lists(proxy)) == 1
    assert proxy.requests[-1].query["resourceVersion"] == marked["resourceVersion"]


async def test_a_dead_connection_is_noticed(proxy, namespace, put, monkeypatch):
    monkeypatch.setattr(module, "WATCH_SECONDS", (1, 1))
    monkeypatch.setattr("service.kube.watch.DEADLINE_MARGIN", 0.2)
    proxy.inject(hang, path="watch=true")
    restarts = []
    async with informing(proxy, [namespace], on_restart=restarts.append) as (_, changes):
        await put("unseen")
        await eventually(lambda: changes == [("added", "unseen")])
    assert restarts[0] == "error"


async def test_watches_that_end_at_once_back_off_with_jitter(proxy, namespace, monkeypatch):
    pauses = []

    class Impatient:
        def __getattr__(self, name):
            return getattr(anyio, name)

        async def sleep(self, seconds):
            pauses.append(seconds)

    monkeypatch.setattr(module, "anyio", Impatient())
    proxy.inject(reply(200, b""), path="watch=true", times=12)
    async with informing(proxy, [namespace]):
        await eventually(lambda: len(pauses) >= 12)
    limits = [min(module.MIN_BACKOFF * 2**n, module.MAX_BACKOFF) for n in range(12)]
    assert all(limit / 2 <= pause < limit for pause, limit in zip(pauses, limits, strict=False))


async def test_a_crd_is_picked_up_when_installed_and_let_go_when_removed(
    sandbox, proxy, namespace, monkeypatch
):
    monkeypatch.setattr(module, "NOT_INSTALLED_SECONDS", 0.1)
    widgets = Resource(f"{namespace}.test", "v1", "widgets", "Widget")
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object"}},
    }
    names = {"plural": "widgets", "kind": "Widget"}
    spec = {"group": widgets.group, "scope": "Namespaced", "names": names, "versions": [version]}
    crd = {
        "apiVersion": CRDS.api_version,
        "kind": CRDS.kind,
        "metadata": {"name": str(widgets)},
        "spec": spec,
    }
    async with informing(proxy, [], widgets) as (informer, changes):
        assert not informer.installed
        await sandbox.install_crds([json.dumps(crd)])
        await sandbox.client.create(widgets, namespace, {"metadata": {"name": "first"}})
        await eventually(lambda: informer.installed and changes)
        await sandbox.client.delete(CRDS, None, str(widgets))
        await eventually(lambda: not informer.installed)
    assert changes == [("added", "first"), ("deleted", "first")]


async def test_a_secrets_data_is_neither_fetched_nor_cached(sandbox, proxy, namespace):
    async def create(name):
        metadata = {"name": name, "annotations": {"last-applied": "canary"}}
        await sandbox.client.create(
            SECRETS, namespace, {"metadata": metadata, "data": {"value": encode(b"k")}}
        )

    await create("listed")
    async with informing(proxy, [namespace], SECRETS, metadata_only=True) as (informer, changes):
        await create("watched")
        await eventually(lambda: len(changes) == 2)
        assert [item.data for item in informer] == [Data(), Data()]
        assert "canary" not in repr(list(informer))


async def test_an_object_that_leaves_the_selector_is_deleted_from_the_cache(sandbox, proxy, namespace, put):
    await put("item")
    async with informing(proxy, [namespace], labels="shard=a") as (_, changes):
        for shard in "ab":
            await sandbox.client.patch(
                CONFIG_MAPS, namespace, "item", {"metadata": {"labels": {"shard": shard}}}
            )
        await eventually(lambda: changes == [("added", "item"), ("deleted", "item")])


async def test_an_unreadable_object_is_dropped_and_stops_no_other(sandbox, proxy, namespace, put):
    await put("bad", number="x")
    await put("spoiled")
    with structlog.testing.capture_logs() as logs:
        async with informing(proxy, [namespace]) as (_, changes):
            await sandbox.client.patch(CONFIG_MAPS, namespace, "spoiled", {"data": {"number": "x"}})
            await put("good")
            await eventually(lambda: ("added", "good") in changes)
    assert changes == [("listed", "spoiled"), ("deleted", "spoiled"), ("added", "good")]
    skipped = [line["object"] for line in logs if line["event"] == "object skipped"]
    assert skipped == [f"{namespace}/bad", f"{namespace}/spoiled"]
