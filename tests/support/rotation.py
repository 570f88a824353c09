"""A guest with Secrets and a policy, and the questions that rotation tests ask of it."""

import asyncio
import base64
import json
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest

from service.census.stored import key_of
from service.keys import keyring_format
from service.kube.client import JSON_PATCH
from service.kube.resources import ENCRYPTION_POLICIES, SECRETS
from service.reconcilers.encryption.store import DATA_KEY, keyring_name
from service.sandbox.traffic import Traffic
from tests.support import eventually

GENERATED = {"generated": {}}
PLAINTEXT = {"plaintext": {}}


def policy_body(name="main", *, api_server=None, **spec):
    target = {"name": "kube-apiserver", "kubeconfig": {"secretName": "admin-kubeconfig"}} | (api_server or {})
    return {"metadata": {"name": name}, "spec": {"apiServer": target, "key": GENERATED} | spec}


def config_text(*providers, resources=("secrets",)):
    groups = [{"resources": list(resources), "providers": list(providers)}]
    return json.dumps(
        {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": groups}
    )


def local_provider(cipher, name, secret):
    return {cipher: {"keys": [{"name": name, "secret": base64.b64encode(secret).decode()}]}}


class Policy:
    def __init__(self, client, namespace, name="main"):
        self.client, self.namespace, self.name = client, namespace, name
        self.seen = {}  # the last status read, for a failure's message

    async def create(self, **spec):
        await self.client.create(ENCRYPTION_POLICIES, self.namespace, policy_body(self.name, **spec))
        return self

    async def set(self, **spec):
        """Replaces these fields of the spec, whole."""
        patch = [{"op": "add", "path": f"/spec/{name}", "value": value} for name, value in spec.items()]
        await self.client.patch(ENCRYPTION_POLICIES, self.namespace, self.name, patch, kind=JSON_PATCH)

    async def delete(self):
        await self.client.delete(ENCRYPTION_POLICIES, self.namespace, self.name)

    async def status(self):
        """Empty until it describes the present spec."""
        policy = await self.client.get(ENCRYPTION_POLICIES, self.namespace, self.name)
        self.seen = policy.get("status", {})
        return self.seen if self.seen.get("observedGeneration") == policy["metadata"]["generation"] else {}

    async def until(self, check, timeout=180):
        """The first status that passes `check`."""

        async def passes():
            status = await self.status()
            assert status and check(status), json.dumps(self.seen, indent=1)  # noqa: PT018
            return status

        return await eventually(passes, timeout=timeout)

    async def ready(self, *, completed=None, timeout=180):
        def check(status):
            done = [entry for entry in status.get("history", []) if entry["state"] == "Completed"]
            return condition(status, "Ready")["status"] == "True" and completed in (None, len(done))

        return await self.until(check, timeout)

    async def phase(self, phase, timeout=180):
        return await self.until(lambda status: status.get("phase") == phase, timeout)

    async def blocked(self, reason, naming="", *, phase=None, timeout=180):
        """The first blocker with this reason whose message holds `naming`."""

        def found(status):
            blockers = status.get("blockers", []) if phase in (None, status.get("phase")) else []
            return next((b for b in blockers if b["reason"] == reason and naming in b["message"]), None)

        return found(await self.until(found, timeout))

    async def approve(self, token):
        patch = {"metadata": {"annotations": {"planekeeper.io/approve": token}}}
        await self.client.patch(ENCRYPTION_POLICIES, self.namespace, self.name, patch)


def condition(status, kind):
    return next(each for each in status["conditions"] if each["type"] == kind)


class Plane:
    def __init__(self, sandbox, guest):
        self.sandbox, self.client, self.guest, self.namespace = (
            sandbox,
            sandbox.client,
            guest,
            guest.namespace,
        )
        self.policy = Policy(sandbox.client, guest.namespace)
        self.traffic = Traffic(guest)
        self.keyring_name = keyring_name(guest.kind, "kube-apiserver")

    async def apply(self, api_server=None, **spec):
        return await self.policy.create(api_server={"kind": self.guest.kind} | (api_server or {}), **spec)

    def kms(self, name, **options):
        return {"kms": self.sandbox.kms_key(name, **options)}

    async def put_secret(self, name, **data):
        """In the management cluster."""
        if await self.client.find(SECRETS, self.namespace, name):
            await self.client.patch(SECRETS, self.namespace, name, {"data": data})
        else:
            await self.client.create(SECRETS, self.namespace, {"metadata": {"name": name}, "data": data})

    async def keyring_bytes(self):
        secret = await self.client.find(SECRETS, self.namespace, self.keyring_name)
        return secret and base64.b64decode(secret["data"][DATA_KEY])

    async def keyring(self):
        return keyring_format.decode(await self.keyring_bytes())

    async def stored_under(self, resource="secrets"):
        """How many values etcd holds under each key, such as "kms:vault-1" or "identity"."""
        return Counter(str(key_of(value)) for value in (await self.guest.stored(resource)).values())

    async def assert_all_under(self, key, resource="secrets"):
        """`key` is one from a status, or a name such as "kms:vault-1". Also reads every value back."""
        name = key if isinstance(key, str) else ":".join(filter(None, (key["provider"], key.get("name"))))
        stored = await self.stored_under(resource)
        assert set(stored) == {name}, stored
        unreadable = await self.traffic.unreadable()
        assert not unreadable, (self.traffic.failed_reads[-3:], self.traffic.wrong_values[-3:])

    @asynccontextmanager
    async def under_traffic(self, interval=0.2, *, strict=True):
        """With `strict`, no read may fail; without, none may fail for want of a key."""
        traffic = self.traffic
        task = asyncio.create_task(traffic.run(interval))
        try:
            yield traffic
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        assert traffic.reads > 0
        assert (traffic.failed_reads if strict else traffic.keyless_reads) == []
        assert traffic.wrong_values == []


@pytest.fixture
async def make_plane(sandbox, make_guest, policy_crd):
    """Takes the options of `make_guest`, with one replica unless told otherwise."""

    async def make(*name, secrets=20, replicas=1, **options):
        plane = Plane(sandbox, await make_guest(*name, replicas=replicas, **options))
        await plane.traffic.seed(secrets)
        return plane

    return make
