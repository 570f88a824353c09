import pytest

from service.api.meta import Object
from service.kube.resources import CONFIG_MAPS, EVENTS
from service.runtime import events
from service.runtime.events import EventRecorder
from tests.support.proxy import Proxy, reply


@pytest.fixture
async def subject(sandbox, namespace):
    await sandbox.create_namespace(namespace)
    name = "n" * 253
    await sandbox.client.create(CONFIG_MAPS, namespace, {"metadata": {"name": name}})
    return await sandbox.client.get(CONFIG_MAPS, namespace, name, Object)


async def stored(sandbox, namespace):
    return sorted((e["type"], e["message"], e["count"]) for e in await sandbox.client.list(EVENTS, namespace))


async def test_a_repeated_event_is_sent_once(sandbox, namespace, subject):
    recorder = EventRecorder(sandbox.client)
    for _ in range(50):
        recorder.warning(CONFIG_MAPS, subject, "PodTerminating", "pod-a")
        recorder.normal(CONFIG_MAPS, subject, "PodTerminating", "pod-b")
        await recorder.flush()
    assert await stored(sandbox, namespace) == [("Normal", "pod-b", 1), ("Warning", "pod-a", 1)]


async def test_a_later_repeat_raises_the_count_even_if_the_event_expired(
    sandbox, namespace, subject, monkeypatch
):
    monkeypatch.setattr(events, "REPEAT_SECONDS", 0)
    recorder = EventRecorder(sandbox.client)

    async def repeat():
        recorder.normal(CONFIG_MAPS, subject, "Again", "again")
        await recorder.flush()
        return await stored(sandbox, namespace)

    await repeat()
    assert await repeat() == [("Normal", "again", 2)]
    (event,) = await sandbox.client.list(EVENTS, namespace)
    await sandbox.client.delete(EVENTS, namespace, event["metadata"]["name"])
    assert await repeat() == [("Normal", "again", 3)]


async def test_a_refused_event_does_not_stop_the_next(sandbox, namespace, subject):
    async with Proxy(sandbox.authority, sandbox.url, admin=True) as proxy, proxy.connect() as client:
        proxy.inject(reply(500))
        recorder = EventRecorder(client)
        recorder.normal(CONFIG_MAPS, subject, "First", "first")
        recorder.normal(CONFIG_MAPS, subject, "Second", "second")
        await recorder.flush()
    assert await stored(sandbox, namespace) == [("Normal", "second", 1)]
