"""The work that is done in a guest's etcd itself: the census that ends a sweep, and the erasure.

gRPC takes some 20 MiB, so it is imported only when a policy has a datastore.
"""

from collections.abc import Callable
from contextlib import aclosing

import anyio
import structlog

from service.api.blockers import Blocker, Reason
from service.api.meta import Named
from service.census.datastore import Census, Check
from service.etcd.values import Access, EtcdError, Remains
from service.kube.client import Client, UnexpectedReply, decode
from service.kube.resources import NAMESPACES
from service.rotation.sweep import ErasureReport

log = structlog.get_logger()

_MIN_BACKOFF, _MAX_BACKOFF = 5.0, 600.0


async def census(check: Check, server: Client) -> Census:
    """Raises `KubeError` if the apiserver fails. What goes wrong with etcd is the census's `failure`."""
    access = check.datastore.access
    if isinstance(access, Blocker):
        return Census(check, failure=access)
    try:
        return await _census(check, access, server)
    except EtcdError as error:
        return Census(check, failure=Blocker(Reason.DATASTORE_UNREADABLE, f"etcd cannot be read: {error}"))


async def _census(check: Check, access: Access, server: Client) -> Census:
    """An empty or foreign etcd holds nothing under any key, so it must first prove to be the guest's.

    A resourceVersion is a revision of etcd. The scan's must lie between two of the apiserver's, and one
    Namespace must be stored under the prefix at the revision that the apiserver gives for it.
    """
    from service.etcd.client import connect

    prefix, found = check.datastore.prefix, Census(check)
    earliest, namespace = await _position(server)
    path, stored_at = f"{prefix}namespaces/{namespace.name}".encode(), None
    async with connect(access) as etcd:
        scan = etcd.scan(prefix)
        async for each in scan:
            found.add(each.key, each.value)
            stored_at = each.mod_revision if each.key == path else stored_at
    found.revision = scan.revision
    latest, _ = await _position(server)
    if not earliest <= scan.revision <= latest:
        why = f"it is at revision {scan.revision}, and the guest at {latest}; check spec.datastore.endpoints"
    elif str(stored_at) != namespace.metadata.resource_version:
        why = f"the guest's Namespace {namespace.name} is not under {prefix}; check spec.datastore.prefix"
    else:
        return found
    return Census(check, failure=Blocker(Reason.DATASTORE_UNREADABLE, f"This is not the guest's etcd: {why}"))


async def _position(server: Client) -> tuple[int, Named]:
    """The revision that the guest is at, and its first Namespace."""
    async with aclosing(server.pages(NAMESPACES, metadata_only=True, page_size=1)) as pages:  # type: ignore[type-var]
        page = await anext(pages)
    version = page.metadata.resource_version
    if not (page.items and version.isdecimal() and len(version) < 20):
        raise UnexpectedReply("the guest lists no Namespace")
    return int(version), decode(page.items[0], Named, "a Namespace")


class Erasure:
    """Tries until it has been through every member."""

    def __init__(self, check: Check, token: bytes, fence: Callable[[], None]) -> None:
        self._check, self._fence = check, fence
        self.report = ErasureReport(token)

    async def run(self) -> None:
        from service.etcd.erase import erase

        check, backoff = self._check, _MIN_BACKOFF
        access, token = check.datastore.access, self.report.token
        if isinstance(access, Blocker):  # mending that starts another
            self.report = ErasureReport(token, access.message)
            await anyio.sleep_forever()
            return
        while True:
            try:
                done = await erase(
                    access, check.datastore.prefix, lambda *stored: bool(check.stray(*stored)), self._fence
                )
            except EtcdError as error:
                self.report = ErasureReport(token, f"etcd cannot be erased: {error}")
                await anyio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF)
            else:
                log.info("etcd erased", members=done.members, revision=done.revision, left=done.remains.total)
                self.report = ErasureReport(token, left=_about(done.remains))
                return


def _about(remains: Remains) -> str:
    if not remains.total:
        return ""
    return (
        f"After the erasure a snapshot still holds values under earlier keys: {remains.live} live, "
        f"{remains.history} in history and {remains.free_pages} in free pages, such as "
        f"{', '.join(remains.examples)[:600]}. Rewrite or delete the live ones, then turn erase off and on"
    )
