"""Questions put to a guest's apiservers. A guest is not trusted to be quick, brief or well-formed."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import anyio

from service.api.meta import Json, Model, Named, Object
from service.api.policy import ApiServer
from service.api.workloads import Pod
from service.kube.client import METADATA, METADATA_LIST, Client, Page, connect, decode
from service.kube.credentials import Credentials
from service.kube.errors import ApiError, CredentialsError, KubeError, ReplyTooLarge
from service.kube.guest_credentials import guest_credentials, server_url
from service.kube.lines import LineSplitter
from service.kube.resources import LEASES, SECRETS
from service.kube.transport import Options, Request
from service.reconcilers.encryption.reader import Reader
from service.rotation import attestation, template, versions
from service.rotation.actions import AskPods
from service.rotation.attestation import Attestation
from service.rotation.blockers import Blocked, Reason
from service.rotation.ghosts import IdentityLease
from service.rotation.snapshot import Answers

TIMEOUT = 10.0
_READ_TIMEOUT = 3.0
MAX_REPLY_BYTES = 8 << 20
_MAX_METRICS_BYTES = 32 << 20
_MAX_METRICS_LINE = 64 << 10
_MAX_METRICS_LINES = 500_000
_MAX_SERIES = 2000
_MAX_SERIES_BYTES = 1 << 20
_MAX_LIST_ITEMS = 100_000
_MAX_LEASES = 1000
_MAX_LEASES_BYTES = 2 << 20


class _Version(Model, frozen=True):
    git_version: str = ""


class _LeaseSpec(Model, frozen=True):
    renew_time: str = ""


class _Lease(Object, frozen=True):
    spec: _LeaseSpec = _LeaseSpec()


@dataclass(frozen=True, slots=True)
class Guest:
    """How to reach one guest. It holds no connection."""

    credentials: Credentials
    options: Options
    port: int
    secret_name: str
    digest: bytes = field(default=b"", repr=False)  # differs if it is to be reached in another way

    @classmethod
    async def read(
        cls, reader: Reader, spec: ApiServer, container: Json, fence: Callable[[], None]
    ) -> "Guest":
        ref = spec.kubeconfig
        kubeconfig = await reader.secret_value(ref.secret_name, ref.data_key, "the guest's kubeconfig")
        try:
            credentials = guest_credentials(
                kubeconfig, reader.namespace, server=ref.server, tls_server_name=ref.tls_server_name
            )
        except CredentialsError as error:
            raise invalid_kubeconfig(ref.secret_name, error) from None
        options = Options(
            fence=fence, discreet=True, max_reply_bytes=MAX_REPLY_BYTES, max_list_items=_MAX_LIST_ITEMS
        )
        port = spec.port or template.secure_port(container)
        way = repr((kubeconfig, ref.server, ref.tls_server_name, port, spec.attestation))
        return cls(credentials, options, port, ref.secret_name, hashlib.sha256(way.encode()).digest())

    def url_of(self, pod: Pod) -> str:
        return server_url(pod.status.pod_ip, self.port)

    async def ask(self, asked: AskPods) -> Answers:
        """All but `pods_after`, which is the management cluster's to say."""
        attestations: dict[str, Attestation | str] = dict.fromkeys((pod.name for pod in asked.pods), "")
        answers = Answers(attestations)

        async def ask_pod(pod: Client, name: str) -> None:
            answer = await attest(pod)
            if asked.thorough and isinstance(answer, Attestation):
                answer = replace(answer, unreadable=await unreadable(pod))
            attestations[name] = answer

        if not (asked.pods or asked.gate or asked.version):
            return answers
        try:
            async with connect(self.credentials, self.options) as client, anyio.create_task_group() as tasks:
                for pod in asked.pods:
                    tasks.start_soon(ask_pod, client.at(self.url_of(pod)), pod.name)
                if asked.gate:
                    leases = await identity_leases(
                        client.at(self.url_of(asked.pods[0])) if asked.pods else client
                    )
                    answers = replace(answers, leases=leases, leases_at=anyio.current_time())
                if asked.version:
                    with suppress(KubeError):
                        answers = replace(answers, version=await _version(client, _READ_TIMEOUT))
        except CredentialsError as error:
            return Answers(refusal=invalid_kubeconfig(self.secret_name, error).blocker)
        return answers


