"""Certificates and kubeconfigs. trustme's keys are ECDSA, which is far cheaper to make and use than RSA."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import trustme
import yaml


@dataclass(frozen=True)
class KeyPair:
    certificate: bytes
    key: bytes


class Authority:
    def __init__(self, name: str) -> None:
        self._ca = trustme.CA(organization_name=name)
        self.certificate = self._ca.cert_pem.bytes()

    def server(self, *names: str) -> KeyPair:
        """A serving certificate for these DNS names and IP addresses."""
        return _pair(self._ca.issue_cert(*names))

    def client(self, user: str, groups: Sequence[str] = ()) -> KeyPair:
        """trustme writes exactly one organization, so a user with no group gets one that has no rights."""
        (group,) = groups or ["nobody"]
        # With no name at all, the certificate would have an empty list of names, which RFC 5280 forbids.
        return _pair(self._ca.issue_cert("client.invalid", common_name=user, organization_name=group))

    def apiserver_files(self, *names: str) -> dict[str, bytes]:
        serving = self.server(*dict.fromkeys((*names, "kubernetes.default.svc")))
        return {
            "ca.crt": self.certificate,
            "tls.crt": serving.certificate,
            "tls.key": serving.key,
            "service-account.key": trustme.CA().private_key_pem.bytes(),
        }

    def kubeconfig(
        self,
        server: str,
        *,
        user: str = "admin",
        groups: Sequence[str] = ("system:masters",),
        token: str | None = None,
        tls_server_name: str | None = None,
    ) -> bytes:
        cluster = {"server": server, "certificate-authority-data": encode(self.certificate)}
        if tls_server_name:
            cluster["tls-server-name"] = tls_server_name
        if token:
            login = {"token": token}
        else:
            pair = self.client(user, groups)
            login = {"client-certificate-data": encode(pair.certificate), "client-key-data": encode(pair.key)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": login}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": user}}],
            "current-context": "sandbox",
        }
        return yaml.safe_dump(document).encode()


def encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def write_private(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.write_bytes(content)
    return path


def _pair(leaf: trustme.LeafCert) -> KeyPair:
    return KeyPair(leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes())
