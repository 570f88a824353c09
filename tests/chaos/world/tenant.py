"""What the guest's own administrator does to the sealed copy."""

from contextlib import suppress

import anyio

from service.guest.escrow import ESCROWS
from service.kube.client import JSON_PATCH
from service.kube.errors import KubeError
from service.kube.resources import CRDS
from tests.chaos.world.loop import call
from tests.oracle import sealed
from tests.rotation_e2e.test_escrow import BINDINGS, POLICIES, refuse_writes
from tests.walks import tampering

_PATIENCE_SECONDS = 10


def attempt(guest, deed, *arguments):
    """With no apiserver, or no copy, nothing happens. Admission refuses the tenant too."""

    async def bounded():
        with suppress(KubeError), anyio.move_on_after(_PATIENCE_SECONDS):
            await deed(guest.real, *arguments)

    call(bounded)


async def delete(guest, definition):
    await guest.client.delete(
        *((CRDS, None, sealed.RESOURCE) if definition else (ESCROWS, None, sealed.NAME))
    )


async def alter(guest, how, number):
    body = await guest.client.get(ESCROWS, None, sealed.NAME)
    spec = tampering.altered(body["spec"], how, number)
    await guest.client.replace(ESCROWS, None, sealed.NAME, body | {"spec": spec})


async def stop_serving(guest):
    patch = [{"op": "replace", "path": "/spec/versions/0/served", "value": False}]
    await guest.client.patch(CRDS, None, sealed.RESOURCE, patch, kind=JSON_PATCH)


async def refuse(guest):
    await allow(guest)
    await refuse_writes(guest)


async def allow(guest):
    for resource in (BINDINGS, POLICIES):
        for each in await guest.client.list(resource, None):
            await guest.client.delete(resource, None, each["metadata"]["name"])