def invalid_kubeconfig(secret: str, error: CredentialsError) -> Blocked:
    return Blocked(Reason.INVALID_KUBECONFIG, f"The kubeconfig in Secret {secret} cannot be used: {error}")


async def attest(pod: Client) -> Attestation | str:
    """What the pod has loaded, or why that is not known."""
    with anyio.move_on_after(TIMEOUT):
        try:
            answer = attestation.parse(await _metrics(pod))
            return answer if answer.config_hash else replace(answer, version=await _version(pod, TIMEOUT))
        except (KubeError, attestation.UnreadableMetrics) as error:
            return str(error)
    return f"no answer within {TIMEOUT:g} s"


async def unreadable(pod: Client) -> str:
    """Why the pod cannot decrypt the guest's first Secret. Empty if it can, or if that cannot be told."""

    async def get(path: str, accept: str, **query: str) -> bytes:
        request = Request("GET", path, query, accept=accept, timeout=_READ_TIMEOUT)
        return await pod.transport.send(pod.server, request)

    try:
        page = decode(await get(SECRETS.path(), METADATA_LIST, limit="1"), Page, "secrets")
        for item in (page.items or ())[:1]:  # the list may have come from its cache; this does not
            await get(SECRETS.path(*decode(item, Named, "secrets").key), METADATA)
    except KubeError as error:
        if isinstance(error, ApiError) and error.undecryptable:
            return error.cause
    return ""


async def _version(server: Client, timeout: float) -> versions.Version | None:
    return versions.parse((await server.fetch("/version", _Version, timeout=timeout)).git_version)


async def identity_leases(server: Client) -> list[IdentityLease] | str:
    """The Lease of each apiserver that has lately used this cluster's etcd, or why they are not known."""
    with anyio.move_on_after(TIMEOUT):
        try:
            return await _leases(server)
        except KubeError as error:
            return str(error)
    return f"no answer within {TIMEOUT:g} s"


async def _leases(server: Client) -> list[IdentityLease]:
    leases, size = list[IdentityLease](), 0
    labels = "apiserver.kubernetes.io/identity=kube-apiserver"
    async for page in server.pages(LEASES, "kube-system", labels=labels):
        for item in page.items or ():
            size += len(item)
            if size > _MAX_LEASES_BYTES or len(leases) == _MAX_LEASES:
                raise ReplyTooLarge("there are more of them than the limit")
            lease = decode(item, _Lease, str(LEASES))
            hostname = lease.metadata.labels.get("kubernetes.io/hostname", "")
            leases.append(
                IdentityLease(lease.name[:253], hostname[:63], renew_time=lease.spec.renew_time[:63])
            )
    return leases


async def _metrics(pod: Client) -> list[bytes]:
    splitter, wanted, size, lines = LineSplitter(_MAX_METRICS_LINE), list[bytes](), 0, 0
    async with pod.transport.open(pod.server, Request("GET", "/metrics", accept="text/plain")) as response:
        async for chunk in response.content.iter_any():
            past = False
            for line in splitter.feed(chunk):
                if past := attestation.is_past_wanted(line):
                    break
                if attestation.is_wanted(line):
                    wanted.append(line)
            size, lines = size + len(chunk), lines + chunk.count(b"\n")
            # Lines cost CPU, and the wanted ones most of all, on the event loop that all guests share.
            if (
                size > _MAX_METRICS_BYTES
                or lines > _MAX_METRICS_LINES
                or len(wanted) > _MAX_SERIES
                or sum(map(len, wanted)) > _MAX_SERIES_BYTES
            ):
                raise ReplyTooLarge("its metrics are larger than the limit")
            if past:
                break
    return wanted
