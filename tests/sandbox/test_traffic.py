"""What the last reading of every Secret counts as unreadable."""

from types import SimpleNamespace

import pytest

from service.kube.errors import ApiError, Details, TransportError
from service.sandbox.traffic import Traffic

GONE = TransportError("No route to host")
KEYLESS = ApiError("GET", 500, "no matching prefix found", Details(), 0)


async def unreadable_through(*replicas):
    """Each replica is whether it is exiting, and how its reads fail."""
    stored = {}

    async def create(_, namespace, body):
        stored[body["metadata"]["name"]] = SimpleNamespace(data=body["data"])

    def server(exiting, error):
        async def get(_, namespace, name, model):
            if error:
                raise error
            return stored[name]

        return SimpleNamespace(pod_name="pod", exiting=exiting, client=SimpleNamespace(get=get))

    servers = [server(*each) for each in replicas]
    traffic = Traffic(SimpleNamespace(client=SimpleNamespace(create=create), servers=lambda: servers))
    await traffic.seed(2)
    return sorted(await traffic.unreadable())


async def test_a_replica_that_has_exited_and_is_still_listed_makes_nothing_unreadable():
    assert await unreadable_through((True, GONE), (False, None)) == []


@pytest.mark.parametrize(
    "replicas",
    [[], [(True, GONE)], [(False, GONE), (False, None)], [(True, KEYLESS), (False, None)]],
    ids=["none", "only one that has exited", "a silent one", "an exiting one that lacks the key"],
)
async def test_every_other_failure_counts(replicas):
    assert await unreadable_through(*replicas) == ["secret-0", "secret-1"]
