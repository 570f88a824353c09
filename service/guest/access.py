"""How a guest's apiservers are reached."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from service.api.blockers import Blocked, Reason
from service.api.meta import Json
from service.api.policy import ApiServer
from service.api.workloads import Pod
from service.kube.credentials import Credentials
from service.kube.errors import CredentialsError
from service.kube.guest_credentials import guest_credentials, server_url
from service.kube.transport import Options
from service.workloads import podspec

TIMEOUT = 10.0
MAX_REPLY_BYTES = 8 << 20
_OPTIONS = Options(discreet=True, max_reply_bytes=MAX_REPLY_BYTES, max_list_items=100_000)


@dataclass(frozen=True, slots=True)
class Guest:
    """How to reach one guest. It holds no connection."""

    credentials: Credentials
    options: Options
    port: int
    secret_name: str  # empty if the credentials are our own
    digest: bytes = field(default=b"", repr=False)  # differs if it is to be reached in another way

    @classmethod
    def of(
        cls,
        kubeconfig: bytes,
        namespace: str,
        spec: ApiServer,
        container: Json,
        fence: Callable[[], None],
        tls_secret: Mapping[str, bytes] | None = None,
    ) -> "Guest":
        ref = spec.kubeconfig
        assert ref
        try:
            credentials = guest_credentials(
                kubeconfig,
                namespace,
                server=ref.server,
                tls_server_name=ref.tls_server_name,
                tls_secret=tls_secret,
            )
        except CredentialsError as error:
            raise invalid_kubeconfig(ref.secret_name, error) from None
        port = spec.port or podspec.secure_port(container)
        way = repr((kubeconfig, ref.server, ref.tls_server_name, port, spec.attestation, tls_secret))
        return cls(credentials, replace(_OPTIONS, fence=fence), port, ref.secret_name, _digest(way))

    @classmethod
    def itself(
        cls, credentials: Credentials, spec: ApiServer, container: Json, fence: Callable[[], None]
    ) -> "Guest":
        """The management cluster. `credentials` is shared, so that a refreshed token is used at once."""
        port = spec.port or podspec.secure_port(container)
        way = repr((credentials.server, port, spec.attestation))
        return cls(credentials, replace(_OPTIONS, fence=fence, replicas=True), port, "", _digest(way))

    def url_of(self, pod: Pod) -> str:
        return server_url(pod.status.pod_ip, self.port)


def invalid_kubeconfig(secret: str, error: CredentialsError) -> Blocked:
    which = f"The kubeconfig in Secret {secret}" if secret else "Planekeeper's own kubeconfig"
    return Blocked(Reason.INVALID_KUBECONFIG, f"{which} cannot be used: {error}")


def _digest(way: str) -> bytes:
    return hashlib.sha256(way.encode()).digest()
