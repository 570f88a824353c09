"""What the tests of the canary and of verification see in a guest and in a policy's Events."""

import json
import re
import secrets

from service.kube.resources import CONFIG_MAPS, CRDS, EVENTS, NAMESPACES
from tests.support import eventually

GROUP = "canary.planekeeper.io"
OFTEN = ["--verify-interval=2s", "--key-id-poll-interval=2s"]


async def is_removed(guest):
    return not any(each["spec"]["group"] == GROUP for each in await guest.client.list(CRDS))


async def key_ids(guest, key):
    """The key_ids that the stored Secrets are under."""
    stored = (await guest.stored("secrets")).values()
    return {re.search(rf"{key}#\d+".encode(), value)[0].decode() for value in stored}


async def says(policy, *words, timeout=180):
    """The first status in which one blocker or condition holds all these words."""

    def holds(status):
        texts = map(json.dumps, (*status.get("blockers", []), *status["conditions"]))
        return any(all(word in text for word in words) for text in texts)

    return await policy.until(holds, timeout)


async def verified(policy, answer, *words, timeout=180):
    def holds(status):
        found = [
            each for each in status["conditions"] if (each["type"], each["status"]) == ("Verified", answer)
        ]
        return found and all(word in json.dumps(found) for word in words)

    return await policy.until(holds, timeout)


async def event(plane, reason, *words):
    """The first Event with this reason whose message holds all these words."""

    async def find():
        events = await plane.client.list(EVENTS, plane.namespace)
        ours = [each for each in events if each["source"].get("component") == "planekeeper"]
        found = [e for e in ours if e["reason"] == reason and all(word in e["message"] for word in words)]
        assert found, [(each["reason"], each["message"]) for each in ours]
        return found[0]

    return await eventually(find, timeout=60)


async def assert_it_tidies_up(guest, version):
    """A kube-controller-manager that starts now collects an orphan and deletes a namespace."""
    name = f"litter-{secrets.token_hex(3)}"
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "gone"}
    await guest.client.create(
        CONFIG_MAPS, "default", {"metadata": {"name": name, "ownerReferences": [owner]}}
    )
    await guest.client.create(NAMESPACES, None, {"metadata": {"name": name}})
    await guest.client.delete(NAMESPACES, None, name)

    async def both_are_gone():
        assert await guest.client.find(CONFIG_MAPS, "default", name) is None
        return await guest.client.find(NAMESPACES, None, name) is None

    process = await guest.start_controller_manager(version)
    await eventually(both_are_gone, interval=0.5)
    await process.stop()
