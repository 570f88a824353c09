"""Reads and writes the sealed copy in a guest. See `keys.escrow`.

It is a custom resource of ours, as only a resource with no other objects can be left out of `*.*` at once.
"""

from contextlib import suppress
from dataclasses import replace

import anyio
import msgspec

from service.api.meta import MANAGED_BY, Object
from service.guest import canary
from service.guest.access import TIMEOUT, Guest
from service.guest.canary import Right
from service.keys import escrow
from service.keys.patterns import ESCROW
from service.keys.sealing import Found
from service.kube.client import Client, connect, decode
from service.kube.errors import ApiError, Conflict, KubeError, NotFound
from service.kube.resources import CRDS
from service.kube.transport import Request
from service.rotation.actions import Seal

ESCROWS = canary.resource_of(ESCROW.partition(".")[0])
RIGHTS = (
    *(Right(verb, CRDS) for verb in ("create", "patch")),
    *(Right(verb, ESCROWS) for verb in ("create", "get", "update")),
)
_SCHEMA = {
    "description": "The keys of this cluster's etcd, sealed with age, so that each backup carries them.",
    "properties": {"spec": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
}
_SEAL_SECONDS = 20.0


async def read(server: Client) -> Found:
    with anyio.move_on_after(TIMEOUT):
        try:
            stored = await server.send(Request("GET", ESCROWS.path(None, escrow.NAME), timeout=TIMEOUT))
            return Found(escrow.parse(stored), decode(stored, Object, ESCROW).metadata.resource_version)
        except NotFound:
            return Found(escrow.Copy())
        except KubeError as error:
            return await _failed(server, error)
    return Found(failure=f"no answer within {TIMEOUT:g} s")


async def seal(guest: Guest, asked: Seal) -> Found:
    """What is there afterwards, which is all that counts: admission may have changed what was sent."""
    async with connect(guest.credentials, guest.options) as client:
        server = client.at(guest.url_of(asked.through)) if asked.through else client
        outcome = Found(failure=f"it could not be written within {_SEAL_SECONDS:g} s")
        with anyio.move_on_after(_SEAL_SECONDS):
            try:
                await _write(server, asked)
                outcome = Found(failure="something in the guest changes it as it is written")
            except KubeError as error:
                outcome = await _failed(server, error)
        found = await read(server)
    return (
        found
        if found.copy in (None, asked.copy)
        else replace(outcome, copy=found.copy, version=found.version)
    )


async def _write(server: Client, asked: Seal) -> None:
    definition = canary.definition(ESCROWS, "escrow", _SCHEMA)
    try:
        await server.patch(CRDS, None, ESCROW, {"spec": definition["spec"]})  # it may have been edited
    except NotFound:
        with suppress(Conflict):
            await server.create(CRDS, None, definition)
    while not await canary.serves(server, ESCROWS):  # noqa: ASYNC110
        await anyio.sleep(0.1)
    metadata, spec = {"name": escrow.NAME, "labels": MANAGED_BY}, msgspec.to_builtins(asked.copy)
    if asked.if_version:
        body = {"metadata": metadata | {"resourceVersion": asked.if_version}, "spec": spec}
        await server.replace(ESCROWS, None, escrow.NAME, body)
    else:
        await server.create(ESCROWS, None, {"metadata": metadata, "spec": spec})


async def _failed(server: Client, error: KubeError) -> Found:
    """A webhook that denies a write answers 403 too, and is no reason to go on without escrow."""
    with suppress(KubeError):
        if (
            isinstance(error, ApiError)
            and error.code == 403
            and (rights := await canary.denied(server, RIGHTS))
        ):
            return Found(failure=f"the guest's kubeconfig may not {', '.join(rights)}", forbidden=True)
    return Found(failure=str(error)[:500])
