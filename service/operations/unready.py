"""Questions for a guest that may lack its keys. Its pods are not ready then, so no Service leads to them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio

from service.api.blockers import Blocked
from service.api.meta import Json
from service.api.workloads import Pod
from service.guest import escrow
from service.guest.access import TIMEOUT
from service.guest.identity import guest_uid
from service.keys.escrow import Copy
from service.kube.client import Client, connect
from service.kube.errors import KubeError
from service.operations.destinations import Destination
from service.operations.errors import BadInput, Impossible, OperationError, Unanswered
from service.reconcilers.encryption.sources import apiserver_container, guest_of

T = TypeVar("T")

_TRY_A_SNAPSHOT = "take a snapshot of its etcd, and pass that with --snapshot"


async def uid_of(destination: Destination) -> str:
    """Empty if the guest does not say."""

    async def uid(server: Client) -> str:
        return await guest_uid(server) or ""

    with suppress(Blocked, KubeError, OperationError):
        return await _ask(destination, uid)
    return ""


async def sealed_copy(destination: Destination) -> tuple[Copy, str]:
    """With the uid of the guest that gave it, which a tenant cannot forge as it can the copy."""

    async def read(server: Client) -> tuple[Copy, str]:
        uid = await guest_uid(server) or ""
        found = await escrow.read(server)
        if found.copy is None:
            raise Unanswered(found.failure)
        if not found.copy.keys:
            raise Impossible(
                "the guest serves no sealed copy of its keys. If it has escrow, and custom resource "
                f"definitions are encrypted, {_TRY_A_SNAPSHOT}"
            )
        return found.copy, uid

    try:
        return await _ask(destination, read)
    except Unanswered as error:
        raise Unanswered(
            f"no apiserver gave the sealed copy: {error}. That needs a route to the pods, and cannot work "
            f"where namespaces or custom resource definitions are encrypted, as under *.*; {_TRY_A_SNAPSHOT}"
        ) from None


async def _ask(destination: Destination, question: Callable[[Client], Awaitable[T]]) -> T:
    """The first answer from a pod, or from the kubeconfig's server, which may be all that we can reach."""
    if destination.api_server is None:
        raise BadInput("a workload names no kubeconfig for its guest; apply the policy, and give its name")
    reader, spec = destination.reader, destination.api_server
    container: Json = {}
    pods: list[Pod] = []
    with suppress(Blocked, KubeError):  # the kubeconfig's server is still worth asking
        if workload := await reader.workload(spec.kind, spec.name):
            container = await apiserver_container(reader, workload, spec.container)
            pods = [pod for pod in await reader.pods(workload) if pod.status.pod_ip]
    guest = await guest_of(reader, spec, container)
    answers: list[T] = []
    failures: dict[str, OperationError] = {}

    async def ask(name: str, server: Client) -> None:
        try:
            answers.append(await question(server))
            tasks.cancel_scope.cancel()
        except KubeError as error:
            failures[name] = Unanswered(f"{name}: {error}")
        except OperationError as error:
            failures[name] = error

    async with connect(guest.credentials, guest.options) as client:
        servers = {f"pod {pod.name}": client.at(guest.url_of(pod)) for pod in pods}
        servers["the kubeconfig's server"] = client
        with anyio.move_on_after(TIMEOUT):
            async with anyio.create_task_group() as tasks:
                for name, server in servers.items():
                    tasks.start_soon(ask, name, server)
    if answers:
        return answers[0]
    told = [failures.get(name) or Unanswered(f"{name}: no answer within {TIMEOUT:g} s") for name in servers]
    raise next((each for each in told if isinstance(each, Impossible)), told[0])
