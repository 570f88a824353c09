"""Questions put to a guest's apiservers. A guest is not trusted to be quick, brief or well-formed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import anyio

from service.api.meta import Json, Model, Object
from service.api.policy import ApiServer
from service.api.workloads import Pod
from service.kube.client import Client
from service.kube.credentials import Credentials
from service.kube.errors import CredentialsError, KubeError, ReplyTooLarge
from service.kube.guest_credentials import guest_credentials, server_url
from service.kube.lines import LineSplitter
from service.kube.resources import LEASES
from service.kube.transport import Options, Request
from service.reconcilers.encryption.reader import Reader
from service.rotation import attestation, template
from service.rotation.attestation import Attestation
from service.rotation.blockers import Blocked, Reason

TIMEOUT = 10.0
MAX_REPLY_BYTES = 8 << 20
_MAX_METRICS_BYTES = 32 << 20
_MAX_METRICS_LINE = 64 << 10
_MAX_SERIES = 2000


class _Version(Model, frozen=True):
    git_version: str = ""


class _LeaseSpec(Model, frozen=True):
    renew_time: str = ""


class GuestLease(Object, frozen=True):
    spec: _LeaseSpec = _LeaseSpec()


@dataclass(frozen=True, slots=True)
class Guest:
    """How to reach one guest. It holds no connection."""

    credentials: Credentials
    options: Options
    port: int
    secret_name: str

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
        options = Options(fence=fence, discreet=True, max_reply_bytes=MAX_REPLY_BYTES)
        return cls(credentials, options, spec.port or template.secure_port(container), ref.secret_name)

    def url_of(self, pod: Pod) -> str:
        return server_url(pod.status.pod_ip, self.port)


def invalid_kubeconfig(secret: str, error: CredentialsError) -> Blocked:
    return Blocked(Reason.INVALID_KUBECONFIG, f"The kubeconfig in Secret {secret} cannot be used: {error}")


async def attest(pod: Client) -> Attestation | str:
    """What the pod has loaded, or why that is not known."""
    with anyio.move_on_after(TIMEOUT):
        try:
            answer = attestation.parse(await _metrics(pod))
            if answer.config_hash:
                return answer
            version = await pod.fetch("/version", _Version)
            return replace(answer, too_old=attestation.predates_attestation(version.git_version))
        except (KubeError, attestation.UnreadableMetrics) as error:
            return str(error)
    return f"no answer within {TIMEOUT:g} s"


async def identity_leases(server: Client) -> list[GuestLease] | str:
    """The Lease of each apiserver that has lately used this cluster's etcd, or why they are not known."""
    with anyio.move_on_after(TIMEOUT):
        try:
            labels = "apiserver.kubernetes.io/identity=kube-apiserver"
            return list(await server.list(LEASES, "kube-system", GuestLease, labels=labels))
        except KubeError as error:
            return str(error)
    return f"no answer within {TIMEOUT:g} s"


async def _metrics(pod: Client) -> list[bytes]:
    splitter, wanted, size = LineSplitter(_MAX_METRICS_LINE), list[bytes](), 0
    async with pod.transport.open(pod.server, Request("GET", "/metrics", accept="text/plain")) as response:
        async for chunk in response.content.iter_any():
            for line in splitter.feed(chunk):
                if attestation.is_past_wanted(line):
                    return wanted
                if attestation.is_wanted(line):
                    wanted.append(line)
            size += len(chunk)
            if (
                size > _MAX_METRICS_BYTES
                or len(wanted) > _MAX_SERIES
                or sum(map(len, wanted)) > MAX_REPLY_BYTES
            ):
                raise ReplyTooLarge("its metrics are larger than the limit")
    return wanted
