"""The controller's part in sealing: it spreads the identities, and makes a new one for each new key."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress

import anyio

from service.api.meta import Named, Secret
from service.api.workloads import Pod
from service.guest.hosts import vouched
from service.keys import keyring_format
from service.keys.identities import Identities
from service.kube.client import Client
from service.kube.errors import Conflict
from service.kube.resources import NODES, PODS, SECRETS
from service.reconcilers.encryption.seals import POLL, Seals, create_empty, find, write_exchange
from service.reconcilers.encryption.store import DATA_KEY
from service.workloads import seals
from service.workloads.copies import WITHOUT_LAST_APPLIED
from service.workloads.hosts import ORDER_SECRET, REPORTS_SECRET, Report
from service.workloads.seals import EXCHANGE_SECRET, OFFER, RECIPIENT, Exchange, Patch, Published
from service.workloads.staticpods import CONTROL_PLANE, NAMESPACE

AGENT_LABELS = "app.kubernetes.io/name=planekeeper-agent"
_PATIENCE = 15  # seconds: an agent's round to lend, one to take, and one to spare. A reconcile has 60


class Keeper(Seals):
    """It holds only identities that some agent has on its disk, so a restart loses none."""

    _renewed_beside: bytes | None = None  # a digest of the keys that were stored then, until they change

    async def settle(self, client: Client, keyring: str) -> None:
        reports, exchange = await find(client, REPORTS_SECRET), await find(client, EXCHANGE_SECRET)
        if exchange and not reports:  # the reconcile would put it back, but only with the keyring open
            await create_empty(client, REPORTS_SECRET)
        if any(each.holds != self._held.digest for each in Published.in_(reports).values()):
            await self._spread(client, self._held)
        if not self._held:
            return
        if Exchange.of(exchange).recipient != self._held.recipient:
            await write_exchange(client, {RECIPIENT: self._held.recipient.encode()})
        for name in (keyring, ORDER_SECRET):
            if (secret := await find(client, name)) and seals.recipient_of(secret) != self._held.recipient:
                await self._seal_again(client, secret, reports)

    async def _borrow(self, client: Client, recipients: set[str]) -> None:
        """`settle` has fetched all that is to be had."""

    async def _recipient(self, client: Client, name: str, data: Mapping[str, bytes]) -> str:
        """Whatever gave away the last key may have given away its node's identities too."""
        if DATA_KEY in data:
            stored = await find(client, name)
            before = _secrets_in(seals.opened(stored, self._held).data if stored else {})
            beside = hashlib.sha256(b"".join(sorted(before))).digest()
            is_unused = beside == self._renewed_beside  # the write that it was made for has failed
            self._renewed_beside = beside if is_unused else None
            if not (is_unused or _secrets_in(data) <= before):
                renewed = self._held.renewed(int(time.time()))
                await self._spread(client, renewed)
                if self._lacks({renewed.recipient}):
                    return ""
                self._renewed_beside = beside
                await write_exchange(client, {RECIPIENT: self._held.recipient.encode()})
        return self._held.recipient

    async def _spread(self, client: Client, wanted: Identities) -> None:
        """Offers these to the agents and asks for theirs, until all that answer hold the same as we."""
        me, asked, offered = self._own.recipient, await _agents(client), None
        with anyio.move_on_after(_PATIENCE):
            while True:
                published = Published.in_(await find(client, REPORTS_SECRET))
                entries = {
                    node: each for node, each in published.items() if (node, each.file.address) in asked
                }
                answers = await vouched(entries)
                asked = {(node, entries[node].file.address) for node in answers}
                genuine = [entries[node] for node, is_its_own in answers.items() if is_its_own]
                for each in genuine:
                    self._take(each)
                wanted |= self._held
                behind = {each.recipient for each in genuine if each.holds != wanted.digest}
                if len(behind) < len(genuine):
                    self._held = wanted
                if not behind and len(genuine) == len(answers):
                    break
                if behind and offered != (wanted, behind):
                    # A request that was left behind must not be answered with a later identity.
                    left = Exchange.of(await find(client, EXCHANGE_SECRET)).borrowers
                    patch: Patch = {
                        **dict.fromkeys(left),
                        me: b"",
                        OFFER: seals.seal(wanted.encode(), behind),
                    }
                    await write_exchange(client, patch)
                    offered = wanted, behind
                await anyio.sleep(POLL)
        if offered:
            await write_exchange(client, {me: None, OFFER: None})

    async def _seal_again(self, client: Client, secret: Secret, reports: Secret | None) -> None:
        """One in the clear waits for the last agent's upgrade, so that an upgrade can still be undone."""
        if recipient := seals.recipient_of(secret):
            if self._lacks({recipient}):
                return
        elif reports and any(Report.decode(reports.data.get(node, b"")) for node in await _nodes(client)):
            return
        data = seals.sealed(seals.opened(secret, self._held).data, self._held.recipient)
        body, version = {"metadata": WITHOUT_LAST_APPLIED, "data": data}, secret.metadata.resource_version
        with suppress(Conflict):  # that change wakes us again
            await client.patch(SECRETS, NAMESPACE, secret.name, body, if_version=version)


async def _nodes(client: Client) -> set[str]:
    return {node.name for node in await client.list(NODES, None, Named, labels=CONTROL_PLANE)}


async def _agents(client: Client) -> set[tuple[str, str]]:
    """Each one's node and address. To forge these takes a pod in kube-system on a control-plane node."""
    nodes, pods = await _nodes(client), await client.list(PODS, NAMESPACE, Pod, labels=AGENT_LABELS)
    running = (pod for pod in pods if pod.spec.node_name in nodes and not pod.status.exited)
    return {(pod.spec.node_name, pod.status.pod_ip) for pod in running}


def _secrets_in(data: Mapping[str, bytes]) -> set[bytes]:
    with suppress(keyring_format.UnreadableKeyring):
        return {key.secret for key in keyring_format.decode(data.get(DATA_KEY, b"")).keys.values()} - {b""}
    return set()
